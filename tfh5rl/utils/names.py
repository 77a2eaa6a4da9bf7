"""How keys, episodes and files are named and ordered."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

type KeyNames = str | Iterable[str] | None
"""One key, several, or `None` for the default."""

FLAG_NAMES = ("done", "terminated", "mask")

_MASK_PREFIX, _NEXT_PREFIX, _PRESENCE_PREFIX = "mask/", "next/", "present/"
_NUMBER = re.compile(r"([0-9]{1,100})")


def natural_sort_key(name: str) -> list[Any]:
    """Return a sort key for `name` that puts `demo_2` before `demo_10`."""
    parts: list[Any] = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def filter_by_prefix(prefixes: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the `names` that equal one of `prefixes` or are in a group of that name, in the order of `prefixes`."""
    pairs = itertools.product(prefixes, names)
    return list(dict.fromkeys(name for prefix, name in pairs if name == prefix or name.startswith(prefix + "/")))


def flatten_tree(name: str, value: Any) -> dict[str, Any]:
    """Flatten the nested dicts and tuples of `value` into `{"<name>/<key>": leaf}`."""
    if not isinstance(value, Mapping | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {path: leaf for key, part in parts for path, leaf in flatten_tree(f"{name}/{key}", part).items()}


def to_name_list(names: str | Iterable[str]) -> list[str]:
    """Return `names`, which is one name or several, as a list without duplicates."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def expand_groups(names: str | Iterable[str], available: Collection[str]) -> list[str]:
    """Return `names` with each group replaced by its keys in `available`. Unknown names are left for the caller."""
    keys = []
    for name in to_name_list(names):
        keys += [name] if name in available else filter_by_prefix([str(name)], available) or [name]
    return to_name_list(keys)


def make_mask_name(name: str) -> str:
    """Return the name of the mask of the batch key `name`."""
    return _MASK_PREFIX + name


def make_next_name(name: str) -> str:
    """Return the name of the batch key that holds `name` at the end of a transition."""
    return _NEXT_PREFIX + name


def make_presence_name(name: str) -> str:
    """Return the name of the key that tells where the key `name` has a real value."""
    return _PRESENCE_PREFIX + name


def get_source_name(name: str) -> str:
    """Return the name of the column behind the batch key `name`."""
    return name.removeprefix(_NEXT_PREFIX)


def is_flag_name(name: str) -> bool:
    """Return whether `name` is that of a flag or a mask."""
    return name in FLAG_NAMES or name.startswith(_MASK_PREFIX)


def is_mask_name(name: str) -> bool:
    """Return whether `name` is that of the batch's mask or of a key's mask."""
    return name == "mask" or name.startswith(_MASK_PREFIX)


def is_presence_name(name: str) -> bool:
    """Return whether `name` is that of a presence mask."""
    return name.startswith(_PRESENCE_PREFIX)
