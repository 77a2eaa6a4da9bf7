"""Inference of episodes and step counts from paths and row counts, for keys that have no conventional names."""

import collections
import os
import re

import numpy as np

from tfh5rl.errors import DataError, format_names
from tfh5rl.layouts.inference import boundaries, key_roles
from tfh5rl.layouts.inference.datasets import Arrays
from tfh5rl.layouts.inference.key_roles import EPISODE_NAME, SPLIT_NAME, Roles
from tfh5rl.utils.names import natural_sort_key

_PARAMETER_NAME = re.compile(
    r"(^|[/._])(weights?|bias(es)?|kernels?|vars|params?|parameters|gamma|beta|embeddings|[wb][0-9]*(?=$|:))($|[/._:0-9])",
    re.IGNORECASE,
)


def reject_model_weights(arrays: Arrays) -> None:
    """Raise `DataError` if most of `arrays` are named like the parameters of a neural network."""
    keys = [key for key, array in arrays.items() if array.shape]
    if 2 * len(parameters := list(filter(_PARAMETER_NAME.search, keys))) > len(keys):
        problem = f"No episodes were recognised: {format_names(parameters)} are named like model weights."
        raise DataError(f"{problem} Leave the file out with on_error='skip', or assign roles with spec=...")


def reject_multiple_episodes(arrays: Arrays, keys: list[str]) -> None:
    """Raise `DataError` if `keys` suggest an episode axis, or one may be an episode index or a step counter."""
    hint = "Pass layout=tfh5rl.layouts.Homemade(ends=[]) for a single episode, or else a custom layout=..."
    shapes = [arrays[key].shape for key in keys if len(arrays[key].shape) > 1]
    if len(shapes) > 1 and 3 in map(len, shapes) and np.ptp([shape[:2] for shape in shapes], axis=0).max() <= 1:
        raise DataError(f"The keys {format_names(keys)} may have the axes (episode, step, ...). {hint}")
    for key in keys:
        if arrays[key].dtype.kind in "iu" and arrays[key].shape[1:] in ((), (1,)) and len(arrays[key]) > 3:
            values = boundaries.require_scalar_column(arrays, key)[()].ravel().astype(np.int64)
            changes = np.diff(values)
            restarts = values[1:][changes != 1]
            is_index = np.isin(changes, (0, 1)).all() and 0 < 2 * changes.sum() < len(changes)
            is_counter = 0 < 2 * len(restarts) < len(changes) and (restarts == values.min()).all()
            if is_index or is_counter:
                raise DataError(f"Key {key!r} may be an episode index or a step counter. {hint}", key=key)


def find_episode_paths(arrays: Arrays) -> list[str]:
    """Return the paths of the groups that hold the episodes of `arrays`. The empty path is their common parent."""
    series = {key: array for key, array in arrays.items() if array.shape and len(array) > 1}
    by_path: dict[str, Arrays] = collections.defaultdict(dict)
    for key, array in series.items():
        by_path[_find_episode_prefix(key)][key] = array
    shared = by_path.pop("", {})
    if not by_path:
        return _find_sibling_paths(series)
    # Bare numbers may index sensors, as in `cameras/0/color` beside `joints`.
    row_counts = {max(map(len, episode.values())) for episode in by_path.values()}
    has_bare_numbers = all(os.path.basename(path).isdigit() for path in by_path)
    if has_bare_numbers and any(row_counts == {len(array)} for array in shared.values()):
        return [""]
    return sorted(by_path, key=natural_sort_key)


def find_reference_key(arrays: Arrays, roles: Roles, is_episode: bool) -> str:
    """Return a key with one row per step, for `arrays` without an action. Other keys may have one more row.

    Args:
        arrays: The arrays of one group.
        roles: The roles that conventional names give.
        is_episode: Whether the group or file is named like an episode. If not, most keys must agree on the row count.
    """
    lengths = {key: len(array) for key, array in arrays.items() if array.shape}
    if roles.reward in lengths:
        return str(roles.reward)
    counts = collections.Counter(lengths.values())
    if roles.observations:
        row_count = min(len(arrays[key]) for key in roles.observations)
        row_count -= row_count > 2 and row_count - 1 in counts
    else:
        series_count = sum(count for length, count in counts.items() if length > 1)
        min_count = min(2, series_count) if is_episode else max(2, series_count // 2 + 1)
        matches = {length: counts[length] + counts[length + 1] for length in counts if length > 1 or not series_count}
        candidates = [length for length, count in matches.items() if count >= min_count and (is_episode or length > 1)]
        if not candidates:
            problem = "No episodes were recognised: no key has a conventional name, and too few share a row count."
            raise key_roles.make_ambiguous_roles_error(problem, arrays)
        row_count = max(candidates, key=lambda length: length * matches[length])
    return next(key for key in arrays if len(arrays[key]) == row_count)


def _find_episode_prefix(key: str) -> str:
    """Return the path of the innermost group of `key` named like `demo_7`, else of the outermost like `7`, else ''."""
    names = key.split("/")[:-1]
    indices = [index for index, name in enumerate(names) if EPISODE_NAME.fullmatch(name)]
    named_indices = [index for index in indices if not names[index].isdigit()]
    return "/".join(names[: (named_indices[-1:] or indices or [-1])[0] + 1])


def _find_sibling_paths(arrays: Arrays) -> list[str]:
    """Return the paths of sibling groups with the same keys, or else the common directory of `arrays`."""
    children: dict[str, Arrays] = collections.defaultdict(dict)
    for key, array in arrays.items():
        head, separator, tail = key.partition("/")
        children[head if separator else ""][tail or head] = array
    shared = children.pop("", {})
    row_counts = {max(map(len, child.values())) for child in children.values()}
    if not children or any(len(array) in row_counts for array in shared.values()) or (shared and len(children) == 1):
        return [""]
    if len(children) > 1 and not all(map(SPLIT_NAME.fullmatch, children)):
        leaves = [set(map(os.path.basename, child)) for child in children.values()]
        if 2 * len(set.intersection(*leaves)) <= len(set.union(*leaves)):
            return [""]
        if len(row_counts) == 1:
            problem = f"The groups {format_names(children)} have equal row counts, and may be episodes or sensors."
            hint = "In the spec, omit the group from a key's name for episodes, and include it for sensors."
            raise key_roles.make_ambiguous_roles_error(f"{problem} {hint}", arrays)
    names = sorted(children, key=natural_sort_key)
    return [f"{name}/{path}".rstrip("/") for name in names for path in _find_sibling_paths(children[name])]
