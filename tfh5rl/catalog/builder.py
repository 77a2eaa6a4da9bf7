"""`Listing`: the builder to which a layout adds episodes, keys and the locations of their rows."""

import collections
import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tfh5rl.catalog.attrs import FileAttrs
from tfh5rl.catalog.inventory import Inventory, TrackedGroup
from tfh5rl.catalog.table import UnservedDataset
from tfh5rl.catalog.tasks import TASK_KEY
from tfh5rl.columns.base import Column
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.columns.video import Clip
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.column import RowVerifier
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import File
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.names import filter_by_prefix, to_name_list


@runtime_checkable
class Layout(Protocol):
    """How one producer lays out its files. A module or any other object with these three members is a layout."""

    name: str

    def recognise(self, root: Group) -> bool:
        """Return whether the file of `root` has this layout. Not called for a layout that the user passes."""

    def read(self, root: Group, builder: Listing, /) -> None:
        """Add the episodes and keys of the file of `root` to `builder`."""


class Rows(NamedTuple):
    """Rows `start` to `stop` of an array. For `Listing.add_many`, both are arrays with an entry per episode."""

    array: Array
    start: Any
    stop: Any


type ColumnSources = Mapping[str, Array | Rows | Sequence[Rows]]
"""By key: a whole array, some of its rows, or several row ranges to concatenate."""

type Segments = tuple[Any, Array, Any, Any]
"""An episode index, an array, a start row and a stop row. The three numbers may be parallel arrays."""


class EpisodeEntry(NamedTuple):
    """One episode or, with arrays in its first three fields, several."""

    name: Any
    steps: Any
    terminated: Any
    file_index: int
    group: Group | Array | None
    attrs_json: str | None

    @property
    def episode_count(self) -> int:
        """The number of episodes in this entry."""
        return 1 if isinstance(self.name, str) else len(self.name)


