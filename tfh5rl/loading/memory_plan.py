"""Dividing the memory budget: which columns are cached whole, which in shards, and which are read directly."""

from typing import NamedTuple

import numpy as np

from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.columns.memory import MemoryColumn
from tfh5rl.loading.gatherers import CachedGatherer, Gatherer, ShardedGatherer
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling.epoch_samplers import EpochWindows
from tfh5rl.sampling.shard_pool_sampler import Shards
from tfh5rl.sampling.window_spec import OffsetRange
from tfh5rl.utils.intervals import compute_block_offsets, compute_offsets

_MIN_CACHED_SHARDS = 36  # Drawn evenly, these give a batch of 32 about 28 different shards.
_MAX_CACHED_SHARDS = 256  # More would add no variety to a batch, and each costs a call.
_MAX_DIRECT_DECODE_RATIO = 2.2  # An exact shuffle is worth decoding a frame or two for each window.
_SHARD_BUDGET_FRACTION = 0.94  # The rest is for shards that batches in flight still need.


class MemoryPlan(NamedTuple):
    """How columns are read.

    Attributes:
        budget: The memory budget in bytes.
        gatherers: The cached and sharded gatherers by key. Every other key is read directly.
        shards: The shards that the sharded gatherers have in common, if there are any.
    """

    budget: int
    gatherers: dict[str, Gatherer]
    shards: Shards | None = None


def plan_memory(data: Rollouts, windows: EpochWindows) -> MemoryPlan:
    """Plan as if `windows` had the whole budget of `data`, so that the order never depends on the cache's contents."""
    cache, offset_ranges = data._session.cache, windows.spec.offset_ranges
    keys = [key for key in offset_ranges if not data._catalog.spec[key].per_episode]  # Those hold no rows to cache.
    row_indices = {key: FlatRowIndex(data._get_column(key), windows.anchors.episode) for key in keys}
    sizes = {key: 0 if isinstance(index.column, MemoryColumn) else index.nbytes for key, index in row_indices.items()}
    pending, remaining_bytes, gatherers = sorted(sizes, key=sizes.__getitem__), cache.budget, dict[str, Gatherer]()
    while pending:
        has_decoded_keys = any(data._get_column(key).decode_granularity for key in pending[1:])
        needs_shards = has_decoded_keys and sum(sizes[key] for key in pending) > remaining_bytes
        if sizes[pending[0]] > remaining_bytes - needs_shards * (cache.budget // 2):
            break
        key = pending.pop(0)
        gatherers[key], remaining_bytes = CachedGatherer(row_indices[key], cache), remaining_bytes - sizes[key]

    can_shard = not windows.spec.is_ragged and (windows.numbers is None or (np.diff(windows.numbers) >= 0).all())
    sharded = {key: row_indices[key] for key in pending if can_shard and data._get_column(key).decode_granularity}
    while sharded:
        shards, row_ranges = _cut_shards(windows, sharded, int(remaining_bytes * _SHARD_BUDGET_FRACTION))
        cheaper = {
            key: index
            for key, index in sharded.items()
            if _is_sharding_cheaper(index, offset_ranges[key], row_ranges[key], windows.anchors.window_count)
        }
        if cheaper == sharded and shards.sizes.max() <= shards.capacity // 4:
            gatherers |= {key: ShardedGatherer(index, cache, shards, row_ranges[key]) for key, index in sharded.items()}
            return MemoryPlan(cache.budget, gatherers, shards)
        sharded = cheaper if cheaper != sharded else {}
    return MemoryPlan(cache.budget, gatherers)


def _cut_shards(
    windows: EpochWindows, row_indices: dict[str, FlatRowIndex], capacity: int
) -> tuple[Shards, dict[str, np.ndarray]]:
    """Return shards for the keys of `row_indices`, and each key's row range in each shard.

    Shards are long relative to the rows that two neighbours both decode, unless too few would then fit in `capacity`.
    """
    episodes, offset_ranges = next(iter(row_indices.values())).episodes, windows.spec.offset_ranges
    step_offsets = compute_offsets(windows.catalog.steps[episodes])
    episode_starts = np.zeros_like(windows.catalog.steps)
    episode_starts[episodes] = step_offsets[:-1]
    granularity = max(index.column.decode_granularity for index in row_indices.values())
    overlap = granularity + max(offset_ranges[key].highest - offset_ranges[key].lowest for key in row_indices)
    capacity_steps = capacity // max(1, sum(index.row_spec.nbytes for index in row_indices.values()))
    shard_steps = min(max(10 * overlap, capacity_steps // _MAX_CACHED_SHARDS), capacity_steps // 16)
    while True:
        offsets = compute_block_offsets(step_offsets, shard_steps, granularity)
        end_steps = np.stack([offsets[:-1], offsets[1:] - 1], axis=1)
        episode = np.searchsorted(step_offsets, end_steps, "right") - 1
        row_ranges, sizes = {}, np.zeros(len(end_steps), np.int64)
        for key, index in row_indices.items():
            rows = end_steps - step_offsets[episode] + offset_ranges[key][:2]
            row_ranges[key] = index.offsets[episode] + np.clip(rows, 0, np.diff(index.offsets)[episode] - 1) + (0, 1)
            sizes += np.diff(row_ranges[key]).ravel() * max(1, index.row_spec.nbytes)
        if shard_steps <= 1 or (sizes.mean() * _MIN_CACHED_SHARDS <= capacity and sizes.max() <= capacity // 4):
            return Shards(offsets, episode_starts, sizes, capacity), row_ranges
        shard_steps = shard_steps * 7 // 8 if shard_steps > 16 else shard_steps // 2


def _is_sharding_cheaper(index: FlatRowIndex, offsets: OffsetRange, row_ranges: np.ndarray, window_count: int) -> bool:
    """Return whether sharding a column decodes clearly fewer rows than reading each window directly."""
    granularity, shard_count, episode_count = index.column.decode_granularity, len(row_ranges), len(index.episodes)
    has_whole_episodes = shard_count <= episode_count
    direct_rows = min(offsets.row_count * granularity, offsets.highest - offsets.lowest + granularity) * window_count
    wasted_rows = min(granularity - 1, index.row_count // episode_count) if has_whole_episodes else granularity - 1
    return bool(direct_rows > _MAX_DIRECT_DECODE_RATIO * (np.diff(row_ranges).sum() + wasted_rows * shard_count / 2))
