"""Reading a view for an exporter: each key in one row spec, and episodes prefetched in bounded batches."""

import contextlib
import functools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tfh5rl import layouts
from tfh5rl.catalog.tasks import TASK_KEY
from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.columns.row_spec import RowSpec, find_common_dtype
from tfh5rl.curation.common import get_attrs_with_success
from tfh5rl.errors import DataError
from tfh5rl.export.frames import read_first_frame, read_frames
from tfh5rl.export.memoized_transforms import memoize_transforms
from tfh5rl.hdf5 import handles
from tfh5rl.hdf5.arrays import read_attrs
from tfh5rl.io.files import File
from tfh5rl.native.bulk_writer import Blocks, EpisodeToWrite
from tfh5rl.native.format import encode_json
from tfh5rl.rollouts.views import Episode, Rollouts
from tfh5rl.utils.intervals import compute_offsets, group_indices_by_label
from tfh5rl.utils.threads import Lock

_BATCH_BYTES = 8 << 20

type ColumnBlocks = dict[str, Blocks]


def find_common_row_spec(data: Rollouts, key: str) -> RowSpec | None:
    """Return a row spec that holds the rows of `key` in every episode of `data` that has it, or `None`."""
    row_specs = data._get_column(key).list_row_specs(data._episode_indices)
    shapes, dtype = {row_spec.shape for row_spec in row_specs}, find_common_dtype(row_specs)
    return None if len(shapes) > 1 or dtype is None else RowSpec(shapes.pop(), dtype)


def has_task_key(data: Rollouts) -> bool:
    """Return whether `data` has the per-episode text key `task`."""
    return TASK_KEY in data.spec and data.spec[TASK_KEY].per_episode and data.spec[TASK_KEY].kind == "text"


def make_json_safe(attrs: dict[str, Any]) -> dict[str, Any]:
    """Return `attrs`, with each value that JSON cannot hold, such as an HDF5 reference, converted to text."""
    try:
        encode_json(attrs)
    except TypeError:
        if len(attrs) == 1:
            return {name: str(value) for name, value in attrs.items()}
        return {name: make_json_safe({name: value})[name] for name, value in attrs.items()}
    return attrs


