"""A descriptor as PTX text."""

import collections
import functools
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from hybrid.emit.bindings import VECTOR_BYTES, Access, Binding
from hybrid.emit.descriptor import Descriptor, shared_bytes
from hybrid.emit.types import FLOATS, REGISTERS, Register
from hybrid.emit.values import EmitError, Step, Value
from hybrid.ptx.targets import Target, lowest_version, version_text
from hybrid.runtime.strides import dtype_name

# {t} is the first operand's type, {b} its bits, and {rn} the rounding of a float. Naming that stops ptxas from fusing
# a multiplication with an addition, so every GPU gives the same bits.
_MNEMONICS = {
    "add": "add{rn}.{t}", "sub": "sub{rn}.{t}", "mul": "mul{rn_or_lo}.{t}", "div": "div.rn.{t}",
    "quotient": "div.{t}", "rem": "rem.{t}", "sqrt": "sqrt.rn.{t}", "neg": "neg.{t}", "abs": "abs.{t}",
    "and": "and.{b}", "or": "or.{b}", "xor": "xor.{b}", "not": "not.{b}", "shl": "shl.{b}", "shr": "shr.{t}",
    "lt": "setp.lt.{t}", "le": "setp.le.{t}", "gt": "setp.gt.{t}", "ge": "setp.ge.{t}", "eq": "setp.eq.{t}",
    "ne": "setp.ne{unordered}.{t}", "min": "min{nan}.{t}", "max": "max{nan}.{t}", "fma": "{fma}.{t}",
    "floor": "cvt.rmi.{t}.{t}", "ceil": "cvt.rpi.{t}.{t}", "trunc": "cvt.rzi.{t}.{t}", "round": "cvt.rni.{t}.{t}",
    "high": "mul.hi.{t}", "select": "selp.{t}", "copy": "mov.{t}", "set": "mov.{t}", "view": "mov.{b}",
    "pack_float16": "cvt.rn.f16x2.f32", "pack_bfloat16": "cvt.rn.bf16x2.f32",
    "rough_exp2": "ex2.approx.f32", "flushed_exp2": "ex2.approx.ftz.f32", "flushed_reciprocal": "rcp.approx.ftz.f32",
    "rough_reciprocal": "rcp.approx.f32",  # only in descriptors that the first release pickled
}  # fmt: skip
_FOR_FLOATS = {"rn": ".rn", "rn_or_lo": ".rn", "unordered": "u", "fma": "fma.rn"}
_FOR_INTEGERS = {"rn": "", "rn_or_lo": ".lo", "unordered": "", "fma": "mad.lo"}
_SHUFFLES = {"up": ("up", 0), "down": ("down", 31), "xor": ("bfly", 31), "index": ("idx", 31)}
_SPACES = {"global": "global", "read_only": "global.nc", "shared": "shared"}
_HALF = Register("b16", "b16", "%h")


def to_ptx(descriptors: Descriptor | Sequence[Descriptor], arch: str = "sm_80") -> str:
    """A module with one kernel for each descriptor, named `descriptor.name`. It also runs on later architectures."""
    kernels = [descriptors] if isinstance(descriptors, Descriptor) else list(descriptors)
    target = Target.parse(arch)
    if target.number < 80:
        raise ValueError(f"emitted kernels need sm_80 or later, not {target}")
    if len({kernel.name for kernel in kernels}) < len(kernels):
        raise EmitError("two kernels of one module have the same name")
    header = f".version {version_text(lowest_version(str(target)))}\n.target {target}\n.address_size 64\n"
    return "\n".join([header, *(_Entry(kernel).text() for kernel in kernels)])


def _live(steps: list[Step], used: set[object]) -> list[Step]:
    """Without the steps whose results nothing reads. `used` gains the values and bindings of the others."""
    kept = []
    for step in reversed(steps):
        if step.bodies:
            step = Step(step.op, step.results, step.operands, None, tuple(_live(body, used) for body in step.bodies))
        elif step.results and used.isdisjoint(step.results):
            continue
        used.update(step.operands)
        if step.op in ("load", "store", "prefetch", "record"):
            used.add(step.detail if step.op == "record" else Access(*step.detail).binding)
        elif step.op == "copy_later":
            used.update(access.binding for access in step.detail)
        kept.append(step)
    return kept[::-1]


@functools.cache
def _mnemonic(op: str, dtype: torch.dtype) -> str:
    suffix = REGISTERS[dtype].suffix
    parts = _FOR_FLOATS if dtype in FLOATS else _FOR_INTEGERS
    bits = suffix if dtype == torch.bool else f"b{suffix[1:]}"
    return _MNEMONICS[op].format(t=suffix, b=bits, nan=".NaN" * (dtype == torch.float32), **parts)


