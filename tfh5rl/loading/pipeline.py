"""`BatchPipeline`: a sampler's windows, resolved to rows by a spec, and copied by gatherers."""

import contextlib
import dataclasses
import functools
import math
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.hdf5.limits import MAX_ROWS
from tfh5rl.loading.gatherers import CachedGatherer, DeferredGather, DirectGatherer, Gatherer
from tfh5rl.loading.memory_plan import MemoryPlan
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling.indices import RowIndices, WindowIndices
from tfh5rl.sampling.mutable_source import MutableSource
from tfh5rl.sampling.options import ResolvedOptions
from tfh5rl.sampling.sampler import Sampler, SamplerState
from tfh5rl.sampling.window_spec import KeySpec, WindowSpec
from tfh5rl.utils.buffers import BufferPool

MAX_BATCH_BYTES = 4 << 30
_MAX_TASK_BATCHES = 256  # From here on, the cost of handing a task to a thread is negligible.
_DIRECT_TASK_BYTES = 1 << 26  # Locating rows in a file costs as much as copying ten megabytes of them.
_MIN_DEFERRED_BATCH_BYTES = 1 << 21
_MIN_DEFERRED_ROW_BYTES = 1 << 11  # `tf.gather` is several times slower than NumPy on smaller rows.

type BatchStack = tuple[dict[str, Any], ...]
"""The dicts of several batches, with each array stacked along a new first axis."""

type Task = Callable[[], BatchStack]
"""Gathers a stack. Tasks can run on any thread and in any order."""

_pipelines: weakref.WeakKeyDictionary[Any, BatchPipeline] = weakref.WeakKeyDictionary()


