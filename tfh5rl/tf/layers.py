"""Keras layers."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from tfh5rl.curation.key_scaling import Method
from tfh5rl.curation.statistics import Stats
from tfh5rl.errors import format_names
from tfh5rl.tf.fit import to_keras_name
from tfh5rl.utils.names import get_source_name, make_mask_name, make_next_name


@keras.saving.register_keras_serializable("tfh5rl")
class Normalize(keras.layers.Layer):
    """`Stats.normalize` as a layer, whose statistics are saved with the model.

    The input is one key's tensor, or a dict by name or by Keras name, whose other entries are unchanged. Before loading
    a model with this layer, run `from tfh5rl import Normalize`, which registers it with Keras.

    Args:
        stats: The result of `tfh5rl.stats`.
        keys: The keys to scale. The default is those that `stats` scales; a bare tensor needs exactly one.
        method: `"std"`, `"range"` or `"quantile"`. The default is each key's stored method.
        invert: Whether to denormalise instead, as for a model's output.
        **kwargs: The arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        stats: Stats,
        keys: str | Iterable[str] | None = None,
        method: Method | None = None,
        invert: bool = False,
        **kwargs: Any,
    ):
        if not isinstance(stats, Stats):
            raise TypeError(f"stats must be the result of tfh5rl.stats, but has the type {type(stats).__name__}.")
        # Under mixed precision, raw values would be rounded or overflow before they are scaled.
        super().__init__(**kwargs | {"autocast": False})
        self.stats = stats.select(keys, method)
        self.method, self.invert, self.supports_masking = method, invert, True
        self._checks_precision = not invert

    def call(self, inputs: Any) -> Any:
        scales = self.stats.scales()
        if not isinstance(inputs, Mapping):
            if len(scales) != 1:
                raise ValueError(f"Say which key this tensor is, as in Normalize(stats, key): {format_names(scales)}.")
            return self.call(dict.fromkeys(scales, inputs))[next(iter(scales))]
        known_names = [name for key in scales for name in (make_next_name(key), make_mask_name(key))] + [*scales]
        by_keras_name = {to_keras_name(name): name for name in known_names}
        names = {name: by_keras_name.get(to_keras_name(name)) or name for name in inputs}
        if not any(name in scales or get_source_name(name) in scales for name in names.values()):
            raise ValueError(f"Normalize scales {format_names(self.stats)}, but was given only {format_names(inputs)}.")
        for name, values in inputs.items():
            key = names[name] if names[name] in scales else get_source_name(names[name])
            if self._checks_precision and key in scales and keras.backend.standardize_dtype(values.dtype) == "float32":
                self._check_float32_precision(key, scales[key][1])
        scale_batch = self.stats.denormalize if self.invert else self.stats.normalize
        scaled = scale_batch({names[name]: values for name, values in inputs.items()})
        return {name: scaled[names[name]] for name in inputs}

    def _check_float32_precision(self, key: str, spread: np.ndarray) -> None:
        """Raise if a cast to float32 has rounded the values of `key` by more than a tenth of `spread`."""
        limits = np.stack([self.stats[key].min, self.stats[key].max])
        rounded = limits.astype(np.float32)
        is_coarse = (np.abs(np.spacing(rounded)) > spread / 10) & (rounded != limits) & (limits[0] < limits[1])
        if is_coarse.any():
            raise ValueError(
                f"The key {key!r} reaches Normalize as float32, which cannot tell apart its values near "
                f"{limits[is_coarse][0]:g}. Apply stats.normalize to the batches instead, or use keras.Input with "
                "dtype='float64' and pass a tf.data.Dataset."
            )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stats": self.stats.to_dict(), "method": self.method, "invert": self.invert}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Normalize:
        layer = cls(Stats.from_dict(config["stats"]), **{name: config[name] for name in config if name != "stats"})
        layer._checks_precision = False  # A trained model must load as it was saved.
        return layer
