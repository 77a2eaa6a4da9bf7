"""A column whose rows concatenate the vectors of other columns."""

import math
from collections.abc import Sequence

import numpy as np

from tfh5rl.columns.base import ABSENT, Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.converted import convert_rows
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.spec import Field
from tfh5rl.utils.intervals import group_indices_by_label


class ConcatenatedColumn(Column):
    """The scalars and vectors of `columns`, the keys `sources`. A row exists only where all of them have it."""

    def __init__(self, columns: Sequence[Column], sources: Sequence[str]):
        self._columns, self._field = columns, Field(source=sources)
        self.lengths = np.min([column.lengths for column in columns], axis=0)
        self.decode_granularity = max(column.decode_granularity for column in columns)
        indices = np.stack([column.row_spec_index for column in columns], axis=1)
        combinations, self._combination_index = np.unique(indices, axis=0, return_inverse=True)
        row_specs = [self._concatenate_row_specs(combination) for combination in combinations]
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, self._combination_index)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        for indices in group_indices_by_label(self._combination_index[ranges.episode]):
            selected = ranges.select(indices)
            sources = [column.read_packed(selected) for column in self._columns]
            out[selected.split_into_rows().output_offset] = convert_rows(sources, self._field)

    def _concatenate_row_specs(self, indices: np.ndarray) -> RowSpec | None:
        if ABSENT in indices:
            return None
        parts = [column.row_specs[index] for column, index in zip(self._columns, indices, strict=True)]
        return RowSpec((sum(math.prod(part.shape) for part in parts),), np.result_type(*(part.dtype for part in parts)))
