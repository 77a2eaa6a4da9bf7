"""The two index types of the pipeline: which windows a batch has, and which rows a key contributes to them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfh5rl.catalog.table import Catalog


@dataclasses.dataclass(eq=False)
class WindowIndices:
    """Windows, as parallel arrays. A sampler returns these.

    Every NumPy call on many windows releases the GIL, and then waits for the training loop to return it. Padding and
    flags are therefore computed only for the few windows that are near an episode boundary.

    Attributes:
        catalog: The episode table that `episode` indexes.
        episode: Each window's episode.
        step: Each window's anchor: the step that its offsets are relative to.
        is_near_boundary: False only for a window that certainly has no padding and no end flag.
        is_last_of_shard: Whether each window is the last of the epoch to need its shard, which can then be evicted.
    """

    catalog: Catalog
    episode: np.ndarray
    step: np.ndarray
    is_near_boundary: np.ndarray
    is_last_of_shard: np.ndarray

    @classmethod
    def from_anchors(cls, catalog: Catalog, episode: np.ndarray, step: np.ndarray) -> WindowIndices:
        """Create windows at `episode` and `step`, treating each as near a boundary."""
        return cls(catalog, episode, step, np.ones(len(step), bool), np.zeros(len(step), bool))

    @classmethod
    def concatenate(cls, parts: Sequence[WindowIndices]) -> WindowIndices:
        """Join `parts`, which must share one catalog."""
        return cls(parts[0].catalog, *map(np.concatenate, zip(*(part._get_arrays() for part in parts), strict=True)))

    @functools.cached_property
    def boundary_indices(self) -> np.ndarray:
        """The indices of the windows for which `is_near_boundary` is true."""
        return np.flatnonzero(self.is_near_boundary)

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, selection: slice | np.ndarray) -> WindowIndices:
        return WindowIndices(self.catalog, *(values[selection] for values in self._get_arrays()))

    def _get_arrays(self) -> tuple[np.ndarray, ...]:
        return self.episode, self.step, self.is_near_boundary, self.is_last_of_shard


class RowIndices(NamedTuple):
    """The rows of one key for some windows: entry (i, j) is row `start[i] + offsets[j]` of `episode[i]`.

    The sum is not expanded, so that a gatherer can copy a window with one `memcpy`.

    Attributes:
        episode: Each window's episode.
        start: Each window's row at offset 0.
        offsets: A vector, shared by all windows.
        lengths: The key's row count, indexed by episode. Rows outside an episode are padding.
        boundary_indices: The only windows that can have padding.
        stop: If given, each window's first padded row, in place of its episode's length.
    """

    episode: np.ndarray
    start: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    boundary_indices: np.ndarray
    stop: np.ndarray | None = None

    def expand(self, selection: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the row matrix of the windows in `selection`, with padding clipped to the episode's nearest row."""
        rows = self.start[selection, None] + self.offsets
        np.minimum(rows, self.lengths.take(self.episode[selection])[:, None] - 1, out=rows)
        return np.maximum(rows, 0, out=rows)

    def find_padded_windows(self) -> np.ndarray:
        """Return the indices of the windows that have padding."""
        start, stop = self.start[self.boundary_indices], self._get_stop(self.boundary_indices)
        return self.boundary_indices[(start < -self.offsets.min()) | (start + self.offsets.max() >= stop)]

    def compute_mask(self, selection: np.ndarray) -> np.ndarray:
        """Return a matrix that is false for the padding of the windows in `selection`."""
        rows = self.start[selection, None] + self.offsets
        return (rows >= 0) & (rows < self._get_stop(selection)[:, None])

    def _get_stop(self, selection: np.ndarray) -> np.ndarray:
        return self.lengths[self.episode[selection]] if self.stop is None else self.stop[selection]