class Listing:
    """Collects the episodes of every file that is opened together.

    Row t of each key is an observation, the action taken from it or the reward of that action. Observations and
    extras may have one row more than the episode has steps. Lengths are checked and frames are recognised afterwards.

    Attributes:
        spec: The user's spec, if any, for layouts that cannot infer the keys' roles.
        episode_length: The step count at which to cut flat arrays that do not mark episode ends, if the user gave it.
    """

    def __init__(self, spec: EnvSpec | None = None, skip: bool = False, episode_length: int | None = None):
        self.spec, self.skip, self.episode_length = spec, skip, episode_length
        self.files: list[File] = []
        self.entries: list[EpisodeEntry] = []
        self.episode_count = 0
        self.segments: dict[str, list[Segments]] = collections.defaultdict(list)
        self.added_columns: dict[str, list[tuple[int, Column]]] = {}  # Each with the index of its first episode.
        self.clips: dict[str, dict[int, Clip | None]] = {}  # By key and episode. `None` is a missing video.
        self.casts: dict[str, dict[RowSpec, RowSpec]] = {}  # The `Hdf5Column.casts` of each key.
        self.row_verifiers: dict[int, RowVerifier] = {}
        self.roles: dict[str, dict[str, None]] = {"observations": {}, "actions": {}, "reward": {}}
        self.file_roles: dict[int, set[tuple[str, str]]] = collections.defaultdict(set)  # (role, name)s by file index.
        self.fields: dict[str, Field] = {}
        self.goals: list[np.ndarray] = []
        self.splits: dict[str, list[int]] = {}
        self.shuffled: dict[int, str] = {}
        self.dataset_attrs: tuple[Group | None, str | None] | None = None
        self.file_attrs: dict[int, FileAttrs] = {}
        self.errors: list[DataError] = []
        self.unserved: list[UnservedDataset] = []  # What a layout leaves out of files that are not HDF5.
        self.dropped: set[int] = set()
        self.file_layouts: dict[int, str] = {}
        self.inventories: dict[File, Inventory] = {}
        self.used_paths: set[tuple[str, str]] = set()  # (file name, path) pairs.
        self._used_paths_in_file: set[str] = set()
        self.has_rows = False  # Whether the layout has added any rows of the current file.
        self._first_episode = self._first_entry = 0  # The indices at which the current file begins.
        self._unfinished: tuple[int, int] | None = None

    def set_roles(
        self, observations: str | Iterable[str] = (), actions: str | Iterable[str] = (), reward: str | None = None
    ) -> None:
        """Assign roles to keys. A group's name stands for all its keys, and the remaining keys are extras."""
        for role, names in {"observations": observations, "actions": actions, "reward": reward or ()}.items():
            for name in to_name_list(names):
                self.roles[role][name] = None
                self.file_roles[len(self.files) - 1].add((role, name))

    def select_required_keys(self, keys: Iterable[str], file_index: int | None = None) -> list[str]:
        """Return the `keys` that must match their episodes: the actions, and the spec's or else all with a role.

        Only the roles in the file at `file_index` count. The default is the current file.
        """
        file_roles = self.file_roles[len(self.files) - 1 if file_index is None else file_index]
        roles = self.roles if self.spec is None else ["actions"]
        names = [name for role in roles for name in self.roles[role] if (role, name) in file_roles]
        sources = self.spec.list_sources(*self.spec) if self.spec else []
        return filter_by_prefix([*names, *(key for key in sources if key != TASK_KEY)], keys)  # It may be a scalar.

    def set_fields(self, fields: Mapping[str, Field]) -> None:
        """Set the keys' declared limits and channel axes. Limits widen to span those of every file."""
        for key, field in fields.items():
            existing = self.fields.get(key)
            self.fields[key] = field if existing is None or existing == field else existing._widen_limits(field)

    def set_attrs(self, group: Group | None = None, attrs: Mapping[str, Any] | None = None) -> None:
        """Set the dataset attributes of the current file to those of `group` and `attrs`, unless they are set."""
        attrs_json = _encode_attrs(attrs)
        self.dataset_attrs = self.dataset_attrs or (group, attrs_json)
        file, path = (None, "") if group is None else (group.file, group.path)
        self.file_attrs.setdefault(len(self.files) - 1, FileAttrs(file, path, attrs_json))

    def add(
        self,
        name: str,
        steps: int,
        columns: ColumnSources,
        terminated: bool | str = False,
        group: Group | Array | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Add an episode. One with no steps is ignored.

        Args:
            name: The episode's name in the file.
            steps: The number of actions.
            columns: The location of each key's rows.
            terminated: Whether the task ended, or the key whose value at the last step says so.
            group: The group or dataset whose attributes are the episode's.
            attrs: Additional attributes, which must be JSON-serialisable.
        """
        self._add_segments(self.episode_count, columns)
        self.entries.append(EpisodeEntry(name, steps, terminated, len(self.files) - 1, group, _encode_attrs(attrs)))
        self.episode_count += 1

    def add_many(self, steps: Any, columns: ColumnSources, terminated: Any = False, group: Group | None = None) -> None:
        """Add episodes that share their arrays. `steps`, `terminated` and each `Rows` have an entry for each.

        They are named by their index in the file. `terminated` may also be a key, as for `add`.
        """
        steps = np.asarray(steps, np.int64)
        indices = self.episode_count + np.arange(len(steps))
        if len(steps):
            self._add_segments(indices, columns)
            names = (indices - self._first_episode).astype(f"U{len(str(indices[-1]))}")
            self.entries.append(EpisodeEntry(names, steps, terminated, len(self.files) - 1, group, None))
            self.episode_count += len(steps)

    def add_column(self, key: str, column: Column) -> None:
        """Read `key` from `column`, whose episodes are all those that the current file has added so far, in order."""
        expected = self.episode_count - self._first_episode
        if not len(column.lengths) == len(column.row_spec_index) == expected:
            counts = f"{len(column.lengths)} lengths and {len(column.row_spec_index)} row_spec_index entries"
            raise ValueError(f"Column {key!r} has {counts}, for {expected} episodes. Add the file's episodes first.")
        self.added_columns.setdefault(key, []).append((self._first_episode, column))
        self.has_rows = self.has_rows or bool(column.lengths.any())

    def leave_unfinished(self) -> None:
        """Declare that the most recently added episode may continue in the next file."""
        self._unfinished = len(self.files), self.episode_count - 1

    @property
    def unfinished(self) -> File | None:
        """The previous file, if it has left its last episode unfinished."""
        last_episode = self.episode_count - 1
        is_open = self._unfinished == (len(self.files) - 1, last_episode) and last_episode not in self.dropped
        return self.files[-2] if is_open else None

    def continue_last(self, steps: int, columns: ColumnSources, terminated: bool | str = False) -> None:
        """Append `steps` steps to the most recently added episode, which continues from the previous file."""
        self._add_segments(self.episode_count - 1, columns)
        self.entries[-1] = self.entries[-1]._replace(steps=self.entries[-1].steps + steps, terminated=terminated)

    def add_goals(self, episodes: Any, steps: Any) -> None:
        """Flag `steps` at which the task ended but the episode continued. `episodes` count from the file's first."""
        self.goals.append(np.stack([np.asarray(episodes) + self._first_episode, np.asarray(steps)], axis=1))

    def add_split(self, name: str, episode_names: Iterable[str]) -> None:
        """Add the current file's episodes with `episode_names` to the split `name`."""
        requested = set(episode_names)
        names = (str(episode) for entry in self.entries[self._first_entry :] for episode in np.ravel(entry.name))
        indices = [index for index, episode in enumerate(names, self._first_episode) if episode in requested]
        self.splits.setdefault(name, []).extend(indices)

    @contextlib.contextmanager
    def split(self, name: str | None) -> Iterator[None]:
        """Add the episodes that the block adds to the split `name`, unless that is `None`."""
        first = self.episode_count
        yield
        if name:
            self.splits.setdefault(name, []).extend(range(first, self.episode_count))

    def mark_used(self, *paths: str) -> None:
        """Exclude datasets or groups of this file from `unserved`, such as index tables that the layout has read."""
        self._used_paths_in_file.update(paths)
        self.used_paths.update((self.files[-1].name, path) for path in paths)

    def mark_shuffled(self, evidence: str) -> None:
        """Declare, with `evidence`, that this file's rows are out of order, so that only single steps are served."""
        self.shuffled[len(self.files) - 1] = evidence

    @contextlib.contextmanager
    def episode(self, name: str) -> Iterator[None]:
        """Attribute a `DataError` in the block to the episode `name`, so that `on_error="skip"` keeps the others."""
        try:
            yield
        except DataError as error:
            self.report(error.with_location(self.files[-1].name, name))

    def report(self, error: DataError) -> None:
        """Raise `error` or, with `on_error="skip"`, append it to `errors`."""
        if not self.skip:
            raise error from error.__cause__
        self.errors.append(error)

    def read(self, root: Group, layout: Layout) -> None:
        """Add the episodes that `layout` finds at `root`. After a `DataError`, all of them are dropped."""
        with self.add_file(root.file, layout.name):
            layout.read(root, self)

    @contextlib.contextmanager
    def add_file(self, file: File, layout_name: str) -> Iterator[None]:
        """Attribute the episodes that the block adds to `file`, and drop them if it raises a `DataError`."""
        self.files.append(file)
        self._first_episode, self._first_entry, self.has_rows = self.episode_count, len(self.entries), False
        self.file_layouts[len(self.files) - 1], self._used_paths_in_file = layout_name, set()
        try:
            yield
        except DataError:
            self.dropped.update(range(self._first_episode, self.episode_count))
            raise

    def record_inventory(self, root: TrackedGroup) -> None:
        """Store the datasets of the file that `read` has just listed, so that those left unserved can be reported."""
        self.inventories[root.file] = inventory = Inventory([], {})
        root.fill_inventory(inventory, self._used_paths_in_file)

    def _add_segments(self, episode: Any, columns: ColumnSources) -> None:
        for key, rows in columns.items():
            if isinstance(rows, Array):
                self.segments[key].append((episode, rows, 0, len(rows)))
            else:
                self.segments[key] += [(episode, *part) for part in ([rows] if isinstance(rows, Rows) else rows)]
        self.has_rows = self.has_rows or any(len(self.segments[key][-1][1]) for key in columns if self.segments[key])


def _encode_attrs(attrs: Mapping[str, Any] | None) -> str | None:
    return json.dumps(dict(attrs), default=_to_json_value) if attrs else None


def _to_json_value(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else np.asarray(value).tolist()
