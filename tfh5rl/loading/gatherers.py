"""Copying a column's rows into a batch: from a cache of the whole column, from cached shards, or directly."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfh5rl.columns.base import Column
from tfh5rl.columns.block_cache import DecodedBlock, FlatRowIndex
from tfh5rl.columns.memory import MemoryColumn
from tfh5rl.sampling.indices import RowIndices, WindowIndices
from tfh5rl.sampling.shard_pool_sampler import Shards
from tfh5rl.utils.buffers import MAX_HEAP_BYTES, PagePool, view_overlapping_rows
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.intervals import group_indices_by_label
from tfh5rl.utils.threads import run_parallel

_LARGE_ROW_BYTES = 1 << 10  # From this size on, copying row by row is as fast as copying window by window.


class DeferredGather(NamedTuple):
    """Stands for `values[indices]`, which TensorFlow can copy on all cores and without the GIL."""

    values: Any
    indices: Any


class Gatherer(ABC):
    """Copies rows of one column. Padding repeats the episode's nearest row."""

    @abstractmethod
    def gather(self, rows: RowIndices, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        """Return `rows` with the axes (window, offset, ...). `allocate` returns an empty array of that shape."""

    def pin(self, windows: WindowIndices) -> Gatherer:
        """Return a gatherer for `windows` that keeps their cached rows alive. Call this in the order of the epoch."""
        return self


class DirectGatherer(Gatherer):
    """Gathers from a column whose rows are cheap to read one window at a time, straight into the batch."""

    def __init__(self, column: Column):
        self._column = column

    def gather(self, rows: RowIndices, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        out = allocate()
        self._column.take(rows.episode, rows.expand(), out)
        return out


class CachedGatherer(Gatherer):
    """Gathers from a column that fits the memory budget. Rows are decoded when first needed, and stay in `cache`."""

    def __init__(self, row_index: FlatRowIndex, cache: Cache):
        self._row_index, self._cache = row_index, cache
        self._starts = row_index.column.starts if isinstance(row_index.column, MemoryColumn) else row_index.starts

    def gather(self, rows: RowIndices, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        values = self._load_values(rows)
        if (out := self._gather_contiguous(values, rows)) is None:
            out = values.take(self._flatten(rows), axis=0, out=allocate(), mode="clip")
        return out

    def defer(self, rows: RowIndices) -> DeferredGather:
        """Return the cached array and the indices of `rows` in it, instead of copying them."""
        return DeferredGather(self._load_values(rows), self._flatten(rows))

    def _gather_contiguous(self, values: np.ndarray, rows: RowIndices) -> np.ndarray | None:
        """Copy each window with one `memcpy`, or return `None` if copying row by row is as fast."""
        window_count, width, row_bytes = len(rows.start), len(rows.offsets), values[:1].nbytes
        is_small = 0 < row_bytes < _LARGE_ROW_BYTES and window_count * width * row_bytes <= MAX_HEAP_BYTES
        if not is_small or values.dtype.hasobject or not 1 < width <= len(values) or (np.diff(rows.offsets) != 1).any():
            return None
        if len(padded := rows.find_padded_windows()) >= window_count // 2:
            return None
        first = self._starts.take(rows.episode)
        first += rows.start + rows.offsets[0] if rows.offsets[0] else rows.start
        first[padded] = 0
        out = view_overlapping_rows(values, width)[first].view(values.dtype).reshape(-1, width, *values.shape[1:])
        if len(padded):
            out[padded] = values.take(self._flatten(rows, padded), axis=0)
        return out

    def _flatten(self, rows: RowIndices, selection: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the indices in the cached array of the rows of the windows in `selection`."""
        indices = rows.expand(selection)
        indices += self._starts.take(rows.episode[selection])[:, None]
        return indices

    def _load_values(self, rows: RowIndices) -> np.ndarray:
        """Return the cached array of the whole column, with at least `rows` decoded."""
        row_index, column = self._row_index, self._row_index.column
        if isinstance(column, MemoryColumn):
            return column.values[column.row_spec_index[row_index.episodes[0]]]
        if not len(rows.start):
            return row_index.row_spec.allocate(0)
        block = row_index.get_block(self._cache, 0, row_index.row_count)
        if block.is_complete:
            return block.values
        first, last = self._flatten(rows._replace(offsets=np.array([rows.offsets.min(), rows.offsets.max()]))).T
        return block.fill(first, last + 1)


class ShardedGatherer(Gatherer):
    """Gathers from a column that is expensive to decode and exceeds the memory budget.

    Each shard is decoded once per epoch, and evicted after its last window. Rows outside a window's shard are read
    directly. `row_ranges` has each shard's start and stop in `row_index`.
    """

    def __init__(self, row_index: FlatRowIndex, cache: Cache, shards: Shards, row_ranges: np.ndarray):
        self._row_index, self._cache, self._shards, self._row_ranges = row_index, cache, shards, row_ranges
        self._pages = PagePool(int(np.diff(row_ranges).max()) * row_index.row_spec.nbytes)
        self._pinned: list[tuple[DecodedBlock, np.ndarray]] = []  # Each shard's block, and the indices of its windows.
        self._window_ranges = row_ranges[:0]

    def pin(self, windows: WindowIndices) -> Gatherer:
        shard, pinned = self._shards.find(windows.episode, windows.step), copy.copy(self)
        pinned._window_ranges, pinned._pinned = self._row_ranges[shard], []
        ending = set(shard[np.flatnonzero(windows.is_last_of_shard)].tolist())
        members = {int(shard[indices[0]]): indices for indices in group_indices_by_label(shard)}
        # Ending shards leave the cache before new ones enter, so that none that is still needed is evicted.
        for number in sorted(members, key=ending.__contains__, reverse=True):
            start, stop = self._row_ranges[number].tolist()
            pinned._pinned.append((self._row_index.get_block(self._cache, start, stop, self._pages), members[number]))
            if number in ending:
                self._cache.discard(self._row_index.get_cache_key(start, stop))
        return pinned

    def gather(self, rows: RowIndices, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        out, episode_rows = allocate(), rows.expand()
        indices = episode_rows + self._row_index.starts[rows.episode, None] - self._window_ranges[:, :1]
        run_parallel(DecodedBlock.fill, [block for block, _ in self._pinned if not block.is_complete])
        for block, members in self._pinned:
            if out[0].nbytes < 8 * _LARGE_ROW_BYTES:
                out[members] = block.values.take(indices[members], axis=0, mode="clip")
            else:
                for window in members.tolist():
                    block.values.take(indices[window], axis=0, out=out[window], mode="clip")
        outside = np.nonzero((indices < 0) | (indices >= np.diff(self._window_ranges)))
        if len(outside[0]):
            values = np.empty((len(outside[0]), 1, *out.shape[2:]), out.dtype)
            self._row_index.column.take(rows.episode[outside[0]], episode_rows[outside][:, None], values)
            out[outside] = values[:, 0]
        return out
