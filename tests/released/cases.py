"""What the release saved, and how each thing is used once loaded. `write_files.py` and the tests run the same uses.

Inputs come from formulas, since torch's random numbers may change between its releases.
"""

import functools
import math
import operator
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import hybrid
from hybrid import circuits, emit, htm, ops, ptx, series, weights
from hybrid.cli import main

FILES = Path(__file__).with_name("files")
SMALL_HTM = {
    "columns": 32,
    "active_columns": 4,
    "cells_per_column": 4,
    "matching_threshold": 2,
    "activation_threshold": 3,
    "new_synapses": 4,
    "synapses_per_segment": 8,
    "max_segments": 128,
}
INPUT_BITS = 40


class Case(NamedTuple):
    make: Callable[[], Any]
    use: Callable[[Any], Any]


def plain(value):
    """As JSON holds it."""
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "values": plain(value.tolist())}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def wave(*shape, phase=0.0):
    return (torch.arange(math.prod(shape), dtype=torch.float64) * 1.7 + phase).sin().float().view(shape)


def with_waves(module):
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(wave(*parameter.shape, phase=index))
    return module


def reading(*names):
    return lambda thing: {name: getattr(thing, name) for name in names}


def output_and_gradients(module, *others):
    x = wave(3, 4).requires_grad_()
    output = module(x, *others)
    inputs = [x, *(module.parameters() if isinstance(module, torch.nn.Module) else ())]
    return output, torch.autograd.grad(output, inputs, wave(*output.shape, phase=1))


def torch_norms():
    layers = torch.nn.LayerNorm(4, eps=0.1), torch.nn.Linear(4, 4), torch.nn.RMSNorm(4, eps=0.2)
    return with_waves(torch.nn.Sequential(*layers))


def patched(model):
    hybrid.patch(model)
    return model


def new_optimizer(parameters=None):
    matrix, bias = parameters or (torch.nn.Parameter(wave(3, 4)), torch.nn.Parameter(wave(4)))
    groups = [{"params": [matrix]}, {"params": [bias], "weight_decay": 0.0}]
    return hybrid.optim.AdamW(groups, max_grad_norm=0.5)


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def take_steps(optimizer, phases=(7, 8)):
    for phase in phases:
        for parameter in parameters_of(optimizer):
            parameter.grad = wave(*parameter.shape, phase=phase)
        optimizer.step()
    return parameters_of(optimizer), optimizer.grad_norm


def stepped_optimizer():
    optimizer = new_optimizer()
    optimizer.param_groups[0].update(lr=0.1, betas=(0.8, 0.9), amsgrad=True)
    optimizer.param_groups[1].update(lr=0.05)
    take_steps(optimizer, (1, 2, 3))
    return optimizer


def resume_optimizer(saved):
    optimizer = new_optimizer([torch.nn.Parameter(each) for each in saved["parameters"]])
    optimizer.load_state_dict(saved["optimizer"])
    return take_steps(optimizer)


def optimizer_state_dict():
    optimizer = stepped_optimizer()
    return {"parameters": [each.detach() for each in parameters_of(optimizer)], "optimizer": optimizer.state_dict()}


def config():
    return htm.Config(input_bits=INPUT_BITS, boost_strength=1.0, punishment=0.02, **SMALL_HTM)


