"""`Rollouts` and `Episode`: views of a catalog's episodes."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, overload

import numpy as np

from tfh5rl.catalog.table import Catalog, UnservedDataset
from tfh5rl.catalog.tasks import read_task
from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.origin import OriginColumn
from tfh5rl.errors import DataError, format_names, format_suggestion
from tfh5rl.layouts.inference.success import read_success
from tfh5rl.rollouts import fields, summary
from tfh5rl.rollouts.computed import ComputedColumn, compute_per_episode_column
from tfh5rl.rollouts.session import Session
from tfh5rl.rollouts.transformed import RowFunction, transform_catalog
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.arguments import require_in_range
from tfh5rl.utils.names import expand_groups


class Rollouts:
    """A sequence of episodes, from `tfh5rl.open` or `tfh5rl.from_episodes`.

    An integer index returns an `Episode`. A slice, a list of indices or a boolean mask returns a view. Views copy no
    step data, and share their files and their memory budget.
    """

    def __init__(self, catalog: Catalog, episode_indices: np.ndarray, session: Session):
        self._catalog, self._episode_indices, self._session = catalog, episode_indices, session

    @classmethod
    def _from_catalog(cls, catalog: Catalog, session: Session) -> Rollouts:
        """Return the non-empty episodes of a new `catalog`, numbered from 0 in `origin/episode`."""
        catalog.columns["origin/episode"] = OriginColumn(catalog.steps, np.cumsum(catalog.steps > 0) - 1)
        return cls(catalog, np.flatnonzero(catalog.steps), session)

    @property
    def lengths(self) -> np.ndarray:
        """The step count of each episode."""
        return self._catalog.steps[self._episode_indices]

    @property
    def terminated(self) -> np.ndarray:
        """Whether each episode ended in a terminal state."""
        return self._catalog.terminated[self._episode_indices]

    @property
    def layout(self) -> str:
        """The name of the layout."""
        return self._catalog.layout

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The keys, with their roles, shapes, dtypes and limits."""
        return fields.infer_env_spec(self._catalog, self._episode_indices)

    @property
    def attrs(self) -> dict[str, Any]:
        """The file-level attributes. If the view spans several files, these are the attributes of the first."""
        file_index = self._catalog.file_index[self._episode_indices.min()] if len(self) else -1
        file_attrs = self._catalog.file_attrs.get(int(file_index))
        return file_attrs.read() if file_attrs else self._catalog.read_attrs(None)

    @property
    def splits(self) -> list[str]:
        """The split names that `subset` accepts."""
        return list(self._catalog.splits)

    @property
    def skipped(self) -> list[DataError]:
        """The errors of the files and episodes that `on_error="skip"` has skipped."""
        return list(self._session.skipped)

    @property
    def unserved(self) -> list[UnservedDataset]:
        """The datasets in the opened files that are neither keys nor attributes, each with the reason."""
        return list(self._catalog.unserved)

    def __len__(self) -> int:
        return len(self._episode_indices)

    def __iter__(self) -> Iterator[Episode]:
        return (Episode(self, index) for index in self._episode_indices.tolist())

    @overload
    def __getitem__(self, index: int | np.integer) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Rollouts: ...
    def __getitem__(self, index: Any) -> Episode | Rollouts:
        if isinstance(index, str):
            raise TypeError(f"Rollouts are indexed by episode. For a key, write data[0][{index!r}].")
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return Episode(self, int(self._episode_indices[operator.index(index)]))
        selected = self._episode_indices[index if isinstance(index, slice) else np.asarray(index) if len(index) else []]
        return Rollouts(self._catalog, selected.ravel(), self._session)

    def __repr__(self) -> str:
        return f"<Rollouts: {len(self):,} episodes, {self.lengths.sum():,} steps, layout {self.layout!r}>"

    def _repr_html_(self) -> str:
        return summary.render_rollouts_html(self._catalog, self._episode_indices, self.skipped)

    def __enter__(self) -> Rollouts:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def filter(self, keep: Callable[[Episode], Any]) -> Rollouts:
        """Return a view of the episodes for which `keep(episode)` is true."""
        return self[np.array([bool(keep(episode)) for episode in self], bool)]

    def split(self, fraction: float, seed: int | None = 0) -> tuple[Rollouts, Rollouts]:
        """Return two disjoint views. The first has `fraction` of the episodes, chosen at random with `seed`.

        Both keep the order of their episodes. Unless `fraction` is 0 or 1, both get at least one episode. Each part
        of a mixture is split by itself.
        """
        require_in_range("fraction", fraction)
        origins, origin_column = self._episode_indices, self._catalog.columns["origin/episode"]
        if isinstance(origin_column, OriginColumn) and len(self):  # A mixture may have one episode at two indices.
            zeros = np.zeros_like(origins)
            origins = origin_column.read_packed(RowRanges(origins, zeros, zeros + 1, zeros))
        distinct = np.unique(origins)
        count = round(fraction * len(distinct))
        if 0 < fraction < 1:
            if len(distinct) < 2:
                raise DataError(f"A split needs at least two episodes, got {len(distinct)}. Open more episodes.")
            count = min(max(count, 1), len(distinct) - 1)
        order, groups = np.random.default_rng(seed).permutation(distinct), self._catalog.group_index
        is_first = np.isin(origins, order[:count])
        if groups is not None and 0 < fraction < 1:
            groups = groups[self._episode_indices]
            parts = (order[np.isin(order, origins[groups == group])] for group in np.unique(groups))
            # The smallest part is split last, so that it decides for episodes that are in several parts.
            for part in sorted((part for part in parts if len(part) > 1), key=len, reverse=True):
                count = min(max(round(fraction * len(part)), 1), len(part) - 1)
                is_first = (is_first & ~np.isin(origins, part)) | np.isin(origins, part[:count])
        return self[is_first], self[~is_first]

    def subset(self, name: str) -> Rollouts:
        """Return a view of the split that the files store under `name`."""
        if name not in self._catalog.splits:
            hint = format_suggestion(name, self.splits) if self.splits else "The data has none: use data.split(0.9)."
            raise self._make_error(f"There is no split {name!r}. {hint}")
        return self[np.isin(self._episode_indices, self._catalog.splits[name])]

    def assign(self, key: str, compute: Callable[[Episode], Any], per: Literal["step", "episode"] = "step") -> Rollouts:
        """Return a view in which `key`, new or replaced, has the rows that `compute(episode)` returns.

        `compute` is called whenever rows are needed, so it must be deterministic. With `per="episode"` it returns
        one value for the whole episode, and is called once for each episode, by this method.
        """
        if per not in ("step", "episode"):
            raise ValueError(f"per must be 'step' or 'episode', got {per!r}.")
        if not len(self):
            raise DataError(f"There are no episodes to compute {key!r} from. Check what was filtered out.", key=key)
        make_column = compute_per_episode_column if per == "episode" else ComputedColumn
        column = make_column(self._catalog, self._episode_indices, key, lambda index: compute(Episode(self, index)))
        spec = self._catalog.spec.with_fields({key: Field(per_episode=per == "episode")})
        catalog = dataclasses.replace(self._catalog, columns=self._catalog.columns | {key: column}, spec=spec)
        return Rollouts(catalog, self._episode_indices, self._session)

    def transform(self, function: RowFunction, keys: str | Sequence[str]) -> Rollouts:
        """Return a view with the keys that `function` returns for a dict of rows of `keys`.

        `function` runs on any block of rows as it is read, so it must be deterministic, thread-safe and row-wise.
        A random function is safe only for `save`, which calls it once per row.
        """
        names = list(expand_groups([keys] if isinstance(keys, str) else keys, self._catalog.columns))
        episodes = self._episode_indices[self._check_consistent_keys(names)]
        return Rollouts(transform_catalog(self._catalog, episodes, names, function), episodes, self._session)

    def close(self) -> None:
        """Close the files and free the cached rows, for these rollouts and all their views."""
        self._catalog.close()
        self._session.cache.clear()

    def _get_column(self, key: str) -> Column:
        """Return the column of `key`, or raise a `DataError` that suggests similar keys."""
        if key not in self._catalog.columns:
            raise self._make_error(f"There is no key {key!r}. {format_suggestion(key, self._catalog.columns)}", key)
        return self._catalog.columns[key]

    def _check_consistent_keys(self, keys: Iterable[str]) -> np.ndarray:
        """Return a mask of the episodes that have each of `keys` with its most frequent row spec.

        Any other episode raises a `DataError`, or is recorded in `skipped` with `on_error="skip"`.
        """
        if not len(self):
            raise self._make_error("There are no episodes in this view. Check what was filtered out.")
        indices, is_valid = self._episode_indices, np.ones(len(self), bool)
        for key in keys:
            column = self._get_column(key)
            expected = fields.find_most_common_row_spec(column, indices[is_valid])
            differs = is_valid & ((column.row_spec_index[indices] != expected) | (expected == ABSENT))
            is_valid &= ~differs
            valid_indices = indices[is_valid]
            errors = (self._make_mismatch_error(key, episode, valid_indices) for episode in indices[differs].tolist())
            if differs.any() and not (self._session.skip and is_valid.any()):
                raise next(errors)
            self._session.record_skipped(errors)
        return is_valid

    def _make_mismatch_error(self, key: str, episode: int, valid_indices: np.ndarray) -> DataError:
        """Return an error that compares `key` in `episode` with `key` in the first of `valid_indices`, if any."""
        catalog, column = self._catalog, self._catalog.columns[key]
        spec_index = column.row_spec_index[episode]
        actual = "missing or has no row per step" if spec_index == ABSENT else column.row_specs[spec_index]
        problem = f"Key {key!r} is {actual}"
        for reference in valid_indices[:1].tolist():
            location = f"episode '{catalog.names[reference]}' of {catalog.get_file_name(reference) or 'the data'}"
            problem += f", but in {location} it is {column.row_specs[column.row_spec_index[reference]]}"
        hint = "Request other keys, convert it with a Field, or skip the episode with on_error='skip'."
        return catalog.make_error(f"{problem}. {hint}", episode, key)

    def _make_error(self, problem: str, key: str | None = None) -> DataError:
        """Return an error that names the file of the first episode."""
        return DataError(problem, self._catalog.get_file_name(self._episode_indices[0] if len(self) else 0), key=key)


