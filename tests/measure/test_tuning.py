"""Kernels here are variants of the torch backend, which serve CPU tensors. Their times are made up."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hybrid
from bench import dispatch as dispatch_bench
from hybrid import ops
from hybrid.cli import main
from hybrid.core import dispatch, tuning_file, tuning_keys
from hybrid.core.op import ops_by_name
from hybrid.core.samples import Make
from hybrid.htm.ops import htm_fused_step
from hybrid.measure import benchmark, timing, tuning_sweep

VERSION_1 = Path(__file__).with_name("tuning_v1.json")
real_timer = timing.call_ms


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path / "cache" / "tuning.json"))
    (tmp_path / "cache").mkdir()
    before = set(ops_by_name)
    yield tmp_path / "cache" / "tuning.json"
    for name in set(ops_by_name) - before:
        hybrid.registry.forget("user", ops_by_name.pop(name).name)
    hybrid.registry.forget_plans()


@pytest.fixture(autouse=True)
def times(monkeypatch):
    """Milliseconds by label."""
    ms = {"torch:first": 3.0, "torch:second": 1.0, "torch": 2.0}

    def timer(function, device, reset=None):
        return ms.get(hybrid.core.choice.current().rpartition("=")[2], 1.0)

    monkeypatch.setattr(timing, "call_ms", timer)
    return ms


@pytest.fixture
def calls():
    return []


def define_twice(calls, second=lambda x: x + x, **options):
    op = hybrid.define_op("twice", lambda x, dim=-1: 2 * x, bench=lambda make, size: (make(size // 4),), **options)
    op.register("torch", "first")(lambda x, dim: calls.append("first") or x + x)
    op.register("torch", "second", lambda x, dim: len(x) != 9 or "nine rows", rank=1)(
        lambda x, dim: calls.append("second") or second(x)
    )
    return op


@pytest.fixture
def twice(calls):
    return define_twice(calls)


@pytest.fixture
def x():
    return torch.randn(8, 8)


@pytest.fixture
def served(calls):
    def run(op, *args):
        calls.clear()
        op(*args)
        return calls[0] if calls else "torch"

    return run


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["tune", *arguments])
        return ending.value.code, *capsys.readouterr()

    return run


def test_the_winner_serves_at_once_and_yields_to_use_and_the_environment(twice, x, served, file, monkeypatch):
    assert served(twice, x) == "first" and not file.exists()
    with hybrid.use("torch:first"):
        assert hybrid.tune(twice, x).winner == "torch:second" and served(twice, x) == "first"
    assert served(twice, x) == "second"
    explanation = hybrid.explain(twice, x)
    assert explanation.reason == "chosen by tuning" and "torch:first 3 ms, torch:second 1 ms" in str(explanation)
    monkeypatch.setenv("HYBRID_BACKEND", "torch")
    assert served(twice, x) == "torch"


def test_a_repeated_call_decides_nothing(twice, x, served, monkeypatch):
    hybrid.tune(twice, x)
    twice(x)
    monkeypatch.setattr(dispatch, "select", None)
    assert served(twice, x) == "second"


@pytest.mark.parametrize(("ms", "winner"), [(0.5, "torch"), (0.98, "first")])
def test_the_reference_may_win_but_not_by_noise(twice, x, served, times, ms, winner):
    times.update({"torch": ms, "torch:first": 1.0})
    hybrid.tune(twice, x)
    assert served(twice, x) == winner


def test_a_choice_holds_for_its_size_class_gpu_and_versions(twice, x, served, monkeypatch):
    hybrid.tune(twice, x, dim=1)
    assert {served(twice, *args) for args in [(x, -1), (torch.ones(2, 2, 30), 2)]} == {"second"}
    others = [(x, 0), (x.t(),), (x.double(),), (torch.ones(16, 8),), (x.view(2, 32),)]
    assert {served(twice, *args) for args in others} == {"first"}
    for name in ("gpu_name", "versions"):
        with monkeypatch.context() as patch:
            patch.setattr(tuning_keys, name, lambda *args: "another")
            assert hybrid.explain(twice, x).variant == "first"


def test_tuning_overrules_suits_but_not_supports(twice, x, served, times):
    twice.register("torch", "third", lambda x, dim: len(x) != 9, suits=lambda x, dim: False)(lambda x, dim: x + x)
    times["torch:third"] = 0.1
    hybrid.tune(twice, x)
    assert hybrid.explain(twice, x).variant == "third" and served(twice, torch.ones(9, 8)) == "first"
    assert "torch:third, cannot" in hybrid.explain(twice, torch.ones(9, 8)).reason


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda x: 2.00001 * x, "its error is"),
        (lambda x: (x + x).index_fill(0, torch.tensor(3), torch.nan), "its error is inf"),
        (lambda x: 2 * x.double(), "dtype"),
        (lambda x: (x + x, x), "number"),
        (lambda x: x.zero_(), "its error is"),
        (lambda x: x.view(7), "raised RuntimeError"),
    ],
)
def test_a_faulty_kernel_never_wins_or_harms_the_input(calls, x, kernel, fault):
    before, result = x.clone(), hybrid.tune(define_twice(calls, kernel), x)
    assert result.winner == "torch" and fault in result.measurements["torch:second"].fault
    assert torch.equal(x, before) and fault in hybrid.explain("twice", x).rejected["torch:second"]


def test_a_faulty_kernel_does_not_stand_in_for_the_winner(twice, x, served):
    twice.register("torch", "first", replace=True)(lambda x, dim: 3 * x)
    assert hybrid.tune(twice, x).winner == "torch:second"
    assert hybrid.explain(twice, torch.ones(9, 8)).kernel.label == "torch"


def test_an_overflow_in_torch_excuses_no_other_error(calls):
    x = torch.tensor([60000.0, 1.0], dtype=torch.float16)
    assert hybrid.tune(define_twice(calls), x).winner == "torch:second"
    assert hybrid.tune(define_twice(calls, lambda x: 3 * x), x).winner == "torch"


def test_integers_must_match_in_every_bit(calls):
    assert hybrid.tune(define_twice(calls, lambda x: x + x + 1), torch.tensor([2**60])).winner == "torch"


def test_each_timed_call_starts_from_the_users_state(monkeypatch):
    seen, memory = [], torch.arange(9)
    step = hybrid.define_op("step", lambda state, same: state.add_(1), mutates=["state"])

    @step.register("torch", "kernel")
    def kernel(state, same):
        seen.append((state.tolist(), state is same, state.stride(), state.data_ptr() % 16))
        state.add_(1)

    monkeypatch.setattr(timing, "call_ms", real_timer)
    result = hybrid.tune(step, state := memory[1::3], state)
    assert len(seen) > 5 and all(call == ([1, 4, 7], True, (3,), 8) for call in seen)
    assert memory.tolist() == [*range(9)] and memory._version == 0
    assert all(row.ms > 0 and not row.fault for row in result.measurements.values())


def test_htm_kernels_pass_the_check_and_leave_the_model_alone(ptx_device, times):
    args = next(htm_fused_step.samples(Make(ptx_device)))
    state, times["ptx:staged"] = args[0].clone(), 0.5
    result = hybrid.tune(htm_fused_step, *args)
    assert result.winner == "ptx:staged" and not any(row.fault for row in result.measurements.values())
    assert torch.equal(args[0], state) and hybrid.explain(htm_fused_step, *args).variant == "staged"


@pytest.mark.parametrize("dim", [-1, (0, 1)])  # a plan for a call with a tuple is kept whatever requires a gradient
def test_training_has_a_winner_of_its_own(twice, x, served, times, dim):
    leaf = x.clone().requires_grad_()
    hybrid.tune(twice, x, dim)
    assert [served(twice, each, dim) for each in (x, leaf)] == ["second", "first"]
    times["torch"] = 0.1
    assert hybrid.tune(twice, leaf, dim).gradient and leaf.grad is None
    assert [served(twice, each, dim) for each in (x, leaf)] == ["second", "torch"]
    assert [hybrid.explain(twice, each, dim).variant for each in (x, leaf)] == ["second", None]
    with torch.no_grad():
        assert served(twice, leaf, dim) == "second"
    times["torch:first"] = 0.01
    hybrid.tune(twice, leaf, dim)
    assert torch.equal(torch.autograd.grad(twice(leaf, dim).sum(), leaf)[0], torch.full_like(x, 2))


def test_a_wrong_gradient_rules_a_kernel_out(calls, x):
    op = define_twice(calls, backward=lambda grad, result, x, dim: (3 * grad, None))
    assert hybrid.tune(op, x).winner == "torch:second" and hybrid.tune(op, x.requires_grad_()).winner == "torch"


def test_a_composite_is_measured_apart_from_the_use_block_around_it(twice, x, calls):
    outer = hybrid.define_op("outer", lambda x: 2 * x)
    outer.register("torch", "second", composite=True)(lambda x: twice(x))
    generator = torch.get_rng_state()
    with hybrid.use("ptx"):
        result = hybrid.tune(outer, x.requires_grad_())
    assert result.winner == "torch:second" and calls == ["first"] and torch.equal(torch.get_rng_state(), generator)


def test_a_redefined_op_keeps_its_choice_only_if_it_is_the_same(calls, x, served):
    def scaling(factor):
        return define_twice(calls, lambda x: factor * x)

    hybrid.tune(scaling(2), x)
    assert served(scaling(2), x) == "second"
    for define in (lambda: scaling(3), lambda: define_twice(calls, lambda x: x * x)):
        assert served(op := define(), x) == "first" and "has changed" in hybrid.explain(op, x).reason
    op = hybrid.define_op("twice", lambda x, dim=-1: 2 * x)
    op.register("torch", "first")(lambda x, dim: x + x)
    assert "torch:second, no longer exists" in hybrid.explain(op, x).reason


def test_the_fingerprint_follows_a_kernel_into_its_ptx(ptx_device):
    from examples.launch_ptx import SAXPY

    def fingerprint(text):
        kernel, op = hybrid.ptx.load(text)["saxpy"], hybrid.define_op("launching", lambda x: x)
        op.register("ptx")(lambda x: kernel.launch(1, 1, x))
        return tuning_keys.fingerprint(op)

    assert fingerprint(SAXPY) == fingerprint(SAXPY) != fingerprint(SAXPY.replace("fma.rn", "fma.rz"))


def test_without_a_kernel_that_can_serve_it_says_so(x, file, command):
    with pytest.warns(UserWarning, match="no kernel can serve the call"):
        assert hybrid.tune(ops.softmax, x, 1).backend == "torch"
    if not torch.cuda.is_available():
        code, _, error = command()
        assert code == 1 and "nothing to tune" in error and "no GPU" in error
    assert not file.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_still_read(twice, x, served, file, monkeypatch, encoding):
    file.write_text(VERSION_1.read_text(), encoding=encoding)
    monkeypatch.setattr(tuning_keys, "versions", lambda: "hybrid 0.1.0, torch 2.13.0, triton 3.7.1")
    monkeypatch.setattr(tuning_keys, "fingerprint", lambda op: "0123456789abcdef")
    assert served(twice, x) == "second"
    assert served(twice, torch.ones(64, 64, dtype=torch.bfloat16, requires_grad=True).t(), 0) == "torch"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace("3.0", "NaN"),
        lambda text: text.replace('"winner": "torch"', '"winner": "torch:first"'),
        lambda text: text.replace("false", "[]"),
    ],
)
def test_a_damaged_file_is_ignored_and_then_set_aside(twice, x, served, file, damage):
    file.write_text(text := damage(VERSION_1.read_text()))
    file.with_name("tuning.json.damaged-1").write_text("earlier")
    with pytest.warns(UserWarning, match="is damaged"):
        assert served(twice, x) == "first"
    with pytest.warns(UserWarning, match="kept as"):
        hybrid.tune(twice, x)
    assert [path.read_text() for path in sorted(file.parent.glob("*damaged*"))] == ["earlier", text]
    assert len(tuning_file.read(file)) == 1


def test_a_newer_file_is_never_changed(twice, x, served, file, command):
    file.write_text(text := '{"format": 2, "tables": {}}')
    with pytest.warns(UserWarning, match="has format 2"):
        assert served(twice, x) == "first"
    with pytest.warns(UserWarning, match="not saved.*has format 2"):
        hybrid.tune(twice, x)
    assert served(twice, x) == "second"
    for arguments in (["--clear"], ["--show"], ["twice"]):
        code, _, error = command(*arguments)
        assert code == 1 and "has format 2" in error
    assert file.read_text() == text


def test_a_failed_write_loses_nothing(twice, x, served, file, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    file.write_text(VERSION_1.read_text())
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):
        patch.setattr("os.fsync", full)
        hybrid.tune(twice, x, 0)
    assert file.read_text() == VERSION_1.read_text() and served(twice, x, 0) == "second"
    hybrid.tune(twice, x.double())
    assert len(tuning_file.read(file)) == 4 and not list(file.parent.glob(".hybrid-*"))


def test_where_the_file_is(twice, x, file, tmp_path, monkeypatch):
    file.symlink_to(tmp_path / "target.json")
    hybrid.tune(twice, x)
    assert file.is_symlink() and tuning_file.read(tmp_path / "target.json")
    monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path))
    with pytest.warns(UserWarning, match="not a regular file"):
        hybrid.tune(twice, x)
    monkeypatch.setenv("HYBRID_TUNING_FILE", "off")
    assert hybrid.explain(twice, x).variant == "first"
    monkeypatch.delenv("HYBRID_TUNING_FILE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for cache, folder in ((str(tmp_path / "xdg"), "xdg"), ("", ".cache")):
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        assert tuning_file.location() == tmp_path / folder / "hybrid" / "tuning.json"


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_processes_that_write_together_lose_nothing_and_are_seen_later(file):
    """In a new process, which also shows that an import opens no file and that fingerprints last."""
    program = """
