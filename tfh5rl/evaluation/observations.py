"""Converting an env's observations to the keys of a training batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfh5rl.columns.converted import convert_rows
from tfh5rl.evaluation.matching import find_name, match_names
from tfh5rl.spec import EnvSpec

type Batch = dict[str, np.ndarray]


def match_observations(env_names: list[str], spec: EnvSpec, rename: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the names in `env_names` of the sources of each key of `spec` that the env has."""
    observations = spec.observation_names
    extras = [key for key in spec.extra_names if key in rename.values() or find_name(key, env_names)]
    stored = match_names(env_names, dict.fromkeys(spec.list_sources(*observations, *extras)), rename)
    renamed = match_names(env_names, observations, rename)
    sources = {}
    for key in [*observations, *extras]:
        if all(name in stored for name in spec.list_sources(key)):
            sources[key] = [stored[name] for name in spec.list_sources(key)]
        elif key in renamed:
            sources[key] = [renamed[key]]
    return sources


def convert_key(key: str, sources: list[np.ndarray], spec: EnvSpec) -> np.ndarray:
    """Return the batch of `key` that training would make of `sources`."""
    field, rows = spec[key], sources[0]
    is_converted = field.shape == rows.shape[1:] and field.dtype is not None and field.dtype == rows.dtype
    if is_converted and rows.ndim <= 2 and len(sources) == 1:
        return rows
    try:
        return convert_rows(sources, field)
    except Exception as error:
        error.add_note(f"The key is {key!r}. For a vector env, call reset(env_mask) before the first step.")
        raise


def to_array(value: Any) -> np.ndarray:
    """Return `value` as an array, with text as bytes objects, as in a training batch."""
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    return np.array(items, object).reshape(array.shape)
