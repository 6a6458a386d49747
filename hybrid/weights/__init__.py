"""Tables of log weights for weighted model counting: probabilities, evidence and queries."""

from hybrid.runtime.faults import DataError
from hybrid.weights import ops
from hybrid.weights.building import build, evidence_from_nodes, from_pairs, nodes_to_vars
from hybrid.weights.disjunction import annotated_disjunction
from hybrid.weights.table import WeightTable

__all__ = [
    "DataError",
    "WeightTable",
    "annotated_disjunction",
    "build",
    "evidence_from_nodes",
    "from_pairs",
    "nodes_to_vars",
    "ops",
]
