"""Units written after numbers. Dashboards scale each cell by itself, so 450 ms and 2.50 s share a column."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_SI = {"p": 1e-12, "n": 1e-9, "\u03bc": 1e-6, "u": 1e-6, "m": 1e-3, "": 1.0, "k": 1e3, "K": 1e3}
_SI |= {"M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_LARGE = {prefix: factor for prefix, factor in _SI.items() if factor >= 1}
_LARGE |= {f"{letter}i": 1024.0 ** (power + 1) for power, letter in enumerate("KMGTP")}
_COUNTS = _LARGE | {"Mil": 1e6, "mn": 1e6, "B": 1e9, "Bil": 1e9, "bn": 1e9, "Tri": 1e12}
_SECONDS: dict[str, float] = {"sec": 1, "second": 1, "min": 60, "minute": 60, "hr": 3600, "hour": 3600, "day": 86_400}
_SECONDS |= {"week": 604_800, "year": 31_536_000}
_TEMPERATURE = re.compile(r"temp(?!o|l)|kelvin|[(\[]K[)\]]", re.IGNORECASE)
_NO_UNIT = re.compile(r"[ap]m|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", re.IGNORECASE)


def _scaled(prefixes: Mapping[str, float], *bases: str) -> dict[str, float]:
    return {prefix + base: factor for base in bases for prefix, factor in prefixes.items()}


# Each has the units of one quantity, with their sizes. A tie goes to the first, so B alone is bytes.
_FAMILIES: list[dict[str, float]] = [
    _scaled(_LARGE, "B", "byte", "bytes"),
    _COUNTS,
    _scaled(_LARGE, "b", "bit", "bits"),
    _scaled(_LARGE, "B/s", "Bps", "Bs"),
    _scaled(_LARGE, "b/s", "bit/s", "bps"),
    {unit: size for unit, size in _scaled(_SI, "s").items() if size <= 1}
    | {name + plural: size for name, size in _SECONDS.items() for plural in ("", "s")}
    | {"m": 60, "h": 3600, "d": 86_400},
    _scaled(_SI, "m") | {"cm": 1e-2},
    _scaled(_SI, "Pa") | {"hPa": 100},
    _scaled(_SI, "g") | {"t": 1e6},
    _scaled(_SI, "L", "l"),
    *(_scaled(_SI, base) for base in ["W", "Wh", "V", "VA", "var", "A", "Ah", "Hz", "J", "bar", "\u03a9"]),
]
_KNOWN = {unit for family in _FAMILIES for unit in family} | {"C", "F", "RH", "dB", "dBm", "rpm", "ppm"}


class Scale(NamedTuple):
    unit: str  # that the column is scored in; empty for plain numbers
    factors: dict[str, float]  # for each unit that converts to it


def is_unit(text: str, spaced: bool) -> bool:
    """Letters right after digits are more often a code, as in 5xx or 2nd."""
    return text in _KNOWN or ((spaced or not (text.isascii() and text.isalnum())) and not _NO_UNIT.fullmatch(text))


def _family_of(unit: str) -> dict[str, float]:
    """Of a unit that is not in the list, which dashboards scale as in 1.2K req/s."""
    prefix, _, rest = unit.partition(" ")
    base = rest if rest and prefix in _COUNTS else unit
    return {f"{prefix} {base}".strip(): factor for prefix, factor in _COUNTS.items()}


def find_scale(column: str, counts: Mapping[str, int], settled: str | None) -> Scale:
    """`counts` has the cells of each unit, in the order of first use. `settled` is the unit of earlier rows."""
    units = [*counts, *([] if settled is None else [settled])]
    families = [family for family in _FAMILIES if not family.keys().isdisjoint(units)]
    if "K" in units and "" not in units and _TEMPERATURE.search(column):
        families.insert(0, {"K": 1.0})
    listed = {unit for family in families for unit in family}
    families += [_family_of(unit) for unit in sorted(units, key=lambda u: -counts.get(u, 0))[:8] if unit not in listed]
    if settled is not None:
        families = [family for family in families if settled in family] or [_family_of(settled)]
    family = max(families, key=lambda family: sum(counts.get(unit, 0) for unit in family))
    if settled is None:
        settled = "" if "" in family else next(unit for unit in counts if unit in family)
    return Scale(settled, {"": 1.0} | {unit: size / family[settled] for unit, size in family.items()})


def describe(scale: Scale, counts: Mapping[str, int]) -> str | None:
    """What a user should know of how the units were read."""
    used = [unit for unit in counts if unit in scale.factors]
    if used == ["K"] and scale.unit:
        return "has K read as kelvin, going by its name; if K means thousands, only the listed values are too small"
    if used == ["K"]:
        return "has K read as thousands; if K means kelvin, put (K) in the column's name"
    if not (others := [unit or "no unit" for unit in used if unit != scale.unit]):
        return None
    if scale.unit:
        return f"is scored in {scale.unit}, also its cells with {', '.join(others)}"
    return f"has {', '.join(f'{unit} read as {scale.factors[unit]:,.0f}' for unit in others)}"
