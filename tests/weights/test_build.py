import math
import random

import numpy as np
import pytest
import torch

import hybrid
from hybrid import weights
from hybrid.core.samples import Make
from tests.weights import oracle
from tests.weights.oracle import assert_matches, stacked


def strided(tensor):
    """The same values, every other element of a larger buffer, from an odd offset."""
    view = tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1)[..., 1::2]
    return view.copy_(tensor)


@pytest.mark.parametrize("seed", range(24))
def test_random_tables_match_the_oracle_whether_fused_or_in_steps(seed, on):
    rng = random.Random(seed)
    num_vars, batch = rng.choice([1, 5, 33, 300]), rng.choice([(), (3,), (2, 3)])
    id_type, prob_type = [(torch.int32, torch.float64), (torch.int64, torch.float32)][seed % 2]
    dtype = torch.float32 if seed % 3 == 0 else torch.float64

    def rows(make_row, row_type):
        leading = [rng.choice([1, size]) for size in batch[rng.randrange(len(batch) + 1) :]]
        values = [make_row() for _ in range(math.prod(leading))]
        tensor = torch.tensor(values, dtype=row_type, device=on).view(*leading, len(values[0]))
        return strided(tensor) if rng.random() < 0.5 else tensor

    def ids(count):
        return rows(lambda: rng.sample([0, 0, *range(1, num_vars + 1)], count), id_type)

    def probs(count):
        return rows(lambda: [rng.choice([0, 1, 1e-40, *[rng.random()] * 5]) for _ in range(count)], prob_type)

    def literals():
        signs = [rng.choice([-1, 1]) for _ in range(num_vars + 1)]
        return [var * signs[var] for var in rng.choices(range(num_vars + 1), k=7)]

    leaves, choices = rng.randint(0, num_vars), rng.randint(0, num_vars)
    given = [ids(leaves), probs(leaves), ids(choices), probs(choices), probs(choices), rows(literals, id_type)]
    names = "leaf_vars", "leaf_probs", "choice_vars", "choice_true", "choice_false", "evidence"
    table = weights.build(num_vars, **dict(zip(names, given, strict=True)), dtype=dtype)

    shape = torch.broadcast_shapes(*[tensor.shape[:-1] for tensor in given])
    expected = torch.empty(*shape, 2, num_vars, dtype=torch.float64)
    codes = torch.zeros(*shape, num_vars, dtype=torch.uint8)
    for at in np.ndindex(*shape):
        row = [tensor.expand(*shape, -1)[at].tolist() for tensor in given]
        expected[at] = oracle.table(num_vars, zip(*row[:2], strict=True), zip(*row[2:5], strict=True), row[5])
        for literal in filter(None, row[5]):
            codes[at][abs(literal) - 1] = 1 if literal > 0 else 2
    assert table.log_true.dtype == dtype
    assert_matches(stacked(table), expected)

    by_code = weights.build(num_vars, **dict(zip(names[:5], given, strict=False)), evidence_codes=codes.to(on))
    assert_matches(stacked(by_code), expected)

    zeros = torch.zeros(*shape, num_vars, dtype=dtype, device=on)
    steps = weights.WeightTable(zeros, strided(zeros))
    steps.fill_leaves_(*given[:2]).fill_choices_(*given[2:5]).apply_evidence_(codes.to(on))
    assert_matches(stacked(steps), expected)


