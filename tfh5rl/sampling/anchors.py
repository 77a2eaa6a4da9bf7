"""`AnchorTable`: numbering the steps at which windows are anchored, without an entry per window."""

import dataclasses
import functools

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.sampling.window_spec import WindowSpec
from tfh5rl.utils.intervals import IntervalIndex, compute_offsets, split_ranges


@dataclasses.dataclass(eq=False)
class AnchorTable:
    """Non-empty segments of evenly spaced anchors, each within one episode. Windows are numbered through them from 0.

    Attributes:
        view_index: The index of each segment's episode in the view.
        episode: The index of that episode in the catalog.
        first_step: Each segment's first anchor.
        counts: Each segment's number of windows.
        shift: The distance between two anchors.
    """

    view_index: np.ndarray
    episode: np.ndarray
    first_step: np.ndarray
    counts: np.ndarray
    shift: int

    @classmethod
    def from_spec(cls, spec: WindowSpec, catalog: Catalog, episodes: np.ndarray) -> AnchorTable:
        """Create the table of all windows of `spec` in `episodes`."""
        first, last = spec.find_anchor_range(catalog, episodes)
        first = -(-first // spec.shift) * spec.shift
        counts = (last - first) // spec.shift + 1
        return cls(np.arange(len(episodes)), episodes, first, counts, spec.shift).select(counts > 0)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """The number of each segment's first window, followed by `window_count`."""
        return compute_offsets(self.counts)

    @property
    def window_count(self) -> int:
        return int(self.offsets[-1])

    @functools.cached_property
    def _find_segment(self) -> IntervalIndex:
        return IntervalIndex(self.offsets)

    @functools.cached_property
    def _step_of_window_zero(self) -> np.ndarray:
        return self.first_step - self.offsets[:-1] * self.shift

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the episode and the anchor step of the windows with these `numbers`."""
        segment = self._find_segment(numbers)
        return self.episode.take(segment), self._step_of_window_zero.take(segment) + numbers * self.shift

    def select(self, segments: np.ndarray) -> AnchorTable:
        """Return the table of `segments`, given as indices or a mask."""
        view_index, episode, first_step = self.view_index[segments], self.episode[segments], self.first_step[segments]
        return AnchorTable(view_index, episode, first_step, self.counts[segments], self.shift)

    def slice_segments(self, segments: np.ndarray, start: np.ndarray, stop: np.ndarray) -> AnchorTable:
        """Return the table of windows `start` to `stop` within each of `segments`."""
        table = self.select(segments)
        table.first_step, table.counts = table.first_step + start * self.shift, stop - start
        return table.select(stop > start)

    def interleave_for_workers(self, worker_count: int, decode_granularity: int) -> AnchorTable:
        """Reorder the segments so that `worker_count` equal slices each span the data, and share few chunks."""
        table = self.select(np.argsort(self.episode, kind="stable"))
        block = np.unique(table.offsets[:-1] * self.shift // max(1, 64 * decode_granularity), return_inverse=True)[1]
        return table.select(np.argsort(block % worker_count, kind="stable"))

    def slice_windows(self, start: int, stop: int) -> AnchorTable:
        """Return the table of the windows numbered `start` to `stop`, in the order of the view."""
        _, segments, starts, stops = split_ranges(np.array([start]), np.array([stop]), self.offsets)
        table = self.slice_segments(segments, starts - self.offsets[segments], stops - self.offsets[segments])
        return table.select(np.argsort(table.view_index, kind="stable"))
