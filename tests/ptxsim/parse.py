"""PTX text to a syntax.Module. ptxas has already accepted the text, so what fails here is unsupported, not wrong."""

import math

from .errors import SimulatorError, Unsupported
from .syntax import TYPES, Address, Element, Function, Group, Instruction, Label, Module, Name, Pair, Variable
from .tokens import Tokens, is_name

_SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const")
_LINKAGES = (".visible", ".extern", ".weak", ".common")
_ATTRIBUTES = (
    ".maxntid", ".reqntid", ".minnctapersm", ".maxnreg", ".noreturn",
    ".reqnctapercluster", ".explicitcluster", ".maxclusterrank",
)  # fmt: skip


def parse(text):
    tokens, module = Tokens(text), Module(text.split("\n"))
    try:
        while tokens.peek():
            _top_level(tokens, module)
    except Unsupported as error:
        line = tokens.line
        raise SimulatorError(f"unsupported PTX: {error}", line=line, text=module.lines[line - 1].strip()) from None
    return module


def _top_level(tokens, module):
    if tokens.accept(".version", ".target"):
        tokens.next()
        while tokens.accept(","):
            tokens.next()
    elif tokens.accept(".address_size"):
        tokens.expect("64")
    elif tokens.accept(".section"):
        tokens.skip_past("}")
    elif tokens.accept(".pragma"):
        tokens.skip_past(";")
    elif tokens.peek() in (".entry", ".func"):
        function = _function(tokens)
        if function.body is not None:
            module.functions[function.name] = function
    elif tokens.peek() in _SPACES:
        module.variables += _declaration(tokens)
    elif not tokens.accept(";", *_LINKAGES):
        raise Unsupported(f"the directive {tokens.peek()}")


def _function(tokens):
    def formals():
        return tokens.separated(lambda: _variable(tokens, _qualifiers(tokens)), ")") if tokens.accept("(") else []

    is_entry = tokens.next() == ".entry"
    results, name, parameters, attributes = formals(), tokens.next(), formals(), {}
    while attribute := tokens.accept(".pragma", *_ATTRIBUTES):
        if attribute == ".pragma":
            tokens.skip_past(";")
            continue
        values = []
        while tokens.accept(",") or tokens.peek()[0] not in ".{;":
            values.append(tokens.constant().value)
        attributes[attribute[1:]] = tuple(values)
    body = None if tokens.accept(";") else _scope(tokens)
    return Function(name, is_entry, results, parameters, attributes, body)


def _qualifiers(tokens):
    found, is_pointer = {"space": tokens.next()[1:]}, False
    while tokens.peek().startswith("."):
        word = tokens.next()[1:]
        if word == "align":
            align = tokens.factor().value
            if not is_pointer:  # after .ptr, the alignment and the space describe what is pointed to
                found["declared_align"] = align
        elif word == "attribute":  # managed memory is like any other here
            tokens.skip_past(")")
        elif word in TYPES:
            found["type"] = TYPES[word]
        elif word in ("v2", "v4"):
            found["lanes"] = int(word[1])
        elif word == "ptr" or (is_pointer and f".{word}" in _SPACES):
            is_pointer = True
        else:
            raise Unsupported(f"the qualifier .{word}")
    return found


def _declaration(tokens):
    qualifiers = _qualifiers(tokens)
    return tokens.separated(lambda: _variable(tokens, qualifiers), ";")


def _variable(tokens, qualifiers):
    variable = Variable(name=tokens.next(), **qualifiers)
    if tokens.accept("<"):
        variable.count = tokens.factor().value
        tokens.expect(">")
    while tokens.accept("["):
        variable.shape += (0 if tokens.peek() == "]" else tokens.constant().value,)
        tokens.expect("]")
    if tokens.accept("="):
        value = _operand(tokens)
        if variable.shape[:1] == (0,):
            variable.shape = (len(value.items), *variable.shape[1:])
        variable.initial = dict(_flatten(value, (*variable.shape, variable.lanes), 0))
    return variable


def _flatten(value, shape, start):
    if not isinstance(value, Group):
        yield start, value
        return
    for index, item in enumerate(value.items):
        yield from _flatten(item, shape[1:], start + index * math.prod(shape[1:]))


def _scope(tokens):
    tokens.expect("{")
    items = []
    while not tokens.accept("}"):
        if tokens.peek() == "{":
            items.append(_scope(tokens))
        elif tokens.peek() in _SPACES:
            items += _declaration(tokens)
        elif tokens.accept(".pragma"):
            tokens.skip_past(";")
        elif tokens.peek(1) == ":":
            name, _ = tokens.next(), tokens.next()
            targets = tokens.separated(tokens.next, ";") if tokens.accept(".branchtargets") else ()
            items.append(Label(name, tuple(targets)))
        elif not tokens.accept(";"):
            items.append(_instruction(tokens))
    return items


def _instruction(tokens):
    guard = None
    if tokens.accept("@"):
        negated = bool(tokens.accept("!"))
        guard = Name(tokens.next(), negated=negated)
    line, opcode = tokens.line, tokens.next()
    if not is_name(opcode):
        raise Unsupported(f"the directive {opcode}")
    while tokens.peek().startswith("."):
        opcode += tokens.next()

    def operand():
        if opcode.startswith("call") and tokens.accept("("):
            return Group(tokens.separated(lambda: _operand(tokens), ")"))
        return _operand(tokens)

    return Instruction(opcode, tokens.separated(operand, ";"), guard, line)


def _offset(tokens):
    return tokens.constant().value if tokens.peek() in ("+", "-") else 0


def _operand(tokens):
    if tokens.accept("{"):
        return Group(tokens.separated(lambda: _operand(tokens), "}"))
    if tokens.accept("["):
        inner = _operand(tokens)
        tokens.expect("]")
        return Address(inner.name, inner.offset) if isinstance(inner, Name) else Address(None, inner.value)
    if is_name(tokens.peek(1)) and tokens.accept("!"):
        return Name(tokens.next(), negated=True)
    if not is_name(tokens.peek()):
        return tokens.constant()
    name = tokens.next()
    if name == "generic" and tokens.accept("("):
        name = tokens.next()
        tokens.expect(")")
        return Name(name, _offset(tokens), generic=True)
    if tokens.accept("|"):
        return Pair(Name(name), Name(tokens.next()))
    if tokens.accept("["):
        index = _operand(tokens)
        tokens.expect("]")
        return Element(name, index)
    return Name(name, _offset(tokens))
