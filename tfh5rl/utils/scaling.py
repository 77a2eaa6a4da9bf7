"""Normalising batches, for both the limits of a spec and measured statistics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfh5rl.utils.names import get_source_name
from tfh5rl.utils.tensors import cast_like, cast_to_float, cast_to_float64

_MAX_FLOAT32_CENTRE = 1 << 20  # Integers near a larger centre would lose their differences in float32.

type Scale = tuple[np.ndarray, np.ndarray]
"""A key's centre and spread: normalising maps `centre` to 0 and `centre + spread` to 1."""


def rescale(batch: Any, get_scale: Callable[[str], Scale | None], inverse: bool = False) -> Any:
    """Normalise, or with `inverse` denormalise, each key that `get_scale` returns a scale for.

    `batch` is a dict of arrays or tensors, or a tuple of such dicts. A tuple of one, as `*batch` makes of a single
    dict, stands for that dict. A `next/` key uses the scale of its source key.
    """
    if isinstance(batch, tuple):
        parts = tuple(rescale(part, get_scale, inverse) for part in batch)
        return parts[0] if len(parts) == 1 else parts
    if not isinstance(batch, Mapping):
        raise TypeError(f"Expected a dict keyed by name, such as {{'actions': ...}}, but got {type(batch).__name__}.")
    result = dict(batch)
    for name, values in batch.items():
        scale = get_scale(name) or get_scale(get_source_name(name))
        if scale is not None:
            result[name] = _rescale_values(name, values, scale, inverse)
    return result


def _rescale_values(name: str, raw_values: Any, scale: Scale, inverse: bool) -> Any:
    values = operand = cast_to_float(raw_values)
    sizes = zip(reversed(np.shape(scale[0])), reversed(tuple(values.shape)), strict=False)
    if any(expected != 1 and actual not in (expected, None) for expected, actual in sizes):
        problem = f"The key {name!r} is scaled with shape {np.shape(scale[0])}, but has shape {tuple(values.shape)}."
        raise ValueError(f"{problem} Scale it before changing its components, or measure the mapped batches.")
    if np.abs(scale[0]).max(initial=0) > _MAX_FLOAT32_CENTRE and "int" in str(getattr(raw_values, "dtype", "int")):
        operand = cast_to_float64(raw_values)
    centre = cast_like(scale[0], operand)
    spread = cast_like(np.where(scale[1] > 0, scale[1], 1), operand)  # A constant channel stays finite.
    return cast_like(operand * spread + centre if inverse else (operand - centre) / spread, values)
