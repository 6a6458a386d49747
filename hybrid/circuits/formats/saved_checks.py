"""Checks a stored program before anything trusts it. Each check takes linear time, a level at a time."""

import itertools
from typing import NamedTuple

import numpy as np

from hybrid.circuits.products import FIRST_LITERAL, ONE, ZERO, Products

_EVERY_SAMPLE = np.uint64(2**64 - 1)
_MODEL_SAMPLES = np.uint64(2**48 - 1)  # the other 16 are uniform


class _Level(NamedTuple):
    nodes: slice
    terms: slice
    sums: slice  # the nodes again, counted from the first that is no leaf


def checked_products(
    level_sizes: np.ndarray, widths: np.ndarray, factors: np.ndarray, variables: int, roots: int
) -> Products:
    """Raises ValueError unless they make a smooth, decomposable circuit that mentions each of the variables."""
    if not len(level_sizes) or level_sizes.min() < 1 or level_sizes.sum() != len(widths):
        raise ValueError("its levels do not add up to its nodes")
    if widths.min() < 1 or widths.sum() != len(factors):
        raise ValueError("its nodes do not add up to its terms")
    if level_sizes[-1] != roots:
        raise ValueError(f"its last level has {level_sizes[-1]} nodes, but it has {roots} roots")
    if variables > factors.size:  # before memory is taken on the description's word
        raise ValueError("it is not smooth: it has too few terms for its variables")
    leaves = FIRST_LITERAL + 2 * variables
    levels = np.repeat(np.arange(len(level_sizes) + 1), np.append(leaves, level_sizes))
    values = Products(np.repeat(leaves + np.arange(len(widths)), widths), factors, levels, roots)
    if factors.min() < 0 or factors.max() >= len(levels) or (levels[factors] >= levels[values.owners, None]).any():
        raise ValueError("a factor is not a node of an earlier level")
    if not np.bincount(factors.ravel(), minlength=len(levels))[leaves:-roots].all():
        raise ValueError("it has a node that no root depends on")
    starts = np.append(0, widths.cumsum())
    bounds = np.append(0, level_sizes.cumsum())
    spans = [
        _Level(slice(leaves + first, leaves + last), slice(start, end), slice(first, last))
        for (first, start), (last, end) in itertools.pairwise(
            zip(bounds.tolist(), starts[bounds].tolist(), strict=True)
        )
    ]
    _check_scopes(values, starts, spans, variables)
    _refute_determinism(values, starts, spans, variables)
    return values


def _check_scopes(values: Products, starts: np.ndarray, spans: list[_Level], variables: int) -> None:
    """Compares the variables below nodes, with their repeats, by their number and by a sum of random keys.

    If the terms of each node agree, and a root has each variable once, then no product below it has one twice. The keys
    are new each time, so a bad circuit passes with a chance under 2^-32, whoever made it; a good one always does.
    """
    keys = np.random.default_rng().integers(2**64, size=variables, dtype=np.uint64)
    degrees, sums = np.zeros(len(values.levels)), np.zeros(len(values.levels), np.uint64)
    literals = slice(FIRST_LITERAL, FIRST_LITERAL + 2 * variables)
    degrees[ZERO], degrees[literals], sums[literals] = -np.inf, 1, np.tile(keys, 2)  # false needs no variables
    left, right = values.pairs[starts[:-1]].T
    with np.errstate(over="ignore", invalid="ignore"):
        for nodes, _, own in spans:
            degrees[nodes] = degrees[left[own]] + degrees[right[own]]
            sums[nodes] = sums[left[own]] + sums[right[own]]
    if not (degrees <= variables).all():
        raise ValueError("it is not decomposable: the factors of a product share a variable")
    left, right = values.pairs.T
    for measure in (degrees, sums):
        if (measure[left] + measure[right] != measure[values.owners]).any():
            raise ValueError("it is not smooth: the terms of a sum differ in their variables")
    degrees, sums = degrees[-values.roots :], sums[-values.roots :]
    if ((degrees >= 0) & ((degrees != variables) | (sums != keys.sum()))).any():
        raise ValueError("it is not smooth and decomposable: a root does not have each variable once")


def _refute_determinism(values: Products, starts: np.ndarray, spans: list[_Level], variables: int) -> None:
    """The search of determinism.py, on arrays: a word holds one bit for each of 64 assignments."""
    generator = np.random.default_rng(0)
    (left, right), owners, widths = values.pairs.T, values.owners, np.diff(starts)
    shares = _shares(widths, generator)
    reached = np.zeros(len(values.levels), np.uint64)
    reached[-values.roots :] = _shares(np.array([values.roots]), generator) & _MODEL_SAMPLES
    for _, terms, _ in reversed(spans):
        samples = reached[owners[terms]] & shares[terms]
        np.add.at(reached, left[terms], samples)  # an OR, since a sample reaches a node by one path at most
        np.add.at(reached, right[terms], samples)

    true, false = (slice(first, first + variables) for first in (FIRST_LITERAL, FIRST_LITERAL + variables))
    holds = np.zeros_like(reached)
    holds[true] = (generator.integers(2**64, size=variables, dtype=np.uint64) | reached[true]) & ~reached[false]
    holds[ONE], holds[false] = _EVERY_SAMPLE, ~holds[true]
    for nodes, terms, own in spans:
        holds[nodes] = np.bitwise_or.reduceat(holds[left[terms]] & holds[right[terms]], starts[own] - terms.start)
    if (np.add.reduceat(holds[left] & holds[right], starts[:-1]) != holds[-len(widths) :]).any():
        raise ValueError("it is not deterministic: two terms of a sum can hold at once")


def _shares(widths: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """By term: its part of the 64 samples. The parts of a node are equal runs of bits, turned by a random amount."""
    width = np.repeat(widths, widths)
    place = np.arange(len(width)) - np.repeat(widths.cumsum() - widths, widths)
    below = np.array([2**bits - 1 for bits in range(65)], np.uint64)
    runs = below[64 * (place + 1) // width] ^ below[64 * place // width]
    turn = np.repeat(generator.integers(1, 64, size=len(widths), dtype=np.uint64), widths)
    return runs << turn | runs >> (np.uint64(64) - turn)
