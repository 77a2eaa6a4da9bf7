"""`clean`: trimming, subsampling and dropping episodes, as a view."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT, Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.origin import OriginColumn
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.curation.common import get_attrs_with_success, get_end_flag_kind, read_origin_indices, require_episodes
from tfh5rl.errors import DataError
from tfh5rl.hdf5.limits import MAX_ROWS
from tfh5rl.layouts.inference.key_roles import BoundaryKind
from tfh5rl.rollouts.views import Episode, Rollouts
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.intervals import group_indices_by_label
from tfh5rl.utils.names import expand_groups, make_presence_name

_MIN_SKIP_BYTES = 1 << 13  # Rows that are closer than this are read together with those between them.
_STAGING_BYTES = 1 << 22
_REDUCTIONS = ("first", "last", "sum", "mean", "min", "max")
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


def clean(
    data: Rollouts,
    drop_first: int = 0,
    drop_last: int = 0,
    subsample: int = 1,
    max_length: int | None = None,
    min_length: int = 1,
    reduce: Mapping[str, str] | None = None,
) -> Rollouts:
    """Return a view of trimmed and subsampled episodes. The arguments apply in their order, and no rows are read.

    An episode that loses its last step is no longer terminated, and the observation after the cut becomes its final
    one. `origin/episode`, `origin/step` and `episode.success` keep their values.

    Args:
        data: The rollouts.
        drop_first: Steps to drop from the start of each episode.
        drop_last: Steps to drop from its end.
        subsample: Keep every n-th step, from the first. Each absorbs the rewards, goals and boolean extras of the
            steps skipped after it, so the return, the events and the ending are preserved.
        max_length: Truncate the remainder to this many steps.
        min_length: Then drop episodes with fewer steps.
        reduce: Maps keys or groups to the reduction of their subsampled rows: `"first"`, `"last"`, `"sum"`, `"mean"`,
            `"min"` or `"max"`. A key with a final row is reduced over the rows that lead up to each selected row.
    """
    require_episodes(data, "clean")
    catalog, stride = data._catalog, require_int("subsample", subsample, maximum=MAX_ROWS)
    first = require_int("drop_first", drop_first, 0, MAX_ROWS)
    stop = np.maximum(catalog.steps - require_int("drop_last", drop_last, 0, MAX_ROWS), first)
    steps = -(-(stop - first) // stride)
    if max_length is not None:
        steps = np.minimum(steps, min(require_int("max_length", max_length), MAX_ROWS))
        stop = np.minimum(stop, first + steps * stride)
    steps[steps < min(require_int("min_length", min_length, 0), MAX_ROWS)] = 0
    episodes = data._episode_indices
    if not steps[episodes].any():
        longest = int(episodes[data.lengths.argmax()])
        problem = f"Cleaning leaves no episode: the longest had {catalog.steps[longest]} steps."
        raise catalog.make_error(f"{problem} Drop fewer steps, or lower min_length.", longest)
    if stride > 1 and (shuffled_files := catalog.shuffled.keys() & set(catalog.file_index[episodes].tolist())):
        file = min(shuffled_files)
        problem = f"The rows of the file were shuffled when it was written: {catalog.shuffled[file]}."
        raise DataError(f"{problem} Their rewards cannot be summed, so use subsample=1.", catalog.files[file].name)
    reductions = _choose_reductions(catalog, reduce or {})
    selection = _StepSelection(first, stop, stride, steps)
    cleaned = dataclasses.replace(
        catalog,
        columns={key: _select_column(catalog, key, selection, reductions[key]) for key in catalog.columns},
        steps=steps,
        terminated=catalog.terminated & (stop == catalog.steps),
        goals=selection.remap_goals(catalog.goals),
        read_attrs=functools.partial(_read_attrs, data),
    )
    return Rollouts(cleaned, episodes[steps[episodes] > 0], data._session)


def _read_attrs(data: Rollouts, episode: int | None) -> dict[str, Any]:
    return data.attrs if episode is None else get_attrs_with_success(Episode(data, episode))


@dataclasses.dataclass(eq=False)
class _StepSelection:
    """The steps `first:stop:stride` of each episode. `steps` is their count, and 0 for a dropped episode."""

    first: int
    stop: np.ndarray
    stride: int
    steps: np.ndarray

    def to_source_rows(self, episode: np.ndarray, row: np.ndarray) -> np.ndarray:
        """Return the source index of each selected `row` of `episode`. That of a final row is `stop`."""
        return np.minimum(self.first + row * self.stride, self.stop[episode])

    def remap_goals(self, goals: np.ndarray) -> np.ndarray:
        """Return the `(episode, step)` pairs of `goals` that are within the selection, in its step indices."""
        episode, step = goals.T
        is_selected = (step >= self.first) & (step < self.stop[episode]) & (self.steps[episode] > 0)
        return np.unique(np.stack([episode, (step - self.first) // self.stride], axis=1)[is_selected], axis=0)


def _choose_reductions(catalog: Catalog, reduce: Mapping[str, str]) -> dict[str, str | None]:
    """Return the reduction of each key: that in `reduce`, or its default. `None` keeps the selected row."""
    if not isinstance(reduce, Mapping):
        raise TypeError(f"reduce must map keys to reductions, such as {{'actions': 'sum'}}, but is {reduce!r}.")
    reductions = {key: _get_default_reduction(catalog, key) for key in catalog.columns}
    for name, reduction in sorted(reduce.items()):  # A key sorts after its group, and so overrides it.
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduce[{name!r}] must be one of {_REDUCTIONS}, but is {reduction!r}.")
        for key in expand_groups(name, catalog.columns):
            if key not in catalog.columns:
                raise DataError(f"reduce names an unknown key. Choose from {list(catalog.columns)}.", key=key)
            if catalog.spec[key].per_episode:
                if key == name:
                    raise DataError("A per-episode key has no steps to reduce. Remove it from reduce.", key=key)
            elif reduction in _UFUNCS and not _has_dtype_kind(catalog.columns[key], "biuf"):
                raise DataError(f"The reduction {reduction!r} needs numbers. Use 'first' or 'last'.", key=key)
            else:
                reductions[key] = reduction
    for key in catalog.columns:
        if (presence_key := make_presence_name(key)) in reductions:  # It must describe the same rows as the value.
            reductions[presence_key] = "max" if reductions[key] in _UFUNCS else reductions[key]
    return reductions


def _get_default_reduction(catalog: Catalog, key: str) -> str | None:
    column, spec = catalog.columns[key], catalog.spec
    if key == spec.reward_name:
        return "sum"
    if key in spec.names or spec[key].per_episode:
        return None
    if (flag_kind := get_end_flag_kind(key, spec)) and _has_dtype_kind(column, "biuf"):
        return "min" if flag_kind is BoundaryKind.NOT_DONE else "max"
    is_flag = _has_dtype_kind(column, "b") and all(len(row_spec.shape) < 2 for row_spec in column.row_specs)
    return "max" if is_flag else None


def _has_dtype_kind(column: Column, dtype_kinds: str) -> bool:
    return all(row_spec.dtype.kind in dtype_kinds for row_spec in column.row_specs)


def _select_column(catalog: Catalog, key: str, selection: _StepSelection, reduction: str | None) -> Column:
    base, spec = catalog.columns[key], catalog.spec
    if key in ("origin/episode", "origin/dataset") and isinstance(base, OriginColumn):
        return OriginColumn(selection.steps, read_origin_indices(catalog, key))
    has_final_row = base.lengths > catalog.steps
    if key in spec.observation_names:
        has_final_row |= (selection.stop < catalog.steps) & ~np.isin(catalog.file_index, list(catalog.shuffled))
    return _SelectedColumn(base, selection, has_final_row, reduction if selection.stride > 1 else None)


class _SelectedColumn(Column):
    """The selected rows of the column `base`. `reduction` combines each with the skipped rows of its interval."""

    def __init__(self, base: Column, selection: _StepSelection, has_final_row: np.ndarray, reduction: str | None):
        self._base, self._selection, self._reduction, self._has_final_row = base, selection, reduction, has_final_row
        is_present = (selection.steps > 0) & (base.row_spec_index != ABSENT)
        self.lengths = np.where(is_present, selection.steps + has_final_row, 0)
        row_specs, row_spec_index = base.row_specs, np.where(is_present, base.row_spec_index, ABSENT)
        if reduction in ("sum", "mean"):
            row_specs = [RowSpec(spec.shape, _get_reduced_dtype(spec.dtype, reduction)) for spec in row_specs]
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, row_spec_index)
        self.decode_granularity = -(-base.decode_granularity // selection.stride)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        selection, stride_bytes = self._selection, self._selection.stride * max(1, out[:1].nbytes)
        if selection.stride == 1:
            self._base.read(ranges._replace(start=ranges.start + selection.first), out)
        elif self._reduction is None and stride_bytes >= _MIN_SKIP_BYTES:
            rows = ranges.split_into_rows()
            self._base.read(rows._replace(start=selection.to_source_rows(rows.episode, rows.start)), out)
        else:
            size = max(1, _STAGING_BYTES // stride_bytes, 8 * self.decode_granularity)
            for group in group_indices_by_label(self._base.row_spec_index[ranges.episode]):
                for block in ranges.select(group).split_into_blocks(size):
                    self._read_subsampled(block, out)

    def describe_storage(self, episode: int) -> str:
        return self._base.describe_storage(episode)

    def locate_rows(self, ranges: RowRanges) -> list[tuple[Column, RowRanges]]:
        if self._reduction:
            return [(self, ranges)]
        if self._selection.stride > 1:
            ranges = ranges.split_into_rows()
        return self._base.locate_rows(
            ranges._replace(start=self._selection.to_source_rows(ranges.episode, ranges.start))
        )

    def _read_subsampled(self, ranges: RowRanges, out: np.ndarray) -> None:
        rows, end = ranges.split_into_rows(), ranges.start + ranges.row_count
        to_source = self._get_interval_starts if self._reduction else self._selection.to_source_rows
        first = to_source(ranges.episode, ranges.start)
        stop = to_source(ranges.episode, end) if self._reduction else to_source(ranges.episode, end - 1) + 1
        spans = RowRanges(ranges.episode, first, stop - first, ranges.output_offset).pack()
        staged = self._base.read_packed(spans)
        indices = to_source(rows.episode, rows.start) + np.repeat(spans.output_offset - first, ranges.row_count)
        if self._reduction == "last":
            indices = np.append(indices[1:], len(staged)) - 1
        if self._reduction in _UFUNCS:
            values = _UFUNCS[self._reduction].reduceat(staged.astype(out.dtype, copy=False), indices, axis=0)
            if self._reduction == "mean":
                values = (values.T / np.diff(indices, append=len(staged))).T
            out[rows.output_offset] = values
        else:
            out[rows.output_offset] = staged.take(indices, axis=0)

    def _get_interval_starts(self, episode: np.ndarray, row: np.ndarray) -> np.ndarray:
        """Return the first source row that is reduced into each selected `row` of `episode`."""
        # With a final row, row t + 1 is the outcome of step t, so an interval ends at its selected row.
        shift = self._has_final_row[episode] & (row > 0)
        return np.asarray(self._selection.to_source_rows(episode, row - shift) + shift)


def _get_reduced_dtype(dtype: np.dtype, reduction: str) -> np.dtype:
    return np.result_type(dtype, np.int64 if dtype.kind in "biu" and reduction == "sum" else np.float32)
