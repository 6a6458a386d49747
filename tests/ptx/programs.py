"""Small programs for the tests."""

import torch

HEADER = ".version 7.0\n.target sm_80\n.address_size 64\n"


def kernel(body, parameters=".param .u64 out", header=HEADER, before=""):
    """One entry `k`, with the address `p` of its first parameter's tensor."""
    return f"""{header}{before}
.visible .entry k({parameters})
{{
    .reg .u64 p, wide;
    .reg .u32 a, b;
    ld.param.u64 p, [out];
    {body}
    ret;
}}
"""


def spilling(values=48):
    loads = "".join(f"ld.volatile.global.u32 v{i}, [p+{4 * i}];\n" for i in range(values))
    stores = "".join(f"st.volatile.global.u32 [p+{4 * i}], v{values - 1 - i};\n" for i in range(values))
    return kernel(f".reg .u32 v<{values}>;\n{loads}{stores}")


def storing(expression, before=""):
    """CUDA C++ with one kernel `k`, which stores an integer."""
    return f"{before}\n__global__ void k(int* out) {{ *out = {expression}; }}\n"


def stored_by(module, device):
    out = torch.zeros(1, dtype=torch.int32, device=device)
    module["k"].launch(1, 1, out)
    return out.item()
