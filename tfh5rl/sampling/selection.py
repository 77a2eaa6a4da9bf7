"""From a builder's options to an epoch sampler: which windows this worker gets, and which sampler orders them."""

import dataclasses
from typing import Any

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling import epoch_samplers
from tfh5rl.sampling.anchors import AnchorTable
from tfh5rl.sampling.epoch_samplers import EpochSampler, EpochWindows
from tfh5rl.sampling.options import ResolvedOptions
from tfh5rl.sampling.shard_pool_sampler import ShardPoolSampler, Shards
from tfh5rl.sampling.weights import WindowWeights, resolve_weights
from tfh5rl.sampling.window_spec import WindowSpec


def find_anchors(data: Rollouts, spec: WindowSpec) -> AnchorTable:
    """Return all windows of `spec` in `data`, or raise a `DataError` that explains why there are none."""
    catalog, has_keys = data._catalog, data._check_consistent_keys(spec.offset_ranges)
    anchors = AnchorTable.from_spec(spec, catalog, data._episode_indices)
    anchors = anchors.select(has_keys[anchors.view_index])
    if not anchors.window_count:
        longest = int(data._episode_indices[data.lengths.argmax()])
        problem = f"No window fits: the longest episode has {catalog.steps[longest]} steps."
        problem += "" if spec.outcome_keys is None else " Each step needs its next observation to be stored."
        raise catalog.make_error(problem + " Use a shorter horizon, or edge='pad'." * spec.drops_padded, longest)
    if catalog.shuffled and any(offsets[:2] != (0, 0) for offsets in spec.offset_ranges.values()):
        for file in sorted(catalog.shuffled.keys() & set(catalog.file_index[anchors.episode].tolist())):
            problem = f"The file's rows were shuffled when it was written: {catalog.shuffled[file]}."
            hint = "Only single steps are valid, so use windows(data, 1), or the unshuffled file."
            raise DataError(f"{problem} {hint}", catalog.files[file].name)
    return anchors


def select_windows(data: Rollouts, spec: WindowSpec, options: ResolvedOptions) -> EpochWindows:
    """Return the windows of `spec` in `data` that this worker's epochs consist of, according to `options`."""
    anchors, (worker_index, worker_count) = find_anchors(data, spec), options.worker or (0, 1)
    numbers = None if options.indices is None else _parse_indices(options.indices, anchors.window_count)
    available_count = anchors.window_count if numbers is None else len(numbers)
    if not (count := available_count // worker_count):
        raise DataError(f"There are {available_count} windows, too few for {worker_count} workers. Use fewer workers.")
    is_weighted = options.weights is not None or (options.shuffle and data._catalog.shares is not None)
    weights = resolve_weights(data, anchors, options.weights) if is_weighted else None
    windows = EpochWindows(spec, data._catalog, anchors, available_count, options.repeat, numbers, weights)
    return (
        windows if worker_count == 1 else select_part(data, windows, np.arange(worker_count + 1) * count, worker_index)
    )


def select_part(data: Rollouts, windows: EpochWindows, offsets: np.ndarray, index: int) -> EpochWindows:
    """Return part `index` of `windows`, where part i has `offsets[i + 1] - offsets[i]` windows an epoch."""
    part = dataclasses.replace(windows, count=int(offsets[index + 1] - offsets[index]))
    if windows.numbers is not None:
        return dataclasses.replace(part, numbers=windows.numbers[offsets[index] : offsets[index + 1]])
    granularity = max(data._get_column(key).decode_granularity for key in windows.spec.offset_ranges)
    anchors = windows.anchors.interleave_for_workers(len(offsets) - 1, granularity)
    if windows.weights is not None:  # Each part's weight must be in proportion to its draws.
        offsets = WindowWeights(data.lengths, anchors, windows.weights).partition(offsets / offsets[1])
    return dataclasses.replace(part, anchors=anchors.slice_windows(offsets[index], offsets[index + 1]))


def choose_sampler(data: Rollouts, windows: EpochWindows, shuffle: bool, shards: Shards | None = None) -> EpochSampler:
    """Return the sampler for `windows` of `data`. `shards` are those of the memory plan, if it has any."""
    if windows.numbers is not None or (not shuffle and windows.weights is None):
        return epoch_samplers.SequentialSampler(windows)
    if shards:
        return ShardPoolSampler(windows, shards, data.lengths)
    if windows.weights is None:
        return epoch_samplers.ShuffleSampler(windows)
    return epoch_samplers.WeightedSampler(windows, WindowWeights(data.lengths, windows.anchors, windows.weights))


def _parse_indices(value: Any, window_count: int) -> np.ndarray:
    indices = np.array(value)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be a list of integers, got {indices.dtype} of shape {indices.shape}.")
    if len(invalid := indices[(indices < 0) | (indices >= window_count)]):
        raise ValueError(f"indices contains {invalid[0]}, but the windows are numbered 0 to {window_count - 1}.")
    return indices.astype(np.int64)
