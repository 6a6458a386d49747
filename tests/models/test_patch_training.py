"""A patched model computes what the unpatched one does."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hybrid
from tests.models.tiny import FAMILIES, assert_same_step, batch, count_op_calls, gradients, pair, transformers


@pytest.mark.parametrize("family", FAMILIES)
def test_step_runs_every_fused_op(device, family, monkeypatch):
    plain, patched = pair(device, family)
    calls = count_op_calls(monkeypatch)
    _, got = assert_same_step(plain, patched)
    assert got.logits is None
    norms = 7 if family == "Qwen3" else 3
    assert calls == {"rms_norm": norms, "add_rms_norm": 2, "rope": 2, "swiglu": 4, "linear_cross_entropy": 1}


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_step_on_triton(device, family):
    with hybrid.use("triton"):
        assert_same_step(*pair(device, family, num_hidden_layers=1))


@pytest.mark.parametrize(("activation", "calls"), [("gelu", 4), ("gelu_pytorch_tanh", 4), ("relu", 0)])
def test_activations(device, activation, calls, monkeypatch):
    counted = count_op_calls(monkeypatch)
    assert_same_step(*pair(device, hidden_act=activation))
    assert counted.get("geglu", 0) == calls and "swiglu" not in counted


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
def test_gradient_checkpointing(device, reentrant):
    plain, patched = pair(device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(plain, patched)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize(
    ("weights", "autocast"), [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_bfloat16_is_as_accurate_as_unpatched(device, family, weights, autocast):
    plain, patched = (model.to(weights) for model in pair(device, family))

    def step(model, autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            out = model(**batch(device), output_hidden_states=True)
        out.loss.backward()
        return out, torch.cat([grad.flatten().float() for grad in gradients(model).values()])

    exact_out, exact = step(copy.deepcopy(plain).float(), False)
    (expected, theirs), (got, ours) = step(plain, autocast), step(patched, autocast)
    assert got.loss.dtype == torch.float32 and got.hidden_states[-1].dtype == expected.hidden_states[-1].dtype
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


def test_second_derivatives(device):
    results = []
    for model in pair(device, num_hidden_layers=1):
        with sdpa_kernel(SDPBackend.MATH):
            out = model(batch(device)["input_ids"]).logits.square().mean()
        first = torch.autograd.grad(out, list(model.parameters()), create_graph=True)
        sum(grad.square().mean() for grad in first).backward()
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    results = [result / results[0].abs().max() for result in results]  # or the absolute tolerance would hide errors
    torch.testing.assert_close(*results)


def test_the_glu_product_is_not_kept(device, monkeypatch):
    products, swiglu = [], hybrid.ops.swiglu

    def watched(gate, up):
        product = swiglu(gate, up)
        products.append(torch.multiprocessing.reductions.StorageWeakRef(product.untyped_storage()))
        return product

    monkeypatch.setattr(hybrid.ops, "swiglu", watched)
    loss = pair(device)[1](**batch(device)).loss
    assert loss.requires_grad and [product.expired() for product in products] == [True, True]


def test_gradient_accumulation_under_trainer(device, tmp_path):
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
    plain, patched = pair(device)
    trainers = [transformers.Trainer(model, arguments, train_dataset=data) for model in (plain, patched)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(patched.state_dict(), plain.state_dict())
    assert trainers[1].predict(data).predictions.shape[:2] == (8, 9)
