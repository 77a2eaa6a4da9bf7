"""Finds the text that describes an episode's task, and serves it as the per-episode key `task`."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.per_episode import PerEpisodeColumn
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import read_attrs
from tfh5rl.spec import Field
from tfh5rl.utils.intervals import group_indices_by_label

TASK_KEY = "task"

TASK_NAMES = (TASK_KEY, "instruction", "language", "language_raw", "language_instruction")


@dataclasses.dataclass(eq=False, repr=False)
class TaskColumn(PerEpisodeColumn):
    """The text `texts[text_index[episode]]`, in a form that the index cache can store. Empty text is absent."""

    lengths: np.ndarray
    texts: list[bytes]
    text_index: np.ndarray

    def __post_init__(self) -> None:
        super().__init__(self.lengths, np.array(self.texts, object)[self.text_index])
        self.row_spec_index[self.values == b""] = ABSENT


def read_task(catalog: Catalog, episode: int) -> str | None:
    """Return the task of `episode` from its text keys, else its attributes, else those of its file."""
    for name in filter(catalog.columns.__contains__, TASK_NAMES):
        task = _read_first_texts(catalog.columns[name], np.array([episode]))[0]
        if task or (name == TASK_KEY and catalog.spec[name].per_episode and _is_text(catalog.columns[name])):
            return task or None
    return _find_task(catalog.read_attrs(episode)) or _read_file_task(catalog, catalog.file_index[episode]) or None


def add_task_key(catalog: Catalog, entry_sizes: list[int] | None = None) -> None:
    """Add `task` to `catalog` if episodes have tasks, unless the data has a per-step key of that name.

    `entry_sizes` has the length of each run of episodes that share attributes, or is `None` if there are no attributes.
    """
    episodes, stored = np.flatnonzero(catalog.steps), catalog.columns.get(TASK_KEY)
    if not len(episodes) or (stored and not _needs_completion(catalog, stored)):
        return
    tasks = np.full(len(catalog.steps), "", object)
    for column in filter(None, map(catalog.columns.get, TASK_NAMES)):
        pending = episodes[tasks[episodes] == ""]
        with contextlib.suppress(DataError):  # `read_task` raises it.
            tasks[pending] = _read_first_texts(column, pending)
    if entry_sizes:
        _fill_from_attrs(catalog, tasks, entry_sizes)
    indices: dict[str, int] = {}
    if (has_task := tasks != "").any():
        text_index = np.array([indices.setdefault(task, len(indices)) for task in tasks.tolist()])
        texts = [text.encode(errors="replace") for text in indices]
        catalog.columns[TASK_KEY] = TaskColumn(catalog.steps * has_task, texts, text_index)
        catalog.spec = catalog.spec.with_fields({TASK_KEY: Field(per_episode=True)})


def _needs_completion(catalog: Catalog, stored: Column) -> bool:
    """Return whether `stored`, the column `task`, has one text per episode, but only for some episodes."""
    # A scalar dataset passes as a per-step key in episodes of one step.
    is_per_episode = catalog.spec[TASK_KEY].per_episode or stored.lengths.max() == 1
    return is_per_episode and _is_text(stored) and bool((stored.row_spec_index[catalog.steps > 0] == ABSENT).any())


def _fill_from_attrs(catalog: Catalog, tasks: np.ndarray, entry_sizes: list[int]) -> None:
    """Fill the empty elements of `tasks` from the attributes of each episode, or else of its file."""
    # A file that stores the key has merged several sources, so its attributes need not describe every episode.
    is_stored = TASK_KEY in catalog.spec and catalog.spec[TASK_KEY].per_episode
    merged_files = set(catalog.file_index[tasks != ""].tolist()) if is_stored else set()
    read_file_task = functools.cache(functools.partial(_read_file_task, catalog))

    def read_attribute_task(episode: int) -> str:
        with contextlib.suppress(DataError):  # Damaged attributes are reported when they are requested.
            file_index, task = int(catalog.file_index[episode]), _find_task(catalog.read_attrs(episode))
            return task or ("" if file_index in merged_files else read_file_task(file_index))
        return ""

    pending = np.flatnonzero((tasks == "") & (catalog.steps > 0))
    # Reading attributes is slower than the rest of a scan, so a sample decides whether the data has tasks.
    sample = np.unique(pending[[0, len(pending) // 2, -1]]).tolist() if len(pending) else []
    if (tasks != "").any() or any(map(read_attribute_task, sample)):
        entry_indices = np.repeat(np.arange(len(entry_sizes)), entry_sizes)
        for indices in group_indices_by_label(entry_indices[pending]):
            tasks[pending[indices]] = read_attribute_task(int(pending[indices[0]]))


def _is_text(column: Column) -> bool:
    return all(row_spec.dtype.kind in "OS" for row_spec in column.row_specs)


def _read_first_texts(column: Column, episodes: np.ndarray) -> np.ndarray:
    """Return the text in the first row of `column` for each of `episodes`, or `""` where there is none."""
    texts = np.full(len(episodes), "", object)
    for index, row_spec in enumerate(column.row_specs):
        is_selected = column.row_spec_index[episodes] == index
        if row_spec.dtype.kind in "OS" and len(selected := episodes[is_selected]):
            rows = column.read_packed(RowRanges(selected, np.zeros_like(selected), np.ones_like(selected), selected))
            texts[is_selected] = np.array(list(map(_decode_text, rows)), object)
    return texts


def _read_file_task(catalog: Catalog, file_index: int) -> str:
    """Return the task in the dataset attributes of a file or, if they belong to a subgroup, in its root group."""
    if (attrs := catalog.file_attrs.get(file_index)) is None:
        return ""
    return _find_task(attrs.read()) or (_find_task(read_attrs(attrs.file, "")) if attrs.file and attrs.path else "")


def _find_task(attrs: Mapping[str, Any]) -> str:
    task = next(filter(None, (_decode_text(attrs[name]) for name in TASK_NAMES if name in attrs)), "")
    if not task and "problem_info" in attrs:  # LIBERO stores a JSON object.
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            return _decode_text(json.loads(_decode_text(attrs["problem_info"]))["language_instruction"])
    return task


def _decode_text(value: Any) -> str:
    """Return the first element of `value` if that is text, and otherwise `""`."""
    first = next(iter(np.asarray(value, object).flat), None)
    return first.decode(errors="replace") if isinstance(first, bytes) else first if isinstance(first, str) else ""