import multiprocessing, sys
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import torch, hybrid
from hybrid.core import tuning_file, tuning_keys
assert not any("tuning.json" in name for name in opened) and "filelock" not in sys.modules
exec(sys.argv[1])
assert hybrid.explain(op, torch.ones(4)).reason == "chosen by tuning"

def write(writer):
    start.wait(30)
    for number in range(10):
        key = tuning_file.Key("gpu", "versions", "op", "float32", f"{writer} {number}", False)
        assert tuning_file.remember(key, tuning_file.Tuned("torch", {"torch": 1.0}, {}, "")) is None
        assert key in tuning_file.read(tuning_file.location())

context = multiprocessing.get_context("fork")
start = context.Barrier(4)
writers = [context.Process(target=write, args=(writer,)) for writer in range(4)]
for step in ("start", "join"):
    for writer in writers:
        getattr(writer, step)()
assert not any(writer.exitcode for writer in writers)
"""
    definition = """
op = hybrid.define_op("lasting", lambda x: x if x.device.type in {"cpu", "cuda", "meta"} else None)
op.register("torch", "second")(lambda x: x.clone())
"""
    exec(definition, {"hybrid": hybrid, "__name__": "script"})
    hybrid.tune("lasting", torch.ones(4))
    done = subprocess.run(
        [sys.executable, "-c", program, definition], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(tuning_file.read(file)) == 41


def test_the_command_tunes_shows_and_clears(calls, ptx_device, command, times):
    define_twice(calls, backward=lambda grad, result, x, dim: (2 * grad, None))
    times["torch"] = 0.5
    code, out, _ = command(
        "twice", "weights_fill_leaf", "--dtype", "float32", "--mib", "0.001", "--mib", "0.004", "--json"
    )
    rows = [(row["op"], row["pass"], row["winner"], row["speed_up"]) for row in json.loads(out)["choices"]]
    both = [("twice", "forward", "torch", 6), ("twice", "forward+backward", "torch", 6)]
    assert code == 0 and rows == 2 * both + 2 * [("weights_fill_leaf", "forward", "torch", 2)]
    assert command("--show", "weights_fill_leaf")[1].count("torch 0.5, ptx 1") == 2
    assert json.loads(command("--clear", "twice", "--json")[1])["removed"] == 4
    assert {row["op"] for row in json.loads(command("--show", "--json")[1])["choices"]} == {"weights_fill_leaf"}
    assert "Removed 2" in command("--clear")[1] and "Nothing" in command("--show")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["softmx"], "unknown op"),
        (["--clear", "softmx"], "unknown op"),
        (["adamw_"], "no benchmark input"),
        (["--dtype", "int3"], "unknown dtype"),
        (["--mib", "nan"], "size"),
        (["--clear", "--dtype", "float32"], "only ops"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, cause):
    code, _, error = command(*arguments)
    assert code == 1 and cause in error and error.count("\n") == 1


def test_the_benchmark_scores_the_untuned_choice(twice, times, monkeypatch):
    close = hybrid.define_op("close", lambda x: 2 * x, bench=twice.bench)
    close.register("torch", "close")(lambda x: x + x)
    times["torch:close"] = 2.1
    monkeypatch.setattr(benchmark, "benchmarked_ops", lambda names: [twice, close])
    monkeypatch.setattr(tuning_sweep, "ELEMENTS", (64, 256))
    hybrid.tune(twice, torch.ones(64, device=benchmark.default_device()))
    shares, lost = dispatch_bench.run()
    assert shares.note == "4 of 8 cases, 50.0%. The target of 95% is missed."
    assert [(row["chosen"], row["best"], row["over the best"]) for row in lost.rows] == 4 * [
        ("torch:first", "torch:second", 3)
    ]
