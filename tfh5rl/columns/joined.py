"""A column whose episodes come from several other columns."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tfh5rl.columns.base import ABSENT, Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.utils.intervals import group_indices_by_label


class JoinedColumn(Column):
    """Episode `i` is episode `source_episodes[i]` of `columns[column_indices[i]]`, or absent if that is `None`."""

    def __init__(self, columns: Sequence[Column | None], column_indices: np.ndarray, source_episodes: np.ndarray):
        self._columns = {index: column for index, column in enumerate(columns) if column is not None}
        self._column_indices, self._source_episodes = column_indices, source_episodes
        self.lengths = np.zeros(len(column_indices), np.int64)
        row_specs: list[RowSpec] = []
        row_spec_index = np.full(len(column_indices), ABSENT)
        for episodes in group_indices_by_label(column_indices):
            if (column := columns[column_indices[episodes[0]]]) is not None:
                self.lengths[episodes] = column.lengths[source_episodes[episodes]]
                indices = column.row_spec_index[source_episodes[episodes]].astype(np.int64)
                row_spec_index[episodes] = np.where(indices == ABSENT, ABSENT, indices + len(row_specs))
                row_specs += column.row_specs
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, row_spec_index)

    @functools.cached_property
    def decode_granularity(self) -> int:  # type: ignore[override]
        """Computed on first use, since a video column opens a file to find its own."""
        return max((column.decode_granularity for column in self._columns.values()), default=0)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        for column, selected in self._split_ranges(ranges):
            column.read(selected, out)

    def locate_rows(self, ranges: RowRanges) -> list[tuple[Column, RowRanges]]:
        return [part for column, selected in self._split_ranges(ranges) for part in column.locate_rows(selected)]

    def resize_rows(self, row_spec: RowSpec) -> Column | None:
        resized = {index: column.resize_rows(row_spec) for index, column in self._columns.items()}
        if not resized or None in resized.values():
            return None
        columns = [resized.get(index) for index in range(max(*resized, self._column_indices.max()) + 1)]
        return JoinedColumn(columns, self._column_indices, self._source_episodes)

    def describe_storage(self, episode: int) -> str:
        return self._columns[self._column_indices[episode]].describe_storage(self._source_episodes[episode])

    def _split_ranges(self, ranges: RowRanges) -> Iterator[tuple[Column, RowRanges]]:
        for indices in group_indices_by_label(self._column_indices[ranges.episode]):
            selected = ranges.select(indices)
            column = self._columns[self._column_indices[selected.episode[0]]]
            yield column, selected._replace(episode=self._source_episodes[selected.episode])
