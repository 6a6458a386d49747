"""A circuit under construction: folded, checked for decomposability and smoothed as its nodes arrive."""

from collections.abc import Iterable, Sequence

from hybrid.circuits.text import Refusal

FALSE, TRUE = 0, 1  # the first two nodes
LEAF, AND, OR = 0, 1, 2
MAX_SCOPE_BITS = 2**34


def _stretch(bits: int, start: int) -> tuple[int, int, int]:
    """A scope's lowest bit, its highest, and the bits between. Long runs of ones, as plain integers, hash alike."""
    gap = (bits & -bits).bit_length() - 1
    return start + gap, start + bits.bit_length() - 1, bits >> gap


class Graph:
    """Nodes in an order that puts children first.

    A node's scope is the set of variables below it. Its bits follow the order in which variables first appear, so
    a large variable number costs nothing.
    """

    def __init__(self, num_vars: int) -> None:
        self.num_vars = num_vars
        self.variables: list[int] = []  # by scope bit
        self.literals: dict[int, int] = {}  # the node of each
        self.kinds = [LEAF, LEAF]
        self.children: list[tuple[int, ...]] = [(), ()]
        self.scopes = [0, 0]
        self.lines = [0, 0]
        self._products: dict[tuple[int, ...], int] = {}
        self._tautologies: dict[tuple[int, int, int], int] = {}
        self._scope_bits = 0

    def literal(self, literal: int, line: int) -> int:
        if literal not in self.literals:
            variable = abs(literal)
            if not 1 <= variable <= self.num_vars:
                raise Refusal(line, f"literal {literal} is out of range: variables are from 1 to {self.num_vars}")
            scope = 1 << len(self.variables)
            self.variables.append(variable)
            for signed in (variable, -variable):
                self.literals[signed] = self._add(LEAF, (), scope, line)
        return self.literals[literal]

    def conjoin(self, factors: Sequence[int], line: int) -> int:
        if FALSE in factors:
            return FALSE
        return self._product(factors, self._disjoint_scope(factors, line), line)

    def disjoin(self, terms: Iterable[Sequence[int]], line: int) -> int:
        """The OR of ANDs. Each term is padded with the variables that only the others mention."""
        possible = [term for term in terms if FALSE not in term]
        if len(possible) < 2:
            return self.conjoin(possible[0], line) if possible else FALSE
        scopes = [self._disjoint_scope(term, line) for term in possible]
        whole = 0
        for scope in scopes:
            whole |= scope
        if not whole:
            raise Refusal(line, "the circuit is not deterministic: two children of this OR are always true")
        children = [
            self._product(term if scope == whole else (*term, self._tautology(whole ^ scope, line)), whole, line)
            for term, scope in zip(possible, scopes, strict=True)
        ]
        return self._add(OR, tuple(children), whole, line)

    def padded(self, node: int, scope: int, line: int) -> int:
        """The node, and (v or not v) for each variable of the scope that it does not mention."""
        missing = scope ^ self.scopes[node]
        return self._product((node, self._tautology(missing, line)), scope, line) if missing else node

    def either(self, children: Sequence[int], line: int) -> int:
        """The OR of nodes. Those of a smooth circuit need no padding, which saves most of the work."""
        scopes = self.scopes
        if len(children) == 2 and (scope := scopes[children[0]]) and scope == scopes[children[1]]:
            return self._add(OR, tuple(children), scope, line)
        return self.disjoin([(child,) for child in children], line)

    def _disjoint_scope(self, factors: Sequence[int], line: int) -> int:
        whole, scopes = 0, self.scopes
        for factor in factors:
            scope = scopes[factor]
            if shared := whole & scope:
                variable = self.variables[shared.bit_length() - 1]
                raise Refusal(line, f"the circuit is not decomposable: children of an AND share variable {variable}")
            whole |= scope
        return whole

    def _product(self, factors: Sequence[int], scope: int, line: int) -> int:
        key = tuple([factor for factor in factors if factor != TRUE] if TRUE in factors else factors)
        if len(key) < 2:
            return key[0] if key else TRUE
        node = self._products.get(key)
        if node is None:
            node = self._products[key] = self._add(AND, key, scope, line)
        return node

    def _tautology(self, scope: int, line: int) -> int:
        """The AND of (v or not v) over a scope, halved at aligned bits so that similar scopes share their nodes."""
        known, pending = self._tautologies, [whole := _stretch(scope, 0)]
        while whole not in known:
            lowest, highest, bits = part = pending[-1]
            if lowest == highest:
                variable = self.variables[lowest]
                known[part] = self._add(OR, (self.literals[variable], self.literals[-variable]), 1 << lowest, line)
            else:
                alignment = (lowest ^ highest).bit_length() - 1
                middle = highest >> alignment << alignment
                halves = _stretch(bits & (1 << middle - lowest) - 1, lowest), _stretch(bits >> middle - lowest, middle)
                if missing := [half for half in halves if half not in known]:
                    pending += missing
                    continue
                known[part] = self._add(AND, (known[halves[0]], known[halves[1]]), bits << lowest, line)
            pending.pop()
        return known[whole]

    def _add(self, kind: int, children: tuple[int, ...], scope: int, line: int) -> int:
        self._scope_bits += scope.bit_length()
        if self._scope_bits > MAX_SCOPE_BITS:
            raise Refusal(line, f"the circuit is too large to check: nodes times variables is over {MAX_SCOPE_BITS}")
        self.kinds.append(kind)
        self.children.append(children)
        self.scopes.append(scope)
        self.lines.append(line)
        return len(self.lines) - 1

    def below(self, *roots: int) -> list[int]:
        """The ANDs and ORs that the roots depend on, themselves included, children first."""
        used = bytearray(max(roots) + 1)
        for root in roots:
            used[root] = True
        gates = []
        for node in range(max(roots), TRUE, -1):
            if used[node] and (children := self.children[node]):
                gates.append(node)
                for child in children:
                    used[child] = True
        return gates[::-1]
