import gzip
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch.testing import assert_close

from hybrid import circuits, weights
from hybrid.circuits.formats import saved
from hybrid.circuits.graph import FALSE, TRUE, Graph
from hybrid.circuits.layout import lay_out
from tests.circuits.formulas import WRITERS, X1_OR_X2, decisions, random_models
from tests.circuits.test_loading import log_count

SAMPLE = Path(__file__).with_name("version1.circuit")


def several_roots():
    """x1 or x2, false, not x3, and true."""
    graph = Graph(4)
    either = graph.disjoin([[graph.literal(1, 0)], [graph.literal(-1, 0), graph.literal(2, 0)]], 0)
    circuit = circuits.Circuit(lay_out(graph, [either, FALSE, graph.literal(-3, 0), TRUE]))
    circuit.names, circuit.root_names = ["rain", "caf\u00e9", "=1+1", "a\nb"], ["wet", "never", "[b]dry", "always"]
    circuit.weights = weights.build(4, leaf_vars=[1, 2, 3], leaf_probs=torch.tensor([0.25, 0.5, 0.0]).double())
    return circuit


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.circuit"


def rewrite(path, described=(), metadata=None, **changes):
    """As another program might write it: with a right checksum."""
    arrays = load_file(path)
    description = json.loads(arrays["description"].tobytes()) | dict(described)
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    arrays |= {name: np.array(new, np.int32) if isinstance(new, list) else new for name, new in changes.items()}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    save_file(arrays | {"sha256": saved._checksum(arrays)}, path, metadata or {saved.FORMAT: saved.VERSION})


@pytest.mark.parametrize("write", WRITERS)
def test_a_circuit_comes_back_with_its_answers(write, load_text, path):
    rng = random.Random(0)
    for num_vars in [5, 6, 5000] * 4:
        circuit = load_text(write(decisions(rng, random_models(rng, 5), 5), 5), num_vars)
        circuit.save(path)
        loaded, logs = circuits.load(path), torch.tensor([rng.gauss(0, 1) for _ in range(2 * num_vars)]).view(2, -1)
        assert (loaded.num_vars, loaded.num_roots, loaded.weights, loaded.names) == (num_vars, None, None, None)
        assert torch.equal(loaded.log_wmc(*logs), circuit.log_wmc(*logs))
        assert_close(*(each.marginals(*logs, validate=False) for each in (loaded, circuit)), equal_nan=True)


def test_wide_sums_and_no_variables(load_text, path):
    arcs = [" ".join(map(str, [1, 2, *(v if v == one else -v for v in range(1, 301)), 0])) for one in range(1, 301)]
    for source, models in (("o 1 0\nt 2 0\n" + "\n".join(arcs), 300), ("p cnf 0 0", 1), ("p cnf 0 1\n0", 0)):
        load_text(source).save(path)
        assert math.exp(log_count(circuits.load(path))) == pytest.approx(models)


def test_roots_names_and_weights_on_each_backend(on, path):
    several_roots().save(path)
    for file in (path, SAMPLE):
        circuit = circuits.load(file).to(on)
        assert (circuit.names, circuit.root_names) == (several_roots().names, several_roots().root_names)
        counts = circuit.log_wmc(circuit.weights.log_true, circuit.weights.log_false).exp()
        assert counts.tolist() == pytest.approx([1.25, 0, 2, 2])


def test_signed_weights_and_a_multiplier(load_text, path):
    load_text("p cnf 2 1\n1 0\nc weights -0.5 2 1 3\nc MUST MULTIPLY BY 1/8").save(path)
    circuit = circuits.load(path)
    assert circuit.wmc(circuit.weights.true, circuit.weights.false).item() == -0.25


