"""Torch's private parts, missing or changed."""

import json
import os
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from hybrid.cli import main
from hybrid.core import fast_call
from hybrid.runtime import private, probes

pytestmark = pytest.mark.usefixtures("unprobed")
# Without the finder, that feature alone raises: see test_checkpoints.py.
PARTS = [
    pytest.param(name, marks=[pytest.mark.gpu] * part.needs_gpu)
    for name, part in probes.parts.items()
    if name != "checkpoint_finder"
]


def remove(monkeypatch, *names):
    def missing():
        raise AttributeError("module 'torch._C' has no such attribute")

    for name in names:
        monkeypatch.setitem(probes.parts, name, probes.parts[name]._replace(find=missing))


def use_every_part(device):
    ran = []
    double = hybrid.define_op("double", lambda x: 2 * x, autocast=lambda x: (x.bfloat16(),))
    double.register("triton")(lambda x: ran.append(True) or x + x)
    x = torch.randn(2, 4, device=device, requires_grad=True)
    expected = torch.autograd.grad((2 * x).softmax(1).square().sum(), x)[0]
    with hybrid.use("triton"):
        losses = [ops.softmax(double(x), 1).square().sum() for _ in range(3)]
        losses += [
            checkpoint(lambda x: double(x).softmax(1).square().sum(), x, use_reentrant=reentrant)
            for reentrant in (False, True)
        ]
        with torch.autocast(device.type):
            assert double(x).dtype == torch.bfloat16
        written = ops.fill_(torch.empty(3, device=device), 2.0)
        assert "hybrid.double" in make_fx(lambda x: double(x))(x.detach()).code
    assert written._version == 1 and written.tolist() == [2, 2, 2]
    ran.clear()
    for loss in losses:
        x.grad = None
        loss.backward()
        torch.testing.assert_close(x.grad, expected)
    assert len(ran) == 2  # the recomputations
    torch.testing.assert_close(torch.vmap(double)(x), 2 * x)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(double(forward_ad.make_dual(written, written))).tangent.tolist() == [4, 4, 4]


def our_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(each.message) for each in caught if "plain, slower path" in str(each.message)]


def test_every_probe_passes_on_this_torch(device):
    assert our_warnings(use_every_part, device) == []
    assert private.resolve_all() == {} and fast_call.is_available()


def test_probes_are_not_misled_by_what_surrounds_the_first_call():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), torch.autograd.graph.save_on_cpu():
        assert private.resolve_all() == {}


@pytest.mark.parametrize("name", PARTS)
def test_a_missing_part_gives_one_warning_and_the_same_results(name, device, monkeypatch):
    remove(monkeypatch, name)
    found = our_warnings(lambda: (use_every_part(device), getattr(private, name)))
    assert len(found) == 1 and name in found[0]
    assert list(probes.failures) == [name] and getattr(private, name) is probes.parts[name].plain


def test_all_may_be_missing_at_once(device, monkeypatch):
    remove(monkeypatch, *(probes.parts.keys() - {"checkpoint_finder"}))
    assert len(our_warnings(use_every_part, device)) == 1


class AcceptsAll:
    def __init__(self, *tensors, **options):
        self.check = lambda *tensors: True


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "changed"),
    [
        ("under_dispatch_mode", torch._C, "_len_torch_dispatch_stack", lambda: 0),
        ("under_transform", torch._C, "_are_functorch_transforms_active", lambda: False),
        ("has_memory", torch._C, "_has_storage", lambda tensor: False),
        ("is_lazy_zero", torch.Tensor, "_is_zerotensor", lambda tensor: False),
        ("autocast_is_on", torch._C, "_is_any_autocast_enabled", lambda: False),
        ("rms_norm_autocasts", torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda *args: False),
        ("jit_is_tracing", torch._C, "_is_tracing", lambda: None),
        ("forward_mode", forward_ad, "dual_level", torch.no_grad),
        ("environment", os.environ, "encodekey", lambda key: key),
        ("tensor_guard", torch._C._dynamo.guards, "TensorGuards", AcceptsAll),
        ("increment_versions", torch._C, "_increment_version", lambda tensors: None),
        ("version_of", torch.Tensor, "_version", 0),
        ("softmax_gradient", torch, "_softmax_backward_data", lambda grad, *rest: grad),
        ("current_backward", torch._C, "_current_graph_task_id", lambda: 0),
        ("may_be_in_checkpoint", torch._C, "_is_fwd_grad_enabled", lambda: True),
        ("packing_hooks", torch._C._autograd, "_top_saved_tensors_default_hooks", lambda ignore: None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_that_behaves_differently_fails_its_probe(name, owner, attribute, changed, monkeypatch):
    with pytest.warns(UserWarning, match=name), monkeypatch.context() as patch:
        patch.setattr(owner, attribute, changed)
        found = getattr(private, name)
    assert found is probes.parts[name].plain and "it no longer" in probes.failures[name]


@pytest.mark.filterwarnings("ignore:hybrid takes a plain")
@pytest.mark.parametrize(
    ("missing", "variable", "path"),
    [
        ([], "0", "fast"),
        ([], "1", "plain, as HYBRID_PLAIN asks"),
        (["tensor_guard"], "0", "plain"),
        (["direct_apply"], "0", "fast, with plain parts"),
    ],
)
def test_info_says_which_path_is_on(missing, variable, path, monkeypatch, capsys):
    def info(*flags):
        with pytest.raises(SystemExit):
            main(["info", *flags])
        return capsys.readouterr().out

    remove(monkeypatch, *missing)
    monkeypatch.setenv(probes.VARIABLE, variable)
    facts = json.loads(info("--json"))
    assert facts["call_path"] == path and list(facts["plain_parts"]) == missing
    assert all("no such attribute" in why for why in facts["plain_parts"].values())
    assert f"call path {path}" in " ".join(info().split())
