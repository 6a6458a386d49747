"""A module as a function of its arguments and its own tensors."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybrid.core.op import Op
from hybrid.emit.values import EmitError
from hybrid.runtime import private
from hybrid.runtime.module_calls import CHILDREN, TENSOR_TABLES, UNSAVED_BUFFERS


class State:
    """Where a module's parameters and buffers are kept. They are looked up at each call, since `to` replaces some."""

    def __init__(self, module: nn.Module) -> None:
        if not private.module_tables_work:
            raise EmitError(f"modules cannot be fused in torch {torch.__version__}; fuse a function of their tensors")
        self.module = module
        self._places = [
            (f"{path}_{name}".strip("_"), vars(owner)[table], name)
            for path, owner in module.named_modules()
            for table in TENSOR_TABLES
            for name, tensor in vars(owner)[table].items()
            if tensor is not None
        ]

    @property
    def names(self) -> list[str]:
        return [re.sub(r"\W", "_", f"own{at}_{name}") for at, (name, _, _) in enumerate(self._places)]

    def tensors(self) -> list[Tensor]:
        return [table[name] for _, table, name in self._places]

    def call(self, tensors: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """The module's result with these in place of its own. A copy holds them, since another thread may use it."""
        own = self.tensors()
        if all(given is its for given, its in zip(tensors, own, strict=True)):
            return self.module(*args, **kwargs)
        replacements = dict(zip(map(id, own), tensors, strict=True))
        copies = {id(original): copy.copy(original) for original in self.module.modules()}
        for each in copies.values():
            for table in TENSOR_TABLES:
                vars(each)[table] = {name: replacements.get(id(x), x) for name, x in vars(each)[table].items()}
            vars(each)[CHILDREN] = {name: copies.get(id(child)) for name, child in vars(each)[CHILDREN].items()}
        before = [_attributes(each) for each in copies.values()]
        result = copies[id(self.module)](*args, **kwargs)
        if before != [_attributes(each) for each in copies.values()]:
            raise EmitError(f"{type(self.module).__name__} cannot be fused: its forward assigns to its attributes")
        return result


def _attributes(module: nn.Module) -> dict[str, int]:
    tables = vars(module), *(vars(module)[table] for table in TENSOR_TABLES)
    return {name: id(value) for table in tables for name, value in table.items()}


def with_state(state: State, signature: inspect.Signature) -> Callable[..., Any]:
    """A function of the module's tensors, and then its arguments."""
    count = len(state.names)

    def function(*args: Any, **kwargs: Any) -> Any:
        return state.call(args[:count], *args[count:], **kwargs)

    own = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in state.names]
    function.__signature__ = signature.replace(parameters=[*own, *signature.parameters.values()])  # type: ignore[attr-defined]
    function.__name__, function.__doc__ = type(state.module).__name__, state.module.__doc__
    return function


class FusedModule(nn.Module):
    """What `fuse` makes of a module with parameters or buffers. It shares them, under the same names."""

    def __init__(self, state: State, op: Op, fuse: Callable[[nn.Module], Any]) -> None:
        super().__init__()
        shared = (*TENSOR_TABLES, CHILDREN, UNSAVED_BUFFERS)
        vars(self).update({name: vars(state.module)[name] for name in shared}, _state=state, _op=op, _fuse=fuse)
        self.training = state.module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._state.module(*args, **kwargs)
        return self._op(*self._state.tensors(), *args, **kwargs)

    def train(self, mode: bool = True) -> "FusedModule":
        self._state.module.train(mode)
        self.training = mode
        return self

    def as_op_call(self, args: Sequence[Any]) -> tuple[Op, Sequence[Any]]:
        """For `explain`, `compare` and `tune`."""
        return self._op, (*self._state.tensors(), *args)

    def ptx(self, *args: Any, **options: Any) -> str:
        return self._op.ptx(*self._state.tensors(), *args, **options)

    def unwatched(self) -> str | None:
        return self._op.unwatched()

    def extra_repr(self) -> str:
        return f"{type(self._state.module).__name__}({self._state.module.extra_repr()})"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self._state.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_the_originals = "_state" in vars(self) and name not in vars(self) and name in vars(self._state.module)
        setattr(self._state.module, name, value) if is_the_originals else super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._fuse, (self._state.module,)
