"""`patch_trainer` on transformers' Trainer: the optimizer, the clipping, checkpoints, and what it must leave."""

import gc
import weakref

import pytest
import torch

import hybrid
from tests.models.tiny import build, transformers
from tests.trainers.runs import SETTINGS, assert_all_ours, assert_follows_stock, outcome, samples, tokenizer

pytestmark = pytest.mark.usefixtures("replays")
Trainer = transformers.Trainer


@pytest.fixture
def make(device, tmp_path):
    def make(kind=Trainer, model=None, settings=(), side="right", **given):
        torch.manual_seed(0)
        model = build(device, num_hidden_layers=1) if model is None and "model_init" not in given else model
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS | dict(settings))
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(padding_side=side), mlm=False)
        return kind(model, arguments, collator, samples(), samples(), **given)

    return make


@pytest.mark.parametrize("limit", [0.1, 0.0])
def test_it_follows_the_stock_trainer_without_its_pass_over_the_gradients(make, limit):
    def metrics(prediction):  # of every position, padding too
        return {"mean_logit": prediction.predictions[prediction.predictions != -100].mean()}

    settings = {"max_grad_norm": limit, "lr_scheduler_type": "cosine", "warmup_steps": 1}
    trainer, report, calls = assert_follows_stock(lambda: make(settings=settings, side="left", compute_metrics=metrics))
    assert_all_ours(trainer, report, calls)
    assert calls["linear_cross_entropy"] and not report.left and not report.notes
    trainer.accelerator.clip_grad_norm_ = None
    trainer.train()


@pytest.mark.parametrize(("saver", "resumer"), [(True, True), (False, True), (True, False)])
def test_checkpoints_pass_between_stock_and_patched_trainers(make, tmp_path, saver, resumer):
    def run(patched, **options):
        trainer = make(settings={"save_strategy": "steps", "save_steps": 2})
        if patched:
            hybrid.patch_trainer(trainer)
        with hybrid.record() as calls:
            logs, weights = outcome(trainer, **options)
        assert bool(calls["adamw_"]) == patched
        return logs[:-1], weights  # the last entry sums up this call alone

    whole = run(saver)
    torch.testing.assert_close(run(resumer, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize("first", ["patched", "stock"])
def test_small_steps_move_bfloat16_weights_also_after_resuming(make, device, tmp_path, first):
    def run(patched, resume=None, **options):
        settings = {"learning_rate": 2e-5, "adam_epsilon": 1e-8, "save_strategy": "steps", "save_steps": 2}
        torch.manual_seed(0)
        trainer = make(model=build(device, num_hidden_layers=1).bfloat16(), settings=settings | {"eval_strategy": "no"})
        if patched:
            hybrid.patch_trainer(trainer, **options)
        return outcome(trainer, resume_from_checkpoint=resume)[1]

    whole = run(first == "patched")
    resumed = run(True, str(tmp_path / "checkpoint-2"))
    if first == "patched":
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        whole = run(True, rounding="nearest")
    large = whole["lm_head.weight"].abs() > 2**-5  # no step reaches half of their last place
    assert (resumed["lm_head.weight"] != whole["lm_head.weight"])[large].any()


def test_master_weights_reach_the_optimizer(make, device):
    trainer = make(model=build(device, num_hidden_layers=1).bfloat16(), settings={"max_steps": 1})
    hybrid.patch_trainer(trainer, master_weights=True)
    trainer.train()
    assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {torch.float32}


def test_a_subclass_keeps_its_groups_and_its_logits(make):
    class Own(Trainer):
        def create_optimizer(self, model=None):
            first, *others = self.model.parameters()
            self.optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.1}, {"params": others}], eps=0.01)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            out = model(**inputs)
            loss = out.loss + out.logits.square().mean()
            return (loss, out) if return_outputs else loss

    trainer, report, calls = assert_follows_stock(lambda: make(Own))
    assert_all_ours(trainer, report, calls)
    assert isinstance(trainer, Own) and "may read the logits" in report.left["model"]


@pytest.mark.parametrize("way", ["named", "class", "given"])
def test_another_optimizer_stays(make, device, way):
    def other():
        model = build(device, num_hidden_layers=1)
        given = {
            "named": {"settings": {"optim": "sgd"}},
            "class": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})},
            "given": {"optimizers": (torch.optim.AdamW(model.parameters(), eps=0.01), None)},
        }
        return make(model=model, **given[way])

    assert "optimizer" in hybrid.patch_trainer(other()).left
    _, report, calls = assert_follows_stock(other)
    assert "optimizer" in report.left and calls["flat_attention_backward"] and not calls["adamw_"]


