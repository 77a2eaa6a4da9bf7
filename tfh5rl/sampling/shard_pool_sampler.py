"""The approximate shuffle for rows that are expensive to decode and exceed the memory budget."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfh5rl.sampling.anchors import AnchorTable
from tfh5rl.sampling.epoch_samplers import SECTION_SIZE, EpochSampler, EpochWindows, Section
from tfh5rl.sampling.sampler import Seed
from tfh5rl.sampling.weights import WindowWeights
from tfh5rl.utils.intervals import compute_offsets, expand_counts, split_ranges


class Shards(NamedTuple):
    """Ranges of consecutive steps that are decoded and cached together.

    Attributes:
        offsets: Each shard's first step and then the end, counted through the concatenated episodes.
        episode_starts: Each episode's first step in that count.
        sizes: Each shard's decoded size in bytes.
        capacity: The bytes that the cached shards may take together.
    """

    offsets: np.ndarray
    episode_starts: np.ndarray
    sizes: np.ndarray
    capacity: int

    def find(self, episode: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return the shard of each `step` of `episode`."""
        return np.searchsorted(self.offsets, self.episode_starts[episode] + step, "right") - 1

    def sort_anchors(self, anchors: AnchorTable) -> tuple[AnchorTable, np.ndarray]:
        """Renumber `anchors` by shard. Return them, and the number of each shard's first window and then the total."""
        first = self.episode_starts[anchors.episode] + anchors.first_step
        segment, shard, *bounds = split_ranges(first, first + (anchors.counts - 1) * anchors.shift + 1, self.offsets)
        start, stop = (-((first[segment] - bound) // anchors.shift) for bound in bounds)
        order = np.argsort(shard, kind="stable")
        counts = np.bincount(shard, stop - start, len(self.sizes)).astype(np.int64)
        return anchors.slice_segments(segment[order], start[order], stop[order]), compute_offsets(counts)


class ShardPoolSampler(EpochSampler):
    """Passes `shards` through the cache in shuffled order, and draws windows evenly from all that are cached.

    Time is counted in bytes loaded. A shard's lifetime runs from its load to its eviction, and its windows are spread
    evenly over that time. Consecutive windows therefore come from different shards, and loads never bunch up.
    """

    def __init__(self, windows: EpochWindows, shards: Shards, view_lengths: np.ndarray):
        anchors, self._first_windows = shards.sort_anchors(windows.anchors)
        super().__init__(dataclasses.replace(windows, anchors=anchors))
        self._shards = shards
        self._weights = None if windows.weights is None else WindowWeights(view_lengths, anchors, windows.weights)

    def iter_sections(self, seed: Seed, skip_count: int) -> Iterator[Section]:
        rng, counts = np.random.default_rng(seed), np.diff(self._first_windows)
        if self._weights:
            cumulative = self._weights.sum_before(self._first_windows)
            counts = rng.multinomial(self.window_count, np.diff(cumulative) / np.diff(cumulative).sum())
        shards = rng.permutation(np.flatnonzero(counts))
        counts, phase = counts[shards], rng.random(len(shards))
        load_time, lifetime = self._schedule_loads(self._shards.sizes[shards])
        stride, origin = _choose_coprime_strides(counts, rng), rng.integers(counts)
        section_count, drawn = -(-self.window_count // SECTION_SIZE), np.zeros_like(counts)
        for section in range(section_count):
            end_time = (load_time + lifetime).max() * (section + 1) / section_count
            due = np.clip(np.ceil((end_time - load_time) / lifetime * counts - phase), 0, counts).astype(np.int64)
            due = counts if section == section_count - 1 else due
            if due.sum() > skip_count:
                slot, index = expand_counts(due - drawn)
                draw_index = drawn[slot] + index
                draw_time = load_time[slot] + (draw_index + phase[slot]) / counts[slot] * lifetime[slot]
                order = np.argsort(draw_time, kind="stable")
                slot, draw_index, shard = slot[order], draw_index[order], shards[slot[order]]
                if self._weights:
                    low, high = cumulative[shard], cumulative[shard + 1]
                    fractions = np.random.default_rng((*seed, section + 1)).random(len(slot))
                    numbers = self._weights.find_windows(low + fractions * (high - low))
                else:
                    numbers = self._first_windows[shard] + (origin[slot] + draw_index * stride[slot]) % counts[slot]
                kept = slice(max(0, skip_count - int(drawn.sum())), None)
                yield Section(numbers[kept], (draw_index == counts[slot] - 1)[kept])
            drawn = due

    def _schedule_loads(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return load times and lifetimes. The first shards fill the cache at once, and the last ones end together."""
        loaded, capacity = np.cumsum(sizes), self._shards.capacity
        load_time, eviction_time = np.where(loaded <= capacity, 0, loaded), loaded - sizes + capacity
        return load_time, np.where(eviction_time < loaded[-1], eviction_time, loaded[-1] + capacity) - load_time


def _choose_coprime_strides(counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return strides near the golden section of `counts`, which visit every window once and far from the last few."""
    strides = np.ceil(counts * ((math.sqrt(5) - 1) / 2 + rng.uniform(-0.04, 0.04, len(counts)))).astype(np.int64)
    while (has_common_factor := np.gcd(strides, counts) > 1).any():
        strides += has_common_factor
    return strides
