"""`Column`, the interface to a key's rows in any storage, and `RowRanges`, the rows to read from one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.utils import intervals

ABSENT = -1

type ColumnArrays = dict[str, np.ndarray]
"""Rows by key."""


class RowRanges(NamedTuple):
    """Non-empty ranges of consecutive rows to read, as parallel arrays."""

    episode: np.ndarray
    start: np.ndarray  # The first row, within the episode.
    row_count: np.ndarray  # The number of rows.
    output_offset: np.ndarray  # The index of the first row in the output.

    def select(self, indices: np.ndarray) -> RowRanges:
        """Return the ranges at `indices`, which may be a boolean mask."""
        return RowRanges(*(values[indices] for values in self))

    def pack(self) -> RowRanges:
        """Return the same ranges with consecutive output offsets from 0."""
        return self._replace(output_offset=intervals.compute_offsets(self.row_count)[:-1])

    def split_into_blocks(self, size: int, decode_granularity: int = 0) -> list[RowRanges]:
        """Return the same rows in storage order, in blocks of about `size` rows aligned to `decode_granularity`."""
        ranges = self.select(np.lexsort((self.start, self.episode)))
        offsets = intervals.compute_offsets(ranges.row_count)
        block_offsets = intervals.compute_block_offsets(offsets, size, decode_granularity)
        block, range_index, begins, ends = intervals.split_ranges(block_offsets[:-1], block_offsets[1:], offsets)
        shift = begins - offsets[range_index]
        episode, start, _, output_offset = ranges.select(range_index)
        parts = RowRanges(episode, start + shift, ends - begins, output_offset + shift)
        return [parts.select(indices) for indices in intervals.group_indices_by_label(block)]

    def split_into_rows(self) -> RowRanges:
        """Return the same rows as ranges of one row each."""
        range_index, row = intervals.expand_counts(self.row_count)
        start, output_offset = self.start[range_index] + row, self.output_offset[range_index] + row
        return RowRanges(self.episode[range_index], start, np.ones_like(range_index), output_offset)


class Column(ABC):
    """The rows of one key in every episode. All layers above storage read through this interface.

    Attributes:
        lengths: The row count of each episode.
        row_specs: The distinct shapes and dtypes of rows. There are several only if episodes disagree.
        row_spec_index: Each episode's index in `row_specs`, or `ABSENT`.
        decode_granularity: The number of adjacent rows that are decoded to read one, or 0 if a row is copied.
    """

    lengths: np.ndarray
    row_specs: list[RowSpec]
    row_spec_index: np.ndarray
    decode_granularity: int = 0

    @abstractmethod
    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        """Write `ranges` into the C-contiguous array `out`. All their episodes have the row spec of `out`."""

    def take(self, episode: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        """Set `out[i, j]` to row `rows[i, j]` of `episode[i]`. Override this where single rows are cheap to read."""
        advance, width = np.diff(rows, prepend=-2).ravel(), rows.shape[1]
        rows, flat = rows.ravel(), out.reshape(rows.size, *out.shape[2:])
        breaks = np.flatnonzero(advance != 1)
        counts = np.diff(breaks, append=len(rows))
        is_read = (advance[breaks] != 0) | (counts > 1)  # A repeated row is copied, unless a range begins with it.
        offsets = breaks[is_read]
        self.read(RowRanges(episode[offsets // width], rows[offsets], counts[is_read], offsets), flat)
        if len(copied := breaks[~is_read]):
            previous = np.searchsorted(offsets, copied) - 1
            flat[copied] = flat[offsets[previous] + counts[is_read][previous] - 1]

    def describe_storage(self, episode: int) -> str:
        """Return a human-readable description of how the rows of `episode` are stored."""
        return "computed"

    def resize_rows(self, row_spec: RowSpec) -> Column | None:
        """Return a column that decodes these images directly at `row_spec`, or `None` if that is not supported."""
        return None

    def locate_rows(self, ranges: RowRanges) -> list[tuple[Column, RowRanges]]:
        """Return the columns that hold `ranges` unchanged, each with its own ranges at the same output offsets."""
        return [(self, ranges)]

    def list_frame_orders(self, episodes: np.ndarray) -> set[str | None]:
        """Return the channel orders, "rgb" or "bgr", of the JPEG or PNG rows of `episodes`. Other rows give `None`."""
        return {None}

    def read_encoded(self, ranges: RowRanges, out: np.ndarray) -> None:
        """Write the bytes of JPEG or PNG rows into the `object` array `out`. `list_frame_orders` must allow it."""
        raise NotImplementedError

    def list_row_specs(self, episodes: np.ndarray) -> list[RowSpec]:
        """Return the distinct row specs of `episodes`."""
        return [self.row_specs[index] for index in np.unique(self.row_spec_index[episodes]) if index != ABSENT]

    def read_packed(self, ranges: RowRanges) -> np.ndarray:
        """Return the rows of `ranges`, concatenated in a new array."""
        out = self.row_specs[self.row_spec_index[ranges.episode[0]]].allocate(int(ranges.row_count.sum()))
        self.read(ranges.pack(), out)
        return out


def deduplicate_row_specs(
    row_specs: Sequence[RowSpec | None], row_spec_index: np.ndarray
) -> tuple[list[RowSpec], np.ndarray]:
    """Return a column's `row_specs` and `row_spec_index`, with equal specs merged and `None` mapped to `ABSENT`."""
    distinct = list(dict.fromkeys(filter(None, row_specs)))
    indices: dict[RowSpec | None, int] = {row_spec: index for index, row_spec in enumerate(distinct)}
    return distinct, np.array([indices.get(row_spec, ABSENT) for row_spec in (*row_specs, None)])[row_spec_index]
