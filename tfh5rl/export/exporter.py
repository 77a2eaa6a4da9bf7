"""The base class of the writers of each layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfh5rl.catalog.table import MISSING_VIDEO
from tfh5rl.catalog.tasks import TASK_KEY
from tfh5rl.columns.base import ABSENT
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.curation.common import list_stored_keys
from tfh5rl.errors import DataError, escape_control_characters, format_names, format_suggestion
from tfh5rl.export.episode_reader import EpisodeReader, find_common_row_spec, has_task_key
from tfh5rl.rollouts.views import Rollouts


class SaveOptions(NamedTuple):
    """The arguments of `save` whose valid values depend on the layout."""

    compression: str | None = None
    images: str | None = None
    fps: int | None = None


class Exporter(ABC):
    """Writes a view in one layout. The constructor validates `data` and `options`, and writes nothing.

    Attributes:
        data: The episodes that will be written.
        reader: The reader of their keys and rows.
        losses: A message for each part of the source that will not be written.
        additions: A message for each value that the layout requires and that is synthesized.
    """

    compressions: tuple[str, ...] = ("gzip", "lzf")
    image_forms: tuple[str, ...] = ("keep", "raw")
    stores_task_key = accepts_fps = False

    def __init__(self, data: Rollouts, options: SaveOptions):
        if (compression := options.compression) not in (None, *self.compressions):
            hint = format_suggestion(str(compression), self.compressions)
            raise ValueError(f"This layout has no compression {compression!r}. {hint}")
        if options.images not in (None, *self.image_forms):
            hint = format_suggestion(str(options.images), self.image_forms)
            raise ValueError(f"This layout cannot hold images={options.images!r}. {hint}")
        if options.fps is not None and not self.accepts_fps:
            raise ValueError(f"fps={options.fps!r} applies only to the layout 'lerobot'. Remove it.")
        self.options, self.losses, self.additions = options, list[str](), list[str]()
        if data._catalog.shares is not None:
            self.losses.append("A mixture's shares are not kept.")
        role_keys = [key for key in list_stored_keys(data) if key in data.spec.names]
        data = data[data._check_consistent_keys(key for key in role_keys if not find_common_row_spec(data, key))]
        self.data = self.prepare(data)
        keys = list_saved_keys(self.data)
        if not self.stores_task_key and has_task_key(self.data) and TASK_KEY not in self.data.spec.names:
            keys = [key for key in keys if key != TASK_KEY]  # The reader makes it an attribute.
        row_specs = {key: find_common_row_spec(self.data, key) for key in self.select_keys(keys)}
        ragged_keys = (key for key in row_specs if not row_specs[key])
        self.add_loss_warning("Keys whose shape differs between episodes are left out", ragged_keys)
        common_row_specs = {key: row_spec for key, row_spec in row_specs.items() if row_spec}
        self.reader = EpisodeReader(self.data, common_row_specs, self.choose_codecs(common_row_specs))
        self._report_unread_data()

    def prepare(self, data: Rollouts) -> Rollouts:
        """Return the episodes of `data` to write, and raise if the layout cannot hold them."""
        return data

    def select_keys(self, keys: list[str]) -> list[str]:
        """Return those of `keys` that the layout can store."""
        return keys

    def choose_codecs(self, row_specs: dict[str, RowSpec]) -> dict[str, str]:
        """Return the `EpisodeReader.codecs` of those keys of `row_specs` that are not stored as raw pixels."""
        return {}

    def needs_directory(self, has_file_suffix: bool) -> bool:
        """Return whether even a single file needs a directory. `has_file_suffix` describes the target's name."""
        return False

    def get_file_name(self, index: int) -> str:
        """Return the path of file number `index`, relative to the output directory."""
        return f"part_{index:05}.hdf5"

    @abstractmethod
    def write(self, path: str, part: range, bar: Any) -> None:
        """Write the episodes at the indices `part` to `path`, replacing any file, and report progress to `bar`."""

    def finish(self, directory: str, target: str, parts: list[range]) -> None:  # noqa: B027
        """Complete `directory`, which holds a file for each of `parts` and will be renamed to `target`."""

    def add_loss_warning(self, message: str, names: Iterable[str]) -> None:
        """Add `message` and `names` to `losses`, unless `names` is empty."""
        if names := list(names):
            self.losses.append(f"{message}: {format_names(names)}.")

    def _report_unread_data(self) -> None:
        for reason in dict.fromkeys(
            dataset.reason for dataset in self.data.unserved if dataset.reason != MISSING_VIDEO
        ):
            paths = (dataset.path for dataset in self.data.unserved if dataset.reason == reason)
            message = f"Datasets that are not served are left out ({escape_control_characters(reason)})"
            self.add_loss_warning(message, paths)
        if skipped := self.data.skipped:
            self.losses.append(f"{len(skipped):,} skipped files or episodes are left out. The first: {skipped[0]}")


class ConsecutiveExporter(Exporter):
    """The base class of the layouts of other libraries, which hold consecutive steps with observations and actions."""

    def prepare(self, data: Rollouts) -> Rollouts:
        spec, catalog, episodes = data.spec, data._catalog, data._episode_indices
        if not spec.observation_names or not spec.action_names:
            problem = "This layout needs observations and actions. Name them in an EnvSpec, or save as 'tfh5rl'."
            raise DataError(problem, data[0].file)
        for episode in episodes[find_shuffled_episodes(data)][:1]:
            problem = "The file has shuffled rows, which this layout would store as consecutive steps."
            raise catalog.make_error(f"{problem} Save as 'tfh5rl'.", episode)
        partial_keys = (key for key in spec.names if (data._get_column(key).row_spec_index[episodes] == ABSENT).any())
        data = data[data._check_consistent_keys(partial_keys)]
        kept_splits = self.select_splits(list_splits(data))
        self.add_loss_warning("Splits are not kept", (name for name in data.splits if name not in kept_splits))
        if np.isin(catalog.goals[:, 0], data._episode_indices).any():
            self.losses.append("Goals are not kept.")
        return data

    def select_splits(self, splits: dict[str, np.ndarray]) -> list[str]:
        """Return the names of those `splits`, as from `list_splits`, that the layout can store."""
        return []


def has_final_row(data: Rollouts, key: str) -> np.ndarray:
    """Return a mask of the episodes of `data` in which `key` has a row after the last step."""
    return np.asarray(data._get_column(key).lengths[data._episode_indices] > data.lengths)


def list_saved_keys(data: Rollouts) -> list[str]:
    """Return the stored keys of `data`, without those that `open` derives again."""
    return [key for key in list_stored_keys(data) if key not in ("origin/episode", "origin/step")]


def list_splits(data: Rollouts) -> dict[str, np.ndarray]:
    """Return the indices in `data` of the episodes of each split."""
    splits = data._catalog.splits
    return {name: np.flatnonzero(np.isin(data._episode_indices, members)) for name, members in splits.items()}


def find_shuffled_episodes(data: Rollouts) -> np.ndarray:
    """Return a mask of the episodes of `data` that come from a file with shuffled rows."""
    return np.isin(data._catalog.file_index[data._episode_indices], list(data._catalog.shuffled))
