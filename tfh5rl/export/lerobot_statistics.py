"""The statistics that LeRobot stores for each episode and for a whole dataset."""

from typing import Any

import numpy as np

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MAX_SAMPLE_VALUES = 1 << 21
_SAMPLED_IMAGE_SIDE = 32


class FeatureStatistics:
    """Accumulates the episodes of one feature. Quantiles come from a uniform sample of bounded size."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._sample: list[np.ndarray] = []
        self._sample_size, self._sample_rate, self._row_count, self._step_count = 0, 1.0, 0, 0
        self._mean: Any = 0.0
        self._squared_deviations: Any = 0.0
        self._min: Any = np.inf
        self._max: Any = -np.inf

    def add_episode(self, rows: np.ndarray, step_count: int) -> dict[str, Any]:
        """Add `rows`, which stand for an episode of `step_count` steps, and return their statistics."""
        rows = rows.astype(np.float64).reshape(len(rows), *(rows.shape[1:] or (1,)))
        low, high, mean, variance = rows.min(0), rows.max(0), rows.mean(0), rows.var(0)
        shift, share = mean - self._mean, step_count / (self._step_count + step_count)
        self._squared_deviations = (
            self._squared_deviations + variance * step_count + shift**2 * self._step_count * share
        )
        self._mean, self._step_count = self._mean + shift * share, self._step_count + step_count
        self._min, self._max = np.minimum(self._min, low), np.maximum(self._max, high)
        self._sample.append(rows[self._rng.random(len(rows)) < self._sample_rate])
        self._sample_size += self._sample[-1].size
        while self._sample_size > _MAX_SAMPLE_VALUES:
            sample = np.concatenate(self._sample)
            self._sample, self._sample_rate = [sample[self._rng.random(len(sample)) < 0.5]], self._sample_rate / 2
            self._sample_size = self._sample[0].size
        return _format_statistics(low, high, mean, variance, step_count, rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics of all episodes."""
        variance, sample = self._squared_deviations / self._step_count, np.concatenate(self._sample)
        return _format_statistics(self._min, self._max, self._mean, variance, self._step_count, sample)


def sample_pixels(images: np.ndarray) -> np.ndarray:
    """Return a grid of the pixels of the `uint8` `images`, in 0 to 1 and with the row shape (channels, 1, 1)."""
    stride = max(1, min(images.shape[1:3]) // _SAMPLED_IMAGE_SIDE)
    return images[:, ::stride, ::stride].reshape(-1, images.shape[3], 1, 1) / 255


def _format_statistics(low: Any, high: Any, mean: Any, variance: Any, count: int, sample: np.ndarray) -> dict[str, Any]:
    values = {"min": low, "max": high, "mean": mean, "std": np.sqrt(variance), "count": np.array([count])}
    values |= dict(zip(_QUANTILES, np.quantile(sample, list(_QUANTILES.values()), axis=0), strict=True))
    return {name: value.tolist() for name, value in values.items()}
