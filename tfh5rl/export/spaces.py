"""Describing keys as the Gymnasium spaces of Minari's metadata."""

import contextlib
from typing import Any

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.export.episode_reader import find_common_row_spec
from tfh5rl.layouts.inference.datasets import parse_json_object
from tfh5rl.layouts.minari import flatten_space, read_space_limits
from tfh5rl.rollouts.views import Rollouts

_MALFORMED_SPACE_ERRORS = (LookupError, TypeError, ValueError, OverflowError, RecursionError)

type Space = dict[str, Any]


class DeclaredSpace:
    """The attribute `observation_space` or `action_space`, as Minari serializes it. A malformed one is ignored."""

    def __init__(self, data: Rollouts, role: str):
        self._data, self._leaves = data, dict[str, Space]()
        with contextlib.suppress(*_MALFORMED_SPACE_ERRORS):
            self._leaves = dict(flatten_space(f"{role}s", parse_json_object(data.attrs.get(f"{role}_space"))))
        # A recorder names a Tuple's element `0`, and Minari `_index_0`.
        self._minari_paths = {path.replace("/_index_", "/"): path for path in self._leaves}

    def rename_tuple_elements(self, paths: dict[str, str]) -> dict[str, str]:
        """Return `paths` by key, with the elements of a declared Tuple under Minari's names."""
        return {key: self._minari_paths.get(path, path) for key, path in paths.items()}

    def describe_keys(self, paths: dict[str, str]) -> Space:
        """Return the space of the keys at `paths`, in the declared order. It is inferred for a new or modified key."""
        sources = self.rename_tuple_elements({key: self._data.spec.source(key) for key in paths})
        order = {path: index for index, path in enumerate(self._leaves)}
        keys = sorted(paths, key=lambda key: order.get(sources[key], len(order)))
        leaves = {key: self._leaves[source] for key, source in sources.items() if source in self._leaves}
        valid_leaves = {key: space for key, space in leaves.items() if _describes_key(space, self._data, key)}
        return _build_space(self._data, {paths[key]: key for key in keys}, valid_leaves)


def _describes_key(space: Space, data: Rollouts, key: str) -> bool:
    """Return whether `space` still describes `key`. A `Field` or `assign` may change its shape, dtype or limits."""
    field, requested_dtype = data.spec[key], data._catalog.spec[key].dtype
    with contextlib.suppress(*_MALFORMED_SPACE_ERRORS):
        if space["type"] == "Text":
            if field.dtype.kind not in "OS" or field.shape:
                return False
            observed = _infer_text_space(data, key)
            return set(observed["charset"]) <= set(space["charset"]) and observed["max_length"] <= space["max_length"]
        [(_, low, high)] = read_space_limits(key, space)
        shape = np.atleast_1d(space["n"]) if space["type"] == "MultiBinary" else np.shape(low)
        dtype = np.dtype(space.get("dtype", "int8" if space["type"] == "MultiBinary" else "int64"))
        # Minari stores values unconverted, such as float64 for a float32 Box, so only the kinds must agree.
        has_kind = (dtype.kind == "f") == (field.dtype.kind == "f")
        has_dtype = has_kind and (requested_dtype is None or requested_dtype == dtype)
        has_limits = np.all(field.low == low) and np.all(field.high == high)
        return bool(tuple(shape) == field.shape and has_dtype and has_limits)
    return False


def _build_space(data: Rollouts, keys: dict[str, str], declared: dict[str, Space]) -> Space:
    """Return the space of `keys`, whose paths begin with the space's name. Leaves not in `declared` are inferred."""
    children: dict[str, dict[str, str]] = {}
    for path, key in keys.items():
        if "/" not in path:
            return declared.get(key) or _infer_leaf_space(data, key)
        subpath = path.partition("/")[2]
        children.setdefault(subpath.partition("/")[0], {})[subpath] = key
    subspaces = {name: _build_space(data, members, declared) for name, members in children.items()}
    element_names = [f"_index_{index}" for index in range(len(subspaces))]
    if subspaces.keys() == set(element_names):
        return {"type": "Tuple", "subspaces": [subspaces[index] for index in element_names]}
    return {"type": "Dict", "subspaces": subspaces}


def _infer_leaf_space(data: Rollouts, key: str) -> Space:
    field = data.spec[key]
    shape, dtype = find_common_row_spec(data, key) or (field.shape, field.dtype)
    if dtype.kind in "OS" and not shape:
        return _infer_text_space(data, key)
    if dtype.kind not in "biuf":
        problem = f"Minari has no space for {dtype} rows of shape {shape}. Remove the key from the EnvSpec."
        raise DataError(problem, data[0].file, key=key)
    low, high = field.low, field.high
    if dtype.kind in "iu" and field.kind == "discrete":
        if low is None or high is None:
            extrema = np.array([(rows.min(), rows.max()) for rows in (episode[key] for episode in data)])
            low, high = min(0, extrema.min()), extrema.max()
        start, last = (np.broadcast_to(np.asarray(limit, float), shape) for limit in (low, high))
        if np.all(np.abs([start, last]) < 1 << 31):
            starts, counts = start.astype(int).tolist(), (last - start + 1).astype(int).tolist()
            if shape:
                return {"type": "MultiDiscrete", "dtype": "int64", "start": starts, "nvec": counts}
            return {"type": "Discrete", "dtype": "int64", "start": starts, "n": counts}
    dtype_min, dtype_max = _get_dtype_range(dtype)
    low = np.broadcast_to(dtype_min if low is None else np.maximum(np.array(low, object), dtype_min), shape)
    high = np.broadcast_to(dtype_max if high is None else np.minimum(np.array(high, object), dtype_max), shape)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low.tolist(), "high": high.tolist()}


def _get_dtype_range(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def _infer_text_space(data: Rollouts, key: str) -> Space:
    characters, max_length = set[str](), 1
    for episode in data:
        try:
            texts = [text.decode() for text in set(episode[key].tolist())]
        except UnicodeDecodeError as error:
            problem = "The text is not UTF-8, which Minari requires. Remove the key from the EnvSpec."
            raise DataError(problem, episode.file, episode.name, key) from error
        characters, max_length = characters.union(*texts), max(max_length, *map(len, texts))
    return {"type": "Text", "max_length": max_length, "min_length": 0, "charset": "".join(sorted(characters))}
