"""Minari: a group per episode, with the final observation. Release 0.2 wrote flat arrays, as d3rlpy 1.x did."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts import d3rlpy
from tfh5rl.layouts.inference import datasets
from tfh5rl.spec import Field, infer_space_kind

name = "minari"

_SPACE_ATTRS = {"observations": "observation_space", "actions": "action_space"}


def recognise(root: Group) -> bool:
    return _is_flat(root) or datasets.has_numbered_group(root, "episode_", _is_episode)


def read(root: Group, builder: Listing) -> None:
    if _is_flat(root):
        d3rlpy.read_flat(root, builder, "terminations")
        return
    metadata = datasets.parse_json_object(root.file.sibling("metadata.json"))
    builder.set_roles("observations", "actions", "rewards")
    builder.set_attrs(root, metadata)
    texts = {key: metadata.get(attr) or root.read_attr(attr) for key, attr in _SPACE_ATTRS.items()}
    spaces = {key: datasets.parse_json_object(text) for key, text in texts.items()}

    def add_episode(episode: str, group: Group, arrays: datasets.Arrays) -> None:
        if spaces and arrays:
            builder.set_fields(_make_fields(spaces, arrays))
            spaces.clear()
        builder.add(episode, datasets.count_steps(arrays, "actions", ["observations"]), arrays, "terminations", group)

    datasets.read_numbered_groups(builder, root, "episode_", add_episode)


def _is_flat(root: Group) -> bool:
    return "terminations" in root and d3rlpy.is_flat(root)


def _is_episode(group: Group) -> bool:
    return datasets.has_members(group, "observations", "actions", "terminations") and "next_observations" not in group


def _make_fields(spaces: dict[str, Any], arrays: datasets.Arrays) -> dict[str, Field]:
    """Return the limits and kind from `spaces` for each of `arrays` that is stored in the shape of its space."""
    fields = {}
    with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError, RecursionError):  # Limits are optional.
        leaves = (pair for role, space in spaces.items() if space for pair in flatten_space(role, space))
        limits = ((leaf, *limit) for key, leaf in leaves if key in arrays for limit in read_space_limits(key, leaf))
        for leaf, key, low, high in limits:
            shape, dtype = arrays[key].shape[1:], arrays[key].dtype
            if np.shape(low) == np.shape(high) and np.shape(low) in ((), shape):
                kind = infer_space_kind(shape, dtype, leaf["type"] == "Box") if dtype.kind in "biuf" else None
                fields[key] = Field(low=low, high=high, kind=kind)
    return fields


def flatten_space(key: str, space: Any) -> Iterator[tuple[str, Any]]:
    """Yield (key, leaf) for each leaf of `space`, stored at `key`. Parsing Minari's JSON avoids Gymnasium."""
    if space["type"] == "Dict":
        for child_name, child in dict(space["subspaces"]).items():
            yield from flatten_space(f"{key}/{child_name}", child)
    elif space["type"] == "Tuple":
        for index, child in enumerate(space["subspaces"]):
            yield from flatten_space(f"{key}/_index_{index}", child)
    else:
        yield key, space


def read_space_limits(key: str, leaf: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield (key, low, high) if the space `leaf` is numeric."""
    kind = leaf["type"]
    if kind == "Box":
        yield key, np.array(leaf["low"], float), np.array(leaf["high"], float)
    elif kind == "Discrete":
        yield key, int(leaf["start"]), int(leaf["start"]) + int(leaf["n"]) - 1
    elif kind == "MultiDiscrete":
        start = np.zeros_like(leaf["nvec"], int) + np.array(leaf.get("start", 0), int)
        yield key, start, start + np.array(leaf["nvec"], int) - 1
    elif kind == "MultiBinary":
        yield key, 0, 1
