"""Ops: defining one, and registering its kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from hybrid.core import choice as choices
from hybrid.core import fast_call, registry, tracing
from hybrid.core.declaration import Declaration
from hybrid.core.registry import KernelEntry, KernelId
from hybrid.core.signatures import Function

F = TypeVar("F", bound=Function)

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
COMMON_REALS = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_REFERENCE_RANK = 100

ops_by_name: dict[str, "Op"] = {}


class Op(Declaration):
    """A callable with the signature of its reference. See `define_op`."""

    __call__: Function

    def __init__(self, name: str, reference: Function, **options: Any) -> None:
        super().__init__(name, reference, **options)
        entries = fast_call.build(self)
        self.bind, self.call = entries.bind, entries.call
        # Python looks __call__ up on the class. One with the op's own signature saves packing the arguments.
        self.__class__ = type(name, (Op,), {"__call__": entries.method})
        self.operator, self.in_place_operator = tracing.define_operators(self)
        self.__name__, self.__doc__, self.__signature__ = name, reference.__doc__, self.signature

    def call_on(self, backend: str, *args: Any) -> Any:
        """For a composite: calls this op, with every argument by position, on the composite's backend."""
        if torch.compiler.is_dynamo_compiling():
            return tracing.call(self, args, choices.preferring(backend))
        return choices.call_under(choices.preferring(backend), self.call, *args)

    def register(
        self,
        backend: str,
        variant: str | None = None,
        supports: Callable[..., bool | str] | None = None,
        *,
        suits: Callable[..., bool | str] | None = None,
        dtypes: Sequence[torch.dtype] | None = None,
        entry: str | None = None,
        block: tuple[int, int, int] | None = None,
        shared: int | None = None,
        tensor_cores: bool = False,
        min_arch: int = 80,
        rank: int = 0,
        planned: bool = False,
        composite: bool = False,
        replace: bool = False,
    ) -> Callable[[F], F]:
        """Decorates an implementation with the reference's signature.

        `supports(*args)` returns True, or why not. Its answer is kept for all calls with the same shapes, strides,
        dtypes, device, 16-byte alignment and other arguments. `dtypes` are those of the first tensor.
        `suits(*args)` answers in the same way, but only to steer: a kernel that does not suit a call ranks last.
        With `planned`, the function runs once for each such kind of call, and returns what to call.
        A `composite` is made of other ops, with every argument by position; torch.compile traces it and `supports`.
        """

        def decorate(function: F) -> F:
            run = self.by_position(function) if planned else function
            can, should = (each and self.by_position(each) for each in (supports, suits))
            if (older := self.older) and older.is_all_known_to(function):
                run = older.planning(function) if planned else older.calling(function)
                can, should = older.supporting(supports), suits and older.calling(suits)
            for dtype in dtypes or (None,):
                kernel = KernelEntry(
                    id=KernelId(self.module, self.name, dtype, variant),
                    backend=backend,
                    function=run,
                    supports=can,
                    suits=should,
                    entry_point=entry or getattr(function, "__name__", self.name),
                    block=block,
                    shared=shared,
                    tensor_cores=tensor_cores,
                    min_arch=min_arch,
                    rank=rank,
                    planned=planned,
                    composite=composite,
                )
                registry.register(kernel, replace=replace)
                self.composite = kernel if composite else self.composite
            return function

        return decorate

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)  # so that models which hold an op can be copied and pickled

    def __repr__(self) -> str:
        return f"<hybrid op {self.name}({', '.join(self.parameters)})>"


def find_op(name: str) -> Op:
    if name not in ops_by_name:
        raise registry.KernelNotFound(f"unknown op {name!r}; `hybrid list` shows them all")
    return ops_by_name[name]


def define_op(
    name: str,
    reference: Function,
    *,
    backward: Function | None = None,
    samples: Callable[[Any], Iterable[tuple[Any, ...]]] | None = None,
    module: str = "user",
    **options: Any,
) -> Op:
    """Declares an op by its torch `reference`, which defines the result and serves whatever no kernel does.

    `backward(grad, result, *args)` returns a gradient or None for each argument. Without it, and for second
    derivatives, the reference is differentiated. `samples(make)` yields tuples of arguments, built from
    `make(*shape)`. docs/extending.md lists the other options. Defining one of your own ops again replaces it.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"an op's name must be an ASCII identifier, not {name!r}")
    if name in ops_by_name and (ops_by_name[name].module != module or module != "user"):
        raise ValueError(f"the name {name!r} is taken by an op of module {ops_by_name[name].module!r}")
    op = Op(name, reference, backward=backward, samples=samples, module=module, **options)
    registry.forget(module, name)
    if name in ops_by_name:
        ops_by_name[name].replaced = True
    reference_entry = KernelEntry(
        KernelId(module, name), "torch", op.call_reference, entry_point="reference", min_arch=0, rank=_REFERENCE_RANK
    )
    registry.register(reference_entry)
    ops_by_name[name] = op
    choices.op_names.add(name)
    return op
