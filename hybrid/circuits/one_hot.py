"""The layout of the constraint that exactly one variable is true."""

from hybrid.circuits.graph import FALSE, Graph
from hybrid.circuits.layout import Layout, lay_out


def one_hot_layout(num_vars: int) -> Layout:
    graph = Graph(num_vars)
    # For each group of variables: one is true, and none is. Merging pairs keeps the depth logarithmic.
    groups = [(graph.literal(variable, 0), graph.literal(-variable, 0)) for variable in range(1, num_vars + 1)]
    while len(groups) > 1:
        merged = [
            (graph.disjoin([(one, other_none), (none, other_one)], 0), graph.conjoin((none, other_none), 0))
            for (one, none), (other_one, other_none) in zip(groups[::2], groups[1::2], strict=False)
        ]
        groups = merged + groups[2 * len(merged) :]
    root = groups[0][0] if groups else FALSE
    return lay_out(graph, root)
