"""The Python snippet that `inspect` prints. Paths and names are inserted with `repr`, which prevents code injection."""

import contextlib
import math
from typing import Any

from tfh5rl.cli.source import OpenArguments
from tfh5rl.errors import DataError
from tfh5rl.io.remote import is_url
from tfh5rl.io.stores import redact_url
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.names import FLAG_NAMES

_TRAINING_TEMPLATE = """\
import keras
import tfh5rl
from keras import layers

data = tfh5rl.open({arguments})
x, y = {x!r}, {y!r}
dataset = tfh5rl.for_fit(tfh5rl.windows(data, horizon=1, keys=[x, y], batch_size=256), x, y)
{classes}model = keras.Sequential([{layers}])
model.compile("adam", {loss})
model.fit(dataset, shuffle=False)"""

_READING_TEMPLATE = """\
import tfh5rl

data = tfh5rl.open({arguments})
batch = next(iter(tfh5rl.windows(data, horizon=1, keys={keys!r})))"""


def make_training_snippet(source: OpenArguments, data: Rollouts, keys: dict[str, dict[str, Any]]) -> str:
    """Return code that opens `source` and trains a behaviour cloning model on one observation and one action.

    `keys` is the key summary of `data`. If it has no numeric observation or action, the code only reads a batch.
    """
    names = [name for name in keys if name not in FLAG_NAMES]
    numeric = [name for name in names if data.spec[name].dtype.kind in "biuf" and 0 not in keys[name]["shape"]]
    usable_counts = {name: key.get("variants", [key])[0]["episodes"] for name, key in keys.items()}
    numeric.sort(key=lambda name: (-usable_counts[name], len(keys[name]["shape"]) > 1))  # Vectors before images.
    x, y = (next((name for name in numeric if keys[name]["role"] == role), None) for role in ("observation", "action"))
    complete_keys = [name for name in numeric if usable_counts[name] == len(data)]
    used_keys = [x, y] if x and y else complete_keys or (numeric or names)[:1] or ["origin/step"]
    options, paths = dict(source.options), _redact_paths(source.paths)
    if storage := options.get("storage_options"):  # Any text may be a secret.
        options["storage_options"] = {name: value if type(value) is bool else "..." for name, value in storage.items()}
    if any(name in keys and usable_counts[name] < len(data) for name in used_keys):
        options["on_error"] = "skip"
    arguments = ", ".join([repr(paths), *(f"{name}={_format_literal(value)}" for name, value in options.items())])
    if not x or not y:
        return _READING_TEMPLATE.format(arguments=arguments, keys=used_keys)
    layers = ["Rescaling(1 / 255)"] if keys[x]["dtype"] == "uint8" and len(keys[x]["shape"]) > 1 else []
    layers += ["Reshape((1, -1))", 'Dense(64, "relu")']
    shape, classes, loss = keys[y]["shape"] or [1], "", '"mse"'
    if shape == [1] and _is_discrete(data, y):
        classes = "classes = int(tfh5rl.stats(data, y)[y].max.max()) + 1\n"
        layers, loss = [*layers, 'Dense(classes, "softmax")'], '"sparse_categorical_crossentropy"'
    else:
        layers += [f"Dense({math.prod(shape)})", *([f"Reshape({(1, *shape)})"] if len(shape) > 1 else [])]
    layer_list = ", ".join(f"layers.{layer}" for layer in layers)
    return _TRAINING_TEMPLATE.format(arguments=arguments, x=x, y=y, classes=classes, layers=layer_list, loss=loss)


def _is_discrete(data: Rollouts, action: str) -> bool:
    """Return whether the values of `action` in a sample of episodes are valid class indices."""
    with contextlib.suppress(DataError):  # `tfh5rl check` reports read errors.
        if data.spec[action].dtype.kind in "iu":
            samples = [episode[action] for episode in data[:: len(data) // 8 + 1] if action in episode]
            return all(rows.min() >= 0 and rows.max() < 1000 for rows in samples)
    return False


def _redact_paths(paths: str | list[str]) -> Any:
    if isinstance(paths, list):
        return list(map(_redact_paths, paths))
    return redact_url(paths) if is_url(paths) else paths


def _format_literal(value: Any) -> str:
    return f"tfh5rl.{value!r}" if isinstance(value, EnvSpec) else repr(value)
