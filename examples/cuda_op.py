"""An op in CUDA C++: compiled without a toolkit, and registered as the backend `cuda`."""

from pathlib import Path

import torch

import hybrid

SOURCE = Path(__file__).with_name("softsign.cu")
NAMES = {torch.float32: "softsign<float>", torch.bfloat16: "softsign<__nv_bfloat16>"}

module = hybrid.ptx.compile_cuda(SOURCE, names=list(NAMES.values()))
softsign = hybrid.define_op(
    "softsign", lambda x: x / (1 + x.abs()), backward=lambda grad, result, x: grad / (1 + x.abs()) ** 2
)


@softsign.register("cuda", dtypes=list(NAMES))
def softsign_in_cuda(x):
    y = x.new_empty(x.shape)
    module[NAMES[x.dtype]].launch((x.numel() + 255) // 256, 256, x.contiguous(), y, x.numel())
    return y


def main() -> None:
    print(hybrid.ptx.check_cuda(SOURCE, names=list(NAMES.values())).resources())
    x = torch.tensor([-3.0, 0.0, 1.0], device="cuda" if torch.cuda.is_available() else "cpu")
    print(hybrid.explain(softsign, x))
    print(softsign(x).tolist())


if __name__ == "__main__":
    main()
