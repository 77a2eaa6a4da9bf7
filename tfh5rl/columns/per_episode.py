"""`PerEpisodeColumn`: a column with one value for each episode."""

import numpy as np

from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.row_spec import RowSpec


class PerEpisodeColumn(Column):
    """A column that repeats `values[episode]` for each of the `steps[episode]` rows. Text is stored as bytes objects.

    Set `row_spec_index` to `ABSENT` for the episodes that have no value.
    """

    def __init__(self, steps: np.ndarray, values: np.ndarray):
        self.lengths, self.values = steps, values
        self.row_specs, self.row_spec_index = [RowSpec(values.shape[1:], values.dtype)], np.zeros(len(steps), np.int8)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        rows = ranges.split_into_rows()
        out[rows.output_offset] = self.values[rows.episode]

    def take(self, episode: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.values[episode][:, None]

    def describe_storage(self, episode: int) -> str:
        return "one value per episode"
