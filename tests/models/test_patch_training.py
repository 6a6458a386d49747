"""A patched model computes what the unpatched one does."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hybrid
from tests.models.tiny import FAMILIES, assert_same_step, batch, gradients, pair, transformers


@pytest.mark.parametrize("family", FAMILIES)
def test_single_modules_run_every_fused_op(device, family):
    plain, patched = pair(device, family)
    with hybrid.record() as calls:
        _, got = assert_same_step(plain, patched, use_cache=True)
    assert got.logits is None and not calls["flat_attention"]
    norms, glu = {"Qwen3": 7, "Gemma3": 11}.get(family, 3), "geglu" if family == "Gemma3" else "swiglu"
    expected = {"rms_norm": norms, "add_rms_norm": 2, "rope": 2, glu: 4, "linear_cross_entropy": 1}
    assert {name: calls[name] for name in expected} == expected


@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
def test_single_modules_on_triton(device, family):
    with hybrid.use("triton"):
        assert_same_step(*pair(device, family, num_hidden_layers=1), use_cache=True)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_new", "relu"])
def test_activations(device, activation, use_cache):
    with hybrid.record() as calls:
        assert_same_step(*pair(device, hidden_act=activation), use_cache=use_cache)
    assert bool(calls["geglu"]) == (activation != "relu") and not calls["swiglu"]


def test_loss_options(device):
    plain, patched = pair(device)
    ids = batch(device)["input_ids"]
    for options in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": ids.flip(1)},
        {"labels": ids, "ignore_index": int(ids[0, 4])},
        {"attention_mask": (torch.arange(9, device=device) < 7).expand(2, 9).long()},
        {"position_ids": (torch.arange(9, device=device) % 5).expand(2, 9), "use_cache": False},
    ):
        assert assert_same_step(plain, patched, **options)[1].logits is None
    positional = patched(ids, None, None, None, None, ids)
    assert positional.logits is None
    torch.testing.assert_close(positional.loss, plain(ids, labels=ids).loss)
    with pytest.raises(ValueError, match="labels of shape"):
        patched(ids, labels=ids[:, :5])
    with pytest.raises(TypeError, match="multiple values"):
        patched(ids, input_ids=ids, labels=ids)


def test_calls_that_need_logits_get_them(device):
    plain, patched = pair(device)
    inputs = batch(device)
    for options in ({"return_dict": False}, {"logits_to_keep": 3, "labels": inputs["labels"][:, -3:]}):
        expected, got = assert_same_step(plain, patched, **options)
        torch.testing.assert_close(got[1], expected[1])
    torch.testing.assert_close(patched(inputs["input_ids"]).logits, plain(inputs["input_ids"]).logits)
    torch.testing.assert_close(patched.eval()(**inputs)[:2], plain.eval()(**inputs)[:2])


def test_hidden_states_and_attentions(device):
    models = pair(device, attn_implementation="eager")
    expected, got = assert_same_step(*models, output_hidden_states=True, output_attentions=True)
    assert len(got.hidden_states) == 3 and len(got.attentions) == 2
    torch.testing.assert_close((got.hidden_states, got.attentions), (expected.hidden_states, expected.attentions))


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_with_a_cache(device, family):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, got = (model.eval().generate(batch(device)["input_ids"], **options) for model in pair(device, family))
    torch.testing.assert_close((got.sequences, got.logits), (expected.sequences, expected.logits))


@pytest.mark.parametrize("reentrant", [False, True])
def test_single_modules_stay_fused_under_checkpointing(device, reentrant):
    plain, patched = pair(device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with hybrid.record() as calls:
        assert_same_step(plain, patched, output_hidden_states=True)
    assert calls["add_rms_norm"] == 4


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3"])
@pytest.mark.parametrize(
    ("weights", "autocast"), [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_bfloat16_is_as_accurate_as_unpatched(device, family, weights, autocast, flat):
    plain, patched = (model.to(weights) for model in pair(device, family))

    def step(model, autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            out = model(**batch(device), use_cache=not flat)
            out.dtype = model.model(batch(device)["input_ids"], use_cache=not flat)[0].dtype
        out.loss.backward()
        return out, torch.cat([grad.flatten().float() for grad in gradients(model).values()])

    exact_out, exact = step(copy.deepcopy(plain).float(), False)
    (expected, theirs), (got, ours) = step(plain, autocast), step(patched, autocast)
    assert got.loss.dtype == torch.float32 and got.dtype == expected.dtype
    assert abs(got.loss / exact_out.loss - 1) <= torch.finfo(torch.bfloat16).eps / 2
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_compiles_to_one_graph_with_our_rope(device, family):
    plain, patched = pair(device, family, num_hidden_layers=1)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    torch.compile(plain, fullgraph=True, backend=backend)(**batch(device))
    with hybrid.use("triton"):
        _, got = assert_same_step(plain, patched, torch.compile(patched, fullgraph=True, backend=backend))
    assert got.logits is None and len(graphs) == 2
    assert all(name in graphs[1] and name not in graphs[0] for name in (".rope", "add_rms_norm", "swiglu"))


@pytest.mark.parametrize(("family", "flat"), [("Llama", False), ("Llama", True), ("Gemma3", True)])
def test_second_derivatives(device, family, flat):
    results = []
    for model in pair(device, family):
        with sdpa_kernel(SDPBackend.MATH):
            out = model(batch(device)["input_ids"], use_cache=not flat).logits.square().mean()
        first = torch.autograd.grad(out, list(model.parameters()), create_graph=True)
        sum(grad.square().mean() for grad in first).backward()
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    results = [result / results[0].abs().max() for result in results]  # or the absolute tolerance would hide errors
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("flat", [False, True])
def test_the_glu_product_is_not_kept(device, monkeypatch, flat):
    products, swiglu = [], hybrid.ops.swiglu

    def watched(gate, up):
        product = swiglu(gate, up)
        products.append(torch.multiprocessing.reductions.StorageWeakRef(product.untyped_storage()))
        return product

    monkeypatch.setattr("hybrid.ops.glus.joined.swiglu", watched)
    loss = pair(device)[1](**batch(device), use_cache=not flat).loss
    assert loss.requires_grad and [product.expired() for product in products] == [True, True]


@pytest.mark.parametrize("graphs", [False, True])
def test_gradient_accumulation_under_trainer(device, tmp_path, graphs):
    pytest.importorskip("accelerate", reason="Trainer needs accelerate")
    rows = torch.randint(60, (8, 9))
    data = [
        {"input_ids": row, "labels": row.where(torch.arange(9) >= n, -100), "unused": 0} for n, row in enumerate(rows)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    plain, patched = pair(device, graphs=graphs)
    trainers = [transformers.Trainer(model, arguments, train_dataset=data) for model in (plain, patched)]
    with hybrid.record() as calls:
        for trainer in trainers:
            trainer.train()
    assert calls["flat_attention_backward"] == 8
    assert bool(calls["flat_stack_graph"]) == (graphs and device.type == "cuda")
    torch.testing.assert_close(patched.state_dict(), plain.state_dict())
    assert trainers[1].predict(data).predictions.shape[:2] == (8, 9)
