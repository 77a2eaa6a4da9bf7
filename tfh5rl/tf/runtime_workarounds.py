"""Workarounds for TensorFlow and Keras. Each names the version that needs it."""

import contextlib
import ctypes
import inspect
import os
import platform
import threading
import time
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tfh5rl.utils.buffers import MAX_HEAP_BYTES
from tfh5rl.utils.process import ExitStage, register_exit_hook, register_fork_hook

_IDLE_SECONDS = 0.2  # TensorFlow does not report when it has stopped prefetching.
_MALLOC_OPTIONS = {  # Each option's number in malloc.h, and the value to set.
    "trim_threshold": (-1, 2 * MAX_HEAP_BYTES),
    "top_pad": (-2, 1 << 26),  # A thread's whole heap. With less, glibc unmaps a heap as soon as it is empty.
    "mmap_threshold": (-3, MAX_HEAP_BYTES + (1 << 20)),
}

_exiting = threading.Event()
_active_calls: set[object] = set()
_last_call_time = 0.0

skip_autograph = tf.autograph.experimental.do_not_convert
"""Disables AutoGraph for a function. In TensorFlow 2.22, conversion takes longer than opening the files."""


@contextlib.contextmanager
def track_active_call() -> Iterator[None]:
    """Delay interpreter exit until the block, which runs on a tf.data thread, has finished.

    In TensorFlow 2.22, a thread that calls into Python during finalization hangs, and its iterator then waits for it.
    """
    global _last_call_time
    _active_calls.add(call := object())
    try:
        yield
    finally:
        _last_call_time = time.monotonic()
        _active_calls.remove(call)


def iterate_until_exit[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items` until the interpreter begins to exit, with each `next` under `track_active_call`."""
    iterator = iter(items)
    while True:
        with track_active_call():
            if _exiting.is_set() or (item := next(iterator, None)) is None:
                return
        yield item


def _wait_for_prefetch_threads() -> None:
    _exiting.set()
    start_time = time.monotonic()  # A batch that was consumed just now may have triggered another call.
    while _active_calls or (_last_call_time and time.monotonic() - max(start_time, _last_call_time) < _IDLE_SECONDS):
        time.sleep(0.01)


register_exit_hook(ExitStage.PREFETCH_THREADS, _wait_for_prefetch_threads)
register_fork_hook(_active_calls.clear)


def restore_heap_reuse() -> None:
    """Make glibc reuse the pages of freed batches, unless the user has configured its allocator.

    In TensorFlow 2.22, the first generator pins glibc's thresholds at 128 KiB. Every larger array or tensor of the
    process, the model's included, then gets a new mapping, whose page faults cost more than filling it.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_configured = any(f"MALLOC_{name.upper()}_" in os.environ or name in tunables for name in _MALLOC_OPTIONS)
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        for option, value in _MALLOC_OPTIONS.values():
            ctypes.CDLL(None).mallopt(option, value)


def append_shard_guard(dataset: tf.data.Dataset, hint: str) -> tf.data.Dataset:
    """Return `dataset` with an empty dataset appended, which makes sharding by file fail with `hint` in the error.

    TensorFlow 2.22 has no policy that rejects sharding. Its `FILE` policy mistakes any `flat_map` for a file reader,
    but fails if the graph also has a range. The error quotes the name of that range, and no other custom text.
    """
    spec = dataset.element_spec
    make_element = skip_autograph(lambda _: tf.experimental.Optional.empty(spec).get_value())
    return dataset.concatenate(tf.data.Dataset.range(0, name=hint).map(make_element))


def move_callbacks_first(callback_type: type) -> None:
    """Move instances of `callback_type` to the front of each `CallbackList` whose `set_model` led to this call.

    In Keras 3.16, a callback sees only the logs of earlier callbacks, has no priority, and gets no reference to its
    list. The list is therefore found on the stack.
    """
    from keras.callbacks import CallbackList  # Datasets use this module too, and do not need Keras.

    frame = inspect.currentframe()
    while frame and (frame := frame.f_back) and frame.f_code.co_name == "set_model":
        if isinstance(caller := frame.f_locals.get("self"), CallbackList):
            caller.callbacks = sorted(caller.callbacks, key=lambda callback: not isinstance(callback, callback_type))


def list_input_datasets(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Return the datasets that `dataset` directly transforms. TensorFlow 2.22 has no public accessor for them."""
    return list(dataset._inputs())
