"""The episode table: everything about some rollouts that is known without reading their rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfh5rl.catalog.attrs import FileAttrs
from tfh5rl.columns.base import Column
from tfh5rl.errors import DataError
from tfh5rl.hdf5 import handles
from tfh5rl.io.files import File
from tfh5rl.spec import EnvSpec

MISSING_VIDEO = "its MP4 video is missing"
"""The reason for a camera that has no data, so that a save loses nothing by leaving it out."""


class UnservedDataset(NamedTuple):
    """A dataset that is served neither as a key nor as an attribute.

    Attributes:
        file: The name of the first file that has it.
        path: Its path in that file.
        reason: Why it is not served.
        count: How many datasets this entry stands for: the same one may be in many episode groups and files.
    """

    file: str
    path: str
    reason: str
    count: int  # type: ignore[assignment]  # It hides tuple.count.


def _read_empty_attrs(episode: int | None) -> dict[str, Any]:
    return {}


@dataclasses.dataclass(eq=False, repr=False)
class Catalog:
    """Arrays with an entry per episode. Views share a catalog, and select from it by episode index.

    Attributes:
        layout: The layout's name.
        spec: The keys' roles, and the fields that the files or the user declare.
        columns: The column of each key.
        steps: The step count of each episode, which is 0 for a skipped one.
        terminated: Whether each episode reached a terminal state.
        names: The name of each episode.
        file_index: The index in `files` of each episode's file, or -1.
        files: The files that `close` closes.
        read_attrs: Returns the attributes of an episode or, for `None`, of the whole dataset.
        goals: Sorted (episode, step) rows.
        splits: The episodes of each split that the files name.
        shuffled: The evidence that a file's rows are out of order, by its index in `files`.
        group_index: For a mixture, each episode's index in `shares`.
        shares: For a mixture, each group's share of the sampled windows.
        unserved: The datasets in the files that are not served.
        file_layouts: The name of each file's layout, by its index in `files`.
        is_open: For a replay buffer, whether each episode can still gain steps.
        is_cut: For a replay buffer, whether each episode's first steps have been overwritten.
        file_attrs: The dataset attributes of each file, by its index in `files`.
        has_explicit_roles: Whether the roles of `spec` come from the user.
    """

    layout: str
    spec: EnvSpec
    columns: dict[str, Column]
    steps: np.ndarray
    terminated: np.ndarray
    names: np.ndarray
    file_index: np.ndarray
    files: list[File] = dataclasses.field(default_factory=list)
    read_attrs: Callable[[int | None], dict[str, Any]] = _read_empty_attrs
    goals: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 2), np.int64))
    splits: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    shuffled: dict[int, str] = dataclasses.field(default_factory=dict)
    group_index: np.ndarray | None = None
    shares: np.ndarray | None = None
    unserved: list[UnservedDataset] = dataclasses.field(default_factory=list)
    file_layouts: dict[int, str] = dataclasses.field(default_factory=dict)
    is_open: np.ndarray | None = None
    is_cut: np.ndarray | None = None
    file_attrs: dict[int, FileAttrs] = dataclasses.field(default_factory=dict)
    has_explicit_roles: bool = False

    def get_layout_name(self, episode: int) -> str:
        """Return the layout name of the file of `episode`. `layout` joins the names of all."""
        return self.file_layouts.get(int(self.file_index[episode]), self.layout if self.file_index[episode] < 0 else "")

    def get_file_name(self, episode: int) -> str | None:
        """Return the name of the file of `episode`, or `None` if it has no file."""
        return self.files[self.file_index[episode]].name if self.file_index[episode] >= 0 else None

    def make_error(self, problem: str, episode: int, key: str | None = None) -> DataError:
        """Return an error that names `episode`, its file and `key`."""
        return DataError(problem, self.get_file_name(episode), str(self.names[episode]), key)

    def close(self) -> None:
        """Close `files` and their h5py handles."""
        for file in self.files:
            handles.release_handle(file)
            file.close()
