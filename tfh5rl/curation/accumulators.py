"""Accumulating per-channel statistics over blocks of values, in one pass and in bounded memory."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

_TAIL_FRACTION = 0.01
_CPU_CACHE_VALUES = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """A key's statistics, as arrays that broadcast against its values. NaNs and infinities are excluded.

    Attributes:
        count: The number of finite values of each component. Where it is 0, so is every other statistic.
        mean: The mean.
        std: The population standard deviation.
        min: The minimum.
        max: The maximum.
        q01: The 1% quantile, interpolated as NumPy does.
        q99: The 99% quantile.
    """

    count: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    q01: np.ndarray
    q99: np.ndarray


class PartialMoments(NamedTuple):
    """The per-channel statistics of one block."""

    size: np.ndarray
    mean: np.ndarray
    squares_sum: np.ndarray  # The sum of the squared deviations from the mean.
    minimum: np.ndarray
    maximum: np.ndarray
    sample_size: np.ndarray  # The number of values that the tails were selected from.
    tails: np.ndarray  # [2, channels, n]: the smallest values, and the smallest negated values.


class Moments:
    """Accumulates any numeric dtype. `value_count` is known in advance, so the outer 1% tails give exact quantiles.

    If the tails would exceed `max_bytes`, they come from a sample that depends only on the offsets of the values.
    Values that make up only `share` of a mixture keep longer tails, since they may hold all of its outer 1%.
    """

    def __init__(self, channel_count: int, value_count: int, dtype: np.dtype, max_bytes: int, share: float = 1):
        self._dtype = np.result_type(dtype, np.float32)
        # The factor of 16 covers two tails and the copies that merging them makes.
        max_tail_size = max(16, max_bytes // (16 * max(1, channel_count) * self._dtype.itemsize))
        tail_fraction = min(1, _TAIL_FRACTION / share)
        self._stride = math.ceil(value_count * tail_fraction / max_tail_size)
        self._tail_size = math.ceil(value_count / self._stride * tail_fraction) + 3
        zeros, infinity = np.zeros(channel_count), np.full(channel_count, np.inf)
        tails = np.empty((2, channel_count, 0), self._dtype)
        self._total = PartialMoments(zeros, zeros, zeros, infinity, -infinity, zeros, tails)
        self._tails, self._pending_size = [tails], 0

    def measure(self, values: np.ndarray, offset: int) -> PartialMoments:
        """Return the moments of `values`, a `[channels, n]` block at `offset` among all values. Thread-safe."""
        values = _copy_channel_major(values, self._dtype)
        minimum, maximum = values.min(axis=1), values.max(axis=1)
        sample = values if self._stride == 1 else values[:, _select_sample(offset, values.shape[1], self._stride)]
        if np.isfinite(minimum).all() and np.isfinite(maximum).all():
            size, sample_size = (np.full(len(values), array.shape[1]) for array in (values, sample))
            moments = _compute_moments(values)  # Before `_select_tails` reorders the values.
            return PartialMoments(size, *moments, minimum, maximum, sample_size, _select_tails(sample, self._tail_size))
        is_finite, is_finite_sample = np.isfinite(values), np.isfinite(sample)
        size = is_finite.sum(axis=1)
        mean = values.sum(axis=1, dtype=float, where=is_finite) / np.maximum(size, 1)
        squares_sum = np.square(np.where(is_finite, values - mean[:, None], 0)).sum(axis=1)
        minimum = values.min(1, initial=np.inf, where=is_finite)
        maximum = values.max(1, initial=-np.inf, where=is_finite)
        tails = _select_smallest(np.where(is_finite_sample, [sample, -sample], np.inf), self._tail_size)
        return PartialMoments(size, mean, squares_sum, minimum, maximum, is_finite_sample.sum(axis=1), tails)

    def add(self, part: PartialMoments) -> None:
        """Merge `part` into the total by Chan's formula, which never subtracts two large sums."""
        total = self._total
        size, delta = total.size + part.size, part.mean - total.mean
        weight = part.size / np.maximum(size, 1)
        self._total = total._replace(
            size=size,
            mean=total.mean + delta * weight,
            squares_sum=total.squares_sum + part.squares_sum + delta * (delta * total.size * weight),
            minimum=np.minimum(total.minimum, part.minimum),
            maximum=np.maximum(total.maximum, part.maximum),
            sample_size=total.sample_size + part.sample_size,
        )
        self._tails.append(part.tails)
        self._pending_size += part.tails.shape[2]
        if self._pending_size > self._tail_size:
            self._tails = [_select_smallest(np.concatenate(self._tails, axis=2), self._tail_size)]
            self._pending_size = 0

    def finish(self) -> Summary:
        """Return the statistics of all added blocks."""
        total = self._total
        minimum, maximum = np.where(total.size > 0, [total.minimum, total.maximum], 0)
        # Rounding must not give a constant channel a tiny standard deviation to divide by.
        std = np.where(maximum > minimum, np.sqrt(total.squares_sum / np.maximum(total.size, 1)), 0)
        mean, quantiles = np.clip(total.mean, minimum, maximum), self._compute_quantiles(minimum, maximum)
        return Summary(total.size.astype(np.int64), mean, std, minimum, maximum, *quantiles)

    def get_tails(self, channel: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[2, n]` smallest and negated largest values of `channel`, and the count that each represents."""
        values = np.concatenate([tails[:, channel] for tails in self._tails], axis=1)
        return values, np.isfinite(values) * (self._total.size[channel] / max(1, self._total.sample_size[channel]))

    def _compute_quantiles(self, minimum: np.ndarray, maximum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sample_size, tails = self._total.sample_size, np.concatenate(self._tails, axis=2)
        tails.sort(axis=2)
        low, high, sampled = minimum.copy(), -maximum, np.flatnonzero(sample_size)
        below, above, fraction = _compute_quantile_ranks(sample_size[sampled])
        for quantile, tail in zip((low, high), tails, strict=True):
            start = tail[sampled, below].astype(float)
            quantile[sampled] = start + fraction * (tail[sampled, above] - start)
        return low, -high


class StreamingMoments(Moments):
    """Accumulates an unknown number of values. Quantiles are exact up to `max_bytes` of them, and then sampled."""

    def __init__(self, channel_count: int, dtype: np.dtype, max_bytes: int):
        super().__init__(channel_count, 1, dtype, max_bytes)
        self._max_sample_size = max(1024, max_bytes // (channel_count * self._dtype.itemsize))
        self._samples, self._sample_rate, self._rng = list[np.ndarray](), 1.0, np.random.default_rng(0)

    def measure(self, values: np.ndarray, offset: int) -> PartialMoments:
        """Return the moments of `values`, a `[channels, n]` block, and sample it. Not thread-safe."""
        self._samples.append(self._draw_sample(values, self._sample_rate))
        while sum(sample.shape[1] for sample in self._samples) > self._max_sample_size:
            self._samples = [self._draw_sample(sample, 0.5) for sample in self._samples]
            self._sample_rate /= 2
        return super().measure(values, offset)

    def _draw_sample(self, values: np.ndarray, rate: float) -> np.ndarray:
        return values[:, self._rng.random(values.shape[1]) < rate].astype(self._dtype, copy=False)

    def _compute_quantiles(self, minimum: np.ndarray, maximum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        samples = [sample for sample in self._samples if sample.size]
        sample_size = max(1, sum(sample.shape[1] for sample in samples))
        moments = Moments(len(minimum), sample_size, self._dtype, 16 * len(minimum) * sample_size)
        for sample in samples:
            moments.add(moments.measure(sample, 0))
        return moments._compute_quantiles(minimum, maximum)


class Histogram:
    """Accumulates uint8 images. Counting each of the 256 values is exact, and much faster than arithmetic."""

    def __init__(self, channel_count: int):
        self._counts = np.zeros((channel_count, 256), np.int64)

    def measure(self, values: np.ndarray, offset: int) -> np.ndarray:
        """Return the `[channels, 256]` counts of `values`, a `[channels, n]` block. Thread-safe."""
        if len(values) in (3, 4) and values.T.flags.c_contiguous:  # Pillow counts interleaved channels in one call.
            return np.reshape(Image.fromarray(values.T[None]).histogram(), (-1, 256))
        return np.array([Image.fromarray(np.ascontiguousarray(channel)[None]).histogram() for channel in values])

    def add(self, part: np.ndarray) -> None:
        """Add the counts in `part` to the total."""
        self._counts += part

    def finish(self) -> Summary:
        """Return the statistics of all added blocks."""
        counts, levels = self._counts, np.arange(256.0)
        size, cumulative_counts = counts.sum(axis=1), counts.cumsum(axis=1)
        if not size.any():
            return Summary(size, *np.zeros((6, len(size))))
        mean = counts @ levels / size
        std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / size)
        below, above, fraction = _compute_quantile_ranks(size)

        def get_level(rank: np.ndarray) -> np.ndarray:
            return np.sum(cumulative_counts <= rank[:, None], axis=1, dtype=float)

        low = get_level(below) + fraction * (get_level(above) - get_level(below))
        high = get_level(size - 1 - below) + fraction * (get_level(size - 1 - above) - get_level(size - 1 - below))
        return Summary(size, mean, std, get_level(0 * size), get_level(size - 1), low, high)

    def get_tails(self, channel: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[2, 256]` levels and negated levels, and their counts in `channel`."""
        return np.outer([1, -1], np.arange(256.0)), np.tile(self._counts[channel], (2, 1))


type Accumulator = Moments | Histogram


def merge_accumulators(accumulators: Sequence[Accumulator], weights: np.ndarray) -> Summary:
    """Return the statistics of a mixture, in which each value of `accumulators[i]` has the weight `weights[i]`."""
    summaries = [accumulator.finish() for accumulator in accumulators]
    if len(summaries) == 1:
        return summaries[0]
    parts = Summary(*np.stack([list(vars(summary).values()) for summary in summaries], axis=1))
    masses, has_values = parts.count * weights[:, None], parts.count > 0
    total_mass = masses.sum(axis=0)
    shares = masses / np.where(total_mass > 0, total_mass, 1)
    minimum = np.where(total_mass > 0, parts.min.min(axis=0, initial=np.inf, where=has_values), 0)
    maximum = np.where(total_mass > 0, parts.max.max(axis=0, initial=-np.inf, where=has_values), 0)
    mean = np.clip((shares * parts.mean).sum(axis=0), minimum, maximum)
    std = np.sqrt((shares * (parts.std**2 + (parts.mean - mean) ** 2)).sum(axis=0))
    quantiles = np.stack([minimum, -maximum])
    for channel in np.flatnonzero(total_mass).tolist():
        tails = [accumulator.get_tails(channel) for accumulator in accumulators]
        values = np.hstack([values for values, _ in tails])
        value_masses = np.hstack([counts * weight for (_, counts), weight in zip(tails, weights, strict=True)])
        unit = weights[has_values[:, channel]].min()
        for side in np.flatnonzero(value_masses.any(axis=1)):
            position = _TAIL_FRACTION * (total_mass[channel] / unit - 1)
            quantiles[side, channel] = _interpolate_rank(values[side], value_masses[side] / unit, position)
    return Summary(parts.count.sum(axis=0).astype(np.int64), mean, std, minimum, maximum, quantiles[0], -quantiles[1])


def _interpolate_rank(values: np.ndarray, counts: np.ndarray, position: float) -> float:
    """Return the value at the fractional rank `position`, if each of `values` is repeated `counts` times."""
    values, counts = values[counts > 0], counts[counts > 0]
    order = np.argsort(values)
    stops = np.cumsum(counts[order])
    ranks = np.stack([stops - counts[order], stops - 1], axis=1)
    return float(np.interp(position, ranks.ravel(), np.repeat(values[order], 2)))


def _copy_channel_major(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a C-contiguous copy of `values` as `dtype`, transposing in tiles that fit the CPU cache."""
    out, width = np.empty(values.shape, dtype), max(16, _CPU_CACHE_VALUES // len(values))
    for start in range(0, values.shape[1], width):
        out[:, start : start + width] = values[:, start : start + width]
    return out


def _compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, squares_sum = np.empty((2, len(values)))
    channel_count = max(1, _CPU_CACHE_VALUES // values.shape[1])
    for start in range(0, len(values), channel_count):
        rows = slice(start, start + channel_count)
        deviations = values[rows].astype(float)
        mean[rows] = deviations.mean(axis=1)
        deviations -= mean[rows, None]
        squares_sum[rows] = np.einsum("ij,ij->i", deviations, deviations)
    return mean, squares_sum


def _select_tails(values: np.ndarray, tail_size: int) -> np.ndarray:
    """Return the `tail_size` smallest and negated largest values of each channel. This reorders `values`."""
    if values.shape[1] > 2 * tail_size:
        values.partition(tail_size, axis=1)
        values[:, tail_size:].partition(-tail_size, axis=1)
    elif values.shape[1] > tail_size:
        values.sort(axis=1)
    return np.stack([values[:, :tail_size], -values[:, -tail_size:]])


def _select_smallest(values: np.ndarray, tail_size: int) -> np.ndarray:
    if values.shape[-1] <= tail_size:
        return values
    values.partition(tail_size, axis=-1)
    return values[..., :tail_size].copy()


def _compute_quantile_ranks(count: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ranks on both sides of the lower quantile of `count` values, and the interpolation fraction."""
    position = (count - 1) * _TAIL_FRACTION
    return np.floor(position).astype(np.int64), np.ceil(position).astype(np.int64), position % 1


def _select_sample(offset: int, count: int, stride: int) -> np.ndarray:
    """Return the sampled indices of a block of `count` values at `offset`: one from each stratum of `stride` values.

    The golden ratio scatters them, so that periodic data does not bias the sample.
    """
    strata = np.arange(offset // stride, (offset + count) // stride + 1)
    indices = strata * stride + (strata * 0.6180339887498949 % 1 * stride).astype(np.int64) - offset
    return indices[(indices >= 0) & (indices < count)]