def bits(steps=8):
    """Two streams, each a cycle of five patterns."""
    return wave(2, 5, INPUT_BITS).mul(9).sin().gt(0.6).repeat(1, steps // 5 + 1, 1)[:, :steps]


def columns(steps=8):
    return ((torch.arange(steps) % 5)[:, None] * 5 + torch.arange(4)).int().repeat(2, 1, 1)


def trained(kind, inputs=bits, **options):
    model = kind(config(), 2, [3, 4], "cpu", **options)
    model(inputs(40))
    return model


def run_htm(model, inputs=bits):
    output = model(inputs(), cells=True)
    return output.anomaly, output.active_columns, output.winner_cells.nonzero(), model.seeds, model.evictions


def load_into_new_htm(state_dict):
    model = htm.HTM(config(), streams=2, device="cpu")
    model.load_state_dict(state_dict)
    return run_htm(model)


def preset():
    return htm.presets.Preset(
        (htm.presets.Member(20, smoothing=2),), window=4, config=htm.Config(input_bits=454, **SMALL_HTM)
    )


def readings(start, stop):
    """Values and times, with a gap and a spike in the rows after 130."""
    rows = np.arange(start, stop)
    values = np.where(rows == 140, 40.0, np.where(rows == 135, np.nan, rows % 12))
    return values, np.datetime64("2024-01-01T00:00") + rows * np.timedelta64(2, "h")


def new_detector(chosen):
    return htm.AnomalyDetector(["load"], preset=chosen, probation=20, seed=5, device="cpu")


def detections(detector, start=130, stop=150):
    values, times = readings(start, stop)
    return detector.update([values], times)


def trained_detector():
    detector = new_detector(preset())
    detector.notes["site"] = "north"
    detections(detector, 0, 130)
    return detector


read_detections = reading("score", "raw", "missing", "htm_score")


def run_detector(detector):
    before = reading("names", "rows_seen", "notes", "seed")(detector)
    found = read_detections(detections(detector))
    detector.add(["later"])
    return plain(before), found, read_detections(detector.update([[1.0, 2.0], [3.0, 4.0]]))


def write_readings(path, rows):
    lines = [f"{time},{value}\n" for value, time in zip(*readings(0, rows), strict=True)]
    path.write_bytes("".join(["time,load\n", *lines]).encode())


def encoding(*inputs):
    return lambda encoder: (encoder.size, encoder(*inputs).nonzero())


def formula():
    a, b, c, d = map(circuits.variable, (1, 2, 3, 4))
    return (~(c ^ (a | b))) & (d | ~a | False)


def table():
    return weights.build(4, leaf_vars=[1, 2, 4], leaf_probs=[0.2, 0.5, 0.7], evidence=[3])


def ask(circuit):
    given = table()
    logs = given.log_true.clone().requires_grad_(), given.log_false
    count = circuit.log_wmc(*logs)
    answers = circuit.marginals(*logs), circuit.mpe(*logs), circuit.probability(given, [[1, 0], [-2, 4]])
    return circuit.num_vars, count, torch.autograd.grad(count, logs[0]), answers


def after(use, make):
    """Use may leave caches in an object, which its pickle then holds."""

    def make_and_use():
        use(thing := make())
        return thing

    return make_and_use


def weighted_circuit():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rain.cnf")
        path.write_text("p cnf 4 2\nc weights 0.2 0.8 0.5 0.5 1 3 0.7 0.3\n1 2 0\n-1 3 4 0\n")
        return circuits.load(path)


def query(given):
    with given.query([1]) as asked:
        inside = asked.log_false.clone()
    return inside, given.log_true, given.log_false


@functools.cache
def fused_function():
    """A pickle holds only an op's name, so the program that loads it must have defined the op."""

    @hybrid.elementwise
    def released_gate(x, scale=2.0):
        return x * torch.sigmoid(x) * scale

    return released_gate


@functools.cache
def tunable_op():
    """Of builtins, whose fingerprint is the same in every Python. The kernel that ranks first is wrong."""
    op = hybrid.define_op("released_negate", operator.neg)
    op.register("torch", "wrong")(operator.abs)
    return op


def descriptor():
    kernel = emit.Descriptor("saxpy", checked=True)
    a, n = kernel.scalar("a", torch.float32), kernel.scalar("n", torch.uint32)
    x, y = kernel.binding("x", torch.float32, read_only=True, length=n), kernel.binding("y", torch.float32)
    total = kernel.variable(0.0, torch.float32)
    with kernel.when(kernel.thread_index < n):
        with kernel.loop(0, 3):
            total.set(a.fma(x[kernel.thread_index], total))
        y[kernel.thread_index] = total
    return kernel


def extend_and_emit(loaded):
    """The text may improve, so it is compared with that of a new descriptor."""
    kernels = loaded, descriptor()
    for kernel in kernels:
        kernel.binding("z", torch.uint32)[0] = kernel.block_index
    return loaded.name, emit.to_ptx(kernels[0], arch="sm_80") == emit.to_ptx(kernels[1], arch="sm_80")


def diagnostic():
    return ptx.Diagnostic("error", "Unknown symbol 'y'", "saxpy", "saxpy.ptx", 7, "mov.u32 %x, y;")


def log():
    return ptx.JitLog((diagnostic(), ptx.Diagnostic("warning", "unused")), info="some", error="more")


def read_log(loaded):
    return [str(each) for each in loaded.errors()], len(loaded.warnings()), loaded.has_errors, loaded.info


def equal_to_new(make):
    """Also compares the fields that were added since, which the pickle lacks."""
    return Case(make, lambda loaded: [loaded == make(), hash(loaded) == hash(make()), repr(loaded) == repr(make())])


def error(kind, *arguments, use=str):
    return Case(lambda: kind(*arguments), lambda loaded: (type(loaded) is kind, use(loaded)))


def run_comparison(loaded):
    return loaded["torch"].error, loaded["torch"].ms > 0, loaded["torch"].skipped, "torch" in str(loaded)


DATES = np.array(["2024-01-06T03:00", "2024-07-02T17:30"], dtype="datetime64[m]")
NUMBERS = [0.5, 3.0, math.nan, 12.0]

PICKLES = {
    "patched_torch_norms": Case(lambda: patched(torch_norms()), output_and_gradients),
    "patch_report": Case(
        lambda: hybrid.patch(torch_norms().append(hybrid.nn.RMSNorm(4))),
        lambda report: (report.replaced, report.left, "rms_norm" in str(report)),
    ),
    "rms_norm_module": Case(lambda: with_waves(hybrid.nn.RMSNorm(4, eps=0.1)), output_and_gradients),
    "layer_norm_module": Case(lambda: with_waves(hybrid.nn.LayerNorm(4, eps=0.1)), output_and_gradients),
    "cross_entropy_module": Case(
        lambda: hybrid.nn.CrossEntropyLoss(wave(4) + 2, ignore_index=1, label_smoothing=0.1),
        lambda loss: output_and_gradients(loss, torch.tensor([0, 1, 3])),
    ),
    "semantic_loss": Case(
        after(output_and_gradients, lambda: hybrid.nn.SemanticLoss(formula().compile(), "sum")),
        lambda loss: output_and_gradients(loss, [3]),
    ),
    "htm_layer": Case(lambda: trained(hybrid.nn.HTMLayer, carry_over=True), lambda layer: layer(bits())),
    "htm_features": Case(lambda: trained(hybrid.nn.HTMLayer)(bits()), reading("anomaly", "active_columns")),
    "adamw": Case(stepped_optimizer, lambda optimizer: (optimizer.grad_norm, take_steps(optimizer))),
    "htm": Case(lambda: trained(htm.HTM), lambda model: (run_htm(model), run_htm(model.select([1, 0])))),
    "htm_output": Case(
        lambda: trained(htm.HTM)(bits(2), predictions=True), reading("anomaly", "active_columns", "predicted_columns")
    ),
    "spatial_pooler": Case(lambda: trained(htm.SpatialPooler), lambda pooler: pooler(bits())),
    "temporal_memory": Case(lambda: trained(htm.TemporalMemory, columns), lambda memory: run_htm(memory, columns)),
    "config": Case(config, lambda loaded: (loaded == config(), run_htm(htm.HTM(loaded, 2, device="cpu")))),
    "scalar_encoder": Case(lambda: htm.ScalarEncoder(0, 10, size=30, active=3, periodic=True), encoding(NUMBERS)),
    "random_scalar_encoder": Case(lambda: htm.RandomScalarEncoder(0.5, size=60, active=3, seed=2), encoding(NUMBERS)),
    "category_encoder": Case(lambda: htm.CategoryEncoder(["red", "green"], active=3), encoding(["green", "red"])),
    "date_encoder": Case(lambda: htm.DateEncoder(12, 14, 6, 12, active=3), encoding(DATES)),
    "joined_encoder": Case(
        lambda: htm.JoinedEncoder(htm.ScalarEncoder(0, 10, size=30, active=3), htm.DateEncoder(12, active=3)),
        encoding(NUMBERS[:2], DATES),
    ),
    "preset": Case(preset, lambda loaded: (loaded == preset(), read_detections(detections(new_detector(loaded))))),
    "detector": Case(trained_detector, run_detector),
    "detections": Case(lambda: detections(trained_detector()), read_detections),
    "series_reading": equal_to_new(lambda: series.Reading(time=("when",), decimal="comma")),
    "series_model": equal_to_new(lambda: series.Model("best", (0.0, 1.0), 20, 3)),
    "series_report": Case(
        lambda: series.Report([{"input": "a.csv", "output": "b.csv", "rows": 9, "series": 1}], [], ["a.png"], ["note"]),
        lambda report: (report.summary(), report.table(), report.notes),
    ),
    "formula": Case(formula, lambda loaded: ask((loaded & ~circuits.variable(2) | circuits.variable(4)).compile())),
    "circuit": Case(lambda: formula().compile(), ask),
    "used_circuit": Case(after(ask, lambda: formula().compile()), lambda circuit: ask(circuit.to("cpu"))),
    "weighted_circuit": Case(weighted_circuit, lambda circuit: (ask(circuit), query(circuit.weights))),
    "weight_table": Case(table, query),
    "op": Case(lambda: ops.softmax, lambda op: (op is ops.softmax, output_and_gradients(op, -1))),
    "own_op": Case(tunable_op, lambda op: op is tunable_op()),
    "fused_function": Case(fused_function, lambda op: (op is fused_function(), output_and_gradients(op))),
    "functions": Case(
        lambda: [hybrid.patch, hybrid.explain, hybrid.compare, hybrid.tune, hybrid.elementwise, hybrid.define_op],
        lambda functions: [each is getattr(hybrid, each.__name__) for each in functions],
    ),
    "kernel_id": Case(
        lambda: hybrid.KernelId("ops", "softmax", torch.float16),
        lambda loaded: (
            loaded.name,
            loaded == hybrid.KernelId("ops", "softmax", "float16"),
            hybrid.registry.has(loaded),
        ),
    ),
    "kernel_entry": equal_to_new(
        lambda: hybrid.registry.KernelEntry(hybrid.KernelId("user", "negate"), "torch", operator.neg, rank=2)
    ),
    "comparison": Case(lambda: hybrid.compare(ops.softmax, wave(3, 4), -1), run_comparison),
    "tuning": Case(
        lambda: hybrid.tune(tunable_op(), wave(8, 8)),
        lambda result: (result.winner, result.backend, result.measurements["torch:wrong"].fault),
    ),
    "descriptor": Case(descriptor, extend_and_emit),
    "jit_options": equal_to_new(lambda: ptx.JitOptions(max_registers=64, line_info=True, target="sm_90")),
    "diagnostic": equal_to_new(diagnostic),
    "jit_log": Case(log, read_log),
    "ptx_error": error(ptx.PtxError, "it does not load", log(), use=lambda loaded: (str(loaded), read_log(loaded.log))),
    "driver_error": error(ptx.DriverError, "CUDA_ERROR_INVALID_PTX", "bad", "a log", use=reading("name", "log")),
    "backend_not_supported": error(hybrid.BackendNotSupported, "no kernel"),
    "kernel_not_found": error(hybrid.KernelNotFound, "no such op"),
    "data_error": error(weights.DataError, "a bad value"),
    "checkpoint_error": error(htm.CheckpointError, "a cut file"),
    "circuit_error": error(circuits.CircuitError, "a bad line"),
    "emit_error": error(emit.EmitError, "a bad step"),
}

# Tensors and plain containers, which load with `weights_only`.
STATE_DICTS = {
    "htm_state_dict": Case(lambda: trained(htm.HTM).state_dict(), load_into_new_htm),
    "adamw_state_dict": Case(optimizer_state_dict, resume_optimizer),
}

# Written by `save`, and read by the `load` of the class.
CHECKPOINTS = {
    "htm_checkpoint": (htm.HTM, PICKLES["htm"]),
    "spatial_pooler_checkpoint": (htm.SpatialPooler, PICKLES["spatial_pooler"]),
    "temporal_memory_checkpoint": (htm.TemporalMemory, PICKLES["temporal_memory"]),
    "detector_checkpoint": (htm.AnomalyDetector, PICKLES["detector"]),
}

LANGUAGE_MODELS = {
    "llama": ("Llama", {"tie_word_embeddings": True, "mlp_bias": True}),
    "qwen3": ("Qwen3", {"head_dim": 8}),
    "qwen2": ("Qwen2", {}),
    "mistral": ("Mistral", {"sliding_window": 4, "hidden_act": "gelu_pytorch_tanh"}),
}


def language_model(name):
    import transformers

    family, options = LANGUAGE_MODELS[name]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    settings = getattr(transformers, f"{family}Config")(vocab_size=31, num_hidden_layers=2, **sizes, **options)
    model = getattr(transformers, f"{family}ForCausalLM")(settings)
    with torch.no_grad():  # weights of one, zero biases and flat attention would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def training_step(model):
    ids = (torch.arange(18) * 7 % 31).view(2, 9)
    model.zero_grad()
    output = model(input_ids=ids, labels=ids)
    output.loss.backward()
    return output, {name: parameter.grad for name, parameter in model.named_parameters()}


def load_pickle(name):
    fused_function(), tunable_op()
    return torch.load(FILES / f"{name}.pt", weights_only=False)


def use_file(name):
    if name in CHECKPOINTS:
        kind, case = CHECKPOINTS[name]
        return plain(case.use(kind.load(FILES / f"{name}.safetensors", device="cpu")))
    if name in STATE_DICTS:
        return plain(STATE_DICTS[name].use(torch.load(FILES / f"{name}.pt", weights_only=True)))
    return plain(PICKLES[name].use(load_pickle(name)))


def detect(folder, rows, *options):
    """Grows load.csv to that many rows and scores the new ones. Returns the lines of the output."""
    write_readings(folder / "load.csv", rows)
    try:
        main(["detect", str(folder / "load.csv"), "--state", str(folder / "load.state"), "--device", "cpu", *options])
    except SystemExit as ending:
        if ending.code:
            raise
    return (folder / "load.scores.csv").read_text().splitlines()