@pytest.mark.filterwarnings("ignore:.*holds a program")
def test_extra_and_equal_bytes(path):
    layout, extra = several_roots()._layout, {"facts": [["a", 0.5], None], "\ud800": True}
    saved.write(path, layout, extra=extra)
    first = path.read_bytes()
    saved.write(path, layout, extra=extra)
    assert saved.read(path).extra == extra and path.read_bytes() == first
    path.write_bytes(gzip.compress(first))
    assert circuits.load(path, 4).num_roots == 4
    with pytest.raises(circuits.CircuitError, match="has 4 variables, but num_vars is 5"):
        circuits.load(path, 5)


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("names", ["one"], "names must be None or a list of 4 strings"),
        ("root_names", [1, 2, 3, 4], "root_names must be"),
        ("weights", weights.WeightTable(torch.zeros(3, 4), torch.zeros(3, 4)), "one float row of 4 variables"),
        ("weights", weights.WeightTable(torch.zeros(4), torch.full((4,), math.nan)), "NaN or infinite"),
    ],
)
def test_a_refused_save_keeps_the_old_file(attribute, value, cause, path):
    circuit = several_roots()
    path.write_text("old")
    setattr(circuit, attribute, value)
    with pytest.raises(ValueError, match=cause):
        circuit.save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_every_changed_byte_and_every_cut_is_refused():
    data = SAMPLE.read_bytes()
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]):
            with pytest.raises(circuits.CircuitError, match=r"circuit\.txt"):
                saved.parse(damaged, Path("circuit.txt"))


def program(*levels):
    """Nodes are lists of factors, flat. With two variables, 2 and 3 are x1 and x2, 4 and 5 their negations."""
    nodes = [node for level in levels for node in level]
    factors = np.array([factor for node in nodes for factor in node], np.int32).reshape(-1, 2)
    return {"level_sizes": list(map(len, levels)), "widths": [len(node) // 2 for node in nodes], "factors": factors}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {saved.FORMAT: "2"}}, "format version '2'"),
        ({"metadata": {"format": "pt"}}, "not a saved circuit"),
        ({"widths": None}, "lacks 'widths'"),
        ({"widths": np.ones(3, np.float32)}, "widths cannot be float32"),
        ({"level_sizes": [2**31 - 1]}, "levels do not add up"),
        ({"level_sizes": [1], "widths": [2**31 - 1]}, "nodes do not add up"),
        ({"described": {"num_vars": 2**31 - 1}}, "too few terms"),
        ({"described": {"num_vars": "2"}}, "num_vars must be an integer"),
        ({"described": {"num_roots": 2}}, "has 2 roots"),
        ({"described": {"multiplier": "many"}}, "multiplier must be"),
        ({"columns": [1, 0]}, "columns must rise"),
        ({"columns": [0, 2]}, "columns must rise"),
        ({"log_weights": np.full((2, 2), math.inf)}, "NaN or infinite"),
        (program([[2, 6]]), "not a node of an earlier level"),
        (program([[2, 99]]), "not a node of an earlier level"),
        (program([[2, -1]]), "not a node of an earlier level"),
        (program([[4, 5]], [[2, 3]]), "no root depends on"),
        (program([[2, 4]]), "does not have each variable once"),
        (program([[2, 1]]), "does not have each variable once"),
        (program([[2, 3, 4, 1]]), "not smooth"),
        (program([[2, 1, 3, 1]], [[6, 5]]), "not smooth"),
        (program([[2, 3]], *[[[node, node]] for node in range(6, 1200)]), "not decomposable"),
        (program([[2, 3, 2, 3]]), "not deterministic"),
    ],
)
def test_a_bad_file_with_a_right_checksum_is_refused(changes, cause, load_text, path):
    load_text(X1_OR_X2).save(path)
    rewrite(path, **changes)
    with pytest.raises(circuits.CircuitError, match=rf"model\.circuit: .*{cause}"):
        circuits.load(path)


def test_a_changed_factor_is_refused_or_counts_consistently(load_text, path):
    rng, accepted = random.Random(1), 0
    assignments = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 4)
    for _ in range(150):
        load_text(WRITERS[0](decisions(rng, random_models(rng, 4), 4), 4)).save(path)
        factors = load_file(path)["factors"].copy()
        factors[rng.randrange(len(factors)), rng.randrange(2)] = rng.randrange(factors.max() + 2)
        rewrite(path, factors=factors)
        try:
            circuit = circuits.load(path)
        except circuits.CircuitError:
            continue
        each = circuit.log_wmc(assignments.log(), (1 - assignments).log()).exp()
        assert set(each.tolist()) <= {0, 1} and math.exp(log_count(circuit)) == pytest.approx(each.sum().item())
        accepted += 1
    assert 0 < accepted < 75
