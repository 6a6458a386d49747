"""`#pragma inline`: puts each function's body in place of its calls.

ptxas inlines nothing, so constants and the knowledge that a warp is converged would be lost at every call. This
handles functions with `.reg` parameters whose closing brace starts a line, and calls that stand on a line alone.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

Tag = TypeVar("Tag")

MOST_LINES = 1_000_000

_HEAD = re.compile(r"\.func\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)\s*\{\s*$")
_REGISTER = re.compile(r"\.reg\s+(\.\w+)\s+([%\w]+)")
_CALL = re.compile(
    r"\s*(?:@(?P<negated>!?)(?P<guard>[%\w]+)\s+)?call(?:\.uni)?\s+(?:\((?P<results>[^)]*)\)\s*,\s*)?"
    r"(?P<name>\w+)\s*(?:,\s*\((?P<arguments>[^)]*)\))?\s*;\s*$"
)


class _Function(NamedTuple, Generic[Tag]):
    results: list[tuple[str, str]]  # (type, name)
    parameters: list[tuple[str, str]]
    body: list[tuple[str, Tag]]


def inline(lines: list[tuple[str, Tag]]) -> list[tuple[str, Tag]]:
    """Each line keeps its tag, which says where it came from."""
    functions, rest = _split(lines)
    numbers = itertools.count()

    def expand(lines: list[tuple[str, Tag]], inside: tuple[str, ...]) -> Iterator[tuple[str, Tag]]:
        for text, tag in lines:
            call = _CALL.match(text)
            if not call or call["name"] not in functions:
                yield text, tag
                continue
            if call["name"] in inside:
                raise ValueError(f"#pragma inline: {call['name']} calls itself")
            function, suffix = functions[call["name"]], f"_inlined_{next(numbers)}"
            opening, closing = _frame(call, function, suffix)
            body = [(re.sub(r"\bret(\.uni)?\s*;", f"bra END{suffix};", line), its) for line, its in function.body]
            yield opening, tag
            yield from expand(body, (*inside, call["name"]))
            yield closing, tag

    expanded = list(itertools.islice(expand(rest, ()), MOST_LINES + 1))
    if len(expanded) > MOST_LINES:
        raise ValueError(f"#pragma inline: the result is longer than the limit of {MOST_LINES:,} lines")
    return expanded


def _split(lines: list[tuple[str, Tag]]) -> tuple[dict[str, _Function[Tag]], list[tuple[str, Tag]]]:
    functions, rest, remaining = {}, [], iter(lines)
    for first in remaining:
        taken = [first]
        if first[0].startswith(".func"):
            while not re.search("[{;]", taken[-1][0]) and (line := next(remaining, None)):
                taken.append(line)
            head = _HEAD.match(text := " ".join(text for text, _ in taken))
            if head and ".param" not in text:
                body = list(itertools.takewhile(lambda line: not line[0].startswith("}"), remaining))
                registers = (_REGISTER.findall(head[part] or "") for part in ("results", "parameters"))
                functions[head["name"]] = _Function(next(registers), next(registers), body)
                continue
        rest += taken
    return functions, rest


def _frame(call: re.Match[str], function: _Function[Tag], suffix: str) -> tuple[str, str]:
    """What goes before and after a body. Values pass through an outer scope, since the body's names may hide them."""
    results, arguments = (re.findall(r"[^,\s][^,]*", call[part] or "") for part in ("results", "arguments"))
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        raise ValueError(f"#pragma inline: `{call[0].strip()}` does not match the parameters of {call['name']}")
    outer, inner, leave, hand_over = [], [], [], []
    if call["guard"]:
        outer.append(f"@{'' if call['negated'] else '!'}{call['guard']} bra SKIP{suffix};")
    for (kind, name), argument in zip(function.parameters, arguments, strict=True):
        # The call overwrites this register anyway, so the body works in it: ptxas would keep a loop counter's copy.
        # An untyped parameter is copied, since the body may use it in ways that the caller's type forbids.
        if name == argument.strip() and name in map(str.strip, results) and not kind.startswith(".b"):
            continue
        outer.append(f".reg {kind} {name}{suffix}; mov{kind} {name}{suffix}, {argument};")
        inner.append(f".reg {kind} {name}; mov{kind} {name}, {name}{suffix};")
    for (kind, name), result in zip(function.results, results, strict=True):
        outer.append(f".reg {kind} {name}{suffix};")
        inner.append(f".reg {kind} {name};")
        leave.append(f"mov{kind} {name}{suffix}, {name};")
        hand_over.append(f"mov{kind} {result}, {name}{suffix};")
    closing = [f"END{suffix}:", *leave, "}", *hand_over, f"SKIP{suffix}:", "}"]
    return " ".join(["{", *outer, "{", *inner]), " ".join(closing)
