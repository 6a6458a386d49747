"""What a function's bytecode reads from outside itself.

Only the instructions listed here are understood, so one that a later Python adds costs speed and never a wrong result.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# These touch only the stack and the values on it.
_HARMLESS = frozenset(
    """BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE
    BUILD_STRING BUILD_TUPLE CACHE CALL CALL_FUNCTION_EX CALL_KW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
    COPY_FREE_VARS DICT_MERGE DICT_UPDATE END_FOR FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_ITER IS_OP
    KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST
    LOAD_SPECIAL MAKE_CELL MAKE_FUNCTION MAP_ADD NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_TOP PRECALL PUSH_EXC_INFO
    PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_ADD SET_FUNCTION_ATTRIBUTE
    SET_UPDATE SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE
    WITH_EXCEPT_START YIELD_VALUE INTRINSIC_LIST_TO_TUPLE INTRINSIC_STOPITERATION_ERROR
    INTRINSIC_UNARY_POSITIVE""".split()  # noqa: SIM905
)
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    **dict.fromkeys(["LOAD_DEREF", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_FAST_AND_CLEAR"], "LOAD_FAST"),
    **dict.fromkeys(["STORE_DEREF", "DELETE_FAST", "DELETE_DEREF"], "STORE_FAST"),
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class Step(NamedTuple):
    is_attribute: bool  # or an item
    key: Any


class Path(NamedTuple):
    """Such as `objects[0].scale`."""

    is_global: bool
    name: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return self.name + "".join(f".{key}" if is_attribute else f"[{key!r}]" for is_attribute, key in self.steps)


class Reads(NamedTuple):
    paths: list[Path]
    attributes: set[str]  # that it takes of values which no path names
    unknown: list[str]  # whatever else it does


class _Instruction(NamedTuple):
    name: str
    value: Any = None


@functools.lru_cache(1024)
def reads_of(code: CodeType, outer: frozenset[str]) -> Reads:
    """`outer` names the variables that hold something from outside. Nested functions are included."""
    found, instructions, at = Reads([], set(), []), [*_instructions(code)], 0
    while at < len(instructions):
        name, value = instructions[at]
        at += 1
        if name == "LOAD_GLOBAL" or (name == "LOAD_FAST" and value in outer):
            steps, at = _steps(instructions, at)
            found.paths.append(Path(name == "LOAD_GLOBAL", value, steps))
        elif name == "LOAD_ATTR":
            found.attributes.add(value)
        elif name == "STORE_FAST" and value in outer:
            found.unknown.append(f"an assignment to {value}")
        elif name not in _HARMLESS and name not in ("LOAD_FAST", "STORE_FAST") and "JUMP" not in name:
            found.unknown.append(f"the instruction {name}")
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            inner = reads_of(nested, outer.intersection(nested.co_freevars))
            found.paths.extend(inner.paths)
            found.attributes.update(inner.attributes)
            found.unknown.extend(inner.unknown)
    return found


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """In one spelling for all versions of Python."""
    for each in dis.get_instructions(code):
        if each.is_jump_target:  # ends a path, since another value may arrive here
            yield _Instruction("NOP")
        if each.opname in _PAIRS:
            yield from map(_Instruction, _PAIRS[each.opname], each.argval)
        elif each.opname == "CALL_INTRINSIC_1":
            yield _Instruction(each.argrepr)
        elif each.opname == "BINARY_OP" and each.argrepr == "[]":
            yield _Instruction("BINARY_SUBSCR")
        elif each.opname != "EXTENDED_ARG":
            yield _Instruction(_SYNONYMS.get(each.opname, each.opname), each.argval)


def _steps(instructions: list[_Instruction], at: int) -> tuple[tuple[Step, ...], int]:
    """The attributes and constant items that are taken from `at` on, and where they end."""
    steps = []
    while True:
        match instructions[at : at + 2]:
            case [("LOAD_ATTR", name), *_]:
                steps.append(Step(True, name))
                at += 1
            case [("LOAD_CONST", int() | str() as key), ("BINARY_SUBSCR", _)]:
                steps.append(Step(False, key))
                at += 2
            case _:
                return tuple(steps), at
