"""`EpochMasks`: the masks of an epoch, computed without reading its other keys or advancing its sampler."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.loading.gatherers import DirectGatherer
from tfh5rl.loading.pipeline import BatchPipeline
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling.indices import WindowIndices
from tfh5rl.sampling.sampler import SamplerState
from tfh5rl.sampling.selection import choose_sampler, select_windows
from tfh5rl.utils.buffers import BufferPool

MAX_MEASURED_STEPS = 1 << 26
MAX_MEASURED_WINDOWS = 1 << 22
_CHUNK_STEPS = 1 << 20


class EpochMasks:
    """The masks of the pipelines behind one dataset. A very large epoch is represented by a fixed random sample.

    Attributes:
        key_names: The keys that every pipeline produces.
        mask_names: Those of `key_names` that are boolean, and that `iter_chunks` therefore accepts.
        timeless_names: The keys that are read from a column and have no time axis.
    """

    def __init__(self, pipelines: list[BatchPipeline]):
        self._pipelines = pipelines
        templates = [{name: values for part in p.template for name, values in part.items()} for p in pipelines]
        self.key_names = {name for template in templates for name in template if all(name in t for t in templates)}
        self.mask_names = {name for name in self.key_names if getattr(templates[0][name], "dtype", None) == np.bool_}
        keys = {key.name: key for pipeline in pipelines for key in sorted(pipeline.spec.keys, key=lambda k: k.part)}
        self.timeless_names = {name for name, key in keys.items() if not key.offsets.ndim}

    def iter_chunks(self, names: Iterable[str]) -> Iterator[dict[str, np.ndarray]]:
        """Yield the masks `names` of successive windows, as in a batch. The next chunk can overwrite the arrays."""
        for pipeline in self._pipelines:
            if pipeline.source is None:
                yield from _iter_pipeline_chunks(pipeline, pipeline.data, names)
                continue
            with pipeline.source.lock_snapshot() as snapshot:
                if snapshot.step_count:
                    yield from _iter_pipeline_chunks(pipeline, snapshot.freeze()[0], names)


def _iter_pipeline_chunks(
    pipeline: BatchPipeline, data: Rollouts, names: Iterable[str]
) -> Iterator[dict[str, np.ndarray]]:
    spec, options, buffers = pipeline.spec, pipeline.options, BufferPool()
    try:
        epoch = dataclasses.replace(select_windows(data, spec, options), repeat=False)
    except DataError:
        if pipeline.source is None:
            raise
        return  # The buffer holds no whole window yet.
    row_count = int(data.lengths.max()) if spec.is_ragged else max(spec.horizon, *(k.offsets.size for k in spec.keys))
    remaining = max(1, min(epoch.count, MAX_MEASURED_WINDOWS, MAX_MEASURED_STEPS // row_count))
    sampler = choose_sampler(data, epoch, shuffle=remaining < epoch.count)
    if pipeline.batch_count and not options.shuffle:  # Excludes the windows that drop_remainder discards.
        remaining = min(remaining, pipeline.batch_count * pipeline.batch_size)
    for windows in sampler.iter_windows(SamplerState(0, 0), max(1, _CHUNK_STEPS // row_count), 1):
        yield _gather_masks(pipeline, windows[:remaining], names, buffers)
        if (remaining := remaining - len(windows)) <= 0:
            return


def _gather_masks(
    pipeline: BatchPipeline, windows: WindowIndices, names: Iterable[str], buffers: BufferPool
) -> dict[str, np.ndarray]:
    row_indices, masks = pipeline.spec.resolve(windows, buffers)
    for key, rows in zip(pipeline.spec.keys, row_indices, strict=True):
        if key.name in names:
            column = windows.catalog.columns[key.source]
            row_shape = column.row_specs[column.row_spec_index[windows.episode[0]]].shape
            allocate = functools.partial(np.empty, (len(windows), len(rows.offsets), *row_shape), bool)
            values = DirectGatherer(column).gather(rows, allocate)
            masks[key.name] = values if key.offsets.ndim else values[:, 0]
    return {name: masks[name] for name in names}