class Episode:
    """One episode. `episode[key]` reads a key's rows into a new array, and `len(episode)` is its step count.

    Row t holds an observation, the action taken from it and the resulting reward. Observations have one more row if
    the final observation is stored. A per-episode key gives its one value.
    """

    def __init__(self, data: Rollouts, index: int):
        self._session, self._catalog, self._index = data._session, data._catalog, index

    @property
    def name(self) -> str:
        """The episode's name in its file, or its index there if it has no name."""
        return str(self._catalog.names[self._index])

    @property
    def file(self) -> str | None:
        """The name of the episode's file."""
        return self._catalog.get_file_name(self._index)

    @property
    def terminated(self) -> bool:
        """Whether the episode ended in a terminal state. False if it was truncated, or the file has no such flag."""
        return bool(self._catalog.terminated[self._index])

    @property
    def success(self) -> bool:
        """The success flag, as the layout stores it. Raises `DataError` if the episode has none."""
        try:
            return read_success(self._catalog.get_layout_name(self._index), self.attrs, self)
        except DataError as error:
            raise error.with_location(self.file, self.name) from error.__cause__

    @property
    def task(self) -> str | None:
        """The text that describes the episode's task, or `None` if there is none."""
        return read_task(self._catalog, self._index)

    @property
    def goals(self) -> np.ndarray:
        """The steps at which the task was completed although the episode continued."""
        start, stop = np.searchsorted(self._catalog.goals[:, 0], [self._index, self._index + 1])
        return self._catalog.goals[start:stop, 1].copy()

    @property
    def attrs(self) -> dict[str, Any]:
        """The episode's attributes."""
        return self._catalog.read_attrs(self._index)

    def keys(self) -> list[str]:
        """Return the keys that the episode has."""
        return [key for key in self._catalog.columns if key in self]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str) -> bool:
        return key in self._catalog.columns and bool(self._catalog.columns[key].row_spec_index[self._index] != ABSENT)

    def __len__(self) -> int:
        return int(self._catalog.steps[self._index])

    def __repr__(self) -> str:
        ending = "terminated" if self.terminated else "not terminated"
        return f"<Episode {self.name!r}: {len(self):,} steps, {ending}, keys {format_names(self._catalog.spec.names)}>"

    def _repr_html_(self) -> str:
        return summary.render_episode_html(self._catalog, self._index)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            hint = format_suggestion(str(key), self.keys())
            raise self._catalog.make_error(f"There is no key {key!r}. {hint}", self._index, key)
        column = self._catalog.columns[key]
        if key in self._catalog.spec and self._catalog.spec[key].per_episode:
            value: np.ndarray = column.read_packed(RowRanges(*np.array([[self._index], [0], [1], [0]])))[0]
            return value
        row_count = int(column.lengths[self._index])
        shares_chunks = column.decode_granularity > row_count and not isinstance(column, ComputedColumn)
        if shares_chunks and (rows := self._session.read_from_block(column, self._index)) is not None:
            return rows
        return column.read_packed(RowRanges(*np.array([[self._index], [0], [row_count], [0]])))
