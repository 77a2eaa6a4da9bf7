"""Reads the attributes of episodes on demand."""

import contextlib
import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from tfh5rl.hdf5.arrays import Array, read_attrs
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import File


class FileAttrs(NamedTuple):
    """The dataset attributes of one file: those of the group at `path` in `file`, if any, and `attrs_json`."""

    file: File | None = None
    path: str = ""
    attrs_json: str | None = None

    def read(self) -> dict[str, Any]:
        """Return the attributes as a new dict."""
        return (read_attrs(self.file, self.path) if self.file else {}) | dict(json.loads(self.attrs_json or "{}"))


@dataclasses.dataclass(eq=False, repr=False)
class StoredAttrs:
    """Reads attributes lazily. Each array has an entry per episode, and a last one for the whole dataset."""

    files: list[File]
    file_index: np.ndarray  # The index in `files` of each group's file, or -1 without a group.
    paths: np.ndarray  # The path of each group, as bytes.
    attrs_json: dict[int, str]  # The additional attributes that a layout has provided.
    dataset_keys: list[list[str]]  # The distinct lists of datasets, in an episode's group, that are attributes too.
    dataset_keys_index: np.ndarray  # The index in `dataset_keys` of each episode's list.

    def __post_init__(self) -> None:
        self._cached_attrs: tuple[Any, dict[str, Any]] = None, {}  # The episodes of a flat file share one group.
        self._cached_root: Group | None = None

    def _get_root(self, file: File) -> Group:
        """Return the root of `file`. The last is cached, since opening one is linear in its episode count."""
        if (root := self._cached_root) is None or root.file is not file:
            root = self._cached_root = Group.open_root(file)
        return root

    def __call__(self, episode: int | None) -> dict[str, Any]:
        index = -1 if episode is None else int(episode)
        file_index, keys_index = self.file_index[index], self.dataset_keys_index[index]
        path = self.paths[index].decode()
        cached_location, stored = self._cached_attrs
        if (file_index, path, keys_index) != cached_location:
            stored = read_attrs(self.files[file_index], path) if file_index >= 0 else {}
            for key in self.dataset_keys[keys_index]:
                array = self._get_root(self.files[file_index])[f"{path}/{key}".lstrip("/")]
                stored[f"datasets/{key}" if key in stored else key] = _read_attribute_value(array)
            self._cached_attrs = (file_index, path, keys_index), stored
        copied = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in stored.items()}
        return copied | dict(json.loads(self.attrs_json.get(index, "{}")))


def _read_attribute_value(array: Array) -> Any:
    """Return the value of `array`. Text is `str`, as in an HDF5 attribute, unless it is not UTF-8."""
    value = array[()]
    if array.dtype.kind in "SO":
        with contextlib.suppress(UnicodeDecodeError):
            return np.frompyfunc(bytes.decode, 1, 1)(np.asarray(value, object))
    return value
