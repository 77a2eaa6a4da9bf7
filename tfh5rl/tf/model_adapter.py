"""Calling a Keras model with a batch of named keys, and naming its outputs."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfh5rl.evaluation.matching import are_tuple_keys, require_name
from tfh5rl.evaluation.observations import Batch
from tfh5rl.tf.fit import to_keras_name
from tfh5rl.utils.names import flatten_tree


class ModelAdapter:
    """One compiled call of `model`, whose inputs are stacks of `history` frames if that is set."""

    def __init__(self, model: keras.Model, history: int | None):
        self._model, self._history, self._inputs = model, history, _get_declared_inputs(model)
        self._declared = [] if self._inputs is None else tf.nest.flatten(self._inputs)
        self._function = tf.function(functools.partial(model, training=False), autograph=False)
        self._traces: dict[tuple[Any, ...], Any] = {}

    def predict(self, batch: Batch) -> Any:
        """Return the model's outputs for `batch`, as arrays."""
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), self._call(self._to_model_inputs(batch)))

    def make_example_outputs(self) -> Any:
        """Return zeros in the form of the outputs, or `None` if the model does not declare their shapes."""
        if self._inputs is None:
            return None
        outputs = self._model.outputs if isinstance(self._model, keras.Sequential) else self._model.output
        if any(None in tensor.shape[1:] for tensor in tf.nest.flatten(outputs)):
            return None
        return tf.nest.map_structure(lambda tensor: np.zeros((1, *tensor.shape[1:]), tensor.dtype), outputs)

    def name_outputs(self, outputs: Any, keys: list[str]) -> Batch:
        """Return `outputs` by action key. Without `keys`, they keep the model's names."""
        flat = tf.nest.flatten(outputs)
        keys = keys or (["actions"] if len(flat) == 1 else [])
        if len(flat) == len(keys) and (len(keys) == 1 or (are_tuple_keys(keys) and not isinstance(outputs, Mapping))):
            return dict(zip(keys, flat, strict=True))
        if not isinstance(outputs, Mapping):
            names = getattr(self._model, "output_names", None) or map(str, range(len(flat)))
            outputs = dict(zip(names, flat, strict=False))
        leaves = {name[1:].replace(".", "/"): values for name, values in flatten_tree("", outputs).items()}
        return {key: leaves[require_name(key, leaves, "must output", "its outputs are")] for key in keys or leaves}

    def _call(self, inputs: Any) -> Any:
        """Call the trace for the names, shapes and dtypes of `inputs`. `tf.function` takes 0.1 ms to look it up."""
        names = tuple(inputs) if isinstance(inputs, Mapping) else ()
        signature = (names, *((array.shape, array.dtype) for array in tf.nest.flatten(inputs)))
        if signature not in self._traces:
            self._traces[signature] = self._function.get_concrete_function(inputs)
        return self._traces[signature](inputs)

    def _to_model_inputs(self, batch: Batch) -> Any:
        if self._inputs is None:
            if len(batch) == 1 and "/" not in (key := next(iter(batch))):
                return batch[key]
            return {to_keras_name(key): values for key, values in batch.items()}
        is_dict = isinstance(self._inputs, Mapping)
        names = sorted(self._inputs) if is_dict else [tensor.name for tensor in self._declared]
        keys = list(batch)
        if len(keys) != len(names) or (len(names) > 1 and (is_dict or not are_tuple_keys(keys))):
            keys = [require_name(name, batch, "takes the input", "the observation has") for name in names]
        inputs = [
            self._conform_input(key, batch[key], tensor) for key, tensor in zip(keys, self._declared, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._inputs, inputs)

    def _conform_input(self, key: str, values: np.ndarray, declared: keras.KerasTensor) -> np.ndarray:
        """Cast `values` to match `declared`, and add the axes of size 1 that training on one-step windows leaves."""
        expected, candidates = tuple(declared.shape[1:]), [values]
        if len(self._declared) > 1 and values.shape[1:2] == (self._history,):
            candidates.append(values[:, -1])  # Beside stacked frames, an input may take only the current value.
        for rows in candidates:
            unit_axes = (1,) * (len(expected) - rows.ndim + 1)
            for shape in ((*unit_axes, *rows.shape[1:]), (*rows.shape[1:], *unit_axes)):
                if len(shape) == len(expected) and all(e in (None, s) for e, s in zip(expected, shape, strict=True)):
                    return rows.reshape(len(rows), *shape).astype(
                        object if declared.dtype == "string" else declared.dtype
                    )
        problem = f"The model's input {declared.name!r} has the shape {expected}, but {key!r} has {values.shape[1:]}."
        raise ValueError(f"{problem} Pass spec=, preprocess= or history=. For a vector env, call reset(env_mask).")


def _get_declared_inputs(model: keras.Model) -> Any:
    """Return the nested `Input`s of `model`, or `None` for a subclass, which has none."""
    try:
        return model.inputs[0] if isinstance(model, keras.Sequential) and len(model.inputs) == 1 else model.input
    except AttributeError:
        return None
