"""Builds a catalog from a `Listing`, with the validation that every layout needs."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfh5rl.catalog import unserved
from tfh5rl.catalog.attrs import FileAttrs, StoredAttrs
from tfh5rl.catalog.builder import Listing
from tfh5rl.catalog.frames import add_video_columns, may_store_frames, probe_frames
from tfh5rl.catalog.table import Catalog
from tfh5rl.catalog.tasks import add_task_key
from tfh5rl.columns.base import ABSENT, Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.joined import JoinedColumn
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.column import ARRAY, EPISODE, FORMAT, ROWS, START, Hdf5Column
from tfh5rl.hdf5.formats import StorageFormat
from tfh5rl.hdf5.limits import check_size
from tfh5rl.io.files import File
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.intervals import group_indices_by_label
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key


def build_catalog(builder: Listing, layout: str) -> Catalog:
    """Return the catalog of `builder`. An episode whose error `builder.report` skips stays in it, with 0 steps."""
    return _Validator(builder, layout).catalog


class _Validator:
    def __init__(self, builder: Listing, layout: str):
        self._builder, entries = builder, builder.entries
        self._entry_sizes = [entry.episode_count for entry in entries]
        self._file_indices = {file: index for index, file in enumerate(builder.files)}
        self._flag_keys = self._expand([e.terminated if isinstance(e.terminated, str) else "" for e in entries], str)
        self._steps = np.maximum(self._expand([entry.steps for entry in entries], np.int64), 0)
        self._steps[list(builder.dropped)] = 0
        self.catalog = catalog = Catalog(
            layout,
            EnvSpec(),
            columns={},
            steps=self._steps,
            terminated=self._expand([not isinstance(e.terminated, str) and e.terminated for e in entries], bool),
            names=self._expand([entry.name for entry in entries], str),
            file_index=self._expand([entry.file_index for entry in entries], np.int64),
            files=builder.files,
            splits={name: np.array(episodes, np.int64) for name, episodes in builder.splits.items()},
            shuffled=builder.shuffled,
            file_layouts=builder.file_layouts,
            file_attrs=dict.fromkeys(builder.file_layouts, FileAttrs()) | builder.file_attrs,
        )
        add_video_columns(builder, self._steps)
        keys = sorted(builder.segments | builder.added_columns, key=natural_sort_key)
        self._actions = filter_by_prefix(builder.roles["actions"], keys)
        self._rewards = [name for name in builder.roles["reward"] if name in keys][:1]
        files_by_roles = collections.defaultdict(list)
        for index in builder.file_layouts:
            files_by_roles[frozenset(builder.file_roles[index])].append(index)
        self._required_keys = [(set(builder.select_required_keys(keys, f[0])), f) for f in files_by_roles.values()]
        self._listed: list[tuple[list[Array], np.ndarray]] = []  # The datasets and valid segments of each key.
        self._rejected: dict[Array, str] = {}
        catalog.columns = {key: column for key in keys if (column := self._build_column(key)).lengths.any()}
        for key in set(self._flag_keys.tolist()) & set(catalog.columns):
            self._read_terminated(key)
        served = self._find_served_arrays()
        catalog.unserved, attribute_keys = unserved.classify_datasets(builder, self._steps, served, self._rejected)
        catalog.unserved += unserved.merge_duplicates(builder.unserved)
        builder.inventories.clear()
        catalog.spec, catalog.read_attrs = self._build_spec(), self._build_attrs(attribute_keys)
        add_task_key(catalog, self._entry_sizes)
        if builder.goals:
            catalog.goals = np.unique(np.concatenate(builder.goals).astype(np.int64), axis=0)

    def _expand(self, values: list[Any], dtype: Any) -> np.ndarray:
        """Return an array with an element per episode, from `values` with a scalar or an array per entry."""
        if not any(isinstance(value, np.ndarray) for value in values):
            return np.repeat(np.array(values, dtype), self._entry_sizes)
        pairs = zip(values, self._entry_sizes, strict=True)
        return np.concatenate([np.broadcast_to(np.asarray(value, dtype), size) for value, size in pairs])

    def _register_file(self, file: File) -> int:
        """Return the index of `file` in the catalog. An externally linked file is appended on first use."""
        if file not in self._file_indices:
            self._file_indices[file] = len(self._builder.files)
            self._builder.files.append(file)
        return self._file_indices[file]

    def _reject_episodes(self, problem: str, episodes: Any, key: str) -> None:
        for episode in np.unique(episodes).tolist():
            if self._steps[episode]:
                self._builder.report(self.catalog.make_error(problem, episode, key))
                self._steps[episode] = 0

    def _select_requiring(self, key: str, episodes: np.ndarray) -> np.ndarray:
        """Return the `episodes` in which `key` is the terminal flag, or has a role in their own file."""
        if not len(episodes):
            return episodes
        files = [index for keys, indices in self._required_keys if key in keys for index in indices]
        return episodes[np.isin(self.catalog.file_index[episodes], files) | (self._flag_keys[episodes] == key)]

    def _find_served_arrays(self) -> set[Array]:
        served: set[Array] = set()
        for arrays, segments in self._listed:
            counts = np.bincount(segments[self._steps[segments[:, EPISODE]] > 0, ARRAY], minlength=len(arrays))
            served.update(itertools.compress(arrays, counts.tolist()))
        return served

    def _build_column(self, key: str) -> Column:
        hdf5_column = self._build_hdf5_column(key)
        if key not in self._builder.added_columns:
            return hdf5_column
        columns: list[Column] = [hdf5_column]
        column_indices, source_episodes = np.zeros_like(self._steps), np.arange(len(self._steps))
        row_counts = hdf5_column.lengths.copy()
        for first_episode, column in self._builder.added_columns[key]:
            episodes = first_episode + np.flatnonzero(column.row_spec_index != ABSENT)
            if row_counts[episodes].any():
                raise ValueError(f"The layout adds rows of {key!r} twice for one episode. Add them once.")
            row_counts[episodes] = column.lengths[episodes - first_episode]
            is_valid = self._match_step_counts(key, row_counts[episodes], self._steps[episodes])
            self._reject_row_counts(key, episodes[~is_valid], row_counts)
            episodes = episodes[self._steps[episodes] > 0]
            column_indices[episodes], source_episodes[episodes] = len(columns), episodes - first_episode
            columns.append(column)
        if len(columns) == 2 and column_indices.all():  # One column has every episode.
            return columns[1]
        return JoinedColumn(columns, column_indices, source_episodes)

    def _build_hdf5_column(self, key: str) -> Hdf5Column:
        builder, (listed, segments) = self._builder, self._collect_segments(key)
        arrays = listed.copy()  # The checks replace elements, while `unserved` knows the original objects.
        self._check_sizes(key, arrays, segments)
        segments = self._check_lengths(key, arrays, listed, segments[self._steps[segments[:, EPISODE]] > 0])
        self._detect_frames(key, arrays, segments)
        formats: dict[StorageFormat, int] = {}
        by_id = {i: formats.setdefault(format, len(formats)) for i, format in _get_formats_by_id(arrays).items()}
        rows = [(self._register_file(a.file), by_id[id(a.format)], a.stored_row_count or 0, a.address) for a in arrays]
        table = np.array(rows, np.int64).reshape(-1, 4)
        segments = self._check_shapes(key, listed, formats, table[segments[:, ARRAY], FORMAT], segments)
        self._listed.append((listed, segments))
        paths = np.array([array.path.encode() for array in arrays], bytes)
        names, casts = self.catalog.names, builder.casts.get(key, {})
        return Hdf5Column(key, names, builder.files, [*formats], paths, table, segments, casts, builder.row_verifiers)

    def _collect_segments(self, key: str) -> tuple[list[Array], np.ndarray]:
        """Return the distinct datasets of `key`, and its segments in row order."""
        indices: dict[Array, int] = {}
        listed = self._builder.segments.pop(key, [])
        rows = [(e, indices.setdefault(a, len(indices)), start, stop - start) for e, a, start, stop in listed]
        if any(isinstance(row[EPISODE], np.ndarray) for row in rows):
            segments = np.concatenate([np.column_stack(np.broadcast_arrays(*row)) for row in rows]).astype(np.int64)
        else:
            segments = np.array(rows, np.int64).reshape(-1, 4)
        segments = segments[segments[:, ROWS] >= 0]
        return list(indices), segments[np.argsort(segments[:, EPISODE], kind="stable")]

    def _check_sizes(self, key: str, arrays: list[Array], segments: np.ndarray) -> None:
        """Check the datasets of a file together, since hard links let a small file declare one size many times."""
        groups: dict[tuple[int, File], list[int]] = collections.defaultdict(list)
        for index, array in enumerate(arrays):
            groups[id(array.format), array.file].append(index)

        def check_group(indices: list[int], should_reject: bool) -> bool:
            first = arrays[indices[0]]
            try:
                check_size(first.format, sum(arrays[index].row_count for index in indices), first.file)
            except DataError as error:
                if should_reject:
                    self._reject_episodes(error.problem, segments[np.isin(segments[:, ARRAY], indices), EPISODE], key)
                    for index in indices:
                        array = arrays[index]
                        arrays[index] = Array(array.file, array.path, array.format, 0, array.address)
                return False
            return True

        for indices in groups.values():
            if not check_group(indices, False) and (remaining := [i for i in indices if check_group([i], True)]):
                check_group(remaining, True)

    def _match_step_counts(self, key: str, row_counts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        may_have_final_row = key not in (*self._actions, *self._rewards)
        return np.asarray((row_counts == steps) | (may_have_final_row & (row_counts == steps + 1)))

    def _reject_row_counts(self, key: str, episodes: np.ndarray, row_counts: np.ndarray) -> None:
        for episode in episodes.tolist():
            problem = f"The key has {row_counts[episode]} rows, which do not fit the episode's {self._steps[episode]}"
            self._reject_episodes(f"{problem} steps. {SKIP_HINT}", episode, key)

    def _check_lengths(self, key: str, arrays: list[Array], listed: list[Array], segments: np.ndarray) -> np.ndarray:
        """Return the segments that match their episode's step count. A mismatch is an error if `key` has a role."""
        episode, start = segments[:, EPISODE], segments[:, START]
        available = np.array([array.row_count for array in arrays], np.int64)[segments[:, ARRAY]]
        present = np.clip(np.minimum(start + segments[:, ROWS], available) - np.maximum(start, 0), 0, None)
        row_counts = np.bincount(episode, present, len(self._steps)).astype(np.int64)
        is_valid = self._match_step_counts(key, row_counts, self._steps)
        is_valid[episode[present != segments[:, ROWS]]] = False
        invalid = segments[~is_valid[episode]]
        self._reject_row_counts(key, self._select_requiring(key, np.unique(invalid[:, EPISODE])), row_counts)
        self._rejected |= {listed[index]: unserved.LENGTH_MISMATCH for index in set(invalid[:, ARRAY].tolist())}
        return segments[is_valid[episode] & (present > 0)]

    def _detect_frames(self, key: str, arrays: list[Array], segments: np.ndarray) -> None:
        """Decode `arrays` as images if any has JPEG or PNG rows. Those with damaged headers get the usual row spec."""
        if not any(map(may_store_frames, _get_formats_by_id(arrays).values())):
            return
        row_specs: dict[int, RowSpec | None] = {}
        damaged_episodes: list[int] = []
        for indices in group_indices_by_label(segments[:, ARRAY]):
            _, index, start, row_count = segments[indices[0]].tolist()
            if may_store_frames(arrays[index].format):
                try:
                    row_specs[index], is_damaged = probe_frames(arrays[index], start, start + row_count - 1)
                    damaged_episodes += segments[indices, EPISODE].tolist() if is_damaged else []
                except DataError as error:
                    self._reject_episodes(error.problem, segments[indices, EPISODE], key)
        if most_common := collections.Counter(filter(None, row_specs.values())).most_common(1):
            for index, row_spec in row_specs.items():
                arrays[index] = arrays[index].with_format(decoded=row_spec or most_common[0][0], is_encoded=True)
        else:
            episodes = self._select_requiring(key, np.array(damaged_episodes, np.int64))
            self._reject_episodes(f"The key's frames cannot be decoded. {SKIP_HINT}", episodes, key)

    def _check_shapes(
        self, key: str, listed: list[Array], formats: Iterable[StorageFormat], indices: np.ndarray, segments: np.ndarray
    ) -> np.ndarray:
        """Return the segments of episodes with one shape and a supported dtype. `indices` has each one's format."""
        episode = segments[:, EPISODE]
        shapes = [RowSpec(f.decoded.shape, np.dtype(bool)) if unserved.is_servable(f) else None for f in formats]
        shape_indices = deduplicate_row_specs(shapes, indices)[1]
        unsupported = episode[shape_indices == ABSENT]
        ragged = episode[1:][(np.diff(episode) == 0) & (np.diff(shape_indices) != 0)]
        problems = "are neither numbers, text nor JPEG or PNG frames", "change shape within the episode"
        for problem, episodes in zip(problems, (unsupported, ragged), strict=True):
            self._reject_episodes(f"The key's rows {problem}. {SKIP_HINT}", self._select_requiring(key, episodes), key)
        self._rejected |= {listed[index]: unserved.SHAPE_CHANGES for index in segments[np.isin(episode, ragged), ARRAY]}
        return segments[~np.isin(episode, np.concatenate([unsupported, ragged]))]

    def _read_terminated(self, key: str) -> None:
        """Set `terminated` from the last step of `key`, for the episodes whose terminal flag it is."""
        column = self.catalog.columns[key]
        selected = np.flatnonzero((self._flag_keys == key) & (self._steps > 0) & (column.row_spec_index != ABSENT))
        pending = [selected[indices] for indices in group_indices_by_label(column.row_spec_index[selected])]
        while pending:
            episodes = pending.pop()
            ranges = RowRanges(episodes, self._steps[episodes] - 1, np.ones_like(episodes), episodes)
            try:
                self.catalog.terminated[episodes] = column.read_packed(ranges).reshape(len(episodes), -1).any(axis=1)
            except DataError as error:
                if len(episodes) > 1 and self._builder.skip:
                    pending += np.array_split(episodes, 2)
                else:
                    self._builder.report(error)
                    self._steps[episodes] = 0

    def _build_spec(self) -> EnvSpec:
        fields = {key: self._builder.fields.get(key, Field()) for key in self.catalog.columns}
        names = filter_by_prefix(self._builder.roles["observations"], fields), self._actions, self._rewards
        observations, actions, rewards = ({key: fields[key] for key in keys if key in fields} for keys in names)
        with_roles = observations | actions | rewards
        return EnvSpec(observations, actions, rewards, extras={k: f for k, f in fields.items() if k not in with_roles})

    def _build_attrs(self, attribute_keys: dict[int, list[str]]) -> StoredAttrs:
        entries, sizes = self._builder.entries, [*self._entry_sizes, 1]
        dataset_group, dataset_json = self._builder.dataset_attrs or (None, None)
        groups = [*(entry.group for entry in entries), dataset_group]
        last_episodes = (np.cumsum(self._entry_sizes) - 1).tolist()
        attrs_json = {index: e.attrs_json for index, e in zip(last_episodes, entries, strict=True) if e.attrs_json}
        distinct_keys: dict[tuple[str, ...], int] = {(): 0}
        keys_index = np.zeros(sum(sizes), np.int32)
        for episode, keys in attribute_keys.items():
            keys_index[episode] = distinct_keys.setdefault(tuple(keys), len(distinct_keys))
        return StoredAttrs(
            self._builder.files,
            np.repeat([-1 if group is None else self._register_file(group.file) for group in groups], sizes),
            np.repeat([b"" if group is None else group.path.encode() for group in groups], sizes),
            attrs_json | ({-1: dataset_json} if dataset_json else {}),
            [list(keys) for keys in distinct_keys],
            keys_index,
        )


def _get_formats_by_id(arrays: list[Array]) -> dict[int, StorageFormat]:
    """Return the formats of `arrays` by `id`: most arrays share one object, and hashing a format is slow."""
    return {id(array.format): array.format for array in arrays}
