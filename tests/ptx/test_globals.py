import gc

import pytest
import torch

from examples.launch_ptx import SAXPY
from hybrid import ptx
from hybrid.ptx import driver
from tests.ptx.programs import kernel

VARIABLES = """
.global .s32 count = -1, spare;
.visible .const .align 8 .f32 table[2][3] = {{1.0, 2.0, 3.0}, {4.0, 5.0, 6.0}};
.global .u8 bytes[] = {1, 2, 3};
.global .v2 .f64 pair;
"""
BODY = """.reg .f32 f;
    atom.global.add.s32 a, [count], 1;
    ld.const.f32 f, [table+20];
    st.global.f32 [p], f;"""
IN_CXX = """
#include <cuda_fp16.h>
namespace tables { __constant__ float weights[2][2] = {{1, 2}, {3, 4}}; static __device__ int calls = -1; }
struct Pair { int a, b; };
__device__ Pair pair = {1, 2};
__device__ __half small[3];
__device__ double exact;
__managed__ short managed[2] = {-5, 6};
template <class T> __device__ T last;
namespace inner { extern "C" __global__ void unnamed(float*) {} }
__global__ void k(float* out) { last<float> = *out = tables::weights[1][1]; tables::calls++; }
"""


@pytest.fixture
def module(ptx_device):
    return ptx.load(kernel(BODY, ".param .u64 .ptr .global .align 4 out", before=VARIABLES))


def test_globals_of_ptx_are_the_memory_that_kernels_use(module, ptx_device):
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in module.globals.items()} == {
        "count": (torch.int32, ()),
        "spare": (torch.int32, ()),
        "table": (torch.float32, (2, 3)),
        "bytes": (torch.uint8, (3,)),
        "pair": (torch.float64, (2,)),
    }
    count, out = module.globals["count"], torch.zeros(1, device=ptx_device)
    module["k"].launch(1, 4, out)
    assert count.device == ptx_device and count.item() == 3 and out.item() == 6
    module.globals["table"][1, 2] = 9
    module.globals["count"] += 10
    module["k"].launch(1, 1, out)
    assert module.globals.on(ptx_device)["count"].item() == 14 and out.item() == 9


def test_mistakes_are_named_and_change_nothing(module):
    with pytest.raises(KeyError, match="no global 'cuont'; it has count, spare"):
        module.globals["cuont"]
    with pytest.raises(ValueError, match="there is no CUDA device 99"):
        module.globals.on(99)
    with pytest.raises(TypeError, match=r"count is torch\.int32"):
        module.globals["count"] = 1.5
    with pytest.raises(RuntimeError, match="overflow"):
        module.globals["count"] = 2**40
    with pytest.raises(ValueError, match=r"shape \(2, 3\), not \(3,\)"):
        module.globals["table"] = torch.ones(3)
    assert module.globals["count"].item() == -1 and "count" in module.globals and "out" not in module.globals


def test_a_tensor_outlives_its_module(ptx_device):
    row = ptx.load(kernel(BODY, before=VARIABLES)).globals["table"][1]
    gc.collect()
    ptx.load(SAXPY).load_on()  # unloads what nobody holds
    assert row.tolist() == [4, 5, 6]


def test_globals_of_cxx_have_their_names_types_and_shapes(nvrtc, ptx_device):
    module, out = ptx.compile_cuda(IN_CXX), torch.zeros(1, device=ptx_device)
    found = module.globals
    assert set(found) == {"tables::weights", "tables::calls", "pair", "small", "exact", "managed", "last<float>"}
    found["tables::weights"] = [[5, 6], [7, 8]]
    found["exact"] = 0.1
    module["k"].launch(1, 1, out)
    assert out.item() == 8 == found["last<float>"].item() and found["tables::calls"].item() == 0
    assert found["exact"].item() == 0.1 and found["small"].dtype == torch.float16
    assert found["pair"].view(torch.int32).tolist() == [1, 2] and found["managed"].tolist() == [-5, 6]


@pytest.mark.gpu
def test_a_graph_writes_and_reads_globals(module, ptx_device):
    new, out, graph = torch.ones(2, 3, device=ptx_device), torch.zeros(1, device=ptx_device), torch.cuda.CUDAGraph()
    table = module.globals["table"]
    module["k"].launch(1, 1, out)
    with torch.cuda.graph(graph):
        table.copy_(new)
        module["k"].launch(1, 1, out)
    new.fill_(11)
    graph.replay()
    assert out.item() == 11 and module.globals["count"].item() == 1


@pytest.mark.gpu
def test_each_device_has_its_own(module):
    if driver.active.device_count() < 2:
        pytest.skip("needs two GPUs")
    module["k"].launch(1, 4, torch.zeros(1, device="cuda:1"))
    count = module.globals.on("cuda:1")["count"]
    assert count.device.index == 1 and count.item() == 3 and module.globals["count"].item() == -1
