"""A flat numbering of a column's rows, and cached blocks of decoded rows."""

import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterator

import numpy as np

from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.utils.buffers import PagePool, allocate_aligned
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.intervals import compute_block_offsets, compute_offsets, split_ranges
from tfh5rl.utils.threads import Lock

_BLOCK_BYTES = 1 << 20
_BLOCK_CHUNKS = 8  # A chunk on the boundary of two blocks may be decoded twice.


class FlatRowIndex:
    """Numbers the rows of some episodes of a column, which have one row spec, consecutively from 0.

    Attributes:
        episodes: The episode indices, ascending and distinct.
        offsets: The first row of each of `episodes`, followed by the total row count.
        starts: The first row of each episode, indexed by episode.
    """

    def __init__(self, column: Column, episodes: np.ndarray):
        self.column, self.episodes = column, np.unique(episodes)
        self.row_spec = column.row_specs[column.row_spec_index[self.episodes[0]]]
        self.offsets = compute_offsets(column.lengths[self.episodes])
        self.row_count = int(self.offsets[-1])
        self.starts = np.zeros(len(column.lengths), np.int64)
        self.starts[self.episodes] = self.offsets[:-1]
        self._digest = hashlib.sha1(self.episodes.tobytes()).digest()

    @property
    def nbytes(self) -> int:
        return self.row_count * self.row_spec.nbytes

    @functools.cached_property
    def block_offsets(self) -> np.ndarray:
        """The row offsets of blocks that are efficient to read."""
        return self.compute_block_offsets(_BLOCK_BYTES, _BLOCK_CHUNKS)

    def compute_block_offsets(self, nbytes: int, chunk_count: int) -> np.ndarray:
        """Return the row offsets of blocks of at least about `nbytes` and `chunk_count` units of decoding."""
        granularity = self.column.decode_granularity
        row_count = max(nbytes // max(1, self.row_spec.nbytes), chunk_count * granularity)
        return compute_block_offsets(self.offsets, row_count, granularity)

    def get_ranges(self, starts: np.ndarray, stops: np.ndarray, origin: int = 0) -> RowRanges:
        """Return the `RowRanges` that read rows `starts` to `stops` into an array whose first row is row `origin`."""
        _, index, begins, ends = split_ranges(starts, stops, self.offsets)
        return RowRanges(self.episodes[index], begins - self.offsets[index], ends - begins, begins - origin)

    def iter_blocks(self, nbytes: int = 1 << 24) -> Iterator[RowRanges]:
        """Yield every row once and in order, in blocks of about `nbytes`."""
        for start, stop in itertools.pairwise(self.compute_block_offsets(nbytes, 1).tolist()):
            yield self.get_ranges(np.array([start]), np.array([stop]), start)

    def get_cache_key(self, start: int, stop: int) -> Hashable:
        """Return the cache key of rows `start` to `stop`. Views of the same episodes have equal keys."""
        return self.column, self._digest, start, stop

    def get_block(self, cache: Cache, start: int, stop: int, pages: PagePool | None = None) -> DecodedBlock:
        """Return the block of rows `start` to `stop` from `cache`. A new one is unfilled, and allocated by `pages`."""
        nbytes = (stop - start) * self.row_spec.nbytes
        return cache.get(self.get_cache_key(start, stop), nbytes, lambda: DecodedBlock(self, start, stop, pages))


class DecodedBlock:
    """Memory for a range of a `FlatRowIndex`, which is filled in parts as its rows are requested."""

    def __init__(self, rows: FlatRowIndex, start: int, stop: int, pages: PagePool | None):
        self._rows, self._start, self._lock = rows, start, Lock()
        self._offsets = rows.block_offsets if stop - start == rows.row_count else np.array([start, stop])
        self._missing = np.ones(len(self._offsets) - 1, bool)
        allocate = pages.allocate if pages else allocate_aligned
        self.values = allocate((stop - start, *rows.row_spec.shape), rows.row_spec.dtype)
        self.is_complete = False

    def fill(self, starts: np.ndarray | None = None, stops: np.ndarray | None = None) -> np.ndarray:
        """Read the missing rows of the ranges `starts` to `stops`, or of the whole block, and return `values`."""
        if not self.is_complete:
            with self._lock:
                to_read = self._missing.copy()
                if starts is not None and stops is not None:
                    requested = np.zeros_like(to_read)
                    requested[split_ranges(starts, stops, self._offsets)[1]] = True
                    to_read &= requested
                if to_read.any():
                    ranges = self._rows.get_ranges(self._offsets[:-1][to_read], self._offsets[1:][to_read], self._start)
                    self._rows.column.read(ranges, self.values)
                    self._missing &= ~to_read
                    self.is_complete = not self._missing.any()
        return self.values
