"""The state of a `fit` that Keras's backup omits: callbacks, seed generators and augmentation counters."""

import contextlib
import json
import os
import shutil
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR, global_seed_generator

from tfh5rl.errors import DataError
from tfh5rl.loading.pipeline import get_pipeline
from tfh5rl.tf.fit_introspection import FitContext, find_batch_counters, iter_callbacks, iter_datasets
from tfh5rl.tf.rollout_callback import RolloutCallback
from tfh5rl.utils.atomic import write_atomically

_CALLBACK_ATTRIBUTES = {
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.EarlyStopping: ("best", "wait", "stopped_epoch", "best_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
    RolloutCallback: ("_metrics",),
}
_IDENTIFYING_ATTRIBUTES = ("monitor", "mode", "save_best_only")


class TrainingState:
    """Saves and restores the state of one `fit` call, as a `.npz` file of JSON text and numeric arrays."""

    def __init__(self, model: keras.Model, context: FitContext):
        self._model = model
        self._callbacks = _index_callbacks(context)
        self._training_counters = find_batch_counters(context.training_data)
        self._validation_counters = [handle for handle, _ in find_batch_counters(context.validation_data)]
        self._validation_samplers = []
        for dataset in iter_datasets(context.validation_data):
            with contextlib.suppress(TypeError):  # Only a builder's dataset has a pipeline.
                self._validation_samplers.append(get_pipeline(dataset).state)

    def save(self, path: Path) -> None:
        """Write the current state to `path`."""
        global_generator = get_global_attribute(GLOBAL_SEED_GENERATOR)
        state = {
            "callbacks": {
                key: {name: getattr(callback, name) for name in names}
                for key, (callback, names) in self._callbacks.items()
            },
            "seeds": [variable.numpy() for variable in self._find_seed_variables()],
            "global_seed": None if global_generator is None else global_generator.state.numpy(),
            "validation_counters": [
                tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64) for handle in self._validation_counters
            ],
            "validation_epochs": [sampler.epoch for sampler in self._validation_samplers],
        }
        best_weights = {
            f"{key}/{index}": values
            for key, (callback, _) in self._callbacks.items()
            for index, values in enumerate(getattr(callback, "best_weights", None) or [])
        }
        text = json.dumps(state, default=lambda value: np.asarray(value).tolist())
        np.savez(path, allow_pickle=False, state=text, **best_weights)

    def restore(self, path: Path) -> None:
        """Restore the state in `path`. Objects that were added or removed since `save` keep their initial state."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                state = json.loads(archive["state"].item())
                self._restore_callbacks(state["callbacks"], archive)
            self._restore_random_state(state)
        except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
            problem = f"The backup's training state is missing or corrupt ({error!r})."
            raise DataError(f"{problem} Restore the file, or use another directory.", str(path)) from error

    def seek_augmentations(self, batch_index: int) -> None:
        """Make the training data's augmentations continue at `batch_index`.

        Their counters cannot be saved instead, because prefetching advances them ahead of training.
        """
        for handle, increment in self._training_counters:
            _assign_counter(handle, batch_index * increment)

    def copy_unscored_checkpoints(self) -> None:
        """Copy each `save_best_only` file whose score is unknown, since the next epoch overwrites it."""
        for callback, _ in self._callbacks.values():
            if getattr(callback, "save_best_only", False) and callback.best is None:
                source = Path(callback.filepath)
                target = source.with_name(f"before-resume-{source.name}")
                if source.is_file() and not os.path.lexists(target):
                    with write_atomically(target) as temporary_path:
                        shutil.copyfile(source, temporary_path)
                    problem = f"The backup has no best {callback.monitor!r} for {str(source)!r}"
                    warnings.warn(f"{problem}, so that checkpoint was copied to {str(target)!r}.", stacklevel=2)

    @property
    def has_stopped_early(self) -> bool:
        """Whether an `EarlyStopping` ended the run, and its current `patience` is still exceeded."""
        return any(
            isinstance(callback, keras.callbacks.EarlyStopping)
            and callback.stopped_epoch > 0
            and callback.wait >= callback.patience
            for callback, _ in self._callbacks.values()
        )

    def _restore_callbacks(self, saved: dict[str, dict[str, Any]], archive: Any) -> None:
        for key, (callback, names) in self._callbacks.items():
            for name in names if key in saved else ():
                setattr(callback, name, saved[key][name])
            if f"{key}/0" in archive:
                arrays = [(archive[f"{key}/{index}"], weight.dtype) for index, weight in enumerate(self._model.weights)]
                # The .npy format stores bfloat16 as untyped bytes.
                callback.best_weights = [a.view(dtype) if a.dtype.kind == "V" else a for a, dtype in arrays]
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.wait < callback.patience:
                callback.stopped_epoch = 0

    def _restore_random_state(self, state: dict[str, Any]) -> None:
        for variable, seed in _pair_if_same_length(self._find_seed_variables(), state["seeds"]):
            variable.assign(seed)
        if state["global_seed"] is not None:
            global_seed_generator().state.assign(state["global_seed"])
        for handle, value in _pair_if_same_length(self._validation_counters, state["validation_counters"]):
            _assign_counter(handle, value)
        for sampler, epoch in _pair_if_same_length(self._validation_samplers, state["validation_epochs"]):
            sampler.epoch = int(epoch)

    def _find_seed_variables(self) -> list[keras.Variable]:
        weight_ids = set(map(id, self._model.weights))
        return [variable for variable in self._model.variables if id(variable) not in weight_ids]


def _index_callbacks(context: FitContext) -> dict[str, tuple[Any, tuple[str, ...]]]:
    """Return `(callback, state attribute names)` by a key that does not depend on the order of other callbacks."""
    callbacks, occurrences = {}, Counter[str]()
    for callback in iter_callbacks(context.callback_list) if context.callback_list else ():
        for callback_type, names in _CALLBACK_ATTRIBUTES.items():
            if isinstance(callback, callback_type):
                settings = (str(getattr(callback, name, "")) for name in _IDENTIFYING_ATTRIBUTES)
                prefix = ",".join([callback_type.__name__, *settings])
                callbacks[f"{prefix},{occurrences[prefix]}"] = callback, names
                occurrences[prefix] += 1
    return callbacks


def _pair_if_same_length(targets: list[Any], values: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(targets, values, strict=True)) if len(targets) == len(values) else []


def _assign_counter(handle: tf.Tensor, value: int) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value, tf.int64))
