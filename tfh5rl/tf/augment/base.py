"""The base of all augmentations: locating keys in a batch, and seeding the random draws of each batch."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.tf.runtime_workarounds import skip_autograph
from tfh5rl.tf.seeds import draw_default_seed
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.names import expand_groups, make_next_name, to_name_list

type RequiredKeyNames = str | Iterable[str]
type TensorDict = dict[str, tf.Tensor]

_INDICES_PER_PASS = 1 << 32


class MutableBatch:
    """A batch that an augmentation modifies in place. `parts` has one dict, or two for `dynamics`."""

    def __init__(self, parts: tuple[Any, ...], seed: int, batch_index: tf.Tensor | None):
        if not parts or not all(isinstance(part, Mapping) for part in parts):
            raise TypeError("Augmentations take a builder's batches, which are dicts. Map them before for_fit.")
        self.parts: list[TensorDict] = [dict(part) for part in parts]
        self._seeds = (tf.stack([tf.constant(seed + draw, tf.int64), batch_index]) for draw in itertools.count())

    @property
    def size(self) -> int | tf.Tensor:
        """The number of windows."""
        return get_axis_size(next(iter(self.parts[0].values())))

    def locate_keys(self, keys: RequiredKeyNames) -> list[tuple[TensorDict, str]]:
        """Return `(part, name)` for each occurrence of `keys`, which may be groups, and of their `next/` keys."""
        available = to_name_list(name for part in self.parts for name in part)
        keys = expand_groups(keys, available)
        for key in keys:
            if key not in available:
                raise DataError(f"The batch has no key {key!r}. {format_suggestion(key, available)}", key=key)
        names = to_name_list(name for key in keys for name in (key, make_next_name(key)))
        return [(part, name) for name in names for part in self.parts if name in part]

    def draw_uniform(self, *shape: Any, low: Any = 0, high: Any = 1, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """Return new uniform draws from [`low`, `high`), as an array of `shape` for each window."""
        return tf.random.stateless_uniform([self.size, *shape], next(self._seeds), low, high, dtype, alg="philox")


class Augmentation:
    """A function for `Dataset.map`, which takes a dict of tensors or a pair of them, and returns the same structure.

    A random augmentation counts its batches, and draws from its seed and the batch index. So every batch of every
    epoch gets new draws, and a second run with the same seed gets the same ones.
    """

    autograph_info__ = None  # The flag of `do_not_convert`, without which AutoGraph makes a DataError a StagingError.

    def __init__(self, transform: Callable[[MutableBatch], None], seed: int | None = None):
        self._transform, self._seed = transform, seed
        self._counter = None if seed is None else _create_counter()

    def __call__(self, *batch: Any) -> Any:
        if self._counter is None:
            return self.apply_with_index(None, *batch)
        return self.apply_with_index(_increment_counter(self._counter), *batch)

    def apply_with_index(self, batch_index: tf.Tensor | None, *parts: Any) -> Any:
        """Return the batch `parts`, augmented with the draws for `batch_index`."""
        parts = parts[0] if len(parts) == 1 and isinstance(parts[0], tuple) else parts
        batch = MutableBatch(tf.nest.map_structure(tf.convert_to_tensor, parts), self._seed or 0, batch_index)
        self._transform(batch)
        return batch.parts[0] if len(parts) == 1 else tuple(batch.parts)


def apply(dataset: tf.data.Dataset, *augmentations: Augmentation) -> tf.data.Dataset:
    """Map `augmentations` over `dataset`, in order, on several batches in parallel.

    Batches are indexed before they reach the threads, so the result never depends on timing.
    """
    for augmentation in augmentations:
        if not isinstance(augmentation, Augmentation):
            raise TypeError(f"apply takes the results of tfh5rl.augment's functions, but got {augmentation!r}.")

    @skip_autograph
    def augment_batch(batch: Any, batch_index: tf.Tensor) -> Any:
        for offset, augmentation in enumerate(augmentations):
            batch = augmentation.apply_with_index(batch_index + offset, batch)
        return batch

    counter = _create_counter()

    @skip_autograph
    def reserve_indices(_: tf.Tensor) -> tf.data.Dataset:
        # Each pass has its own range, so the number of batches that an earlier pass prefetched has no effect.
        start = _increment_counter(counter)
        counter.assign_add(_INDICES_PER_PASS)
        return tf.data.Dataset.from_tensors(start).repeat().enumerate().map(lambda step, first: (first + step) * 1024)

    indices = tf.data.Dataset.from_tensors(0).flat_map(reserve_indices)
    indices = indices.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return tf.data.Dataset.zip(dataset, indices).map(augment_batch, tf.data.AUTOTUNE, deterministic=True)


def derive_seed(seed: int | None, *salt: Any) -> int:
    """Return a seed derived from `seed` and `salt`, so that users can pass one seed to all augmentations and keys."""
    base_seed = draw_default_seed() if seed is None else require_int("seed", seed, 0)
    return int(np.random.default_rng([zlib.crc32(repr(salt).encode()), base_seed]).integers(1 << 62))


def get_axis_size(values: tf.Tensor, axis: int = 0) -> int | tf.Tensor:
    """Return the size of `axis` of `values`, as an `int` if it is static, which keeps derived shapes static."""
    return tf.shape(values)[axis] if values.shape[axis] is None else values.shape[axis]


def _create_counter() -> tf.Variable:
    def create_variable() -> tf.Variable:
        with tf.device("CPU:0"):
            return tf.Variable(0, trainable=False, dtype=tf.int64)

    with ThreadPoolExecutor(1) as executor:  # A new thread is in no graph, and no strategy mirrors its variables.
        return executor.submit(create_variable).result()


def _increment_counter(counter: tf.Variable) -> tf.Tensor:
    """Increment `counter` and return its previous value, which unlike that of `assign_add` is unique among threads.

    `Resume` finds the counters of a dataset by this operation.
    """
    return tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=1 << 62, T=tf.int64)
