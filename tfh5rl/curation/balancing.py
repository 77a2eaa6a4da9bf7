"""`balance`: weights under which rare steps are drawn as often as common ones."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from tfh5rl.columns.base import RowRanges
from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.curation.common import require_episodes
from tfh5rl.errors import DataError
from tfh5rl.hdf5.limits import MAX_ROWS
from tfh5rl.rollouts.views import Episode, Rollouts
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.intervals import compute_offsets, expand_counts
from tfh5rl.utils.progress import open_progress_bar

_DEFAULT_BIN_COUNT, _MAX_BIN_COUNT = 10, 1 << 12
_MAX_ROW_BYTES = 1 << 12


def balance(
    data: Rollouts,
    by: str | Callable[[Episode], Any],
    bins: int | Iterable[float] | None = None,
    horizon: int | None = None,
) -> np.ndarray:
    """Return values for a builder's `weights`, under which each class of steps starts as many windows as any other.

    Args:
        data: The view that is passed to the builder.
        by: A key, or a function that returns an episode's label or an array with a row per step. Integers, flags and
            text are classes as they are. Floats fall into bins. Each component of a vector is then balanced by
            itself, and a step's weight is the mean over those that vary.
        bins: The number of equal-width bins over the range of the values, or the bin edges. The default is 10.
            Values beyond the outer edges count towards the outer bins.
        horizon: Treat nonzero values as events, and balance the steps that have one within this horizon against
            the rest. The horizon is that of `dynamics`: steps t to t+H-1, or t+1 to t+H for an observation.

    Returns:
        One weight per step or, for labels, per episode. Their mean over the steps is 1.
    """
    require_episodes(data, "balance")
    if horizon is not None and bins is not None:
        raise ValueError(f"horizon balances events against no events, so it takes no bins, but got bins={bins!r}.")
    if callable(by):
        if not (isinstance(sample := by(data[0]), np.ndarray) and sample.ndim):
            if horizon is not None:
                raise ValueError(f"With a horizon, by must return an array with a row per step, not {sample!r}.")
            return _balance_labels(data, by, bins)
        data, by = data.assign("balance", by), "balance"
    if not isinstance(by, str):
        raise TypeError(f"by must be a key or a function of the episode, not {by!r}.")
    has_key = data._check_consistent_keys([by])
    steps = _StepReader(data[has_key], by)
    if horizon is not None:
        classes = steps.flag_steps_before_events(require_int("horizon", horizon, maximum=MAX_ROWS))
        weights = _balance_classes(classes, steps.repeat_counts)
    elif bins is None and steps.row_index.row_spec.dtype.kind != "f":
        weights = _balance_classes(_classify_rows(rows for _, rows in steps.iter_blocks()), steps.repeat_counts)
    else:
        weights = _balance_bins(steps.iter_finite_blocks, steps.repeat_counts, bins)
    result = np.zeros(data.lengths.sum())
    result[np.repeat(has_key, data.lengths)] = steps.to_view_order(weights)
    result /= result.mean()
    return result


class _StepReader:
    """Reads the rows of `key` for each step of the distinct episodes of `data`.

    Attributes:
        row_index: The rows of those episodes, in storage order.
        repeat_counts: The number of times that each step occurs in the view.
    """

    def __init__(self, data: Rollouts, key: str):
        self._data, self._key, self.row_index = data, key, FlatRowIndex(data._get_column(key), data._episode_indices)
        if not 0 < (row_spec := self.row_index.row_spec).nbytes <= _MAX_ROW_BYTES:
            problem = f"Only rows of 1 to {_MAX_ROW_BYTES:,} bytes can be balanced, but the rows are {row_spec}."
            raise DataError(f"{problem} Pass a function that reduces them.", data[0].file, key=key)
        self._lengths = data._catalog.steps[self.row_index.episodes]
        self.repeat_counts = np.repeat(np.unique(data._episode_indices, return_counts=True)[1], self._lengths)
        self._cached_blocks: list[tuple[RowRanges, np.ndarray]] | None = None

    def iter_blocks(self) -> Iterator[tuple[RowRanges, np.ndarray]]:
        """Yield matrices with a row per step, each after the positions of its rows. Of T + 1 rows, T are used."""
        catalog = self._data._catalog
        # Row t + 1 of an info is the outcome of step t, whereas row t of an observation is its input.
        shifts = (self.row_index.column.lengths > catalog.steps) & (self._key not in catalog.spec.observation_names)
        for ranges, rows in self._iter_row_blocks():
            positions = ranges.split_into_rows()
            positions = positions._replace(start=positions.start - shifts[positions.episode])
            if (is_step := (positions.start >= 0) & (positions.start < catalog.steps[positions.episode])).all():
                yield positions, rows
            elif is_step.any():
                yield positions.select(is_step), rows[is_step]

    def iter_finite_blocks(self) -> Iterator[np.ndarray]:
        """Yield matrices with a row per step, and raise at a value that is not a finite number."""
        for positions, rows in self.iter_blocks():
            if rows.dtype.kind not in "biuf" or not np.isfinite(rows).all():
                row = np.argwhere(~np.isfinite(rows))[0, 0] if rows.dtype.kind == "f" else 0
                problem = f"Step {positions.start[row]} is not a finite number, so it falls into no bin."
                hint = "Filter the episode out, or pass a function that replaces such values."
                raise self._data._catalog.make_error(f"{problem} {hint}", positions.episode[row], self._key)
            yield rows

    def flag_steps_before_events(self, horizon: int) -> np.ndarray:
        """Return 1 for each step that has a nonzero row within `horizon`, and 0 for the others."""
        row_index, observation_names = self.row_index, self._data._catalog.spec.observation_names
        is_observation = self._key in observation_names or row_index.row_count > len(self.repeat_counts)
        if row_index.row_spec.dtype.kind not in "biuf":
            problem = f"Events must be marked by numbers, but the rows are {row_index.row_spec}."
            raise DataError(f"{problem} Pass a function that returns numbers.", key=self._key)
        is_event = [((rows != 0) & (rows == rows)).any(axis=1) for _, rows in self._iter_row_blocks()]
        event_counts = compute_offsets(np.concatenate(is_event))
        episode, step = expand_counts(self._lengths)
        first, end = row_index.offsets[episode] + step + is_observation, row_index.offsets[episode + 1]
        return (event_counts[np.minimum(first + horizon, end)] > event_counts[first]).astype(np.int8)

    def to_view_order(self, values: np.ndarray) -> np.ndarray:
        """Reorder per-step `values` from storage order to that of the view, with its repeats."""
        view_episodes, stored_episodes = self._data._episode_indices, self.row_index.episodes
        if np.array_equal(view_episodes, stored_episodes):
            return values
        episode, step = expand_counts(self._data.lengths)
        return values[compute_offsets(self._lengths)[np.searchsorted(stored_episodes, view_episodes)][episode] + step]

    def _iter_row_blocks(self) -> Iterator[tuple[RowRanges, np.ndarray]]:
        """Yield all rows in blocks. Binning takes three passes, so the blocks are cached if they fit the budget."""
        if self._cached_blocks is not None:
            yield from self._cached_blocks
            return
        cached_blocks, fits = [], self.row_index.nbytes <= self._data._session.cache.budget
        with open_progress_bar(self.row_index.nbytes, "Balancing") as bar:
            for ranges in self.row_index.iter_blocks(min(1 << 22, self.row_index.row_spec.nbytes << 18)):
                rows = self.row_index.column.read_packed(ranges)
                block = ranges, rows.reshape(len(rows), -1)
                cached_blocks += [block] * fits
                yield block
                bar.update(rows.nbytes)
        self._cached_blocks = cached_blocks or None


def _balance_labels(data: Rollouts, get_label: Callable[[Episode], Any], bins: Any) -> np.ndarray:
    with open_progress_bar(len(data), "Balancing", unit=" episodes") as bar:
        labels = []
        for episode in data:
            labels.append(get_label(episode))
            if not isinstance(labels[-1], Hashable):
                raise TypeError(f"by must return a number, text or a tuple of them, but returned {labels[-1]!r}.")
            bar.update(1)
    if bins is None and not any(isinstance(label, float | np.floating) for label in labels):
        weights = _balance_classes(_encode_labels(labels, {}), data.lengths)
    else:
        values = np.array(labels, float)[:, None]
        for index in np.flatnonzero(~np.isfinite(values))[:1]:
            problem = f"The label {labels[index]!r} falls into no bin. Return finite numbers, or another type."
            raise data._catalog.make_error(problem, data._episode_indices[index])
        weights = _balance_bins(lambda: [values], data.lengths, bins)
    return np.asarray(weights / np.average(weights, weights=data.lengths))


def _balance_classes(classes: np.ndarray, repeat_counts: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(classes, repeat_counts)[classes]


def _encode_labels(labels: Iterable[Any], class_table: dict[Any, int]) -> np.ndarray:
    """Return the class index of each of `labels`, adding new labels to `class_table`."""
    return np.array([class_table.setdefault(label, len(class_table)) for label in labels], np.int64)


def _classify_rows(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the class index of each row of `blocks`. Equal rows share a class."""
    class_table, classes = dict[Any, int](), []
    for rows in blocks:
        if rows.dtype.hasobject:
            classes.append(_encode_labels(map(tuple, rows.tolist()), class_table))
        else:
            row_keys = rows if rows.shape[1] == 1 else np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}")
            unique_rows, inverse = np.unique(row_keys[:, 0], return_inverse=True)
            classes.append(_encode_labels(unique_rows.tolist(), class_table)[inverse])
    return np.concatenate(classes)


