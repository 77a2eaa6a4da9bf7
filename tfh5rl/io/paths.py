"""Relative paths and directory listings, for both local paths and object keys."""

import os
from collections.abc import Iterable


def join_sibling_path(path: str, name: str) -> str:
    """Return `name` relative to the directory of `path`. Leading "../" are resolved, since object stores do not."""
    directory = path[: path.rfind("/") + 1]
    while name.startswith("../") and directory.strip("/"):
        directory, name = directory[: directory.rfind("/", 0, -1) + 1], name.removeprefix("../")
    return directory + name


def encode_listing(names: Iterable[str]) -> bytes:
    """Return the sorted `names`, one per line."""
    return os.fsencode("\n".join(sorted(names)))
