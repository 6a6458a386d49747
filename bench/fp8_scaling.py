"""The error of each way to scale FP8 operands, on a pretrained model's real ones. It needs no GPU.

    python -m bench.fp8_scaling

It takes each linear layer's input, weight and incoming gradient from SmolLM2-135M on 512 tokens of Python's help texts.
A figure is the error's norm over the exact product's: the median over the layers, and the worst.
"""

import statistics
from pydoc_data.topics import topics

import torch
import transformers

from hybrid.ops.fp8 import products

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def by_tensor(x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor, for_grad: torch.dtype) -> list[torch.Tensor]:
    def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        scale = values.abs().max() / torch.finfo(dtype).max
        return (values / scale).to(dtype).float() * scale

    return exactly(rounded(x, E4M3), rounded(weight, E4M3), rounded(grad, for_grad))


def by_row(*operands: torch.Tensor) -> list[torch.Tensor]:
    x, weight, grad = map(products.rows_of, operands)
    by_input = products.forward(grad, products.transposed(weight), torch.float32)
    return [products.forward(x, weight, torch.float32), by_input, products.by_weight(grad, x, torch.float32)]


def exactly(x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> list[torch.Tensor]:
    return [x @ weight.t(), grad @ weight, grad.t() @ x]


WAYS = {
    "by row, e4m3 (ours)": by_row,
    "by tensor, e4m3": lambda *operands: by_tensor(*operands, E4M3),
    "by tensor, with gradients in e5m2": lambda *operands: by_tensor(*operands, E5M2),
}


def real_operands() -> list[tuple[torch.Tensor, ...]]:
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, args, out: seen.append((args[0], module.weight, out)))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt").input_ids[:, :512]
    grads = torch.autograd.grad(model(ids, labels=ids).loss, [out for _, _, out in seen])
    return [(x[0].detach(), weight.detach(), grad[0]) for (x, weight, _), grad in zip(seen, grads, strict=True)]


def main() -> None:
    layers = real_operands()
    print("| scaling | output | gradient by the input | gradient by the weight |\n|---|---|---|---|")
    for name, way in WAYS.items():
        pairs = (zip(way(*each), exactly(*each), strict=True) for each in layers)
        errors = [[float((got - exact).norm() / exact.norm()) for got, exact in layer] for layer in pairs]
        cells = [f"{statistics.median(each):.1%}; {max(each):.1%}" for each in zip(*errors, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
