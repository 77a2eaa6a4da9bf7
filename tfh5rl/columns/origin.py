"""Columns of the episode and step numbers that rows came from."""

import numpy as np

from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.row_spec import RowSpec


class OriginColumn(Column):
    """The index of each step or, with `numbers`, the entry of its episode in that array."""

    def __init__(self, steps: np.ndarray, numbers: np.ndarray | None = None):
        self.lengths, self._numbers = steps, numbers
        self.row_specs, self.row_spec_index = [RowSpec((), np.dtype(np.int64))], np.zeros(len(steps), np.int8)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        rows = ranges.split_into_rows()
        out[rows.output_offset] = rows.start if self._numbers is None else self._numbers[rows.episode]


class StepColumn(OriginColumn):
    """Each step's number, counted from its episode's entry in `first_steps`."""

    def __init__(self, steps: np.ndarray, first_steps: np.ndarray):
        super().__init__(steps)
        self._first_steps = first_steps

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        super().read(ranges._replace(start=ranges.start + self._first_steps[ranges.episode]), out)
