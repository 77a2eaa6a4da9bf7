"""Choosing the masks of a target, and converting them to Keras sample weights."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfh5rl.errors import DataError, format_names
from tfh5rl.loading.epoch_masks import EpochMasks
from tfh5rl.utils.names import (
    get_source_name,
    is_mask_name,
    is_presence_name,
    make_mask_name,
    make_next_name,
    make_presence_name,
)

type MaskIndices = dict[str, tuple[slice | int | None, ...]]
"""For each mask, the index that inserts the axes it needs to broadcast against the others."""

_ALL = slice(None)


@dataclasses.dataclass(frozen=True)
class Weighting:
    """How one target is weighted.

    Attributes:
        mask_indices: The masks whose product gives the weights.
        mean_count: The mean of that product's sum per window over an epoch, or `None` if it is unknown.
        has_time_axis: Whether the weights need the target's time axis even if none of the masks has one.
    """

    mask_indices: MaskIndices
    mean_count: float | None
    has_time_axis: bool

    def compute_weights(
        self, target: tf.Tensor, batch: Mapping[str, tf.Tensor], padding: tf.Tensor | None
    ) -> tf.Tensor:
        """Return the weights of `target` from the masks in `batch`, with `padding` zeros appended to the time axis."""
        weights = _multiply_masks(
            {name: tf.cast(batch[name], tf.float32) for name in self.mask_indices}, self.mask_indices
        )
        if weights is None:
            weights = tf.ones(tf.shape(target)[:1])
        mean_count = self.mean_count or _count_window_elements(weights)
        if weights.shape.rank == 1 and (self.has_time_axis or padding is not None):
            weights = weights[:, None] * tf.ones_like(target[(_ALL, _ALL, *[0] * (target.shape.rank - 2))], tf.float32)
            mean_count *= _count_window_elements(weights)
        if padding is not None:
            # A presence mask per component has a time axis of size 1.
            repeat_count = tf.shape(target)[1] // tf.shape(weights)[1]
            weights, mean_count = tf.repeat(weights, repeat_count, 1), mean_count * tf.cast(repeat_count, tf.float32)
            padded = tf.pad(weights, [[0, 0], [0, padding], *[[0, 0]] * (weights.shape.rank - 2)])
            weights = tf.ensure_shape(padded, [target.shape[0], None, *weights.shape[2:]])
        # Keras divides by each batch's element count. Multiplying by it gives every real step of the epoch one weight.
        return weights * (_count_window_elements(weights) / mean_count)


class MaskResolver:
    """Resolves the weighting of each target from the static shapes `specs` of a batch, and from `epoch_masks`."""

    def __init__(self, specs: Mapping[str, tf.TensorSpec], epoch_masks: EpochMasks):
        self._specs, self._epoch_masks = specs, epoch_masks
        self._mean_counts: dict[str, float | None] = {}

    def resolve_weighting(self, target: str, mask_names: list[str] | None) -> Weighting:
        """Return the weighting of the key `target` by `mask_names`, or by its default masks if that is `None`."""
        names = self._infer_masks(target) if mask_names is None else mask_names
        axes = {name: self._align_mask(name, target) for name in names}
        if mask_names is None:
            # Weights per component need another output shape. The first component is present whenever the key is.
            axes |= {name: (_ALL, 0) for name in names if self._is_per_component(name, target)}
        ranks = {name: len(index) - index.count(0) for name, index in axes.items()}
        mask_indices = {name: index + (None,) * (max(ranks.values()) - ranks[name]) for name, index in axes.items()}
        if (cache_key := repr(mask_indices)) not in self._mean_counts:
            self._mean_counts[cache_key] = self._measure_mean_count(mask_indices)
        # Removing a sequence's mask must not change the shape that the model has to output.
        step_masks = [name for name in self._specs if is_mask_name(name) and self._specs[name].shape.rank == 2]
        may_be_sequence = mask_names is not None and target not in self._epoch_masks.timeless_names
        has_time_axis = may_be_sequence and any(self._matches_leading_axes(name, target) for name in step_masks)
        return Weighting(mask_indices, self._mean_counts[cache_key], has_time_axis)

    def _infer_masks(self, target: str) -> list[str]:
        presence = make_presence_name(source := get_source_name(target))
        candidates = [presence] if source == target else [make_next_name(presence), presence]
        presence_names = [name for name in candidates if name in self._specs][:1]
        if (own_mask := make_mask_name(target)) in self._specs:
            step_masks = [own_mask]
        elif target in self._epoch_masks.key_names:
            step_masks = [] if target in self._epoch_masks.timeless_names else ["mask"]
        else:
            step_masks = self._infer_mapped_masks(target, has_presence=bool(presence_names))
        return [name for name in step_masks if self._matches_leading_axes(name, target)] + presence_names

    def _infer_mapped_masks(self, target: str, has_presence: bool) -> list[str]:
        """Return the mask of a `target` that a map added, whose source key is unknown, if all candidates agree."""
        fitting = [name for name in self._specs if is_mask_name(name) and self._matches_leading_axes(name, target)]
        rank = max((self._specs[name].shape.rank for name in fitting), default=1)
        candidates = [name for name in fitting if self._specs[name].shape.rank == rank]
        # Without a time axis the source can be a key that has no mask, and in a mixture one that is never absent.
        unmasked = [] if rank > 1 else list(candidates)
        if not has_presence:
            unmasked += [n for n in self._specs if is_presence_name(n) and n in self._epoch_masks.timeless_names]
        if self._have_different_values(candidates if rank > 1 and len(candidates) > 1 else [], unmasked):
            names = sorted({*candidates, *unmasked})
            raise DataError(
                f"The target {target!r} has no mask of its own, and its weights depend on which of the masks "
                f"{format_names(names)} applies. Pass masks={{{target!r}: {names[-1]!r}}} with the masks of the keys "
                f"that it is computed from, or masks={{{target!r}: None}} for no mask.",
                key=target,
            )
        return candidates[:1]

    def _have_different_values(self, compared: list[str], unmasked: list[str]) -> bool:
        """Return whether the masks `compared` can differ from each other, or any of `unmasked` can be false."""
        if not (names := {*compared, *unmasked}):
            return False
        if not names <= self._epoch_masks.mask_names:
            return True
        differences = [
            any(not np.array_equal(chunk[first], chunk[second]) for first, second in itertools.pairwise(compared))
            or not all(chunk[name].all() for name in unmasked)
            for chunk in self._epoch_masks.iter_chunks(names)
        ]
        return not differences or any(differences)

    def _matches_leading_axes(self, name: str, target: str) -> bool:
        """Return whether the key `name` has the leading axes of `target`. A variable length matches no fixed one."""
        if name not in self._specs:
            return False
        shape, target_shape = self._specs[name].shape, self._specs[target].shape
        sizes = zip(shape[1:], target_shape[1:], strict=False)
        return 0 < shape.rank <= target_shape.rank and all(other in (None, size) for size, other in sizes)

    def _is_per_component(self, name: str, target: str) -> bool:
        """Return whether `name` is a presence mask with a value for each component of the vector `target`."""
        shape, target_shape = self._specs[name].shape, self._specs[target].shape
        is_presence = is_presence_name(name) and name in self._epoch_masks.timeless_names
        return bool(is_presence and shape.rank == 2 <= target_shape.rank and shape[1] == target_shape[-1])

    def _align_mask(self, name: str, target: str) -> tuple[slice | int | None, ...]:
        """Return the index that aligns the axes of the mask `name` with those of `target`."""
        spec, target_shape = self._specs[name], self._specs[target].shape
        if spec.dtype != tf.string and spec.shape.rank:
            if self._is_per_component(name, target):
                return _ALL, *[None] * (target_shape.rank - 2), _ALL
            if self._matches_leading_axes(name, target):
                return (_ALL,) * spec.shape.rank
        raise DataError(
            f"The mask {name!r}, {spec.dtype.name} of shape {spec.shape}, does not fit the target {target!r} of shape "
            f"{target_shape}. Pass masks={{{target!r}: ...}} with a numeric key of its leading axes, or None.",
            key=target,
        )

    def _measure_mean_count(self, mask_indices: MaskIndices) -> float | None:
        """Return the mean number of true elements per window in the product of the masks `mask_indices`."""
        known_names, indices = self._epoch_masks.mask_names, dict[str, Any]()
        step_shape = self._specs["mask"].shape[1:] if "mask" in self._specs else tf.TensorShape([None])
        for name, index in mask_indices.items():
            if name in known_names:
                indices[name] = index
            elif "mask" in known_names and self._specs[name].shape[1:] == step_shape:
                indices["mask"] = index  # The best estimate of a mask that a map added.
            elif self._specs[name].shape.rank > 1:
                return None
        true_count = window_count = 0
        for chunk in self._epoch_masks.iter_chunks(indices) if indices else ():
            product = _multiply_masks(chunk, indices)
            true_count, window_count = true_count + int(np.count_nonzero(product)), window_count + len(product)
        return true_count / window_count if true_count else None


def _multiply_masks(masks: Mapping[str, Any], mask_indices: MaskIndices) -> Any:
    """Return the broadcast product of `masks`, which are arrays or tensors, or `None` if `mask_indices` is empty."""
    factors = [masks[name][index] for name, index in mask_indices.items()]
    return functools.reduce(operator.mul, factors) if factors else None


def _count_window_elements(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_prod(tf.shape(tensor)[1:]), tf.float32)
