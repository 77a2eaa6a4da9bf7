"""The operations whose spelling differs between NumPy, TensorFlow, JAX and PyTorch."""

import sys
from typing import Any

import numpy as np


def cast_to_float(values: Any) -> Any:
    """Return `values` as float32, unless they are float64. A tensor keeps its framework and device."""
    values = values if hasattr(values, "dtype") else np.asarray(values)
    return values if _get_float_name(values) == "float64" else _cast(values, "float32")


def cast_to_float64(values: Any) -> Any:
    """Return `values` as float64. A tensor keeps its framework and device."""
    return _cast(values, "float64")


def cast_like(values: Any, like: Any) -> Any:
    """Return `values` with the dtype of `like`, a result of `cast_to_float`, and on its device."""
    if isinstance(like, np.ndarray) and isinstance(values, np.ndarray):  # A policy calls this many times a step.
        return values.astype(like.dtype, copy=False)
    module = _get_module(like)
    if module.__name__ == "torch":
        return module.as_tensor(values, dtype=like.dtype, device=like.device)
    return _cast(values, _get_float_name(like))


def take_components(values: Any, indices: np.ndarray) -> Any:
    """Return the components `indices` of the last axis of `values`."""
    module = _get_module(values)
    return module.gather(values, indices, axis=-1) if module.__name__ == "tensorflow" else values[..., indices]


def apply_mask(values: Any, mask: Any) -> Any:
    """Return the float `values` with 0 where `mask` is false, even where they are NaN."""
    module = _get_module(values)
    return module.where(cast_like(mask, values) > 0, values, module.zeros_like(values))


def _get_module(values: Any) -> Any:
    # Only a caller that has imported a framework can hold one of its tensors.
    if isinstance(values, np.ndarray):
        return np
    torch, jax, tensorflow = sys.modules.get("torch"), sys.modules.get("jax"), sys.modules.get("tensorflow")
    if torch and torch.is_tensor(values):
        return torch
    if jax and isinstance(values, jax.Array):
        return jax.numpy
    if tensorflow and tensorflow.is_tensor(values):
        return tensorflow
    return np


def _get_float_name(values: Any) -> str:
    dtype = values.dtype
    name = dtype.type.__name__ if isinstance(dtype, np.dtype) else str(dtype)  # NumPy's `str` takes microseconds.
    return "float64" if "float64" in name else "float32"


def _cast(values: Any, dtype: str) -> Any:
    module = _get_module(values)
    if module.__name__ == "torch":
        return values.to(getattr(module, dtype))
    return module.cast(values, dtype) if module.__name__ == "tensorflow" else module.asarray(values, dtype)
