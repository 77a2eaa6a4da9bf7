"""A pipeline as a `tf.data.Dataset`: a generator of tasks, which run in parallel and are sliced into batches."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfh5rl.loading import builders
from tfh5rl.loading.gatherers import DeferredGather
from tfh5rl.loading.pipeline import BatchPipeline, Task, register_dataset
from tfh5rl.tf.runtime_workarounds import iterate_until_exit, restore_heap_reuse, skip_autograph, track_active_call
from tfh5rl.tf.seeds import draw_default_seed
from tfh5rl.tf.sharding import apply_sharding_policy
from tfh5rl.utils.buffers import BufferPool

_TASK_BYTES = 24 << 20
_PARALLEL_CALLS = 2  # Each call decodes on its own threads. More calls would evict batches from the CPU cache.


def make_dataset(pipeline: BatchPipeline) -> tf.data.Dataset:
    """Return the prefetched dataset of the batches of `pipeline`."""
    pipeline.defer_large_rows()
    if pipeline.options.seed is None:
        pipeline.state.seed = draw_default_seed()
    dataset = _unstack_batches(_gather_stacks(pipeline))
    if length := tf.data.INFINITE_CARDINALITY if pipeline.options.repeat else pipeline.batch_count:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    dataset = apply_sharding_policy(dataset, pipeline.options).prefetch(2)
    register_dataset(dataset, pipeline)
    return dataset


def _gather_stacks(pipeline: BatchPipeline) -> tf.data.Dataset:
    """Return a dataset of batch stacks. Each call into Python costs hundreds of microseconds, so it returns many."""
    structure = tuple(
        {name: _make_stack_spec(pipeline, name, part[name]) for name in part} for part in pipeline.template
    )
    specs, buffers = tf.nest.flatten(structure), BufferPool()
    task_ids, pending_tasks = itertools.count(), dict[int, Task]()  # The graph passes task ids, not tasks.

    def generate_task_ids() -> Iterator[int]:
        restore_heap_reuse()
        own_ids: list[int] = []
        try:
            for task in iterate_until_exit(pipeline.iter_tasks(_TASK_BYTES)):
                own_ids = [*(task_id for task_id in own_ids if task_id in pending_tasks), next(task_ids)]
                pending_tasks[own_ids[-1]] = task
                yield own_ids[-1]
        except GeneratorExit:
            for task_id in own_ids:
                pending_tasks.pop(task_id, None)
            raise

    def run_task(task_id: np.int64) -> list[np.ndarray]:
        with track_active_call():
            if not (task := pending_tasks.pop(int(task_id), None)):  # The task's iterator was closed.
                return [np.empty([size or 0 for size in spec.shape], spec.dtype.as_numpy_dtype) for spec in specs]
            return [buffers.align(str(index), values) for index, values in enumerate(tf.nest.flatten(task()))]

    @skip_autograph
    def gather_stack(task_id: tf.Tensor) -> Any:
        tensors = tf.numpy_function(run_task, [task_id], [spec.dtype for spec in specs])
        for tensor, spec in zip(tensors, specs, strict=True):
            tensor.set_shape(spec.shape)
        return tf.nest.pack_sequence_as(structure, tensors)

    ids = tf.data.Dataset.from_generator(generate_task_ids, output_signature=tf.TensorSpec((), tf.int64))
    return ids.map(gather_stack, num_parallel_calls=_PARALLEL_CALLS, deterministic=True)


def _unstack_batches(stacks: tf.data.Dataset) -> tf.data.Dataset:
    """Return the batches of `stacks`. A slice shares its stack's memory, and deferred values share the cache's."""
    has_deferred = any(isinstance(spec, DeferredGather) for part in stacks.element_spec for spec in part.values())

    @skip_autograph
    def slice_stack(*parts: dict[str, Any]) -> tf.data.Dataset:
        if not has_deferred:
            return tf.data.Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0])
        tables = tuple({k: v.values for k, v in part.items() if isinstance(v, DeferredGather)} for part in parts)
        indexed = tuple({key: getattr(value, "indices", value) for key, value in part.items()} for part in parts)
        slices = tf.data.Dataset.from_tensor_slices(indexed)
        return tf.data.Dataset.zip(slices, tf.data.Dataset.from_tensors(tables).repeat())

    @skip_autograph
    def gather_deferred(parts: tuple[dict[str, Any], ...], tables: tuple[dict[str, Any], ...]) -> Any:
        gathered = tuple(
            part | {name: tf.gather(values, part[name]) for name, values in table.items()}
            for part, table in zip(parts, tables, strict=True)
        )
        return gathered if len(gathered) > 1 else gathered[0]

    batches = stacks.flat_map(slice_stack)
    return batches.map(gather_deferred, _PARALLEL_CALLS, deterministic=True) if has_deferred else batches


def _make_stack_spec(pipeline: BatchPipeline, name: str, template: Any) -> Any:
    if isinstance(template, DeferredGather):
        table_spec = tf.TensorSpec((None, *template.values.shape[1:]), template.values.dtype)
        return DeferredGather(table_spec, _make_stack_spec(pipeline, name, template.indices))
    is_ragged = pipeline.spec.is_ragged and all(key.offsets.ndim for key in pipeline.spec.keys if key.name == name)
    shape = (None, *template.shape[3:]) if is_ragged else template.shape[2:]
    dtype = tf.string if template.dtype.kind in "OS" else tf.as_dtype(template.dtype)
    return tf.TensorSpec((None, None if pipeline.has_short_batch else pipeline.batch_size, *shape), dtype)


windows = builders.wrap_builder(builders.windows, make_dataset)
dynamics = builders.wrap_builder(builders.dynamics, make_dataset)
transitions = builders.wrap_builder(builders.transitions, make_dataset)
episodes = builders.wrap_builder(builders.episodes, make_dataset)
