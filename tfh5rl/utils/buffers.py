"""Arrays that TensorFlow can take without a copy, and that are reused once nothing refers to them."""

import collections
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_HEAP_BYTES = 31 << 20
"""The largest allocation that the heap recycles. A larger one is a new mapping each time, and costs page faults."""

_ALIGNMENT = 64
_MIN_POOLED_BYTES = 1 << 17  # Smaller blocks come from the heap, without page faults.
_MAX_FREE_BLOCKS = 8  # Per name.
_MAX_FREE_MAPPINGS = 4


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array of `shape` and `dtype`, aligned so that TensorFlow does not copy it."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return _view_aligned(np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8), shape, dtype)


class PagePool:
    """Allocates short-lived arrays of up to `max_bytes`, which would fragment the heap.

    Each has its own mapping, which uses memory only where it is written, and which a later array reuses.
    """

    def __init__(self, max_bytes: int):
        self._max_bytes = max_bytes
        self._free_mappings: collections.deque[mmap.mmap] = collections.deque(maxlen=_MAX_FREE_MAPPINGS)

    def __reduce__(self) -> tuple[Any, ...]:
        return PagePool, (self._max_bytes,)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialised array of `shape` and `dtype`, and release the pages of its mapping beyond it."""
        if (size := math.prod(shape) * dtype.itemsize) < _MIN_POOLED_BYTES or dtype.hasobject:
            return allocate_aligned(shape, dtype)
        capacity = self._max_bytes + mmap.PAGESIZE
        pages, lease = _lease_block(self._free_mappings, size, lambda: mmap.mmap(-1, capacity, mmap.MAP_PRIVATE))
        pages.madvise(mmap.MADV_DONTNEED, size + -size % mmap.PAGESIZE)
        return np.ndarray(shape, dtype, lease)


class BufferPool:
    """Allocates the arrays of batches, and reuses their memory. Fresh pages cost more than the copy into them."""

    def __init__(self) -> None:
        self._free_blocks: dict[str, collections.deque[np.ndarray]] = {}
        np.empty(MAX_HEAP_BYTES, np.uint8)  # Freeing this raises glibc's mmap threshold to its size.

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()

    def allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an empty, aligned array, in the memory of an earlier one of this `name` if that is unreferenced."""
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        if size < _MIN_POOLED_BYTES or dtype.hasobject:
            return allocate_aligned(shape, dtype)
        free_blocks = self._free_blocks.setdefault(name, collections.deque(maxlen=_MAX_FREE_BLOCKS))
        _, lease = _lease_block(free_blocks, size, lambda: np.empty(size, np.uint8))
        return _view_aligned(lease, shape, dtype)

    def align(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return `values`, or an aligned copy pooled under `name`. TensorFlow's own copy would block other threads."""
        if values.nbytes < _MIN_POOLED_BYTES or not values.__array_interface__["data"][0] % _ALIGNMENT:
            return values
        out = self.allocate(name, values.shape, values.dtype)
        out[...] = values
        return out


def _lease_block(free_blocks: collections.deque[Any], size: int, allocate: Callable[[], Any]) -> tuple[Any, np.ndarray]:
    """Return a free or new block of at least `size` bytes, and a view whose finalizer adds it to `free_blocks`."""
    try:
        block = free_blocks.pop()  # The most recent is the likeliest to be in the CPU's cache.
    except IndexError:
        block = allocate()
    block = block if len(block) >= size else allocate()
    # Through a memoryview, so that every view and tensor keeps `lease` alive, instead of only `block`.
    lease = np.frombuffer(memoryview(block), np.uint8)
    weakref.finalize(lease, free_blocks.append, block)
    return block, lease


def _view_aligned(block: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, block, -block.__array_interface__["data"][0] % _ALIGNMENT)


def view_overlapping_rows(values: np.ndarray, width: int) -> np.ndarray:
    """Return a view whose item i is `values[i : i + width]`. Indexing it copies each such range with one `memcpy`."""
    return np.ndarray((len(values) - width + 1,), f"V{values[:width].nbytes}", values, strides=(values[:1].nbytes,))
