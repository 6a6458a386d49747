"""`import hybrid`, in a process of its own."""

import subprocess
import sys
from pathlib import Path


def run_python(program):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_import_and_eager_calls_stay_light():
    program = """
import sys, torch
sys.modules["triton"] = None
import hybrid
assert not torch.cuda.is_initialized()
x = torch.ones(2, 3, requires_grad=True)
assert hybrid.ops.softmax(x, 1).shape == (2, 3)
del sys.modules["triton"]
hybrid.dispatch.has_triton.cache_clear()
with hybrid.use("triton"):
    hybrid.ops.logsumexp(hybrid.ops.softmax(x.cuda() if torch.cuda.is_available() else x, 1), (0, 1)).backward()
    with torch.autograd.graph.save_on_cpu():  # hooks, as under a checkpoint
        hybrid.ops.softmax(x.cuda() if torch.cuda.is_available() else x, 1)
assert "torch._dynamo" not in sys.modules
"""
    run_python(program)


def test_import_is_silent_without_torchs_private_parts_and_the_first_call_warns():
    program = """
import warnings, torch
from torch.autograd import forward_ad
kept = torch._C._dispatch_has_kernel_for_dispatch_key
def refuse_autocast(name, key):
    return not str(key).startswith("Autocast") and kept(name, key)
torch._C._dispatch_has_kernel_for_dispatch_key = refuse_autocast
del torch._C._dynamo.guards.TensorGuards, torch._C._is_any_autocast_enabled, torch._softmax_backward_data
del torch._C._current_graph_task_id, torch._C._is_fwd_grad_enabled, torch._efficientzerotensor
with warnings.catch_warnings():
    warnings.filterwarnings("error", "hybrid")
    import hybrid
assert list(hybrid.runtime.probes.failures) == ["rms_norm_autocasts"]
x = torch.randn(2, 3, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    with hybrid.use("torch"):
        results = [hybrid.ops.softmax(x[:rows], 1) for rows in (1, 2, 2)]
assert sum("plain, slower path" in str(each.message) for each in caught) == 1, caught
assert torch.equal(results[-1], x.softmax(1))
"""
    run_python(program)
