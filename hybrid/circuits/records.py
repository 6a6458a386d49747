"""A program's terms in the order in which the kernel's threads read them: see kernels_ptx/circuits/level.ptx."""

import numpy as np

TURN_TERMS = 4
MOST_TURNS = 4


def as_records(levels: np.ndarray, starts: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The schedule, int32 [levels + 2, 4], and the records, [records, 4 terms, 2], in 16 bits where slots fit.

    A level has a record for each node, then a second for its first nodes, up to the last that needs one, and so on.
    Row l + 1 of the schedule counts level l's second, third and fourth records, and then the nodes of level l + 1.
    """
    widths, sizes = np.diff(starts), np.diff(levels)
    level_of = np.repeat(np.arange(len(sizes)), sizes)
    in_level = np.arange(len(widths)) - levels[level_of]
    later = [np.where(widths > turn * TURN_TERMS, in_level + 1, 0) for turn in range(1, MOST_TURNS)]
    counts = np.stack([sizes, *(np.maximum.reduceat(each, levels[:-1]) for each in later)], 1)
    firsts = (counts.cumsum() - counts.ravel()).reshape(counts.shape)

    owners = np.repeat(np.arange(len(widths)), widths)
    turns, places = np.divmod(np.arange(len(terms)) - starts[owners], TURN_TERMS)
    records = np.zeros((counts.sum(), TURN_TERMS, 2), np.int16 if terms.max() < 2**16 else np.int32)
    records[firsts[level_of[owners], turns] + in_level[owners], places] = terms
    schedule = np.zeros((len(sizes) + 2, MOST_TURNS), np.int32)
    schedule[1:-1, :-1], schedule[:-2, -1] = counts[:, 1:], sizes
    return schedule, records
