"""weights_map_nodes_to_vars and weights_set_evidence_from_nodes: from a program's node ids to variables."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.core.samples import Make, total_bytes
from hybrid.runtime.faults import FaultRecord
from hybrid.weights.arguments import check_count
from hybrid.weights.batch import Batch
from hybrid.weights.ops import samples
from hybrid.weights.ops.evidence import FALSE, TRUE, blank_codes, contradiction, marks, not_a_code
from hybrid.weights.ops.launch import BLOCK, launch, strided

# Integers have no NaN. A fault leaves these, which are faults again wherever they are used.
BAD_VARIABLE, BAD_CODE = -(2**31), 255


class _Lookup:
    """`node_var[node_ids]` with its checks, and those of the nodes' codes if there are any."""

    def __init__(
        self, num_vars: int, node_var: Tensor, node_ids: Tensor, validate: bool, codes: Tensor | None = None
    ) -> None:
        check_count("num_vars", num_vars)
        self.batch = Batch(node_var=node_var, node_ids=node_ids, codes=codes)
        self.num_vars, self.record = num_vars, FaultRecord(self.batch.device, validate)
        self.node_var, self.nodes = self.batch.ids("node_var"), self.batch.ids("node_ids")
        self.check = self.record.add_checks(self._bad_node, self._bad_variable)
        if codes is not None:
            self.codes = self.batch.codes("codes", self.nodes.length, "node_ids")
            self.record.add_checks(not_a_code(self.codes), self._both_codes)

    def _bad_node(self, position: int) -> str:
        return f"{self.nodes.describe(position)}, but node_var has {self.node_var.length} nodes, numbered from 0"

    def _bad_variable(self, position: int) -> str:
        row, index = divmod(position, self.nodes.length)
        variable = self.node_var.describe(row * self.node_var.length + int(self.nodes.row(row)[index]))
        return f"{self.nodes.describe(position)} and {variable}, but variables run from 1 to {self.num_vars}"

    def _both_codes(self, position: int) -> str:
        row, column = divmod(position, self.num_vars)
        named, codes = self.node_var.row(row)[self.nodes.row(row)] == column + 1, self.codes.row(row)
        return contradiction(self.codes, row, column + 1, named & (codes == TRUE), named & (codes == FALSE))

    def variables(self) -> Tensor:
        """In torch: [rows, count], with 0 for each bad entry."""
        rows, nodes = self.batch.rows, self.nodes.data
        known = (nodes >= 0) & (nodes < self.node_var.length)
        self.record.flag(self.check, ~known)
        padded = torch.nn.functional.pad(self.node_var.data, (1, 0)).expand(rows, -1)
        variables = padded.gather(1, torch.where(known, nodes + 1, 0).long().expand(rows, -1))
        valid = (variables >= 1) & (variables <= self.num_vars)
        self.record.flag(self.check + 1, ~valid)
        return torch.where(valid, variables, 0)

    def run(self, kernel: str, out: Tensor, *codes: Tensor | int | None) -> None:
        """In PTX."""
        items = self.batch.rows * self.nodes.length
        lists = *strided(self.node_var), self.node_var.length, *strided(self.nodes), *codes
        arguments = out, self.num_vars, *lists, self.nodes.length, items, self.record.word, self.check
        launch(kernel, items, *arguments, ids=self.node_var.data.dtype, nodes=self.nodes.data.dtype)

    def finish(self, out: Tensor) -> Tensor:
        self.record.finish()
        return out.view(*self.batch.shape, out.shape[1])


def _map_nodes_to_vars(num_vars: int, node_var: Tensor, node_ids: Tensor, validate: bool) -> Tensor:
    """The variable of each node, as int32."""
    lookup = _Lookup(num_vars, node_var, node_ids, validate)
    variables = lookup.variables().int()
    return lookup.finish(variables.masked_fill(variables == 0, BAD_VARIABLE))


