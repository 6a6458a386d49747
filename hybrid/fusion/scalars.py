"""Python numbers in a traced function. Arithmetic among them runs on the host, and the kernel takes the results."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn


class ValueNeeded(BaseException):  # so that the function's own `except Exception` lets it pass
    """The function looked at a number, as `if` and `math.sqrt` do, so the kernel must be made for its value."""

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Scalar", *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = [*others, self] if reflected else [self, *others]
        scalars = [each for each in operands if type(each) is Scalar]
        readers = [each.read if type(each) is Scalar else lambda args, fixed=each: fixed for each in operands]
        result = Scalar(
            self.name,
            function(*map(example_of, operands)),
            lambda args: function(*[read(args) for read in readers]),
            frozenset().union(*(each.positions for each in scalars)),
            (function, *map(key_of, operands)),
        )
        if function is operator.pow and not any(isinstance(each, float) for each in operands):
            result.need_value()  # its type depends on the exponent's sign
        return result

    return method


class Scalar:
    """`read` computes it from the arguments of a call, and `recipe` is equal for scalars that it computes alike."""

    def __init__(
        self, name: str, example: Any, read: Callable[[Sequence[Any]], Any], positions: frozenset[int], recipe: Hashable
    ) -> None:
        self.name, self.example, self.read, self.positions, self.recipe = name, example, read, positions, recipe

    @staticmethod
    def at(position: int, name: str, example: Any) -> "Scalar":
        return Scalar(name, example, operator.itemgetter(position), frozenset([position]), position)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the function's isinstance checks
        return type(self.example)

    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        """Its presence makes torch accept this object as an argument, and pass the call to the traced tensor."""
        return NotImplemented

    def need_value(self, *others: Any) -> NoReturn:
        raise ValueNeeded(self.positions)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __neg__, __pos__, __abs__ = _arithmetic(operator.neg), _arithmetic(operator.pos), _arithmetic(operator.abs)
    __bool__ = __float__ = __int__ = __index__ = __hash__ = __str__ = __repr__ = need_value
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = need_value


def key_of(value: Any) -> object:
    """Tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for NaN."""
    if type(value) is Scalar:
        return type(value.example), value.recipe
    return repr(float(value) if isinstance(value, float) else value)


def example_of(value: Any) -> Any:
    return value.example if type(value) is Scalar else value
