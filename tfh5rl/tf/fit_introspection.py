"""Locating the callbacks and datasets of a running `fit`, which Keras 3.16 does not pass to a callback."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf


@dataclasses.dataclass
class FitContext:
    """The objects that a `fit` call uses. A field is `None` if the call, or a custom loop, has no such object."""

    callback_list: keras.callbacks.CallbackList | None = None
    training_data: Any = None
    validation_data: Any = None


def find_fit_context(model: keras.Model) -> FitContext:
    """Return the context of the `fit` of `model` on the call stack. Call this from `on_train_begin`."""
    context, frame = FitContext(), inspect.currentframe()
    while frame and (frame := frame.f_back):
        variables = frame.f_locals
        if frame.f_code.co_name == "on_train_begin" and isinstance(variables.get("self"), keras.callbacks.CallbackList):
            context.callback_list = variables["self"]  # The outermost list is assigned last.
        elif variables.get("self") is model and "epoch_iterator" in variables:
            context.training_data, context.validation_data = variables.get("x"), variables.get("val_x")
            break
    return context


def iter_callbacks(callback_list: keras.callbacks.CallbackList) -> Iterator[keras.callbacks.Callback]:
    """Yield the callbacks of `callback_list` and of its nested lists."""
    for callback in callback_list.callbacks:
        yield from iter_callbacks(callback) if isinstance(callback, keras.callbacks.CallbackList) else [callback]


def iter_datasets(data: Any) -> Iterator[tf.data.Dataset]:
    """Yield `data` and all its upstream datasets, or nothing if `data` is not a tf.data dataset."""
    dataset = getattr(data, "_original_dataset", data)  # The source of a distributed dataset.
    if isinstance(dataset, tf.data.Dataset):
        yield dataset
        for upstream in dataset._inputs():
            yield from iter_datasets(upstream)


def find_batch_counters(data: Any) -> list[tuple[tf.Tensor, int]]:
    """Return `(resource handle, increments per batch)` for the counter of each random augmentation in `data`."""
    handles, increments = {}, Counter[int]()
    for dataset in iter_datasets(data):
        for wrapper in dataset._functions():
            graph = wrapper.function.graph
            for handle, placeholder in graph.captures:
                if handle.dtype == tf.resource and (count := _count_increments(graph, placeholder)):
                    handles[id(handle)] = handle
                    increments[id(handle)] += count
    return [(handle, increments[key]) for key, handle in handles.items()]


def _count_increments(graph: tf.Graph, handle: tf.Tensor) -> int:
    """Return the number of operations that increment `handle` in `graph` and in the `tf.function`s that it calls."""
    count = 0
    for operation in handle.consumers():
        if operation.type == "ResourceCountUpTo":
            count += 1
        elif operation.type == "StatefulPartitionedCall":
            callee = graph._get_function(operation.get_attr("f").name).graph
            pairs = zip(operation.inputs, callee.inputs, strict=True)
            count += sum(_count_increments(callee, parameter) for argument, parameter in pairs if argument is handle)
    return count