class EpisodeReader:
    """Reads the keys in `row_specs` from the view `data`.

    If `row_specs` omits the key `task`, each episode's task becomes an attribute.

    Attributes:
        row_specs: The row spec that each key is converted to.
        codecs: The codec of each key that is read as encoded frames, or "video" for one whose pixels are streamed.
        sizes: The size of each episode's rows in bytes, estimated for encoded frames, plus 1 so that none is 0.
    """

    def __init__(self, data: Rollouts, row_specs: dict[str, RowSpec], codecs: dict[str, str]):
        self._data, self.row_specs, self.codecs = data, row_specs, codecs
        self.sizes = np.ones(len(data), np.int64)
        for key, row_spec in row_specs.items():
            row_bytes = row_spec.nbytes
            if codecs.get(key, "video") != "video":
                row_bytes = len(read_first_frame(data._get_column(key), data._episode_indices, codecs[key]))
            self.sizes += self.count_rows(key) * row_bytes
        self._batch_bytes = _BATCH_BYTES
        if any(data._get_column(key).decode_granularity > data.lengths.max() for key in row_specs):
            # A chunk that several batches share is decoded for each, and in a shuffled order they share most.
            preferred_bytes = np.inf if (np.diff(data._episode_indices) < 0).any() else 4 * _BATCH_BYTES
            self._batch_bytes = int(max(_BATCH_BYTES, min(preferred_bytes, data._session.cache.budget // 8)))
        self._columns = {key: data._get_column(key) for key in row_specs}
        memoized = memoize_transforms(self._columns)
        self._transformed = {key: column for key, column in self._columns.items() if memoized[key] is not column}
        self._saves_task_attr = has_task_key(data) and TASK_KEY not in row_specs
        self._transform_lock = Lock()  # Videos are encoded on several threads.
        self._is_merged = len(data._catalog.files) > 1
        self.get_file_attrs = functools.cache(self._read_file_attrs)

    @functools.cached_property
    def dataset_attrs(self) -> dict[str, Any]:
        """The attributes of the dataset as a whole."""
        return make_json_safe(self._data.attrs)

    @property
    def has_transforms(self) -> bool:
        """Whether a `transform` function computes any key."""
        return bool(self._transformed)

    def count_rows(self, key: str) -> np.ndarray:
        """Return the row count of `key` in each episode."""
        column, episodes = self._data._get_column(key), self._data._episode_indices
        return np.where(column.row_spec_index[episodes] == ABSENT, 0, column.lengths[episodes])

    def iter_episodes(self, part: range, bar: Any) -> Iterator[EpisodeToWrite]:
        """Yield the episodes at the indices `part`, prefetching the next batch, and report their bytes to `bar`."""
        offsets = compute_offsets(self.sizes[part.start : part.stop])[:-1]
        batches = [part.start + indices for indices in group_indices_by_label(offsets // self._batch_bytes)]
        executor = ThreadPoolExecutor(1, "tfh5rl-read")
        try:
            future = executor.submit(self._read_batch, batches[0])
            for next_index, batch in enumerate(batches, 1):
                episodes = future.result()
                if next_index < len(batches):
                    future = executor.submit(self._read_batch, batches[next_index])
                yield from episodes
                if bar is not None:
                    bar.update(int(self.sizes[batch].sum()))
        finally:
            executor.shutdown(wait=False)  # After an error, the garbage collector may be the caller.

    def iter_all_attrs(self) -> Iterator[dict[str, Any]]:
        """Yield the dataset's attributes, then those that each episode would be saved with, also outside the view."""
        catalog = self._data._catalog
        yield self._data.attrs
        for index, file_index in enumerate(catalog.file_index.tolist()):
            yield self.get_file_attrs(file_index) | catalog.read_attrs(index)

    def _make_episode(self, index: int, columns: ColumnBlocks) -> EpisodeToWrite:
        episode, catalog = Episode(self._data, index), self._data._catalog
        attrs = make_json_safe(self.get_file_attrs(catalog.file_index[index]) | get_attrs_with_success(episode))
        if self._saves_task_attr and (task := episode.task):
            attrs = attrs | {TASK_KEY if isinstance(attrs.get(TASK_KEY, ""), str) else "instruction": task}
        goals = episode.goals if len(catalog.goals) else ()
        return EpisodeToWrite(columns, episode.terminated, goals, episode.name, attrs)

    def _read_batch(self, indices: np.ndarray) -> list[EpisodeToWrite]:
        episodes, batch = self._data._episode_indices[indices], list[ColumnBlocks]({} for _ in indices)
        for key, column in (self._columns | memoize_transforms(self._transformed)).items():
            row_spec = self.row_specs[key]
            row_spec_index, lengths = column.row_spec_index[episodes], column.lengths[episodes]
            is_long = (lengths * row_spec.nbytes > self._batch_bytes) | (key in self.codecs)
            for index in np.flatnonzero(is_long & (row_spec_index != ABSENT)).tolist():
                batch[index][key] = self._iter_blocks(key, column, episodes[index : index + 1])
            short = np.flatnonzero(~is_long & (row_spec_index != ABSENT))
            for group in (short[selected] for selected in group_indices_by_label(row_spec_index[short])):
                ranges = RowRanges(episodes[group], 0 * group, lengths[group], group).pack()
                rows = column.read_packed(ranges).astype(row_spec.dtype, copy=False)
                offsets = compute_offsets(ranges.row_count).tolist()
                for index, start, stop in zip(group.tolist(), offsets, offsets[1:], strict=False):
                    batch[index][key] = rows[start:stop]
        return list(map(self._make_episode, episodes.tolist(), batch, strict=True))

    def _iter_blocks(self, key: str, column: Column, episode: np.ndarray) -> Iterator[np.ndarray]:
        codec = self.codecs.get(key, "video")
        for ranges in FlatRowIndex(column, episode).iter_blocks(_BATCH_BYTES * (8 if codec == "keep" else 1)):
            with self._transform_lock if key in self._transformed else contextlib.nullcontext():
                if codec == "video":
                    rows = column.read_packed(ranges).astype(self.row_specs[key].dtype, copy=False)
                else:
                    rows = read_frames(column, ranges, codec)
            yield rows

    def _read_file_attrs(self, file_index: int) -> dict[str, Any]:
        """Return the attributes of a merged file that differ from the dataset's. They are saved with its episodes."""
        if file_index < 0 or not self._is_merged:
            return {}
        attrs = make_json_safe(_read_dataset_attrs(self._data._catalog.files[file_index]))
        shared = {name: encode_json(value) for name, value in self.dataset_attrs.items() if name in attrs}
        return {name: value for name, value in attrs.items() if encode_json(value) != shared.get(name)}


def _read_dataset_attrs(file: File) -> dict[str, Any]:
    """Read the dataset attributes of `file` through its layout, since a catalog keeps only its first file's."""
    builder = layouts.Listing(skip=True)
    root = layouts.Group.open_root(file)
    with contextlib.suppress(DataError):  # The file was opened with a user-defined layout.
        builder.read(root, layouts.detect_layout(root))
    group, added_json = builder.dataset_attrs or (root, None)
    attrs = (read_attrs(group.file, group.path) if group is not None else {}) | json.loads(added_json or "{}")
    handles.release_handle(file)
    return dict(attrs)
