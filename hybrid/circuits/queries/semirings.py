"""The semirings in which a program runs, and the questions that they answer. Kernel and reference both read this."""

import enum
from typing import NamedTuple


class Semiring(NamedTuple):
    """A kind of number. kernels_ptx/circuits/ has its functions, under the `prefix`."""

    prefix: str
    number_bytes: int
    threads: int  # the most of a block, which leaves each enough registers
    is_first_try: bool = False  # whether it may give up on a row


PLAIN = Semiring("plain", 8, 1024, is_first_try=True)  # float64
PAIRED = Semiring("paired", 4, 1024, is_first_try=True)  # float32, two rows to a thread
WIDE = Semiring("wide", 16, 512)  # a float64 with an exponent of its own
DUAL = Semiring("wide", 32, 512)  # with a derivative along a direction
LARGEST = Semiring("largest", 8, 512)  # logs, and the largest term for the sum


class Answer(enum.IntEnum):
    """What a question gives for each literal, beside its totals. tile.ptx has the same numbers."""

    NOTHING = 0
    SHARES = 1  # of the root's weight; in dual numbers, their derivatives
    MODELS = 2
    GRADIENTS = 3  # of the totals, each times what is given for it


class Question(NamedTuple):
    semiring: Semiring
    answer: Answer
    logs: bool = True  # whether weights and totals are

    @property
    def asks_one_root(self) -> bool:
        """Of several roots, each row then asks about one: the tables are [..., roots, variables]."""
        return self.answer in (Answer.SHARES, Answer.MODELS)

    @property
    def needs_derivatives(self) -> bool:
        return self.answer in (Answer.SHARES, Answer.GRADIENTS)

    @property
    def draws(self) -> bool:
        return self.answer is Answer.MODELS and self.semiring is not LARGEST


SAMPLES_A_ROW = 64  # the bits of an int64
QUESTIONS = {
    "count": Question(WIDE, Answer.NOTHING),
    "flows": Question(WIDE, Answer.SHARES),
    "gradient": Question(WIDE, Answer.GRADIENTS),
    "covariance": Question(DUAL, Answer.SHARES),
    "best": Question(LARGEST, Answer.MODELS),
    "sample": Question(WIDE, Answer.MODELS),
    "wmc": Question(WIDE, Answer.NOTHING, logs=False),
    "slopes": Question(WIDE, Answer.GRADIENTS, logs=False),
}