def test_our_own_optimizer_keeps_its_limit_and_logs_each_steps_norm(make, device):
    expected = outcome(make(settings={"weight_decay": 0.0}))
    torch.manual_seed(0)
    model = build(device, num_hidden_layers=1)
    optimizer = hybrid.optim.AdamW(model.parameters(), 0.01, (0.8, 0.999), 0.01, weight_decay=0.0, max_grad_norm=0.1)
    trainer = make(model=model, settings={"max_grad_norm": 0.0}, optimizers=(optimizer, None))
    hybrid.patch_trainer(trainer)
    trainer.accelerator.clip_grad_norm_ = None
    torch.testing.assert_close(outcome(trainer), expected)
    assert optimizer.max_grad_norm == 0.1


def test_the_trainer_clips_where_a_callback_may_see_the_gradients(make):
    class Doubling(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for each in model.parameters():
                each.grad *= 2

    _, report, calls = assert_follows_stock(lambda: make(callbacks=[Doubling()]))
    assert calls["adamw_"] and not calls["global_norm"] and "Doubling may read" in str(report)


def test_the_trainer_clips_where_the_optimizer_lacks_some_gradients(make):
    class Partial(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.AdamW(self.model.model.layers.parameters(), eps=0.01)

    _, report, calls = assert_follows_stock(lambda: make(Partial))
    assert calls["adamw_"] and not calls["global_norm"] and "other parameters" in str(report)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_overflows_under_a_scaler_leave_the_same_schedule(make, device, optim):
    def scaled():
        trainer = make(settings={"optim": optim, "max_grad_norm": 0.0, "logging_nan_inf_filter": False})
        trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=1.0)
        factors = iter([torch.inf])
        trainer.model.model.norm.weight.register_hook(lambda grad: grad * next(factors, 1))
        return trainer

    expected = outcome(scaled())
    hybrid.patch_trainer(trainer := scaled())
    with hybrid.record() as calls:
        torch.testing.assert_close(outcome(trainer), expected, equal_nan=True)
    assert bool(calls["adamw_"]) == optim.endswith("fused") and not expected[0][0]["grad_norm"].isfinite()


def test_a_step_calls_train_only_if_a_module_has_left_that_mode(make):
    class Meddling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.model.norm.eval()

    trainer, switches, modes = make(settings={"eval_strategy": "no"}, callbacks=[Meddling()]), [], []
    trainer.model.lm_head.train = lambda mode: switches.append(mode)
    trainer.model.model.norm.register_forward_pre_hook(lambda norm, _: modes.append(norm.training))
    hybrid.patch_trainer(trainer)
    trainer.train()
    assert modes == [True] * 6 and switches == [True] * 2 and "train" not in vars(trainer.model)


def test_each_model_of_model_init_is_patched(make, device):
    assert_all_ours(*assert_follows_stock(lambda: make(model_init=lambda: build(device, num_hidden_layers=1))))


def test_patching_again_takes_the_last_options(make):
    def patched_before():
        trainers.append(make())
        if len(trainers) == 2:
            hybrid.patch_trainer(trainers[1])
        return trainers[-1]

    trainers = []
    _, _, calls = assert_follows_stock(patched_before, graphs=False, fused_loss=False)
    assert calls["global_norm"] == 3 and not calls["flat_stack_graph"] and not calls["linear_cross_entropy"]


def test_deleting_the_trainer_needs_no_collection(make):
    hybrid.patch_trainer(trainer := make())
    reference = weakref.ref(trainer)
    gc.disable()
    try:
        del trainer
        assert reference() is None
    finally:
        gc.enable()


def test_bad_arguments_change_nothing(make):
    trainer = make()
    with pytest.raises(TypeError, match="takes a Trainer of transformers or TRL, not LlamaForCausalLM"):
        hybrid.patch_trainer(trainer.model)
    for name, value in {"graphs": "yes", "fused_loss": 1, "unpad": 0, "rounding": "up"}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            hybrid.patch_trainer(trainer, **{name: value})
    trainer.args.use_liger_kernel = True
    with pytest.raises(ValueError, match="use_liger_kernel"):
        hybrid.patch_trainer(trainer)
    assert type(trainer) is Trainer and "forward" not in vars(trainer.model)
