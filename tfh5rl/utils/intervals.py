"""Vectorised arithmetic on consecutive intervals."""

import numpy as np


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the start of each consecutive interval of `sizes`, followed by the end of the last."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.result_type(sizes, np.int64), copy=False)


def expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each member's group and its index in it: `counts` of `[2, 1]` give `[0, 0, 1]` and `[0, 1, 0]`."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def split_ranges(starts: np.ndarray, stops: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Split the ranges `starts` to `stops` at `offsets`. Return each part's range, interval, start and stop."""
    first, last = np.searchsorted(offsets, starts, "right") - 1, np.searchsorted(offsets, stops, "left") - 1
    owner, index = expand_counts(last - first + 1)
    interval = first[owner] + index
    begins, ends = np.maximum(starts[owner], offsets[interval]), np.minimum(stops[owner], offsets[interval + 1])
    is_nonempty = ends > begins
    return owner[is_nonempty], interval[is_nonempty], begins[is_nonempty], ends[is_nonempty]


def compute_block_offsets(offsets: np.ndarray, size: int, decode_granularity: int) -> np.ndarray:
    """Return the offsets of blocks of about `size`.

    Blocks end at `offsets`, or inside a long interval at a multiple of `decode_granularity`.
    """
    size, sizes = max(1, size), np.diff(offsets)
    is_long = sizes > size * 3 // 2
    begins_block = (np.diff(offsets[:-1] // size, prepend=-1) > 0) | is_long | np.roll(is_long, 1)
    part_counts = -(-sizes[is_long] // size)
    owner, index = expand_counts(part_counts)
    lengths = sizes[is_long][owner]
    cuts = index * lengths // part_counts[owner]
    if 1 < decode_granularity <= size:
        cuts = np.minimum((cuts + decode_granularity // 2) // decode_granularity * decode_granularity, lengths)
    return np.unique(np.concatenate([offsets[:-1][begins_block], offsets[:-1][is_long][owner] + cuts, offsets[-1:]]))


def group_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct value of `labels`, in ascending order of the values."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


class IntervalIndex:
    """Finds the interval that holds a value, several times faster than a binary search over shuffled values."""

    def __init__(self, offsets: np.ndarray):
        self._ends = offsets[1:]
        bucket_count = min(4 * len(self._ends), len(self._ends) + (1 << 18))
        self._scale = bucket_count / offsets[-1]
        # An end in a lower bucket is less than every value in this one.
        self._first_candidates = compute_offsets(
            np.bincount(self._compute_buckets(self._ends), minlength=bucket_count + 1)
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        indices = self._first_candidates.take(self._compute_buckets(values))
        indices += values >= self._ends.take(indices)
        unresolved = np.flatnonzero(values >= self._ends.take(indices))
        for _ in range(2):
            indices[unresolved] += 1
            unresolved = unresolved[values[unresolved] >= self._ends.take(indices[unresolved])]
        indices[unresolved] = np.searchsorted(self._ends, values[unresolved], "right")
        return indices

    def _compute_buckets(self, values: np.ndarray) -> np.ndarray:
        return (values * self._scale).astype(np.int64)
