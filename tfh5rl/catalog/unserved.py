"""Classifies the datasets that are no key: small ones of an episode become its attributes, and the rest are listed."""

import collections
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.catalog.table import UnservedDataset
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.formats import StorageFormat

_NO_EPISODE = "not part of a served episode"
LENGTH_MISMATCH = "its length does not match the episode's step count"
SHAPE_CHANGES = "its row shape changes within the episode"
_NOT_SELECTED = "the layout does not use it"
_RAGGED = "its rows are variable-length sequences or references"
_UNSUPPORTED_DTYPE = "its dtype is neither numeric nor text"

_MAX_NUMERIC_BYTES, _MAX_TEXT_BYTES, _MAX_TEXT_ELEMENTS = 1 << 10, 1 << 20, 100
_DIGITS = re.compile("[0-9]+")

type DatasetId = tuple[str, str]
"""A file name and a dataset path. Reshaped, flipped and cast views of a dataset have the same ID."""


def is_servable(format: StorageFormat) -> bool:
    """Return whether rows of `format` are numbers or text."""
    dtype = format.decoded.dtype
    return dtype.kind in "biucS" or (dtype.kind == "f" and dtype.itemsize <= 8) or format.variable_length_kind == "text"


def classify_datasets(
    builder: Listing, steps: np.ndarray, served: set[Array], rejected: Mapping[Array, str]
) -> tuple[list[UnservedDataset], dict[int, list[str]]]:
    """Return the unserved datasets and, by episode, the keys of the datasets that are served as its attributes.

    Args:
        builder: The listing, with the inventory of each file.
        steps: The step count of each episode.
        served: The arrays that supply rows.
        rejected: The reason for each array that a layout listed but validation rejected.
    """
    unserved: dict[tuple[str, str], UnservedDataset] = {}
    attribute_keys = collections.defaultdict(list)

    def add_unserved(file_name: str, path: str, key: str | None, reason: str) -> None:
        if key is None:
            directory, _, name = path.rpartition("/")
            key = f"{_DIGITS.sub('', directory)}/{name}"
        first = unserved.get((key, reason)) or UnservedDataset(file_name, path, reason, 0)
        unserved[key, reason] = UnservedDataset(first.file, first.path, reason, first.count + 1)

    remaining = list(_find_remaining(builder, served))
    episodes_by_group = _index_episodes(builder, steps) if remaining else {}
    reasons = {_get_id(array): reason for array, reason in rejected.items()}
    for array in remaining:
        file_name, path = _get_id(array)
        group_path = next((parent for parent in _iter_parents(path) if (file_name, parent) in episodes_by_group), None)
        episodes = [] if group_path is None else episodes_by_group[file_name, group_path]
        key = None if group_path is None else path.removeprefix(group_path).lstrip("/")
        if key and len(episodes) == 1 and _is_attribute(array):
            attribute_keys[episodes[0]].append(key)
        else:
            add_unserved(file_name, path, key, reasons.get((file_name, path)) or _infer_reason(array, steps[episodes]))
    for file, inventory in builder.inventories.items():
        for path, error in inventory.errors.items():
            add_unserved(file.name, path, None, f"it cannot be opened: {error.problem}")
    return list(unserved.values()), dict(attribute_keys)


def merge_duplicates(datasets: list[UnservedDataset]) -> list[UnservedDataset]:
    """Return the first of `datasets` for each path and reason, with the total count."""
    merged: dict[tuple[str, str], UnservedDataset] = {}
    for dataset in datasets:
        first = merged.get((dataset.path, dataset.reason))
        merged[dataset.path, dataset.reason] = first._replace(count=first.count + dataset.count) if first else dataset
    return list(merged.values())


def _get_id(array: Array) -> DatasetId:
    return array.file.name, array.path


def _iter_parents(path: str) -> Iterator[str]:
    """Yield the paths of the enclosing groups, from the innermost to the root's, which is empty."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def _find_remaining(builder: Listing, served: set[Array]) -> Iterator[Array]:
    """Yield the non-empty datasets that supply no rows and that no layout has marked as used."""
    candidates = [array for arrays, _ in builder.inventories.values() for array in arrays if array not in served]
    used = builder.used_paths | set(map(_get_id, served)) if candidates else set()
    for array in candidates:
        file_name, path = _get_id(array)
        if 0 not in array.shape and used.isdisjoint((file_name, name) for name in (path, *_iter_parents(path))):
            yield array


def _index_episodes(builder: Listing, steps: np.ndarray) -> dict[DatasetId, list[int]]:
    """Return the episodes that have steps, by the ID of the group that stores their attributes."""
    episodes_by_group: dict[DatasetId, list[int]] = collections.defaultdict(list)
    has_steps, start = (steps > 0).tolist(), 0
    for entry in builder.entries:
        stop = start + entry.episode_count
        if entry.group is not None and (episodes := [index for index in range(start, stop) if has_steps[index]]):
            episodes_by_group[entry.group.file.name, entry.group.path] += episodes
        start = stop
    return episodes_by_group


def _is_attribute(array: Array) -> bool:
    """Return whether `array` is a scalar, one short row, or a few strings."""
    if not is_servable(array.format) or array.dtype.kind == "c":
        return False
    size = math.prod(array.shape)
    if array.dtype.kind in "SO":
        return size <= _MAX_TEXT_ELEMENTS and size * array.dtype.itemsize <= _MAX_TEXT_BYTES
    return len(array) <= 1 and size * array.dtype.itemsize <= _MAX_NUMERIC_BYTES


def _infer_reason(array: Array, steps: np.ndarray) -> str:
    """Return why `array` is unserved. `steps` has the step counts of the episodes in its group."""
    if not is_servable(array.format):
        return _RAGGED if array.format.variable_length_kind else _UNSUPPORTED_DTYPE
    if not len(steps):
        return _NO_EPISODE
    return _NOT_SELECTED if 0 <= len(array) - steps.sum() <= len(steps) else LENGTH_MISMATCH