def _balance_bins(iter_blocks: Callable[[], Iterable[np.ndarray]], repeat_counts: np.ndarray, bins: Any) -> np.ndarray:
    extrema = np.array([(rows.min(axis=0), rows.max(axis=0)) for rows in iter_blocks()], float)
    inner_edges = _compute_inner_edges(bins, extrema[:, 0].min(axis=0), extrema[:, 1].max(axis=0))
    counts = np.zeros((len(inner_edges), inner_edges.shape[1] + 1))

    def iter_bin_indices() -> Iterator[tuple[slice, int, np.ndarray]]:
        offset = 0
        for rows in iter_blocks():
            for component, edges in enumerate(inner_edges):
                yield slice(offset, offset + len(rows)), component, np.searchsorted(edges, rows[:, component], "right")
            offset += len(rows)

    for steps, component, bin_indices in iter_bin_indices():
        counts[component] += np.bincount(bin_indices, repeat_counts[steps], counts.shape[1])
    nonempty_counts = np.count_nonzero(counts, axis=1)[:, None]
    table, weights = (nonempty_counts > 1) / (nonempty_counts * np.maximum(counts, 1)), np.zeros(len(repeat_counts))
    for steps, component, bin_indices in iter_bin_indices():
        weights[steps] += table[component, bin_indices]
    return weights if table.any() else weights + 1


def _compute_inner_edges(bins: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the edges between the bins of each component, whose values span `low` to `high`."""
    if not isinstance(bins, Iterable):
        count = _DEFAULT_BIN_COUNT if bins is None else require_int("bins", bins, maximum=_MAX_BIN_COUNT)
        return np.linspace(low, high, count + 1, axis=1)[:, 1:-1]
    edges = np.array(list(bins), float)
    if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise ValueError(f"bins must be a count, or two or more edges in ascending order, but is {bins!r}.")
    return np.broadcast_to(edges[1:-1], (len(low), len(edges) - 2))
