"""Turns the kernels' masks of cells into bools, in memory that was taken before the state moved."""

import torch
from torch import Tensor

from hybrid.htm.layout import Spec


class CellOutputs:
    """Give `masks` to the step, then call `unpack`, which allocates nothing and so cannot run out of memory."""

    def __init__(self, columns: Tensor, spec: Spec, cells: bool, predictions: bool) -> None:
        self._columns, self._cells = columns, spec.cells
        by_column = (*columns.shape[:2], spec.columns)
        # Active and winner cells come by rank in `columns`, and predicted cells by column.
        shapes = [columns.shape if cells else None] * 2 + [by_column if predictions else None]
        self.masks = [None if shape is None else columns.new_zeros(shape, dtype=torch.int64) for shape in shapes]
        self._results = [
            None if shape is None else columns.new_empty((*by_column, spec.cells), dtype=torch.bool) for shape in shapes
        ]
        if cells:
            self._places = torch.empty_like(columns, dtype=torch.int64)
            self._spread = columns.new_empty((*columns.shape[:2], 1 + spec.columns), dtype=torch.int64)
        self._octet = columns.new_empty(by_column, dtype=torch.int64)
        self._bits = columns.new_empty((*by_column, min(8, spec.cells)), dtype=torch.uint8)
        self._shifts = torch.arange(min(8, spec.cells), dtype=torch.uint8, device=columns.device)

    def unpack(self) -> list[Tensor | None]:
        """The active, winner and predicted cells: bool [streams, steps, columns, cells], or None."""
        for masks, result, by_rank in zip(self.masks, self._results, (True, True, False), strict=True):
            if masks is not None and result is not None:
                self._write_bits(self._by_column(masks) if by_rank else masks, result)
        return self._results

    def _by_column(self, masks: Tensor) -> Tensor:
        places = self._places.copy_(self._columns).add_(1)  # the padding lands in place 0
        return self._spread.zero_().scatter_(2, places, masks)[:, :, 1:]

    def _write_bits(self, masks: Tensor, result: Tensor) -> None:
        """Going through bytes keeps the scratch as small as the result."""
        for first in range(0, self._cells, 8):
            octet = self._octet.copy_(masks).bitwise_right_shift_(first).bitwise_and_(255)
            bits = self._bits.copy_(octet[..., None]).bitwise_right_shift_(self._shifts).bitwise_and_(1)
            result[..., first : first + 8].copy_(bits[..., : self._cells - first])
