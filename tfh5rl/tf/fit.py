"""Converting a builder's batches for `model.fit`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfh5rl.errors import DataError, format_names, format_suggestion
from tfh5rl.loading.epoch_masks import EpochMasks
from tfh5rl.loading.pipeline import BatchPipeline, get_pipeline
from tfh5rl.tf.runtime_workarounds import list_input_datasets, skip_autograph
from tfh5rl.tf.sample_weights import MaskResolver
from tfh5rl.utils.names import KeyNames, expand_groups, is_flag_name, is_mask_name, is_presence_name, to_name_list

MIN_PADDED_LENGTH = 16


def for_fit(
    dataset: tf.data.Dataset, x: KeyNames = None, y: KeyNames = None, masks: Mapping[str, KeyNames] | None = None
) -> tf.data.Dataset:
    """Convert a builder's batches to `(x, y, sample_weight)`.

    Each target is weighted by its masks, scaled so that an epoch's loss and `weighted_metrics` are means over its real
    steps at any batch size. A target gains a last axis of size 1 if it is a scalar, or is weighted per component.
    Batches of `episodes` are padded to a few distinct lengths, since XLA compiles the model once for each.

    Args:
        dataset: A dataset from any builder, optionally mapped.
        x: The input keys: one key for a bare tensor, or a group or a list for a dict in which `/` is written as `.`.
            For `dynamics`, the default is its inputs.
        y: The target keys, in the same form. For `dynamics`, the default is its outputs without the flags and masks.
        masks: For a target or a group of them, the key that replaces its default masks, a list of keys to multiply, or
            `None` for no mask. Required for a target that a map added, if the masks that fit its shape differ.
    """
    if not isinstance(dataset, tf.data.Dataset):
        problem = f"for_fit takes a tf.data.Dataset, but got {type(dataset).__name__}."
        raise TypeError(f"{problem} Use tfh5rl's builders, not those of tfh5rl.numpy.")
    spec = dataset.element_spec
    parts = spec if isinstance(spec, tuple) else (spec,)
    if len(parts) > 2 or not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(f"for_fit takes a builder's dataset, of dicts or pairs of dicts, but got {spec}.")
    if len(parts) == 1 and (x is None or y is None):
        raise ValueError(f"Specify which keys are x and which are y. The dataset has: {format_names(parts[0])}.")
    default_targets = [key for key in parts[-1] if not is_flag_name(key) and not is_presence_name(key)]
    input_keys = _resolve_keys(list(parts[0]) if x is None else x, parts[0], parts[-1])
    target_keys = _resolve_keys(default_targets if y is None else y, parts[-1], parts[0])
    specs = {key: value for key, value in (parts[0] | parts[-1]).items() if isinstance(value, tf.TensorSpec)}
    mask_names = _resolve_mask_names({} if masks is None else masks, tf.nest.flatten(target_keys), specs)
    pipelines = _find_pipelines(dataset)
    resolver = MaskResolver(specs, EpochMasks(pipelines))
    weightings = {key: resolver.resolve_weighting(key, mask_names.get(key)) for key in tf.nest.flatten(target_keys)}
    padder = _EpisodePadder(specs, pipelines)

    @skip_autograph
    def select_tensors(*batch: dict[str, tf.Tensor]) -> tuple[Any, Any, Any]:
        inputs, outputs, targets, weights = batch[-1] | batch[0], batch[0] | batch[-1], {}, {}
        padding = padder.count_padding(outputs)
        for key, weighting in weightings.items():
            key_weights = weighting.compute_weights(outputs[key], outputs, padding if key in padder.keys else None)
            targets[key], weights[key] = _match_loss_rank(padder.pad_key(key, outputs[key], padding), key_weights)
        features = tf.nest.map_structure(lambda key: padder.pad_key(key, inputs[key], padding), input_keys)
        return features, *(tf.nest.map_structure(tensors.get, target_keys) for tensors in (targets, weights))

    return dataset.map(select_tensors)


def keras_inputs(dataset: tf.data.Dataset) -> Any:
    """Return `keras.Input` objects in the structure of `x`, for a `dataset` from `for_fit`."""
    x = dataset.element_spec[0] if isinstance(dataset.element_spec, tuple) else dataset.element_spec
    if not isinstance(x, Mapping):
        return keras.Input(tuple(x.shape[1:]), dtype=x.dtype.name)
    if invalid := [name for name in x if "/" in name]:
        raise ValueError(f"Keras rejects '/' in the names {format_names(invalid)}. Call tfh5rl.for_fit first.")
    return {name: keras.Input(tuple(spec.shape[1:]), dtype=spec.dtype.name, name=name) for name, spec in x.items()}


def to_keras_name(key: str) -> str:
    """Return the name of `key` in Keras, which rejects `/`."""
    return key.replace("/", ".")


class _EpisodePadder:
    """Pads batches of `episodes` to a power of two or to the longest episode, as the builder pads each episode.

    Attributes:
        keys: The keys whose time axis has a variable length. Empty for the other builders.
    """

    def __init__(self, specs: Mapping[str, tf.TensorSpec], pipelines: list[BatchPipeline]):
        ragged = [pipeline for pipeline in pipelines if pipeline.spec.is_ragged]
        self.keys = [key for key, spec in specs.items() if ragged and spec.shape.rank and None in spec.shape[1:2]]
        self._max_length = max((pipeline.spec.horizon for pipeline in ragged), default=0)
        self._zero_padded = {key.name for pipeline in ragged for key in pipeline.spec.keys if key.padding == "zero"}

    def count_padding(self, batch: Mapping[str, tf.Tensor]) -> tf.Tensor | None:
        """Return the number of steps to append to each of `keys` in `batch`, or `None` if there are no such keys."""
        if not self.keys:
            return None
        length = tf.shape(batch["mask" if "mask" in self.keys else self.keys[0]])[1]
        powers = [MIN_PADDED_LENGTH << exponent for exponent in range(27)]
        lengths = tf.constant([*powers, self._max_length])
        return tf.reduce_min(tf.boolean_mask(lengths, lengths >= length)) - length

    def pad_key(self, key: str, values: tf.Tensor, padding: tf.Tensor | None) -> tf.Tensor:
        """Return `values`, those of `key`, with `padding` more steps if `key` is one of `keys`."""
        if key not in self.keys:
            return values
        last_step = tf.zeros_like(values[:, -1:]) if key in self._zero_padded or is_mask_name(key) else values[:, -1:]
        return tf.ensure_shape(tf.concat([values, tf.repeat(last_step, padding, axis=1)], axis=1), values.shape)


def _find_pipelines(dataset: tf.data.Dataset) -> list[BatchPipeline]:
    """Return the pipelines of the builders that `dataset` is derived from."""
    with contextlib.suppress(TypeError):
        return [get_pipeline(dataset)]
    return [pipeline for source in list_input_datasets(dataset) for pipeline in _find_pipelines(source)]


def _require_keys(names: Iterable[str], available: Iterable[str]) -> None:
    for key in names:
        if key not in available:
            raise DataError(f"The dataset has no key {key!r}. {format_suggestion(key, available)}", key=key)


def _resolve_keys(
    names: str | Iterable[str], part: Mapping[str, Any], other_part: Mapping[str, Any]
) -> str | dict[str, str]:
    """Return the single key `names`, or a dict of keys by Keras name. Groups are looked up in `part` first."""
    available, keys = to_name_list([*part, *other_part]), dict[str, str]()
    _require_keys(expanded := expand_groups(expand_groups(names, part), available), available)
    for key in expanded:
        if (other := keys.setdefault(to_keras_name(key), key)) != key:
            problem = f"The keys {key!r} and {other!r} both have the Keras name {to_keras_name(key)!r}."
            raise DataError(f"{problem} Rename one with Field(source=...).", key=key)
    if not keys:
        raise ValueError("x and y each need at least one key.")
    return names if isinstance(names, str) and expanded == [names] else keys


def _resolve_mask_names(
    masks: Mapping[str, KeyNames], targets: list[str], specs: Mapping[str, tf.TensorSpec]
) -> dict[str, list[str]]:
    """Return the mask names that `masks` gives to each of `targets`. A key's entry overrides that of its group."""
    if not isinstance(masks, Mapping):
        raise TypeError(f"masks must be a dict from target keys to mask keys or None, got {masks!r}.")
    mask_names = {}
    for name in sorted(masks, key=lambda name: len(str(name))):
        for target in expand_groups([name], targets):
            if target not in targets:
                raise DataError(f"masks names {name!r}, but the targets are {format_names(targets)}.", key=name)
            if not isinstance(names := masks[name], Iterable | None):
                raise TypeError(f"masks[{name!r}] must be a key, a list of keys or None, got {names!r}.")
            mask_names[target] = [] if names is None else expand_groups(names, specs)
            _require_keys(mask_names[target], specs)
    for key in [*targets, *(name for names in mask_names.values() for name in names)]:
        if key not in specs or specs[key].shape.rank is None:
            raise DataError(f"The key {key!r} must be a tensor of known rank. Use tf.ensure_shape in its map.", key=key)
    return mask_names


def _match_loss_rank(target: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `target` and `weights` such that `weights` has the rank of the loss, which lacks the last axis."""
    if target.shape.rank == weights.shape.rank:
        target = target[..., None]
    return target, weights[(..., *[None] * (target.shape.rank - 1 - weights.shape.rank))]