class BatchPipeline:
    """Turns passes over the data into tasks, which both the NumPy iterator and tf.data run.

    Attributes:
        data: The rollouts or, for a `source`, an example episode with its keys.
        spec: What a window consists of.
        options: The builder's options.
        sampler: Chooses the windows.
        plan: Chooses the gatherers.
        source: The buffer that is sampled, if the data can change.
        state: Where the next pass begins.
        batch_size: The number of windows in a full batch.
        batch_count: The number of batches in a pass, or `None` if that is infinite or unknown.
        template: A stack of one batch of no windows, which gives the names, dtypes and shapes.
    """

    def __init__(
        self,
        data: Rollouts,
        spec: WindowSpec,
        options: ResolvedOptions,
        sampler: Sampler,
        plan: MemoryPlan,
        source: MutableSource | None = None,
    ):
        self.data, self.spec, self.options = data, spec, options
        self.sampler, self.plan, self.source = sampler, plan, source
        # Python's generator is the one that Keras and Lightning seed, and it is reseeded in a forked child.
        seed = random.getrandbits(63) if options.seed is None else options.seed
        self.state = SamplerState(seed, options.worker[0] if options.worker else 0, start_batch=options.start)
        self.batch_size = (sampler.window_count or MAX_ROWS) if options.batch_size == -1 else options.batch_size
        self.batch_count = None if options.repeat else self._count_batches()
        self._buffers, self._defers = BufferPool(), False
        self._update_template()
        self._check_batch_bytes(self.batch_size if options.repeat else min(self.batch_size, sampler.window_count or 1))

    @property
    def has_short_batch(self) -> bool:
        """Whether a batch can have fewer than `batch_size` windows."""
        has_remainder = self.sampler.window_count is None or self.sampler.window_count % self.batch_size > 0
        return has_remainder and self._keeps_short_batch and not self.options.repeat

    def defer_large_rows(self) -> None:
        """Return a `DeferredGather` for large cached rows from now on, if batches are large enough to gain by it."""
        self._defers = bool(self.plan.gatherers) and self.batch_size * self._window_bytes >= _MIN_DEFERRED_BATCH_BYTES
        self._update_template()

    def iter_tasks(self, task_bytes: int) -> Iterator[Task]:
        """Yield the next pass as tasks of about `task_bytes` each. A pass that is never started is no epoch."""
        state = dataclasses.replace(self.state)
        self.state.epoch += 1
        groups = self.sampler.iter_windows(state, self.batch_size, self._choose_task_batches(task_bytes))
        while True:
            with self.source.lock_snapshot() if self.source is not None else contextlib.nullcontext():
                windows = next(groups, None)
                if windows is None or (len(windows) < self.batch_size and not self._keeps_short_batch):
                    return
                task = self._make_task(windows)
                if self.source is not None:  # Its rows can be overwritten as soon as it is unlocked.
                    task = functools.partial(tuple, task())
            yield task

    def _make_task(self, windows: WindowIndices) -> Task:
        """Return the task that gathers `windows`. It pins their shards now, so that none is decoded twice."""
        self._check_batch_bytes(min(self.batch_size, len(windows)))
        gatherers = {key: gatherer.pin(windows) for key, gatherer in self.plan.gatherers.items()}
        return functools.partial(self._gather_stack, windows, gatherers)

    def _gather_stack(self, windows: WindowIndices, gatherers: dict[str, Gatherer]) -> BatchStack:
        stack_shape = max(1, len(windows) // self.batch_size), min(self.batch_size, len(windows))
        row_indices, flags = self.spec.resolve(windows, self._buffers)
        parts: BatchStack = tuple({} for _ in range(self.spec.part_count))
        for key, rows in zip(self.spec.keys, row_indices, strict=True):
            column = windows.catalog.columns[key.source]
            gatherer = gatherers.get(key.source) or DirectGatherer(column)
            parts[key.part][key.name] = self._gather_key(key, rows, gatherer, stack_shape)
        parts[-1].update({name: values.reshape(stack_shape + values.shape[1:]) for name, values in flags.items()})
        return parts

    def _gather_key(self, key: KeySpec, rows: RowIndices, gatherer: Gatherer, stack_shape: tuple[int, int]) -> Any:
        row_spec, time_shape = self._row_specs[key.source], rows.offsets.shape if key.offsets.ndim else ()
        is_large = row_spec.nbytes >= _MIN_DEFERRED_ROW_BYTES and row_spec.dtype.kind not in "OS"
        if self._defers and is_large and isinstance(gatherer, CachedGatherer):
            values, indices = gatherer.defer(rows)
            return DeferredGather(values, indices.reshape(stack_shape + time_shape))
        shape = (len(rows.start), len(rows.offsets), *row_spec.shape)
        allocate = functools.partial(self._buffers.allocate, f"{key.part}/{key.name}", shape, row_spec.dtype)
        values = gatherer.gather(rows, allocate) if len(rows.start) else allocate()
        if key.padding == "zero" and len(padded := rows.find_padded_windows()):
            values[padded] = np.where(rows.compute_mask(padded), values[padded], values.dtype.type(0))
        if key.discounts is not None:
            return np.einsum("ij,j", values, key.discounts).astype(np.float32).reshape(stack_shape)
        return values.reshape(stack_shape + time_shape + row_spec.shape)

    @functools.cached_property
    def _row_specs(self) -> dict[str, RowSpec]:
        columns = {key: self.data._get_column(key) for key in self.spec.offset_ranges}
        episode = self.data._episode_indices[self.data._check_consistent_keys(columns).argmax()]
        return {key: column.row_specs[column.row_spec_index[episode]] for key, column in columns.items()}

    @property
    def _keeps_short_batch(self) -> bool:
        return not self.options.drop_remainder or self.options.batch_size == -1

    def _update_template(self) -> None:
        no_windows = WindowIndices.from_anchors(self.data._catalog, *np.empty((2, 0), np.int64))
        self.template = self._gather_stack(no_windows, self.plan.gatherers)
        arrays = [a.indices if isinstance(a, DeferredGather) else a for part in self.template for a in part.values()]
        self._window_bytes = sum(math.prod(values.shape[2:]) * values.itemsize for values in arrays)

    def _choose_task_batches(self, task_bytes: int) -> int:
        """Return the number of batches to gather in one task of about `task_bytes`."""
        window_count, shards = self.sampler.window_count or 0, self.plan.shards
        max_count = 32 if self._defers else min(_MAX_TASK_BATCHES, max(32, window_count // self.batch_size))
        if shards:  # Tasks in flight pin their shards, so each must need few new ones.
            cached_windows = window_count * shards.capacity // int(shards.sizes.sum())
            max_count = min(max_count, cached_windows // 64 // self.batch_size)
        elif len(self.plan.gatherers) < len(self.spec.offset_ranges):  # Direct reads leave the budget unused.
            task_bytes = max(task_bytes, min(self.plan.budget // 4, _DIRECT_TASK_BYTES))
        count = min(max_count, task_bytes // (self.batch_size * self._window_bytes))
        return 1 if self.spec.is_ragged else max(1, count)

    def _count_batches(self) -> int | None:
        if (window_count := self.sampler.window_count) is None:
            return None
        if window_count < self.batch_size and not self._keeps_short_batch:
            problem = f"There are {window_count} windows, so drop_remainder=True leaves no batch of {self.batch_size}."
            raise DataError(f"{problem} Use a smaller batch_size.")
        return window_count // self.batch_size + self.has_short_batch

    def _check_batch_bytes(self, window_count: int) -> None:
        if (batch_bytes := window_count * self._window_bytes) > MAX_BATCH_BYTES:
            raise DataError(
                f"A batch would take {batch_bytes / 2**30:,.1f} GiB, more than the limit of {MAX_BATCH_BYTES >> 30} "
                "GiB. Use a smaller batch_size, or windows(..., offsets={key: 0}) to take one row of a large key."
            )


def register_dataset(dataset: Any, pipeline: BatchPipeline) -> None:
    """Record that a builder returned `dataset` for `pipeline`, for as long as the dataset lives."""
    _pipelines[dataset] = pipeline


def get_pipeline(dataset: Any) -> BatchPipeline:
    """Return the pipeline behind `dataset`, which must be exactly what a builder returned."""
    with contextlib.suppress(KeyError, TypeError):
        return _pipelines[dataset]
    raise TypeError(f"Expected the dataset as a builder returned it, before any map, take or for_fit, got {dataset!r}.")
