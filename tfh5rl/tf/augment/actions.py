"""Replacing padded actions with random ones."""

import tensorflow as tf

from tfh5rl.errors import DataError
from tfh5rl.spec import EnvSpec
from tfh5rl.tf.augment.base import Augmentation, MutableBatch, RequiredKeyNames, derive_seed, get_axis_size
from tfh5rl.utils.names import expand_groups, make_mask_name


def redraw_actions(spec: EnvSpec, keys: RequiredKeyNames | None = None, seed: int | None = None) -> Augmentation:
    """Replace padded actions by uniform draws within the spec's limits, as BADGR does past an episode's end.

    The masks are unchanged, so `for_fit` ignores these steps until a target's mask includes them, as in the LaND
    recipe of the manual. Apply this before normalising.

    Args:
        spec: The spec with the limits, which must be finite. For integer actions, both limits are inclusive.
        keys: The action keys. The default is those of the spec's actions that are in the batch.
        seed: The seed that makes the draws reproducible.
    """
    names = spec.action_names if keys is None else expand_groups(keys, list(spec))

    def transform(batch: MutableBatch) -> None:
        present = [name for name in names if any(name in part for part in batch.parts)]
        for part, name in batch.locate_keys(present if keys is None and present else names):
            mask = part.get(make_mask_name(name), batch.parts[-1].get("mask"))
            if mask is not None:
                part[name] = _redraw_padding(batch, part[name], mask, spec, name)
            elif "discount" not in part:  # A transition's action is never padded.
                raise DataError(f"The batch has no 'mask' for the padded steps of {name!r}. Keep that key.", key=name)

    return Augmentation(transform, derive_seed(seed, "redraw_actions", names))


def _redraw_padding(batch: MutableBatch, actions: tf.Tensor, mask: tf.Tensor, spec: EnvSpec, name: str) -> tf.Tensor:
    if not (limits := spec[name].limits()):
        raise DataError(f"Key {name!r} has no finite limits to draw within. Pass Field(low=..., high=...).", key=name)
    (low, high), rank = limits, actions.shape.rank
    draws = batch.draw_uniform(*(get_axis_size(actions, axis) for axis in range(1, rank)), dtype=tf.float64)
    samples = draws * (high - low) + low if actions.dtype.is_floating else tf.floor(draws * (high - low + 1)) + low
    mask = mask[(..., *[None] * (rank - mask.shape.rank))]
    return tf.ensure_shape(tf.where(mask, actions, tf.cast(samples, actions.dtype)), actions.shape)
