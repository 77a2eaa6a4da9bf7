"""Digests of everything that determines a run's batches. Paths and times are left out, so data can be moved."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.loading.pipeline import BatchPipeline
from tfh5rl.sampling.epoch_samplers import EpochSampler
from tfh5rl.sampling.selection import find_anchors

_MAX_WHOLE_KEY_BYTES = 16 << 20
_SAMPLED_ROW_COUNT = 64  # Of a key that is larger.
_ORDER_BATCH_COUNT, _ORDER_WINDOW_COUNT = 64, 1 << 16  # Limits on the start of the run that stands for its order.


def compute_fingerprint(pipeline: BatchPipeline, sampler: EpochSampler) -> dict[str, Any]:
    """Return JSON values that identify the run of `pipeline` and its `sampler`, with causes before their effects.

    Saved positions contain these values, so the definition of an existing entry must not change.
    """
    data, spec, options = pipeline.data, pipeline.spec, pipeline.options
    keys, episodes = sorted(spec.offset_ranges), sampler.windows.anchors.episode
    # The next rows of infos do not affect the order, and older positions do not cover them.
    ranges = dataclasses.replace(spec, keys=[key for key in spec.keys if key.mask or not key.is_next]).offset_ranges
    batch_count = max(1, min(_ORDER_BATCH_COUNT, _ORDER_WINDOW_COUNT // pipeline.batch_size))
    state = dataclasses.replace(pipeline.state, start_batch=0)
    first_windows = next(sampler.iter_windows(state, pipeline.batch_size, batch_count))
    arguments = [type(spec).__name__, spec.horizon, spec.stride, spec.shift, spec.drops_padded, spec.part_count]
    return {
        "seed": options.seed,
        "batch_size": pipeline.batch_size,
        "shuffle": bool(options.shuffle),
        "worker": list(options.worker or (0, 1)),
        "keys": keys,
        "episodes": _digest(data.lengths, data.terminated),
        "weights": _digest(options.weights, data._catalog.shares),
        "indices": _digest(options.indices),
        "windows": _digest(find_anchors(data, spec).window_count, [ranges[key] for key in keys]),
        "memory": pipeline.plan.budget if pipeline.plan.shards else "any",
        "order": _digest(np.stack([first_windows.episode, first_windows.step])),
        "rows": _digest(*(_sample_rows(FlatRowIndex(data._get_column(key), episodes)) for key in keys)),
        "arguments": _digest(*arguments, getattr(spec, "gamma", 1), *(k.offsets for k in spec.keys if not k.is_next)),
    }


def _sample_rows(index: FlatRowIndex) -> np.ndarray:
    """Return all rows of a small key, or evenly spaced rows of a large one."""
    if index.nbytes <= _MAX_WHOLE_KEY_BYTES:
        return index.column.read_packed(index.get_ranges(np.array([0]), np.array([index.row_count])))
    rows = np.unique(np.linspace(0, index.row_count - 1, _SAMPLED_ROW_COUNT).astype(np.int64))
    return index.column.read_packed(index.get_ranges(rows, rows + 1))


def _digest(*values: Any) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, values):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()[:16]
