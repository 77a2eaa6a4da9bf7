"""Samplers of data that changes while it is sampled. The pipeline keeps it locked from each draw to its gather."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.sampling.anchors import AnchorTable
from tfh5rl.sampling.indices import WindowIndices
from tfh5rl.sampling.mutable_source import BufferSnapshot, MutableSource
from tfh5rl.sampling.options import ResolvedOptions
from tfh5rl.sampling.sampler import Sampler, SamplerState, Seed, group_batches
from tfh5rl.sampling.selection import choose_sampler, select_windows
from tfh5rl.sampling.window_spec import WindowSpec

_MAX_BATCH_COUNT = 8  # Per group. With five groups and a few batches in flight, a new step waits under 50 batches.


class SnapshotSampler(Sampler):
    """Makes each pass an epoch of the windows that `source` had when it began, without those overwritten since."""

    def __init__(self, source: MutableSource, spec: WindowSpec, options: ResolvedOptions):
        self._source, self._spec, self._options = source, spec, options

    def iter_windows(self, state: SamplerState, batch_size: int, batch_count: int) -> Iterator[WindowIndices]:
        with self._source.lock_snapshot() as snapshot:
            data, count_overwritten_rows = _require_steps(snapshot).freeze()
        sampler = choose_sampler(data, select_windows(data, self._spec, self._options), self._options.shuffle)

        def drop_overwritten(windows: WindowIndices) -> WindowIndices:
            first_rows = np.maximum(windows.step - self._spec.history_steps, 0)
            return windows[first_rows >= count_overwritten_rows(windows.episode)]

        groups = sampler.iter_windows(state, batch_size, batch_count)
        yield from group_batches(groups, batch_size, batch_count, drop_overwritten)


class ReplaySampler(Sampler):
    """Draws windows uniformly and with replacement from the current contents of `source`, without end."""

    def __init__(self, source: MutableSource, spec: WindowSpec, options: ResolvedOptions):
        defaults = {"shuffle": True, "weights": None, "indices": None, "start": None}
        unsupported = [name for name, default in defaults.items() if getattr(options, name) is not default]
        for name in [*unsupported, *(["batch_size=-1"] if options.batch_size == -1 else [])]:
            raise ValueError(f"With repeat=True, a buffer is sampled at random as it changes. Leave out {name}.")
        self._source, self._spec = source, spec

    def iter_windows(self, state: SamplerState, batch_size: int, batch_count: int) -> Iterator[WindowIndices]:
        first_batch = 0
        while True:
            batches = range(first_batch, first_batch + min(batch_count, _MAX_BATCH_COUNT))
            seeds = [(state.seed, state.worker_index, state.epoch, batch) for batch in batches]
            with self._source.lock_snapshot() as snapshot:
                windows = self._draw(_require_steps(snapshot), seeds, batch_size)
            first_batch += len(windows) // batch_size
            yield windows

    def _draw(self, snapshot: BufferSnapshot, seeds: Sequence[Seed], batch_size: int) -> WindowIndices:
        """Draw one batch for the first of `seeds`, and for as many of the following ones as is cheap."""
        # Rejection sampling costs the same at any capacity. Listing all windows is cheaper for few episodes.
        for attempt in itertools.count():
            if (candidate_count := (batch_size + batch_size // 4 + 8) << attempt) >= snapshot.episode_count:
                break
            if len(windows := self._draw_by_rejection(snapshot, seeds, batch_size, candidate_count)):
                return windows
        episodes = np.arange(snapshot.episode_count)
        catalog = snapshot.locate_episodes(episodes)
        anchors = AnchorTable.from_spec(self._spec, catalog, episodes)
        if not anchors.window_count:
            raise DataError("The buffer holds no whole window yet. Add more steps before drawing a batch.")
        numbers = _draw_integers(seeds[:1] if attempt else seeds, anchors.window_count, batch_size)
        return WindowIndices.from_anchors(catalog, *anchors.locate(numbers))

    def _draw_by_rejection(
        self, snapshot: BufferSnapshot, seeds: Sequence[Seed], batch_size: int, candidate_count: int
    ) -> WindowIndices:
        """Keep each batch's first valid candidates, and stop before the first batch that has too few."""
        if self._spec.is_ragged:
            catalog = snapshot.locate_episodes(_draw_integers(seeds, snapshot.episode_count, candidate_count))
            step = np.zeros_like(catalog.steps)
        else:
            catalog, step = snapshot.locate_steps(_draw_integers(seeds, snapshot.step_count, candidate_count))
        first, last = self._spec.find_anchor_range(catalog, np.arange(len(step)))
        is_valid = ((first <= step) & (step <= last) & (step % self._spec.shift == 0)).reshape(len(seeds), -1)
        valid_counts = is_valid.cumsum(axis=1)
        is_full = np.logical_and.accumulate(valid_counts[:, -1:] >= batch_size)
        kept = np.flatnonzero(is_valid & (valid_counts <= batch_size) & is_full)
        return WindowIndices.from_anchors(catalog, kept, step[kept])


def _draw_integers(seeds: Sequence[Seed], stop: int, count: int) -> np.ndarray:
    return np.concatenate([np.random.default_rng(seed).integers(stop, size=count) for seed in seeds])


def _require_steps(snapshot: BufferSnapshot) -> BufferSnapshot:
    if not snapshot.step_count:
        raise DataError("The buffer is empty. Add steps before drawing a batch.")
    return snapshot
