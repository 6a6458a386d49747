"""Seeded random programs and networks, and the answers of ProbLog and pgmpy."""

import itertools
import random

import numpy as np


def random_program(seed):
    """Its text, and its derived atoms. Each stratum is recursive, and negates only those before it."""
    rng, p = random.Random(seed), f"s{seed}_"

    def chance():
        return rng.choice([0, 1, *[round(rng.uniform(0.05, 0.95), 3)] * 10])

    known = [f"{p}f{index}" for index in range(3)]
    lines = [f"{chance()}::{fact}." for fact in known]
    shares = rng.choice([(0.2, 0.5, 0.3), (0.1, 0.25, 0.4), (0.6, 0, 0.4)])
    lines.append("; ".join(f"{share}::{p}c({index})" for index, share in enumerate(shares)) + ".")
    known += [f"{p}c({index})" for index in range(3)]
    derived = []
    for stratum in range(2):
        heads = [f"{p}d({stratum},{index})" for index in range(3)]
        for head in heads + rng.choices(heads, k=2):
            body = [rng.choice(["", "", "\\+"]) + atom for atom in rng.sample(known, rng.randint(1, 2))]
            body += rng.sample(heads, rng.choice([0, 0, 1]))
            other = rng.choice([each for each in heads if each != head])
            head = rng.choice([head, head, f"{chance()}::{head}", f"0.3::{head}; 0.45::{other}"])
            lines.append(f"{head} :- {', '.join(body)}.")
        known, derived = known + heads, derived + heads
    lines += [f"query({atom})." for atom in (*rng.sample(known, 2), derived[-1])]
    return "\n".join(lines) + "\n", known


def problog_answers(text, evidence):
    """None if the evidence is impossible."""
    from problog.errors import InconsistentEvidenceError
    from problog.program import PrologString
    from problog.sdd_formula import SDD

    stated = "".join(
        f"evidence({name},{str(value).lower()}).\n" for name, value in evidence.items() if value is not None
    )
    try:
        return {str(name): p for name, p in SDD.create_from(PrologString(text + stated)).evaluate().items()}
    except InconsistentEvidenceError:
        return None


def random_network(seed, size=7):
    """Each variable's number of states, and its parents and table [parents..., states], with zeros and repeats."""
    rng = np.random.default_rng(seed)
    sizes, families = rng.integers(2, 5, size).tolist(), []
    for child in range(size):
        parents = rng.permutation(child)[: rng.integers(0, 4)].tolist()
        table = rng.integers(0, 5, [sizes[each] for each in (*parents, child)]).astype(float)
        table[..., 0] += 1e-5 if child % 2 else 1
        families.append((parents, table / table.sum(-1, keepdims=True)))
    return sizes, families


def as_bif(sizes, families):
    lines = ["network random {", "}"]
    for variable, size in enumerate(sizes):
        lines += [
            f"variable var_{variable} {{",
            f"type discrete [ {size} ] {{ {', '.join(map(str, range(size)))} }};",
            "}",
        ]
    for child, (parents, table) in enumerate(families):
        given = " | " + ", ".join(f"var_{parent}" for parent in parents) if parents else ""
        lines.append(f"probability ( var_{child}{given} ) {{")
        for row in np.ndindex(table.shape[:-1]):
            label = f"({', '.join(map(str, row))})" if parents else "table"
            lines.append(f"  {label} {', '.join(map(repr, table[row].tolist()))};")
        lines.append("}")
    return "\n".join(lines) + "\n"


def as_uai(sizes, families, kind="BAYES"):
    scopes = [[len(parents) + 1, *parents, child] for child, (parents, _) in enumerate(families)]
    tables = [[table.size, *table.ravel().tolist()] for _, table in families]
    rows = itertools.chain([[kind], [len(sizes)], sizes, [len(scopes)]], scopes, tables)
    return "\n".join(" ".join(map(str, row)) for row in rows) + "\n"


def pgmpy_network(sizes, families):
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    model = DiscreteBayesianNetwork()
    for child, (parents, table) in enumerate(families):
        name, given = f"var_{child}", [f"var_{parent}" for parent in parents]
        model.add_node(name)
        model.add_edges_from((parent, name) for parent in given)
        model.add_cpds(TabularCPD(name, sizes[child], table.reshape(-1, sizes[child]).T, given, table.shape[:-1]))
    return model


def pgmpy_answers(factors, evidence):
    """From the whole joint distribution. pgmpy's inference package would take seconds to import."""
    from pgmpy.factors import factor_product

    answers, joint = {}, factor_product(*factors).reduce(list(evidence.items()), inplace=False)
    for variable in joint.variables:
        values = joint.marginalize(set(joint.variables) - {variable}, inplace=False).normalize(inplace=False).values
        answers |= {f"{variable}={state}": p for state, p in enumerate(values)}
    return answers
