"""Measuring the stored rows of rollouts."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.curation.accumulators import Accumulator, Histogram, Moments, Summary, merge_accumulators
from tfh5rl.curation.channels import ChannelLayout, is_measured_by_default, require_numeric
from tfh5rl.curation.common import require_episodes
from tfh5rl.rollouts.fields import list_default_keys
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import Field
from tfh5rl.utils.intervals import expand_counts, group_indices_by_label
from tfh5rl.utils.names import KeyNames, expand_groups, make_presence_name
from tfh5rl.utils.progress import open_progress_bar
from tfh5rl.utils.threads import count_cores, run_parallel

_BLOCK_BYTES = 4 << 20
_MIN_THREADED_EPISODE_BYTES = 1 << 14  # Threads that read smaller episodes only contend for the GIL.
_MIN_TAIL_BYTES = 16 << 20  # The budget of the quantiles' tails, however small `memory` is.


class RowSource:
    """The rows of `data`, as the input of `stats`."""

    def __init__(self, data: Rollouts):
        require_episodes(data, "stats")
        self._data, self.spec = data, data.spec

    def select_fields(self, keys: KeyNames) -> dict[str, Field]:
        """Return the fields of `keys`, or of the default keys, and drop the episodes that `on_error` skips."""
        if keys is None:
            defaults = list_default_keys(self._data._catalog, self._data._episode_indices)
            keys = [key for key in defaults if is_measured_by_default(self.spec[key])]
        keys = expand_groups(keys, list(self.spec))
        self._data = data = self._data[self._data._check_consistent_keys(keys)]
        for key in keys:
            require_numeric(key, data.spec[key], data[0].file)
        return {key: data.spec[key] for key in keys}

    def summarize_keys(self, fields: dict[str, Field]) -> dict[str, Summary]:
        """Return the statistics of `fields`, a result of `select_fields`."""
        data, summaries = self._data, {}
        groups, shares = _split_mixture(data)
        row_indexes = {key: [_make_row_indexes(data._get_column(key), group) for group in groups] for key in fields}
        total_bytes = sum(index.nbytes for key in fields for indexes in row_indexes[key] for index in indexes)
        max_tail_bytes = max(_MIN_TAIL_BYTES, data._session.cache.budget) // len(groups)
        with open_progress_bar(total_bytes, "Measuring") as bar:
            for key, field in fields.items():
                layout, presence = ChannelLayout(field), data._catalog.columns.get(make_presence_name(key))
                row_counts = np.array([sum(index.row_count for index in indexes) for indexes in row_indexes[key]])
                accumulators: list[Accumulator] = []
                for indexes, row_count, share in zip(row_indexes[key], row_counts.tolist(), shares, strict=True):
                    accumulators.append(
                        Histogram(layout.channel_count)
                        if layout.uses_histogram
                        else Moments(
                            layout.channel_count, row_count * layout.values_per_row, field.dtype, max_tail_bytes, share
                        )
                    )
                    _accumulate_rows(accumulators[-1], indexes, layout, presence, bar)
                summaries[key] = layout.reshape_summary(merge_accumulators(accumulators, shares / row_counts))
        return summaries


def _split_mixture(data: Rollouts) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the episodes of each part of `data` that is sampled, and the parts' shares, which sum to 1."""
    episodes, group_index, shares = data._episode_indices, data._catalog.group_index, data._catalog.shares
    if group_index is None or shares is None or not shares[group_index[episodes]].any():
        return [episodes], np.ones(1)
    groups = [group for group in np.unique(group_index[episodes]) if shares[group] > 0]
    return [episodes[group_index[episodes] == group] for group in groups], shares[groups] / shares[groups].sum()


def _make_row_indexes(column: Column, episodes: np.ndarray) -> list[FlatRowIndex]:
    """Return an index of the rows of `episodes` in storage order, another for those that occur twice, and so on."""
    episodes, repeat_counts = np.unique(episodes, return_counts=True)
    levels = np.unique(repeat_counts)
    indexes = [FlatRowIndex(column, episodes[repeat_counts >= level]) for level in levels]
    return [index for index, count in zip(indexes, np.diff(levels, prepend=0), strict=True) for _ in range(count)]


def _accumulate_rows(
    accumulator: Any, row_indexes: list[FlatRowIndex], layout: ChannelLayout, presence: Column | None, bar: Any
) -> None:
    """Add the rows of `row_indexes` to `accumulator`, except where `presence` is false."""
    column, row_spec = row_indexes[0].column, row_indexes[0].row_spec

    def measure_block(parts: dict[int, Any], block: tuple[int, RowRanges]) -> None:
        offset, ranges = block
        mask = None if presence is None else _read_presence(presence, ranges, row_spec.shape)
        values = layout.split_channels(column.read_packed(ranges), mask)
        if values.size:
            parts[offset] = accumulator.measure(values, offset * layout.values_per_row)

    is_small = row_indexes[0].nbytes < _MIN_THREADED_EPISODE_BYTES * len(row_indexes[0].episodes)
    thread_count = 1 if is_small and not column.decode_granularity else None
    blocks = _add_row_offsets(ranges for index in row_indexes for ranges in index.iter_blocks(_BLOCK_BYTES))
    while batch_blocks := list(itertools.islice(blocks, 4 * count_cores())):
        parts: dict[int, Any] = {}
        run_parallel(functools.partial(measure_block, parts), batch_blocks, thread_count)
        for offset, ranges in batch_blocks:  # In order, so that rounding does not depend on timing.
            if offset in parts:
                accumulator.add(parts.pop(offset))
            bar.update(int(ranges.row_count.sum()) * row_spec.nbytes)


def _read_presence(presence: Column, ranges: RowRanges, row_shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask of `ranges`, by component if `row_shape` is a vector's. An episode without one is all present."""
    mask = np.ones((int(ranges.row_count.sum()), *(row_shape if len(row_shape) == 1 else ())), bool)
    ranges, row_spec_index = ranges.pack(), presence.row_spec_index[ranges.episode]
    for indices in group_indices_by_label(row_spec_index - ABSENT):
        if row_spec_index[indices[0]] == ABSENT:
            continue
        # A per-episode mask has no row for the final observation, which takes the last step's.
        group = ranges.select(indices)
        lengths = presence.lengths[group.episode]
        start = np.minimum(group.start, lengths - 1)
        stored = group._replace(start=start, row_count=np.minimum(group.row_count, lengths - start)).pack()
        range_index, row = expand_counts(group.row_count)
        rows = stored.output_offset[range_index] + np.minimum(row, stored.row_count[range_index] - 1)
        flags = presence.read_packed(stored)[rows].reshape(len(rows), -1)
        mask[group.output_offset[range_index] + row] = flags if mask.ndim > 1 else flags.all(axis=1)
    return mask


def _add_row_offsets(blocks: Iterable[RowRanges]) -> Iterator[tuple[int, RowRanges]]:
    offset = 0
    for ranges in blocks:
        yield offset, ranges
        offset += int(ranges.row_count.sum())
