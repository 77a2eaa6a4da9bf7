"""Lookup and validation of a file's groups and datasets, and alignment of their rows."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from tfh5rl.catalog.builder import Listing, Rows
from tfh5rl.errors import SKIP_HINT, DataError, format_suggestion
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.utils.names import filter_by_prefix

type Arrays = dict[str, Array]
type NextKeys = Mapping[str, str]
"""The next-observation key, such as `next_obs`, of each observation key that has one."""

_MAX_PROBED_GROUPS = 8
_ACTION_KEY = re.compile(r"(acts?|actions?|commands)(/.*)?", re.IGNORECASE)


def has_members(group: Group, *names: str) -> bool:
    """Return whether `group` contains all of `names`."""
    return all(name in group for name in names)


def get_file_stem(group: Group) -> str:
    """Return the name of the file of `group`, without directory and extension."""
    return os.path.splitext(os.path.basename(group.file.name))[0]


def get_directory_names(group: Group) -> list[str]:
    """Return the names of the directories that contain the file of `group`, from the outermost."""
    return (group.file.path or group.file.name).split("/")[:-1]


def has_numbered_group(parent: Group | Array | None, prefix: str, predicate: Callable[[Group], bool]) -> bool:
    """Return whether one of the first non-empty groups `<prefix><number>` in `parent` satisfies `predicate`."""

    def iter_nonempty_groups(parent: Group) -> Iterator[Group]:
        for name in _iter_numbered_names(parent, prefix):
            with contextlib.suppress(DataError):  # `read_numbered_groups` reports it, for this episode only.
                if isinstance(group := parent.get(name), Group) and len(group):
                    yield group

    groups = iter_nonempty_groups(parent) if isinstance(parent, Group) else ()
    return any(map(predicate, itertools.islice(groups, _MAX_PROBED_GROUPS)))


def read_numbered_groups(
    builder: Listing, parent: Group, prefix: str, add_episode: Callable[[str, Group, Arrays], None]
) -> None:
    """Call `add_episode(name, group, arrays)` for each group `<prefix><number>` in `parent`, in numeric order."""
    for name in sorted(_iter_numbered_names(parent, prefix), key=lambda name: int(name[len(prefix) :])):
        with builder.episode(name):
            if isinstance(group := parent.get(name), Group):
                add_episode(name, group, drop_placeholders(group.arrays()))


def _iter_numbered_names(parent: Group, prefix: str) -> Iterator[str]:
    return filter(re.compile(prefix + "[0-9]{1,100}").fullmatch, parent.names)


def require_group(parent: Group, name: str) -> Group:
    """Return `parent[name]`, or raise `DataError` if that is not a group."""
    if not isinstance(group := parent[name], Group):
        raise DataError(f"Expected a group at {name!r}, got a dataset. Check the layout.", key=name)
    return group


def require_dataset(arrays: Arrays, key: str) -> Array:
    """Return `arrays[key]`, or raise `DataError` if it is missing."""
    if key not in arrays:
        raise DataError(f"Dataset {key!r} is missing. Check the layout. {format_suggestion(key, arrays)}", key=key)
    return arrays[key]


def exclude_keys(arrays: Arrays, *names: str) -> Arrays:
    """Return `arrays` without the keys and groups in `names`."""
    excluded_keys = set(filter_by_prefix(names, arrays))
    return {key: array for key, array in arrays.items() if key not in excluded_keys}


def drop_placeholders(arrays: Arrays) -> Arrays:
    """Return `arrays` without the datasets of shape `(0,)`, which stand for signals that were not recorded.

    If there are no steps, or no action has rows, they are kept: the episode is then empty or invalid.
    """
    placeholders = [key for key, array in arrays.items() if array.stored_row_count == 0 and array.shape == (0,)]
    if not placeholders:
        return arrays
    keys = [key for key in arrays if _ACTION_KEY.fullmatch(key)] or list(arrays)
    return exclude_keys(arrays, *placeholders) if any(len(arrays[key]) for key in keys) else arrays


def has_values(arrays: Arrays, name: str) -> bool:
    """Return whether the key or group `name` is in `arrays` and is not an empty placeholder."""
    return any(0 not in arrays[key].shape for key in filter_by_prefix([name], arrays))


def is_text(array: Array) -> bool:
    """Return whether `array` contains strings, of fixed or variable length."""
    return array.dtype.kind == "S" or array.format.variable_length_kind == "text"


def count_steps(arrays: Arrays, actions: str, observations: Iterable[str] = ()) -> int:
    """Return the row count of the key or group `actions` or, if that is missing, of `observations`."""
    if actions in arrays:
        return len(arrays[actions])
    keys = filter_by_prefix([actions], arrays) or filter_by_prefix(observations, arrays)
    return min((len(arrays[key]) for key in keys), default=0)


def require_rows(arrays: Arrays, key: str, row_count: int, reference_key: str) -> None:
    """Raise `DataError` unless `arrays[key]` has `row_count` rows, the length of `reference_key`."""
    if len(arrays[key]) != row_count:
        problem = f"Dataset {key!r} has {len(arrays[key])} rows, but {reference_key!r} has {row_count}."
        raise DataError(f"{problem} {SKIP_HINT}", key=key)


def select_same_length(builder: Listing, arrays: Arrays, reference: str, next_keys: NextKeys | None = None) -> Arrays:
    """Return the `arrays` that have as many rows as the key `reference`.

    Any other is not a time series. That is an error if `builder` requires the key, or if it is in `next_keys`.
    """
    row_count = len(require_dataset(arrays, reference))
    for key in builder.select_required_keys(arrays):
        require_rows(arrays, key, row_count, reference)
    for key, next_key in (next_keys or {}).items():
        require_rows(arrays, next_key, len(arrays[key]), key)
    return {key: array for key, array in arrays.items() if len(array) == row_count and array.shape}


def pair_next_keys(arrays: Arrays, name: str, next_name: str) -> dict[str, str]:
    """Map each key at or under `name` to the corresponding key at or under `next_name`, if `arrays` has it."""
    pairs = {key: next_name + key[len(name) :] for key in filter_by_prefix([name], arrays)}
    return {key: next_key for key, next_key in pairs.items() if next_key in arrays}


def append_final_observations(arrays: Arrays, next_keys: NextKeys, step_count: int) -> dict[str, Array | list[Rows]]:
    """Return one episode's columns, with each of `next_keys` replaced by a last row on its observation key."""
    columns: dict[str, Array | list[Rows]] = dict(arrays)
    for key, next_key in next_keys.items():
        if len(arrays[key]) == step_count:
            require_rows(arrays, next_key, step_count, key)
            columns[key] = [Rows(arrays[key], 0, step_count), Rows(arrays[next_key], step_count - 1, step_count)]
        del columns[next_key]
    return columns


def align_rows(
    arrays: Arrays, start: Any, stop: Any, drop_last: Collection[str] = (), drop_first: Collection[str] = ()
) -> dict[str, Rows]:
    """Return the columns of episodes whose last row is the final observation, and so is not a step.

    Args:
        arrays: Arrays of equal length.
        start: The first row of each episode.
        stop: The row after the last row of each episode.
        drop_last: The keys or groups that store what followed the row's observation. Their last row is dropped.
        drop_first: The keys or groups that store what led to the row's observation. Their first row is dropped.
    """
    last_keys, first_keys = set(filter_by_prefix(drop_last, arrays)), set(filter_by_prefix(drop_first, arrays))
    return {key: Rows(array, start + (key in first_keys), stop - (key in last_keys)) for key, array in arrays.items()}


def parse_json_object(text: Any) -> dict[str, Any]:
    """Parse `text`, a sidecar file or attribute. Metadata is optional, so return `{}` unless it is a JSON object."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    return {}
