import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hybrid


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {"normalized_shape": 12}),
        ("RMSNorm", {"normalized_shape": (5, 12), "eps": 0.1, "elementwise_affine": False}),
        ("LayerNorm", {"normalized_shape": 12, "eps": 0.1}),
        ("LayerNorm", {"normalized_shape": (5, 12), "bias": False}),
    ],
)
def test_norms_match_torch(device, name, options):
    theirs, ours = (getattr(package, name)(**options, device=device) for package in (nn, hybrid.nn))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(3, 5, 12, device=device, requires_grad=True), torch.randn(3, 5, 12, device=device)
    with hybrid.use("triton"):
        results = [(out := each(x), torch.autograd.grad(out, [x, *each.parameters()], grad)) for each in (ours, theirs)]
    torch.testing.assert_close(*results)


MODULES = [
    ("RMSNorm", {"normalized_shape": 12}),
    ("RMSNorm", {"normalized_shape": (5, 12), "eps": 0.1, "elementwise_affine": False}),
    ("LayerNorm", {"normalized_shape": 12, "eps": 0.1}),
    ("LayerNorm", {"normalized_shape": (5, 12), "bias": False}),
    ("CrossEntropyLoss", {"ignore_index": 2, "label_smoothing": 0.1}),
]


def twins_and_inputs(name, options, device):
    theirs, ours = (getattr(package, name)(**options).to(device) for package in (nn, hybrid.nn))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    targets = [torch.arange(5, device=device)] if name == "CrossEntropyLoss" else []
    return theirs, ours, [torch.randn(5, 12, device=device), *targets]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("name", "options"), MODULES)
def test_a_scripted_module_is_torchs_and_can_be_saved(device, name, options):
    theirs, ours, inputs = twins_and_inputs(name, options, device)
    torch.jit.save(torch.jit.script(ours), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded(*inputs), theirs(*inputs))


@pytest.mark.parametrize(("name", "options"), MODULES)
def test_a_symbolic_trace_keeps_our_op(device, name, options):
    theirs, ours, inputs = twins_and_inputs(name, options, device)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(ours)))
    with hybrid.record() as calls:
        torch.testing.assert_close(traced(*inputs), theirs(*inputs))
    assert calls[{"RMSNorm": "rms_norm", "LayerNorm": "layer_norm"}.get(name, "cross_entropy")] == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_holds_our_norms_can_be_traced_and_scripted():
    model, x = nn.Sequential(hybrid.nn.LayerNorm(8), nn.Linear(8, 8), hybrid.nn.RMSNorm(8)), torch.randn(3, 8)
    traced = torch.fx.symbolic_trace(model)
    for converted in (traced, torch.jit.script(model), torch.jit.script(traced)):
        torch.testing.assert_close(converted(x), model(x))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_loss_matches_torch(device, reduction):
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": 0.1}
    theirs = nn.CrossEntropyLoss(torch.rand(7, device=device), **options)
    ours = hybrid.nn.CrossEntropyLoss(torch.ones(7, device=device), **options)
    ours.load_state_dict(theirs.state_dict())
    x, target = torch.randn(6, 7, device=device), torch.arange(6, device=device)
    with hybrid.use("triton"):
        torch.testing.assert_close(ours(x, target), theirs(x, target))


def test_patch_takes_torch_norms_and_leaves_the_rest(device):
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    plain = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8), Doubled(8), nn.RMSNorm(8)).to(device)
    plain[4].forward = torch.tanh
    patched = copy.deepcopy(plain)
    report = hybrid.patch(patched)
    assert report.replaced == {"0": "layer_norm", "2": "rms_norm"} and list(report.left) == ["3", "4"]
    assert "Doubled computes something else" in str(report)
    x = torch.randn(3, 8, device=device)
    with hybrid.use("triton"):
        torch.testing.assert_close(patched(x), plain(x))
    with hybrid.use("ptx"), pytest.raises(hybrid.BackendNotSupported, match="layer_norm"):
        patched(x)


def test_a_data_parallel_replica_uses_its_own_weights():
    norm, x = nn.RMSNorm(8), torch.randn(3, 8)
    hybrid.patch(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    torch.testing.assert_close(replica(x), 2 * norm(x))


def test_patch_names_bad_arguments():
    with pytest.raises(TypeError, match="Module, not str"):
        hybrid.patch("llama")
    with pytest.raises(TypeError, match="fused_loss"):
        hybrid.patch(nn.RMSNorm(8), "no")


def test_patching_torch_norms_imports_neither_transformers_nor_dynamo():
    program = (
        "import sys, torch, hybrid; norm = torch.nn.RMSNorm(4); hybrid.patch(norm); norm(torch.ones(4));"
        "assert not {'transformers', 'torch._dynamo'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2]).returncode == 0
