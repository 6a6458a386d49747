"""What an optimizer knows of each of its parameters, so that a step on any subset of them runs no Python for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, repeat
from operator import attrgetter, call, eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.optim.layouts import dense_strides, lies_as
from hybrid.optim.ops import Lists, check_lists
from hybrid.runtime import private
from hybrid.runtime.tensors import tensor_obstacle

Guard = Callable[..., bool]

# One guard for all tensors takes half the time of one for each parameter, but making it costs about this many steps.
_STEPS_BEFORE_ONE_GUARD = 8


class Traits(NamedTuple):
    """All that the choice of a kernel depends on, of one tensor."""

    device: torch.device
    dtype: torch.dtype
    obstacle: str | None


class Kind(NamedTuple):
    """What the parameters of one launch have in common."""

    param: Traits
    grad: Traits
    state: tuple[Traits, ...]


@dataclass(eq=False, slots=True)
class _Member:
    guard: Guard  # whether the parameter, its gradient and its state are still like those that were checked
    kind: int = -1
    irregular: bool = False


@dataclass(eq=False, slots=True)
class Selection:
    """The parameters of one kind in a step. Later steps with the same ones get the same object."""

    kind: Kind
    mask: list[bool] | None  # None for all
    irregular: list[int]  # which of them have a tensor that the kernels cannot read in place


def _never(*tensors: Tensor) -> bool:
    return False


_UNKNOWN = _Member(_never)


class Roster:
    """Sorts parameters into kinds. Each is checked when first seen, and again whenever its guard fails."""

    def __init__(self) -> None:
        self._members: dict[int, _Member] = {}
        self._kinds: dict[Kind, int] = {}
        self._latest: list[_Member] = []
        self._selections: list[Selection] = []
        self._repeats, self._all_hold = 0, _never

    def split(self, keys: list[int], lists: Lists) -> list[tuple[Selection, Lists]]:
        """`keys` name the parameters. The guards decide, so a key that passes to another one does no harm."""
        rows = lists.rows()
        members = list(map(self._members.get, keys, repeat(_UNKNOWN)))
        if members != self._latest or not self._all_hold(*chain(*rows)):
            holding = list(map(call, map(attrgetter("guard"), members), *rows))
            if not all(holding):
                self._admit([not holds for holds in holding], keys, lists)
                members = list(map(self._members.__getitem__, keys))
            if members != self._latest:
                self._selections, self._latest = self._select(members), members
                self._repeats, self._all_hold = 0, _never
            self._repeats += 1
            if self._repeats == _STEPS_BEFORE_ONE_GUARD and private.tensor_guard:
                self._all_hold = private.tensor_guard(list(chain(*rows)))
        return [(each, lists if each.mask is None else lists.only(each.mask)) for each in self._selections]

    def _admit(self, mask: list[bool], keys: list[int], lists: Lists) -> None:
        new = lists.only(mask)
        if any(grad.layout is not torch.strided for grad in new.grads):
            raise RuntimeError("AdamW does not support sparse gradients; consider torch.optim.SparseAdam")
        check_lists(new)
        for key, tensors in zip(compress(keys, mask), zip(*new.rows(), strict=True), strict=True):
            param, grad, *state, step = tensors
            if not torch.is_inference_mode_enabled() and any(each.is_inference() for each in (param, *state, step)):
                raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
            traits = [Traits(tensor.device, tensor.dtype, tensor_obstacle(tensor)) for tensor in tensors]
            kind = self._kinds.setdefault(Kind(traits[0], traits[1], tuple(traits[2:])), len(self._kinds))
            if any(each.obstacle for each in traits):
                self._members[key] = _Member(_never, kind, irregular=True)
            else:
                strides = dense_strides(param)
                irregular = not all(lies_as(tensor, strides) for tensor in (param, grad, *state))
                self._members[key] = _Member((private.tensor_guard or _plain_guard)(tensors), kind, irregular)

    def _select(self, members: list[_Member]) -> list[Selection]:
        numbers, kinds = list(map(attrgetter("kind"), members)), list(self._kinds)
        present, selections = dict.fromkeys(numbers), []
        for number in present:
            mask = None if len(present) == 1 else list(map(eq, numbers, repeat(number)))
            irregular = map(attrgetter("irregular"), members if mask is None else compress(members, mask))
            selections.append(Selection(kinds[number], mask, list(compress(count(), irregular))))
        return selections


def _plain_guard(tensors: Sequence[Tensor]) -> Guard:
    def describe(each: Tensor) -> Any:
        frozen = each.is_inference() and not torch.is_inference_mode_enabled()
        return tensor_obstacle(each) or (each.shape, each.stride(), each.dtype, each.device, frozen)

    known = list(map(describe, tensors))
    return lambda *given: list(map(describe, given)) == known