def _set_evidence_from_nodes(
    num_vars: int, node_var: Tensor, node_ids: Tensor, codes: Tensor, validate: bool
) -> Tensor:
    """A code for each variable, from a code for each listed node."""
    lookup = _Lookup(num_vars, node_var, node_ids, validate, codes)
    variables, given, record = lookup.variables(), lookup.codes.data, lookup.record
    record.flag(lookup.check + 2, given > FALSE)
    true, false = (marks(torch.where(given == code, variables, 0), num_vars) for code in (TRUE, FALSE))
    record.flag(lookup.check + 3, true & false)
    return lookup.finish(true.to(torch.uint8).masked_fill(false, FALSE).masked_fill(record.faulted(), BAD_CODE))


def _fake_variables(num_vars: int, node_var: Tensor, node_ids: Tensor, validate: bool) -> Tensor:
    batch = Batch(node_var=node_var, node_ids=node_ids)
    return node_ids.new_empty((*batch.shape, node_ids.shape[-1]), dtype=torch.int32)


def _fake_codes(num_vars: int, node_var: Tensor, node_ids: Tensor, codes: Tensor, validate: bool) -> Tensor:
    batch = Batch(node_var=node_var, node_ids=node_ids, codes=codes)
    return node_ids.new_empty((*batch.shape, num_vars), dtype=torch.uint8)


def _map_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    yield 5, samples.ids(make, 4, 0, 1, 5), samples.ids(make, 3, 0, 2), False
    yield 5, samples.ids(make, 4, 0, 1, 5), samples.ids(make, [3, 0, 2], [0, 2, 3]).long(), False


def _large_map(make: Make, nbytes: int) -> tuple[Any, ...]:
    variables = samples.first_ids(make, nbytes // 12)
    return len(variables), variables, variables - 1, False


map_nodes_to_vars = define_op(
    "weights_map_nodes_to_vars",
    _map_nodes_to_vars,
    module="weights",
    fake=_fake_variables,
    samples=_map_samples,
    bench=_large_map,
    bytes_moved=lambda num_vars, node_var, nodes, _: total_bytes(nodes) + nodes.numel() * (node_var.itemsize + 4),
)

set_evidence_from_nodes = define_op(
    "weights_set_evidence_from_nodes",
    _set_evidence_from_nodes,
    module="weights",
    fake=_fake_codes,
    samples=lambda make: ((*args[:-1], samples.codes(make, 3), False) for args in _map_samples(make)),
    bench=lambda make, nbytes: (*_large_map(make, nbytes)[:-1], samples.codes(make, nbytes // 12), False),
    bytes_moved=lambda num_vars, node_var, nodes, codes, _: total_bytes(node_var, nodes, codes) + num_vars,
)


@map_nodes_to_vars.register("ptx", entry="weights_map_nodes_to_vars", block=BLOCK, min_arch=80)
def _map_nodes_to_vars_ptx(num_vars: int, node_var: Tensor, node_ids: Tensor, validate: bool) -> Tensor:
    lookup = _Lookup(num_vars, node_var, node_ids, validate)
    variables = node_ids.new_empty(lookup.batch.rows, lookup.nodes.length, dtype=torch.int32)
    lookup.run("map_nodes_to_vars", variables)
    return lookup.finish(variables)


@set_evidence_from_nodes.register("ptx", entry="weights_set_evidence_from_nodes", block=BLOCK, min_arch=80)
def _set_evidence_from_nodes_ptx(
    num_vars: int, node_var: Tensor, node_ids: Tensor, codes: Tensor, validate: bool
) -> Tensor:
    lookup = _Lookup(num_vars, node_var, node_ids, validate, codes)
    words, marked = blank_codes(lookup.batch.rows, num_vars, lookup.batch.device)
    lookup.run("set_evidence_from_nodes", words, *strided(lookup.codes))
    return lookup.finish(marked.masked_fill(lookup.record.faulted(), BAD_CODE))
