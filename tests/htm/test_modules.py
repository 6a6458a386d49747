"""The modules as users meet them: on the GPU's kernels if there is one, else on the reference."""

import copy
import pickle

import pytest
import torch

from hybrid.htm import HTM, Config, DataError, SpatialPooler, TemporalMemory, initial
from hybrid.htm.invariants import check_state
from tests.htm.cases import SMALL, assert_same_outputs, assert_same_state, changed, fields, sequences
from tests.memory import retried

DEFAULTS = Config(input_bits=454)


@pytest.fixture
def bits(device):
    return sequences(3, 30, SMALL.input_bits).to(device)


@pytest.fixture
def model(device):
    return HTM(SMALL, 3, [5, 6, 5], device)


def test_one_pattern_200_times_brings_the_anomaly_to_0(device):
    anomaly = HTM(DEFAULTS, device=device)(sequences(1, 200, 454, symbols=1, density=0.1).to(device)).anomaly[0]
    assert anomaly[0] == 1
    assert not anomaly[20:].any()


def test_all_zero_input_has_no_active_column_and_no_anomaly(model, bits):
    bits[:, 10:20] = False
    out = model(bits)
    assert (out.active_columns[:, 10:20] == -1).all()
    assert (out.anomaly[:, 10:20] == 0).all()
    assert (out.anomaly[:, 20] == 1).all()


def test_a_long_noisy_run_with_a_large_punishment_grows_on_no_deleted_segment(device):
    model = HTM(changed(SMALL, punishment=0.9), device=device)
    for seed in range(30):
        model(sequences(1, 50, SMALL.input_bits, seed=seed, symbols=9, noise=0.7).to(device))
        check_state(model.state, SMALL.spec())
    state = fields(model)
    assert state["created"] - state["evictions"] - state["drops"] - (state["owners"] >= 0).sum() > 1000


def test_memory_is_known_ahead_and_fixed(model, bits):
    assert HTM.memory_bytes(DEFAULTS, 700) == 700 * HTM.memory_bytes(DEFAULTS, 1) <= 700 * 4_000_000
    address = model.state.data_ptr()
    model(bits)
    assert model.state.data_ptr() == address
    assert model.state.nbytes + model._workspace().nbytes == HTM.memory_bytes(SMALL, 3)


def test_a_model_that_will_not_fit_is_refused(device):
    with pytest.raises(MemoryError, match=r"1,000,000,000,000 streams of 3\.\d\d MB need"):
        HTM(DEFAULTS, 10**12, device=device)


def test_initial_permanences_follow_the_rule_and_never_change(device):
    permanences = fields(HTM(DEFAULTS, device=device))["sp_permanences"][0, :, :454].cpu().long()
    pooled = permanences[permanences >= 0].double()
    assert len(pooled) / permanences.numel() == pytest.approx(0.8, abs=0.002)
    assert (pooled >= 6000).double().mean() == pytest.approx(0.5, abs=0.002)
    assert pooled[pooled >= 6000].mean() == pytest.approx(18_000, rel=0.005)
    assert pooled[pooled < 6000].mean() == pytest.approx(3000, rel=0.005)
    assert permanences.sum() == 7_813_874_307  # a change here changes every user's results


def test_the_initial_state_depends_only_on_the_seed(device, monkeypatch):
    seeds = [7, 2**32 - 1, 7, 0, 7]
    alone = HTM.concat(HTM(SMALL, seed=seed) for seed in seeds)
    assert_same_state(HTM(SMALL, 5, seeds, device), alone)
    assert not torch.equal(*fields(alone)["sp_permanences"][:2])
    monkeypatch.setattr(initial, "_CPU_BATCH", 1)
    assert_same_state(HTM(SMALL, 5, torch.tensor(seeds)), alone)
    assert alone.seeds.tolist() == seeds
    check_state(alone.state, SMALL.spec())


def test_a_stream_depends_neither_on_its_batch_nor_on_how_calls_are_split(model, bits, device):
    lengths = [30, 11, 0]
    out = model(bits, lengths=lengths)
    for stream, length in enumerate(lengths):
        alone = HTM(SMALL, seed=model.seeds[stream], device=device)
        parts = [alone(part).anomaly for part in bits[stream, None, :length].tensor_split([1, 1, 8], 1)]
        assert torch.equal(torch.cat(parts, 1)[0], out.anomaly[stream, :length])
        assert_same_state(model.select([stream]), alone)
        assert (out.anomaly[stream, length:] == 0).all()
        assert (out.active_columns[stream, length:] == -1).all()