def test_host_data_is_uploaded_without_losing_precision(on):
    table = weights.build(3, np.array([1, 3])[::-1], [0.1, 1e-300], [-2], device=on)
    assert table.device == on
    assert_matches(stacked(table), oracle.table(3, [(3, 0.1), (1, 1e-300)], literals=[-2]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_probabilities(dtype, on):
    table = weights.build(2, [2], torch.tensor([0.375], dtype=dtype, device=on))
    assert_matches(stacked(table), oracle.table(2, [(2, 0.375)]))


def test_padding_may_hold_any_probability(on):
    table = weights.build(2, [0, 2, 0], [math.nan, 0.5, 7.0], device=on)
    assert_matches(stacked(table), oracle.table(2, [(2, 0.5)]))


def test_nothing_to_fill(on):
    assert torch.equal(stacked(weights.build(3, device=on)), oracle.table(3))
    assert torch.equal(stacked(weights.build(3, [], [], [], device=on)), oracle.table(3))
    assert weights.build(0, [0], [0.5], [0], device=on).log_true.shape == (0,)
    assert weights.build(3, [1], torch.empty(0, 1, device=on), [2]).log_false.shape == (0, 3)


def test_expanded_ids(on):
    probs = torch.rand(3, 2, dtype=torch.float64, device=on)
    variables = torch.tensor([4, 1], device=on)
    expected = torch.stack([oracle.table(4, zip([4, 1], row, strict=True)) for row in probs.tolist()])
    assert_matches(stacked(weights.build(4, variables.expand(3, 2), probs)), expected)


def test_sixty_likely_observations_are_consistent(on):
    variables = list(range(1, 61))
    table = weights.build(60, variables, [0.51] * 60, variables, device=on)
    assert torch.logaddexp(table.log_true, table.log_false).sum().item() == pytest.approx(60 * math.log(0.51), 1e-14)


@pytest.mark.parametrize("node_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("var_type", [torch.int32, torch.int64])
def test_evidence_by_node(node_type, var_type, on):
    node_var = torch.tensor([0, 5, 1, 5, 2], dtype=var_type, device=on)
    nodes = torch.tensor([[1, 3, 2, 4], [4, 4, 2, 1]], dtype=node_type, device=on)
    assert weights.nodes_to_vars(5, node_var, nodes).tolist() == [[5, 5, 1, 2], [2, 2, 1, 5]]
    codes = weights.evidence_from_nodes(5, node_var, nodes, [1, 1, 2, 0])
    assert codes.tolist() == [[2, 0, 0, 0, 1], [2, 1, 0, 0, 0]]
    expected = torch.stack([oracle.table(5, literals=row) for row in ([-1, 5], [-1, 2])])
    assert torch.equal(stacked(weights.build(5, evidence_codes=codes)), expected)
    assert weights.evidence_from_nodes(2, node_var, [], []).tolist() == [0, 0]


def test_from_pairs(device):
    expected = oracle.table(2, choices=[(1, 2.5, 0), (2, 0.1, 1)])
    table = weights.from_pairs([(2.5, 0), (0.1, 1)], device=device)
    assert table.device == device
    assert_matches(stacked(table), expected)
    assert torch.equal(stacked(weights.from_pairs(expected.T, log=True, device=device)), expected)
    assert weights.from_pairs([]).num_vars == 0


def test_alarm_network(data_dir, on):
    lines = (data_dir / "circuits/generated/bn_alarm.weighted.cnf").read_text().splitlines()
    given = {int(line.split()[3]): float(line.split()[4]) for line in lines if line.startswith("c p weight")}
    num_vars = max(given)
    choices = [(var, given[var], given[-var]) for var in range(1, num_vars + 1)]
    variables, if_true, if_false = zip(*choices, strict=True)
    evidence = [1, -2, 40, -num_vars]
    assert num_vars == 857

    table = weights.build(
        num_vars, choice_vars=variables, choice_true=if_true, choice_false=if_false, evidence=evidence, device=on
    )
    assert_matches(stacked(table), oracle.table(num_vars, choices=choices, literals=evidence))
    with table.query([500, -501]) as asked:
        assert_matches(stacked(asked), oracle.table(num_vars, choices=choices, literals=[*evidence, 500, -501]))
    leaves = weights.build(num_vars, variables, if_true, device=on)
    assert_matches(stacked(leaves), oracle.table(num_vars, zip(variables, if_true, strict=True)))
    uploaded = weights.from_pairs(list(zip(if_true, if_false, strict=True)), device=on)
    assert_matches(stacked(uploaded), oracle.table(num_vars, choices=choices))


@pytest.mark.parametrize("name", weights.ops.__all__)
def test_every_op_is_served_by_ptx(name, ptx_device):
    op = getattr(weights.ops, name)
    explanation = hybrid.explain(op, *next(iter(op.samples(Make(ptx_device)))))
    assert (explanation.backend, explanation.kernel.entry_point) == ("ptx", f"weights_{name}")


@pytest.mark.gpu
def test_offsets_beyond_32_bits(device):
    rows, num_vars = 2049, 2**20
    if torch.cuda.mem_get_info(device)[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    probs = torch.rand(rows, 1, device=device)
    with hybrid.use("ptx"):
        table = weights.build(num_vars, [num_vars], probs, [-1], dtype=torch.float32)
        with table.query([2]):
            assert table.log_false[:, 1].isneginf().all()
    assert_matches(table.log_true[:, -1], probs[:, 0].double().log())
    assert table.log_true[:, 0].isneginf().all()
    assert not table.log_false[-1, :-1].any()
