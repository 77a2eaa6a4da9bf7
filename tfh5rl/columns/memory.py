"""A column of in-memory arrays."""

from collections.abc import Sequence

import numpy as np

from tfh5rl.columns.base import Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.utils.buffers import allocate_aligned
from tfh5rl.utils.intervals import compute_offsets


class MemoryColumn(Column):
    """A concatenated copy of the arrays in `episodes`. `None` stands for an episode without the key.

    Attributes:
        values: One array of rows for each row spec.
        starts: The first row of each episode in the array of its row spec.
    """

    def __init__(self, episodes: Sequence[np.ndarray | None]):
        row_specs = [None if rows is None else RowSpec(rows.shape[1:], rows.dtype) for rows in episodes]
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, np.arange(len(row_specs)))
        self.lengths = np.array([0 if rows is None else len(rows) for rows in episodes], np.int64)
        self.starts, self.values = np.zeros_like(self.lengths), []
        present = {episode: rows for episode, rows in enumerate(episodes) if rows is not None}
        for index, row_spec in enumerate(self.row_specs):
            members = np.flatnonzero(self.row_spec_index == index)
            self.starts[members] = compute_offsets(self.lengths[members])[:-1]
            values = allocate_aligned((int(self.lengths[members].sum()), *row_spec.shape), row_spec.dtype)
            self.values.append(np.concatenate([present[member] for member in members.tolist()], out=values))

    def read(self, runs: RowRanges, out: np.ndarray) -> None:
        values = self.values[self.row_spec_index[runs.episode[0]]]
        starts = (self.starts[runs.episode] + runs.start).tolist()
        for start, count, offset in zip(starts, runs.row_count.tolist(), runs.output_offset.tolist(), strict=True):
            out[offset : offset + count] = values[start : start + count]

    def describe_storage(self, episode: int) -> str:
        return "in memory"