def _immediate(value: Value) -> str:
    if value.dtype == torch.float64:
        return "0d" + struct.pack(">d", value.constant).hex().upper()
    if value.dtype == torch.float32:
        with np.errstate(over="ignore"):
            return f"0f{np.float32(value.constant).view(np.uint32):08X}"
    return hex(value.constant) if value.constant >= 1 << 16 else str(value.constant)


class _Entry:
    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.lines: list[str] = []
        self.registers: dict[object, str] = {}
        self.counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self.labels = 0

    def text(self) -> str:
        used: set[object] = set()
        body = _live(self.descriptor.body, used)
        arrays = [each for each in self.descriptor.bindings if each.space == "shared" and each in used]
        parameters = list(self._parameters(used))
        for array in arrays:
            self.write("mov.u64", self._address_register(array), f"shared_{array.name}")
        self._block(body)
        declarations = [f"    .reg .{storage} {prefix}<{count}>;" for (storage, prefix), count in self.counts.items()]
        declarations += [f"    .shared .align 16 .b8 shared_{each.name}[{shared_bytes(each)}];" for each in arrays]
        head = [f".visible .entry {self.descriptor.name}(", *parameters, ")"]
        if self.descriptor.most_threads:
            head.append(f".maxntid {self.descriptor.most_threads}")
        return "\n".join([*head, "{", *sorted(declarations), "", *self.lines, "    ret;", "}", ""])

    def _parameters(self, used: set[object]) -> Iterator[str]:
        for number, (name, parameter) in enumerate(self.descriptor.parameters.items(), 1):
            comma = "," * (number < len(self.descriptor.parameters))
            if isinstance(parameter, Binding):
                kind = f"{dtype_name(parameter.dtype)}[], {parameter.space.replace('_', '-')}"
                yield f"    .param .u64 arg_{name}{comma}".ljust(43) + f" // {kind}"
                if parameter in used:
                    self.write("ld.param.u64", self._address_register(parameter), f"[arg_{name}]")
            else:
                yield f"    .param .{REGISTERS[parameter.dtype].suffix} arg_{name}{comma}"
                if parameter in used:
                    self.write(f"ld.param.{REGISTERS[parameter.dtype].suffix}", self.of(parameter), f"[arg_{name}]")

    def write(self, mnemonic: str, *operands: object, note: str = "") -> None:
        line = f"    {mnemonic} {', '.join(map(str, operands))}".rstrip() + ";"
        self.lines.append(f"{line:<59} // {note}" if note else line)

    def _new(self, kind: Register) -> str:
        self.counts[kind.storage, kind.prefix] += 1
        return f"{kind.prefix}{self.counts[kind.storage, kind.prefix] - 1}"

    def _address_register(self, binding: Binding) -> str:
        return self.registers.setdefault(binding, self._new(REGISTERS[torch.uint64]))

    def of(self, value: Value, in_register: bool = False) -> str:
        if value.constant is None:
            if value not in self.registers:
                self.registers[value] = self._new(REGISTERS[value.dtype])
            return self.registers[value]
        if value.dtype != torch.bool and not in_register:
            return _immediate(value)
        register = self._new(REGISTERS[value.dtype])
        if value.dtype == torch.bool:
            self.write("setp.eq.u32", register, int(value.constant), 1)
        else:
            self.write(_mnemonic("copy", value.dtype), register, _immediate(value), note=_floats_in([value]))
        return register

    def _block(self, steps: list[Step]) -> None:
        for step in steps:
            getattr(self, f"_{step.op}", self._plain)(step)

    def _plain(self, step: Step) -> None:
        dtype, in_register = step.operands[0].dtype, step.op.startswith(("view", "pack", "rough", "flushed"))
        operands = [self.of(operand, in_register) for operand in step.operands]
        results = [self.of(result) for result in step.results]
        self.write(_mnemonic(step.op, dtype), *results, *operands, note=_floats_in(step.operands))
        if step.op in ("min", "max") and dtype == torch.float64:  # which has no .NaN form
            either = self._new(REGISTERS[torch.bool])
            self.write("setp.nan.f64", either, *operands)
            self.write(f"@{either} mov.f64", *results, "0d7FF8000000000000", note="nan")

    def _cast(self, step: Step) -> None:
        (result,), (source,) = step.results, step.operands
        if result.dtype not in FLOATS:
            rounding = ".rzi" * (source.dtype in FLOATS)
        else:
            rounding = "" if source.dtype == torch.float32 else ".rn"
        types = f"{REGISTERS[result.dtype].suffix}.{REGISTERS[source.dtype].suffix}"
        self.write(f"cvt{rounding}.{types}", self.of(result), self.of(source, True))

    def _from_float16(self, step: Step) -> None:
        self.write("cvt.u16.u32", half := self._new(_HALF), self.of(step.operands[0], True))
        self.write("cvt.f32.f16", self.of(step.results[0]), half)

    def _special(self, step: Step) -> None:
        self.write("mov.u32", self.of(step.results[0]), f"%{step.detail}.x")

    def _address(self, index: Value, access: Access) -> str:
        binding, _, offset = access
        multiply = "mad.wide" if index.dtype.itemsize == 4 else "mad.lo"
        operands = self.of(index, True), binding.dtype.itemsize, self.registers[binding]
        self.write(f"{multiply}.{REGISTERS[index.dtype].suffix}", at := self._new(REGISTERS[torch.uint64]), *operands)
        return f"[{at}+{offset}]" if offset else f"[{at}]"

    def _access(self, step: Step, words: Sequence[Value]) -> tuple[str, str, str]:
        """The instruction's modifiers, its address and its registers."""
        (binding, suffix, _), address = step.detail, self._address(step.operands[0], step.detail)
        registers = ", ".join(self.of(word, True) for word in words)
        vector, registers = (f".v{len(words)}", f"{{{registers}}}") if len(words) > 1 else ("", registers)
        return f"{_SPACES[binding.space]}{vector}.{suffix}", address, registers

    def _load(self, step: Step) -> None:
        modifiers, address, registers = self._access(step, step.results)
        self.write(f"ld.{modifiers}", registers, address, note=Access(*step.detail).binding.name)

    def _store(self, step: Step) -> None:
        modifiers, address, registers = self._access(step, step.operands[1:])
        self.write(f"st.{modifiers}", address, registers, note=Access(*step.detail).binding.name)

    def _prefetch(self, step: Step) -> None:
        self.write("prefetch.global.L2", self._address(step.operands[0], step.detail), note=step.detail.binding.name)

    def _copy_later(self, step: Step) -> None:
        addresses = map(self._address, step.operands, step.detail)
        self.write("cp.async.cg.shared.global", *addresses, VECTOR_BYTES, note=step.detail[1].binding.name)

    def _close_copies(self, step: Step) -> None:
        self.write("cp.async.commit_group")

    def _await_copies(self, step: Step) -> None:
        self.write("cp.async.wait_group", step.detail)

    def _record(self, step: Step) -> None:  # the largest record wins, whatever the threads' order
        self.write("red.global.max.u64", f"[{self.registers[step.detail]}]", self.of(step.operands[0]))

    def _shuffle(self, step: Step) -> None:
        (mode, clamp), (value, lane) = _SHUFFLES[step.detail], step.operands
        operands = self.of(step.results[0]), self.of(value, True), self.of(lane)
        self.write(f"shfl.sync.{mode}.b32", *operands, clamp, "0xffffffff")

    def _when(self, step: Step) -> None:
        self.labels += 1
        otherwise, end = f"$OTHERWISE_{self.labels}", f"$END_{self.labels}"
        self.write(f"@!{self.of(step.operands[0])} bra", otherwise if len(step.bodies) > 1 else end)
        self._block(step.bodies[0])
        if len(step.bodies) > 1:
            self.write("bra", end)
            self.lines.append(f"{otherwise}:")
            self._block(step.bodies[1])
        self.lines.append(f"{end}:")

    def _loop(self, step: Step) -> None:
        self.labels += 1
        again, end = f"$LOOP_{self.labels}", f"$END_{self.labels}"
        (start, stop, stride), counter = map(self.of, step.operands), self.of(step.results[0])
        suffix, done = REGISTERS[step.results[0].dtype].suffix, self._new(REGISTERS[torch.bool])
        self.write(f"mov.{suffix}", counter, start)
        self.lines.append(f"{again}:")
        self.write(f"setp.ge.{suffix}", done, counter, stop)
        self.write(f"@{done} bra", end)
        self._block(step.bodies[0])
        self.write(f"add.{suffix}", counter, counter, stride)
        self.write("bra", again)
        self.lines.append(f"{end}:")

    def _stop(self, step: Step) -> None:
        self.write("ret")

    def _barrier(self, step: Step) -> None:
        self.write("bar.sync", 0)

    def _comment(self, step: Step) -> None:
        self.lines += ["", f"    // {step.detail}"]


def _floats_in(values: Sequence[Value]) -> str:
    """Immediates are exact in hexadecimal. This is for the reader."""
    return ", ".join([f"{each.constant:.9g}" for each in values if each.constant is not None and each.dtype in FLOATS])
