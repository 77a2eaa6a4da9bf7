"""Matching the key names of an env, a dataset and a model, which rarely have the same first component."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from tfh5rl.errors import format_names
from tfh5rl.utils.names import flatten_tree


def find_name(expected: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that means `expected`, so that `obs.pos` and `pos` match `observations/pos`."""
    return _find_name(expected, tuple(names))


@functools.lru_cache(4096)
def _find_name(expected: str, names: tuple[str, ...]) -> str | None:
    def measure_distance(name: str) -> int:
        short, long = sorted((text.replace(".", "/").split("/") for text in (name, expected)), key=len)
        is_suffix = long[-len(short) :] == short
        return [
            short == long,
            is_suffix and len(long) == len(short) + 1,
            short[1:] == long[1:] != [],
            is_suffix,
            True,
        ].index(True)

    for distance in range(4):
        if matches := [name for name in names if measure_distance(name) == distance]:
            return matches[0] if len(matches) == 1 else None
    return None


def require_name(expected: str, names: Iterable[str], verb: str, source: str) -> str:
    """Return `find_name(expected, names)`, or raise an error that is phrased with `verb` and `source`."""
    if (name := find_name(expected, names)) is None:
        hint = "Pass rename= to Policy, or inputs= for a value that is constant in an episode."
        raise ValueError(f"The model {verb} {expected!r}, but {source} {format_names(names)}. {hint}")
    return name


def match_names(env_names: Iterable[str], data_names: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Return the env's name for each of `data_names` that has one. `rename` maps the env's names to the data's."""
    env_names, data_names = list(env_names), list(data_names)
    matches = {new: name for old, new in rename.items() if (name := find_name(old, env_names))}
    remaining = [name for name in env_names if name not in matches.values()]
    matches = {name: matches[name] for name in data_names if name in matches}
    for name in data_names:
        if name not in matches and (match := find_name(name, remaining)) and find_name(match, data_names) == name:
            matches[name] = match
    is_bare = len(remaining) == len(env_names) == len(data_names) == 1 and "/" not in env_names[0]
    return {data_names[0]: env_names[0]} if is_bare else matches


def split_roles(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the observations and the actions among `names`, for statistics that come without a spec."""
    names = [name for name in names if name not in ("reward", "rewards")]
    actions = [name for name in names if name.split("/")[0] in ("action", "actions", "act", "acts")]
    return [name for name in names if name not in actions], actions


def flatten_observation(observation: Any) -> dict[str, Any]:
    """Return the leaves of `observation` by recorded key name, which its keys may be already."""
    if not isinstance(observation, Mapping):
        return flatten_tree("observations", observation)
    is_named = all(str(key).replace(".", "/").split("/")[0] == "observations" for key in observation)
    prefix = "" if is_named else "observations/"
    return {
        name: leaf for key, part in observation.items() for name, leaf in flatten_tree(f"{prefix}{key}", part).items()
    }


def replace_leaves(template: Any, leaves: Iterable[Any]) -> Any:
    """Return the nested dicts and tuples of `template` with `leaves`, in the order of `flatten_tree`."""
    leaves = iter(leaves)
    if isinstance(template, Mapping):
        return {key: replace_leaves(part, leaves) for key, part in template.items()}
    return tuple(replace_leaves(part, leaves) for part in template) if isinstance(template, tuple) else next(leaves)


def nest_names(names: list[str]) -> Any:
    """Return `names` as the leaves of nested dicts and tuples, without the first component if they all share it."""

    def nest(paths: dict[str, list[str]]) -> Any:
        if not all(paths.values()):
            return next(iter(paths)) if len(paths) == 1 else {name: name for name in paths}
        parts = {
            head: nest({name: path[1:] for name, path in paths.items() if path[0] == head})
            for head in dict.fromkeys(path[0] for path in paths.values())
        }
        return tuple(parts.values()) if list(parts) == list(map(str, range(len(parts)))) else parts

    tree = nest({name: name.split("/") for name in names})
    return next(iter(tree.values())) if len(tree) == 1 and isinstance(tree, dict) else tree


def are_tuple_keys(keys: Iterable[str]) -> bool:
    """Return whether `keys` name the parts of a tuple."""
    return all(key.rpartition("/")[2].isdigit() for key in keys)