def test_with_learning_off_only_the_activity_changes(model, bits):
    model(bits)
    before = fields(copy.deepcopy(model))
    model(~bits, learn=False)
    moved = {name for name, field in fields(model).items() if not torch.equal(field, before[name])}
    assert moved == {"last_columns", "active_cells", "winner_cells"}


@pytest.mark.parametrize("streams", [[0, 2], [-1, 0], torch.tensor([True, False, True]), torch.tensor([2, 0])], ids=str)
def test_resets_in_a_call_equal_reset_between_calls(model, bits, streams):
    other, resets = copy.deepcopy(model), torch.zeros(3, 30, dtype=torch.bool)
    resets[::2, 20] = True
    out = model(bits, resets=resets)
    other(bits[:, :20])
    other.reset(streams)
    assert torch.equal(other(bits[:, 20:]).anomaly, out.anomaly[:, 20:])
    assert_same_state(other, model)


@pytest.mark.parametrize("form", ["sorted", "reversed", "dense"])
def test_a_pooler_and_a_memory_make_an_htm(model, bits, device, form):
    bits[0, 3] = False
    columns = SpatialPooler(SMALL, 3, model.seeds, device)(bits)
    dense = (columns[..., None] == torch.arange(SMALL.columns, device=device)).any(2)
    given = {"sorted": columns, "reversed": columns.flip(2).short(), "dense": dense}[form]
    out = TemporalMemory(SMALL, 3, model.seeds, device)(given, cells=True, predictions=True)
    assert_same_outputs(out, model(bits, cells=True, predictions=True))


@pytest.mark.parametrize("cells", [3, 64])
def test_cells_and_predictions_explain_the_anomaly(bits, device, cells):
    out = HTM(changed(SMALL, cells_per_column=cells), 3, device=device)(bits, cells=True, predictions=True)
    assert out.active_cells.shape == out.winner_cells.shape == out.predicted_cells.shape == (3, 30, 45, cells)
    active, foreseen = out.active_cells.any(3)[:, 1:], out.predicted_columns[:, :-1]
    assert foreseen.any()
    assert torch.equal((active & ~foreseen).sum(2) / active.sum(2), out.anomaly[:, 1:])
    expected = torch.where(foreseen[..., None], out.predicted_cells[:, :-1], True) & active[..., None]
    assert torch.equal(out.active_cells[:, 1:], expected)
    assert not (out.winner_cells & ~out.active_cells).any()


def test_any_strides_and_empty_calls(model, bits, device):
    expected = copy.deepcopy(model)(bits)
    assert model(bits[:, :0], cells=True, predictions=True).active_cells.shape == (3, 0, 45, 3)
    assert HTM(SMALL, 0, device=device)(bits[:0], lengths=[]).anomaly.shape == (0, 30)
    assert TemporalMemory(SMALL, 3, device=device)(bits[:, :0, :2].int()).anomaly.shape == (3, 0)
    misaligned = torch.cat([bits.new_zeros(1), bits.flatten()])[1:].view_as(bits)
    for given in (bits.transpose(0, 2).contiguous().transpose(0, 2), bits.to(torch.uint8) * 2, misaligned):
        assert_same_outputs(copy.deepcopy(model)(given), expected)


def test_dtype_changes_copies_and_moves_keep_the_state(model, bits, device):
    model(bits)
    expected = model.select([0, 1, 2])
    assert_same_state(pickle.loads(pickle.dumps(model)).to(torch.bfloat16).half().cpu().to(device), expected)
    assert list(model.state_dict()) == ["_extra_state"]
    assert repr(HTM(DEFAULTS, 0)) == "HTM(streams=0, input_bits=454)"


def test_a_model_made_in_inference_mode_works_outside_it(bits, device):
    with torch.inference_mode():
        model = HTM.concat([HTM(SMALL, 3, device=device)])
        model(bits[:, :9])
    assert torch.equal(model(bits[:, 9:]).anomaly, HTM(SMALL, 3, device=device)(bits).anomaly[:, 9:])


