"""`Policy`: a Keras model as a function from observation to action, and its file."""

import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import keras

from tfh5rl.curation.statistics import Stats
from tfh5rl.errors import DataError
from tfh5rl.evaluation.observations import Batch
from tfh5rl.evaluation.policy import BasePolicy
from tfh5rl.spec import EnvSpec
from tfh5rl.tf.model_adapter import ModelAdapter
from tfh5rl.transforms.relative import RelativeActions
from tfh5rl.utils.atomic import write_atomically

_FORMAT_VERSION = 1
_CONFIG_NAME, _MODEL_NAME = "policy.json", "model.keras"
_OBJECT_TYPES: dict[str, Any] = {"spec": EnvSpec, "stats": Stats, "relative": RelativeActions}
_PLAIN_NAMES = ("history", "action_steps", "ensemble", "action_index", "rename")


class Policy(BasePolicy):
    """Maps an observation to an action, with the conversions that training applied. It needs no env.

    An observation goes through `spec`, `preprocess`, `stats` and `history`, in that order. The model's output is
    denormalised and made absolute, and a discrete action is the argmax. Call `reset` before each episode.

    Args:
        model: A Keras model. Its inputs and outputs are matched to keys by name.
        spec: The `data.spec` of the training data, for its renames, resizes and casts, and its actions' shapes.
        stats: The statistics that training normalised with.
        relative: The `RelativeActions` of training. A chunk is relative to the state at the step that predicted it.
        history: The number of observations to stack, the newest last. An episode's first one is repeated.
        action_steps: The number of actions of a chunk to execute before the next prediction.
        ensemble: Predict at every step, and average the predictions for it with the weights `exp(-ensemble * i)`,
            where i = 0 is the oldest.
        action_index: The output's time step for the current action: -1 for a sequence model, and 0 for a chunk.
        rename: Maps the env's key names to the data's, where more than their first component differs.
        preprocess: A function from a dict of `[B, ...]` arrays to another, such as a centre crop.
    """

    def __init__(
        self,
        model: keras.Model,
        spec: EnvSpec | None = None,
        stats: Stats | None = None,
        relative: RelativeActions | None = None,
        history: int | None = None,
        action_steps: int = 1,
        ensemble: float | None = None,
        action_index: int | None = None,
        rename: Mapping[str, str] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
    ):
        if not isinstance(model, keras.Model):
            raise TypeError(f"model must be a keras.Model, but is {model!r}.")
        super().__init__(spec, stats, relative, history, action_steps, ensemble, action_index, rename, preprocess)
        self.model, self._adapter = model, ModelAdapter(model, self.history)
        self._check_outputs()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to the file `path`, atomically. `preprocess` is code, so `load` asks for it."""
        config = {name: getattr(self, name) for name in _PLAIN_NAMES}
        config |= {name: value.to_dict() for name in _OBJECT_TYPES if (value := getattr(self, name)) is not None}
        config |= {"version": _FORMAT_VERSION, "has_preprocess": self.preprocess is not None}
        with tempfile.TemporaryDirectory() as directory, write_atomically(path) as temporary_path:
            self.model.save(model_path := Path(directory, _MODEL_NAME))
            with zipfile.ZipFile(temporary_path, "w") as archive:
                archive.writestr(_CONFIG_NAME, json.dumps(config))
                archive.write(model_path, _MODEL_NAME)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        preprocess: Callable[[Any], Any] | None = None,
        custom_objects: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read the policy that `save` wrote to `path`. Keras's safe mode refuses a model that holds a `lambda`.

        Args:
            path: The file.
            preprocess: The policy's `preprocess`, which is required if it had one.
            custom_objects: The model's own classes by name, unless they are registered with Keras.
        """
        try:
            with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
                config = json.loads(archive.read(_CONFIG_NAME))
                if config["version"] != _FORMAT_VERSION:
                    raise ValueError(f"its format version is {config['version']!r}, not {_FORMAT_VERSION}")
                arguments = {name: config[name] for name in _PLAIN_NAMES}
                arguments |= {
                    name: kind.from_dict(config[name]) for name, kind in _OBJECT_TYPES.items() if name in config
                }
                has_preprocess = config["has_preprocess"]
                model_path = archive.extract(_MODEL_NAME, directory)
                model = keras.saving.load_model(model_path, custom_objects, compile=False, safe_mode=True)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, zipfile.BadZipFile) as error:
            raise DataError(f"A policy cannot be read from the file: {error}", os.fspath(path)) from error
        if has_preprocess and preprocess is None:
            problem = "The policy had a preprocess function, which a file cannot hold."
            raise DataError(f"{problem} Pass the same one as Policy.load(path, preprocess=...).", os.fspath(path))
        return cls(model, preprocess=preprocess, **arguments)

    def _check_outputs(self) -> None:
        if (outputs := self._adapter.make_example_outputs()) is not None:
            self._shape_chunks(self._adapter.name_outputs(outputs, list(self._fields)), {self.history or 1})

    def _predict(self, batch: Batch) -> Batch:
        return self._adapter.name_outputs(self._adapter.predict(batch), list(self._fields))
