"""Inference of the structure of a file with no known producer: which groups contain episodes, and what ends them."""

import os
import re
from collections.abc import Collection

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.errors import DataError, format_names
from tfh5rl.hdf5.groups import Group
from tfh5rl.hdf5.limits import check_links
from tfh5rl.layouts.inference import key_roles, numbered_keys, unknown_keys
from tfh5rl.layouts.inference.datasets import Arrays
from tfh5rl.layouts.inference.episode_splitter import is_episode_file
from tfh5rl.layouts.inference.key_roles import EPISODE_NAME, BoundaryKind
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.names import natural_sort_key

_END_NAME = re.compile(r"done|termin|trunc|finish|reset|episode|over$|(^|_)(d|end|last|stop)s?($|_)", re.IGNORECASE)
_MAX_DEPTH = 4


def find_data_groups(root: Group, builder: Listing) -> dict[str, Group]:
    """Return the groups at or under `root` that contain observations and actions, by path.

    A group that lacks one role is included only if it is named like a group that has both, or if all lack one.
    If no group has a role, the groups are inferred from paths and row counts.
    """
    link_count = 0

    def search_group(path: str, group: Group) -> list[tuple[str, Group, int]]:
        nonlocal link_count
        check_links(link_count := link_count + len(group), group.file)
        score = _count_roles(group, builder.spec)
        if score < 2 and _has_numbered_roles(path, group, builder.spec):
            return [(path, group, 2)]
        matches: list[tuple[str, Group, int]] = []
        for name in group if score < 2 and path.count("/") < _MAX_DEPTH else ():
            child_path, child = f"{path}/{name}".lstrip("/"), None
            if not (key_roles.is_metadata(name) or (score and key_roles.count_roles([name]))):
                with builder.episode(child_path):
                    child = group.get(name)
            matches += search_group(child_path, child) if isinstance(child, Group) else []
        return [(path, group, score)] if score >= max([1, *(match[2] for match in matches)]) else matches

    if not (matches := search_group("", root)):
        if builder.spec or not (arrays := _list_data_arrays(root)):
            raise _make_no_episodes_error(root)
        unknown_keys.reject_model_weights(arrays)
        is_episode_root = is_episode_file(root) or _split_arrays("", root, arrays, None)
        paths = [""] if is_episode_root else unknown_keys.find_episode_paths(arrays)
        # The path of a compound dataset is no group.
        return {path: group for path in paths if path and isinstance(group := root.get(path), Group)} or {"": root}
    max_score = max(score for _, _, score in matches)
    patterns = {re.sub("[0-9]+", "", path) for path, _, score in matches if score == max_score}
    return {path: group for path, group, _ in matches if re.sub("[0-9]+", "", path) in patterns}


def list_episode_arrays(path: str, group: Group, spec: EnvSpec | None) -> list[tuple[str, Arrays]]:
    """Return `path` with the arrays of `group` or, if their names include an episode, one such pair per episode."""
    arrays = _list_data_arrays(group)
    if not (episodes := _split_arrays(path, group, arrays, spec)):
        return [(path, arrays)] if any(array.shape for array in arrays.values()) else []
    return [(f"{path}/{name}".lstrip("/"), episodes[name]) for name in sorted(episodes, key=natural_sort_key)]


def is_named_episode(path: str, group: Group) -> bool:
    """Return whether the file of `group`, or a component of `path`, is named like an episode."""
    return is_episode_file(group) or any(map(EPISODE_NAME.fullmatch, path.split("/")))


def add_boundary_table(arrays: Arrays, root: Group) -> dict[str, BoundaryKind]:
    """Add a boundary table from anywhere under `root` to `arrays`, which has no boundary key, and return its kind."""
    for key, array in root.arrays().items():
        for kind in key_roles.find_boundary_keys([os.path.basename(key)]).values():
            if kind in (BoundaryKind.LAST, BoundaryKind.FIRST, BoundaryKind.LENGTH):
                arrays[key] = array
                return {key: kind}
    if "step_type" in arrays:
        hint = "Pass layout='vd4rl' if a row stores the action that led to its observation, or else a custom layout."
        raise DataError(f"'step_type' delimits episodes, but the action alignment is unknown. {hint}", key="step_type")
    return {}


def reject_possible_flags(arrays: Arrays, unknown_names: Collection[str]) -> None:
    """Raise `DataError` if a key that is named like an end flag, or is in `unknown_names`, has a flag's values."""
    for key in (key for key in arrays if key in unknown_names or _END_NAME.search(key)):
        if arrays[key].dtype.kind in "biuf" and arrays[key].shape[1:] in ((), (1,)) and len(arrays[key]) > 1:
            values = arrays[key][()]
            if values[:-1].any() and not (key in unknown_names and values.all()) and np.isin(values, (0, 1)).all():
                hint = f"If so, pass layout=tfh5rl.layouts.Homemade(ends={key!r}), and if not, Homemade(ends=[])."
                raise DataError(f"Key {key!r} may flag episode ends. {hint} Keys: {format_names(arrays)}.", key=key)


def _list_data_arrays(group: Group) -> Arrays:
    return {key: array for key, array in group.arrays().items() if not key_roles.is_metadata(key)}


def _split_arrays(path: str, group: Group, arrays: Arrays, spec: EnvSpec | None) -> dict[str, Arrays]:
    """Return `arrays` by episode if they are named `<key>/<episode>` or `<key>_<number>`, and otherwise `{}`."""
    episodes: dict[str, Arrays] = {}
    for key, array in arrays.items():
        head, _, episode = key.partition("/")
        if array.shape and not EPISODE_NAME.fullmatch(episode):
            return {} if is_named_episode(path, group) else numbered_keys.split_by_number(arrays, spec)
        if array.shape:
            episodes.setdefault(episode, {})[head] = array
    return episodes


def _has_numbered_roles(path: str, group: Group, spec: EnvSpec | None) -> bool:
    """Return whether `group` has an episode per number, in keys that have a role once their number is removed."""
    stems = numbered_keys.list_stems(group.names)
    sources = [key.partition("/")[0] for key in spec.list_sources(*spec.names)] if spec else []
    has_role = not stems.isdisjoint(sources) if spec else key_roles.count_roles(stems)
    return bool(has_role and _split_arrays(path, group, _list_data_arrays(group), spec))


def _count_roles(group: Group, spec: EnvSpec | None) -> int:
    """Return how many of the two roles, observation and action, `group` has by `spec` or by conventional names."""
    if spec is None:
        return key_roles.count_roles(group.names)
    roles = [role for role in (spec.observation_names, spec.action_names) if role] or [list(spec)]
    return 2 * sum(any(key in group for key in spec.list_sources(*role)) for role in roles) // len(roles)


def _make_no_episodes_error(group: Group) -> DataError:
    """Return an error that lists the keys of the first group at or under `group` that has datasets."""
    for _ in range(_MAX_DEPTH):
        members = [group.get(name) for name in list(group)[:30]]
        if not members or not all(isinstance(member, Group) for member in members):
            break
        group = members[0]
    if not (arrays := _list_data_arrays(group)):
        return DataError("The file holds no episodes. Check the path, or leave it out with on_error='skip'.")
    return key_roles.make_ambiguous_roles_error("No episodes were recognised: no key of the spec is present.", arrays)