def test_select_and_concat_copy(model, bits):
    model(bits)
    before = model.state.clone()
    joined = HTM.concat([model.select([2]), model.select([]), model.select(range(2))])
    assert torch.equal(joined.state, before[[2, 0, 1]])
    joined(bits)
    assert torch.equal(model.state, before)
    with pytest.raises(ValueError, match="configurations differ"):
        HTM.concat([model, HTM(changed(SMALL, punishment=0))])
    with pytest.raises(DataError, match=r"indices\[1\] is 3, but the model has 3 streams"):
        model.select([0, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model, bits: model(bits.float()), TypeError, "bits must be a bool tensor"),
        (lambda model, bits: model(bits[0]), ValueError, r"\[streams = 3, steps, input_bits = 37\], not \[30, 37\]"),
        (lambda model, bits: model(bits[:2]), ValueError, "streams = 3"),
        (lambda model, bits: model(bits.to("meta")), ValueError, "bits is on meta"),
        (lambda model, bits: model(bits, learn=1), TypeError, "learn must be True or False"),
        (lambda model, bits: model(bits, lengths=[1, 2]), ValueError, "lengths must be"),
        (lambda model, bits: model(bits, lengths=[1.0, 2, 3]), TypeError, "lengths must be integers"),
        (lambda model, bits: model(bits, lengths=[1, 31, -1]), DataError, r"lengths\[1\] is 31"),
        (lambda model, bits: model(bits, resets=bits[:, :5, 0]), ValueError, "resets must be"),
        (lambda model, bits: model.reset([3]), DataError, "has 3 streams"),
        (lambda model, bits: HTM(SMALL, -1), ValueError, "streams must not be negative"),
        (lambda model, bits: HTM(SMALL, 2, [1]), ValueError, "one for each"),
        (lambda model, bits: HTM(SMALL, seed=2**32), ValueError, "seed must be from 0"),
        (lambda model, bits: HTM(SMALL, seed=0.5), TypeError, "seed must be an integer"),
        (lambda model, bits: HTM(SMALL, device="meta"), ValueError, "device must be"),
        (lambda model, bits: HTM(454), TypeError, "config must be"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(model, bits, call, error, message):
    before = model.state.clone()
    with pytest.raises(error, match=message):
        call(model, bits)
    assert torch.equal(model.state, before)


@pytest.mark.parametrize(
    ("row", "message"),
    [([1, 45], r"columns\[1, 1, 1\] is 45"), ([-2, 1], "is -2"), ([2**32, 1], "is 4294967296"), ([7, 7], "twice")],
)
def test_bad_columns_raise_or_give_nan_for_their_stream(device, row, message):
    model = TemporalMemory(SMALL, 2, device=device)
    columns, untouched = torch.tensor([[[1, 2], [3, -1]], [[1, 2], row]], device=device), model.select([1])
    with pytest.raises(DataError, match=message):
        model(columns)
    anomaly = model(columns, validate=False).anomaly
    assert anomaly[0].tolist() == [1, 1]
    assert anomaly[1].isnan().all()
    assert_same_state(model.select([1]), untouched)
    assert model(columns, lengths=[2, 1]).anomaly[1].tolist() == [1, 0]  # nothing past a length is read


def test_too_many_dense_columns_are_refused(device):
    with pytest.raises(DataError, match="more than active_columns = 4"):
        TemporalMemory(SMALL, device=device)(torch.ones(1, 1, 45, dtype=torch.bool, device=device))


def test_an_unvalidated_bad_length_gives_nan_and_skips_the_stream(model, bits, device):
    untouched = model.select([0, 2])
    out = model(bits, lengths=torch.tensor([-1, 30, 31], device=device), validate=False)
    assert out.anomaly.isnan().sum(1).tolist() == [30, 0, 30]
    assert_same_state(model.select([0, 2]), untouched)


@pytest.mark.parametrize("cells", [3, 12])
def test_running_out_of_memory_at_any_point_leaves_the_state(bits, device, cells):
    model = HTM(changed(SMALL, cells_per_column=cells), 3, device=device)
    model(bits, cells=True, predictions=True)
    twin = copy.deepcopy(model)
    out = retried(lambda: model(bits, cells=True, predictions=True), lambda: assert_same_state(model, twin))
    assert_same_outputs(out, twin(bits, cells=True, predictions=True))
    assert_same_state(model, twin)


def test_cells_and_predictions_under_torch_compile(model, bits):
    expected = copy.deepcopy(model)(bits, cells=True, predictions=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_outputs(compiled(bits, cells=True, predictions=True), expected)
