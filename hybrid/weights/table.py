"""The weight table, and what changes it in place."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from hybrid.runtime.faults import DataError, should_validate
from hybrid.weights import ops
from hybrid.weights.arguments import IDS, Data, Device, as_tensor, check_tables, check_tensor
from hybrid.weights.batch import Shape, broadcast_batch


class WeightTable:
    """The natural logs of each variable's two weights, [..., num_vars]. Variable v is column v - 1."""

    def __init__(self, log_true: Tensor, log_false: Tensor) -> None:
        check_tables(log_true, log_false)
        self.log_true = log_true
        self.log_false = log_false.clone() if log_false is log_true else log_false

    @property
    def num_vars(self) -> int:
        return self.log_true.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.log_true.device

    def to(self, device: Device | torch.dtype = None, dtype: torch.dtype | None = None) -> "WeightTable":
        if isinstance(device, torch.dtype):  # as Tensor.to
            device, dtype = None, device
        return WeightTable(self.log_true.to(device=device, dtype=dtype), self.log_false.to(device=device, dtype=dtype))

    def fill_leaves_(self, variables: Data, probs: Data, *, validate: bool | None = None) -> "WeightTable":
        """Gives these variables the weights p and 1 - p, replacing any evidence on them."""
        arguments = self._ids("variables", variables), self._probabilities("probs", probs)
        ops.fill_leaf(*self._to_change(), *arguments, should_validate(validate, self.device))
        return self

    def fill_choices_(
        self, variables: Data, if_true: Data, if_false: Data, *, validate: bool | None = None
    ) -> "WeightTable":
        """Gives these variables two weights each, replacing any evidence on them."""
        probs = self._probabilities("if_true", if_true), self._probabilities("if_false", if_false)
        variables, validate = self._ids("variables", variables), should_validate(validate, self.device)
        ops.fill_choice(*self._to_change(), variables, *probs, validate)
        return self

    def apply_evidence_(self, codes: Data, *, validate: bool | None = None) -> "WeightTable":
        """Zeroes the weight that each variable's code contradicts: 0 unknown, 1 true, 2 false."""
        codes, validate = self._ids("codes", codes), should_validate(validate, self.device)
        ops.apply_evidence(*self._to_change(), codes, validate)
        return self

    @contextlib.contextmanager
    def query(self, literals: Data, *, validate: bool | None = None) -> Iterator["WeightTable"]:
        """Within the block, a table in which these signed literals hold, [..., k] and padded with 0.

        It is this table, changed in place and restored exactly on exit. It is a copy where gradients flow, where
        the literals have more rows than the table, under torch.compile, and for a table that is not contiguous.
        """
        literals, validate = self._ids("literals", literals), should_validate(validate, self.device)
        check_tensor("literals", literals, IDS)
        batch = broadcast_batch({"log_true": self.log_true, "literals": literals})
        saved = self.log_true.new_empty(*batch, literals.shape[-1])
        if not self._can_change(batch):
            yield self._asked_copy(literals, saved, validate)
            return
        literals = literals.clone()  # the block may reuse the caller's tensor
        arguments = self.log_true, self.log_false, literals, saved
        try:
            ops.apply_query_vars(*arguments, validate)
        except DataError:  # bad data is found after the table has changed; every other error, before
            ops.restore_query_vars(*arguments, False)
            raise
        try:
            yield self
        finally:
            ops.restore_query_vars(*arguments, False)

    def _to_change(self) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and (self.log_true.requires_grad or self.log_false.requires_grad):
            # The backward of `build` reads the tables that it returned.
            self.log_true, self.log_false = self.log_true.clone(), self.log_false.clone()
        elif not torch.compiler.is_compiling() and self.log_true.is_set_to(self.log_false):
            self.log_false = self.log_false.clone()  # two views of one memory cannot take different weights
        return self.log_true, self.log_false

    def _can_change(self, batch: Shape) -> bool:
        true, false = self.log_true, self.log_false
        if torch.compiler.is_compiling() or true.requires_grad or false.requires_grad or batch != true.shape[:-1]:
            return False
        if (true.is_inference() or false.is_inference()) and not torch.is_inference_mode_enabled():
            return False
        apart = abs(true.data_ptr() - false.data_ptr()) >= true.nbytes
        return apart and true.is_contiguous() and false.is_contiguous()

    def _asked_copy(self, literals: Tensor, saved: Tensor, validate: bool) -> "WeightTable":
        # The kernel marks a blank table, and `where` carries the gradient of the weights that stay.
        true, false = (saved.new_zeros(*saved.shape[:-1], self.num_vars) for _ in "tf")
        ops.apply_query_vars(true, false, literals, saved, validate)
        return WeightTable(torch.where(true == 0, self.log_true, true), torch.where(false == 0, self.log_false, false))

    def _ids(self, name: str, data: Data) -> Tensor:
        return as_tensor(name, data, self.device, torch.int64)

    def _probabilities(self, name: str, data: Data) -> Tensor:
        return as_tensor(name, data, self.device, torch.float64)

    def __repr__(self) -> str:
        return f"WeightTable(shape={tuple(self.log_true.shape)}, dtype={self.log_true.dtype}, device='{self.device}')"
