"""Per-episode and per-step sampling weights, as a distribution over windows."""

from typing import Any

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling.anchors import AnchorTable
from tfh5rl.utils.intervals import IntervalIndex, compute_offsets, expand_counts


class WindowWeights:
    """The cumulative weights of windows, which map a uniform number in [0, `total`) to a window.

    Args:
        view_lengths: The step count of each episode of the view.
        anchors: The windows.
        weights: One per episode or per step of the view, from `resolve_weights`.
    """

    def __init__(self, view_lengths: np.ndarray, anchors: AnchorTable, weights: np.ndarray):
        self._segment_offsets = anchors.offsets if len(weights) == len(view_lengths) else None
        self._cumulative = compute_offsets(_weigh_windows(view_lengths, anchors, weights)[1])
        self.total = float(self._cumulative[-1])
        if not self.total > 0:
            raise DataError("Every window has a weight of 0. Give some weight to steps at which a window starts.")
        self._find_entry = IntervalIndex(self._cumulative)

    def sum_before(self, numbers: np.ndarray) -> np.ndarray:
        """Return the total weight of the windows before each of `numbers`."""
        if self._segment_offsets is None:
            return np.asarray(self._cumulative[numbers])
        return np.asarray(np.interp(numbers, self._segment_offsets, self._cumulative))

    def find_windows(self, values: np.ndarray) -> np.ndarray:
        """Return the numbers of the windows whose intervals of cumulative weight contain `values`."""
        entry = self._find_entry(np.minimum(values, np.nextafter(self.total, 0)))
        if self._segment_offsets is None:
            return entry
        low, first = self._cumulative.take(entry), self._segment_offsets.take(entry)
        counts = self._segment_offsets[1:].take(entry) - first
        index = ((values - low) / (self._cumulative[1:].take(entry) - low) * counts).astype(np.int64)
        return first + np.minimum(index, counts - 1)

    def partition(self, cumulative_shares: np.ndarray) -> np.ndarray:
        """Return the offsets of ranges of windows whose cumulative weights are nearest to `cumulative_shares`."""
        worker_count, targets = len(cumulative_shares) - 1, cumulative_shares * (self.total / cumulative_shares[-1])
        numbers = self.find_windows(targets)
        offsets = numbers + (2 * targets > self.sum_before(numbers) + self.sum_before(numbers + 1))
        if not (np.diff(self.sum_before(offsets)) > 0).all():
            raise DataError(f"Too few windows have a weight to share among {worker_count} workers. Use fewer workers.")
        return offsets


def resolve_weights(data: Rollouts, anchors: AnchorTable, user_weights: Any) -> np.ndarray:
    """Return `user_weights`, or else equal ones, with a mixture's groups scaled to their shares of `anchors`."""
    weights = np.ones(len(data)) if user_weights is None else _parse_weights(data, user_weights)
    group_index, shares = data._catalog.group_index, data._catalog.shares
    if group_index is None or shares is None:
        return weights
    episode, window_weights = _weigh_windows(data.lengths, anchors, weights)
    totals = np.bincount(group_index[episode], window_weights, len(shares))
    scale = (shares / np.where(totals > 0, totals, 1))[group_index[data._episode_indices]]
    return weights * (scale if len(weights) == len(data) else np.repeat(scale, data.lengths))


def _weigh_windows(view_lengths: np.ndarray, anchors: AnchorTable, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the episode and the weight of each window or, for per-episode `weights`, of each segment."""
    if len(weights) == len(view_lengths):
        return anchors.episode, weights[anchors.view_index] * anchors.counts
    segment, index = expand_counts(anchors.counts)
    first = compute_offsets(view_lengths)[anchors.view_index] + anchors.first_step
    return anchors.episode[segment], weights[first[segment] + index * anchors.shift]


def _parse_weights(data: Rollouts, user_weights: Any) -> np.ndarray:
    weights, step_count = np.asarray(user_weights, np.float64), int(data.lengths.sum())
    if weights.shape not in ((len(data),), (step_count,)):
        expected = f"one per episode ({len(data):,}) or one per step ({step_count:,})"
        raise ValueError(f"weights must have {expected}, got shape {weights.shape}.")
    if len(invalid := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(f"weights must be finite and not negative, got weights[{invalid[0]}]={weights[invalid[0]]}.")
    if not weights.any():
        raise ValueError("weights are all 0. At least one must be positive.")
    return weights / weights.max()
