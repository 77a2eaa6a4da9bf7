"""Samplers that make epochs of fixed data. An epoch is generated in sections, so none needs an entry per window."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.sampling.anchors import AnchorTable
from tfh5rl.sampling.indices import WindowIndices
from tfh5rl.sampling.sampler import Sampler, SamplerState, Seed, group_batches
from tfh5rl.sampling.weights import WindowWeights
from tfh5rl.sampling.window_spec import WindowSpec

SECTION_SIZE = 1 << 16


class Section(NamedTuple):
    """Consecutive windows of an epoch, by their numbers in the `AnchorTable`."""

    numbers: np.ndarray
    is_last_of_shard: np.ndarray | None = None


@dataclasses.dataclass(eq=False)
class EpochWindows:
    """The windows from which one worker's epochs are made.

    Attributes:
        spec: What a window consists of.
        catalog: The episode table.
        anchors: Numbers the windows.
        count: The number of windows in an epoch.
        repeat: Whether a pass chains epochs without end.
        numbers: If given, the windows of an epoch, in order.
        weights: If given, one per episode or step of the view, by which windows are drawn with replacement.
    """

    spec: WindowSpec
    catalog: Catalog
    anchors: AnchorTable
    count: int
    repeat: bool
    numbers: np.ndarray | None = None
    weights: np.ndarray | None = None


class EpochSampler(Sampler):
    """Chains epochs and cuts them into batches. A subclass only defines the order of one epoch."""

    window_count: int

    def __init__(self, windows: EpochWindows):
        self.windows, self.window_count = windows, windows.count

    @abstractmethod
    def iter_sections(self, seed: Seed, skip_count: int) -> Iterator[Section]:
        """Yield the epoch that has this `seed`, without its first `skip_count` windows."""

    def iter_windows(self, state: SamplerState, batch_size: int, batch_count: int) -> Iterator[WindowIndices]:
        return group_batches(map(self._locate, self._chain_epochs(state, batch_size)), batch_size, batch_count)

    def _chain_epochs(self, state: SamplerState, batch_size: int) -> Iterator[Section]:
        first_epoch, skip_count, pass_index = state.epoch, 0, state.epoch
        if state.start_batch is not None:
            (first_epoch, skip_count), pass_index = divmod(state.start_batch * batch_size, self.window_count), 0
        yield from self.iter_sections((state.seed, state.worker_index, first_epoch, 0), skip_count)
        # Later epochs are also seeded by the pass, or the next pass would repeat their orders.
        for epoch in itertools.count(first_epoch + 1) if self.windows.repeat else ():
            yield from self.iter_sections((state.seed, state.worker_index, epoch, pass_index), 0)

    def _locate(self, section: Section) -> WindowIndices:
        catalog, (episode, step) = self.windows.catalog, self.windows.anchors.locate(section.numbers)
        is_last = np.zeros(len(step), bool) if section.is_last_of_shard is None else section.is_last_of_shard
        is_near_boundary = self.windows.spec.is_near_boundary(catalog, episode, step)
        return WindowIndices(catalog, episode, step, is_near_boundary, is_last)

    def _iter_positions(self, skip_count: int) -> Iterator[np.ndarray]:
        for start in range(skip_count, self.window_count, SECTION_SIZE):
            yield np.arange(start, min(start + SECTION_SIZE, self.window_count))


class SequentialSampler(EpochSampler):
    """Yields the listed `numbers` or, without any, all windows in the order of the view."""

    def iter_sections(self, seed: Seed, skip_count: int) -> Iterator[Section]:
        for positions in self._iter_positions(skip_count):
            yield Section(positions if self.windows.numbers is None else self.windows.numbers[positions])


class ShuffleSampler(EpochSampler):
    """Yields every window once, in a uniformly random order."""

    def iter_sections(self, seed: Seed, skip_count: int) -> Iterator[Section]:
        rng, count = np.random.default_rng(seed), self.window_count
        if count <= SECTION_SIZE:
            yield Section(rng.permutation(count)[skip_count:])
            return
        # A Feistel network with random tables permutes a rectangle that is barely larger than `count`.
        width = 1 << (count.bit_length() // 2)
        height = -(-count // width)
        rounds = [(rng.integers(width, size=height), rng.integers(height, size=width)) for _ in range(2)]
        modulo_height, column_bits = np.tile(np.arange(height), 2), width.bit_length() - 1

        def permute(numbers: np.ndarray) -> np.ndarray:
            row, column = numbers >> column_bits, numbers & (width - 1)
            for xor_masks, shifts in rounds:
                column ^= xor_masks.take(row)
                row = modulo_height.take(row + shifts.take(column))
            return row << column_bits | column

        for positions in self._iter_positions(skip_count):
            numbers = permute(positions)
            out_of_range = np.flatnonzero(numbers >= count)
            while len(out_of_range):
                numbers[out_of_range] = permute(numbers[out_of_range])
                out_of_range = out_of_range[numbers[out_of_range] >= count]
            yield Section(numbers)


class WeightedSampler(EpochSampler):
    """Draws windows independently, in proportion to `weights`."""

    def __init__(self, windows: EpochWindows, weights: WindowWeights):
        super().__init__(windows)
        self._weights = weights

    def iter_sections(self, seed: Seed, skip_count: int) -> Iterator[Section]:
        for start in range(skip_count - skip_count % SECTION_SIZE, self.window_count, SECTION_SIZE):
            rng = np.random.default_rng((*seed, start // SECTION_SIZE))
            fractions = rng.random(min(SECTION_SIZE, self.window_count - start))[max(0, skip_count - start) :]
            yield Section(self._weights.find_windows(fractions * self._weights.total))
