"""Columns whose rows a function returns, episode by episode."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.per_episode import PerEpisodeColumn
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.utils.intervals import group_indices_by_label


class ComputedColumn(Column):
    """The column `key` of `episodes`, whose rows `compute` returns for an episode's index in `catalog`.

    The first episode determines the row spec, and whether there is a row for the final observation.
    """

    def __init__(self, catalog: Catalog, episodes: np.ndarray, key: str, compute: Callable[[int], Any]):
        self._catalog, self._key, self._compute = catalog, key, compute
        spec, first_episode = catalog.spec, int(episodes[0])
        rows = self._compute_rows(first_episode)
        is_action_or_reward = key in (*spec.action_names, spec.reward_name)
        has_final_row = len(rows) == catalog.steps[first_episode] + 1 and not is_action_or_reward
        self.lengths = catalog.steps + has_final_row
        if has_final_row or key in spec.observation_names:
            # Only some episodes may have a final observation, so copy the lengths of a column with this row count.
            for reference in map(catalog.columns.get, (key, *spec.observation_names)):
                if reference is not None and reference.lengths[first_episode] == len(rows):
                    self.lengths = np.maximum(reference.lengths, catalog.steps)
                    break
        self.row_specs, self.row_spec_index = [RowSpec(rows.shape[1:], rows.dtype)], np.full(len(catalog.steps), ABSENT)
        self.row_spec_index[episodes] = 0
        self.decode_granularity = int(self.lengths[episodes].max())
        self._validate_rows(first_episode, rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compute": PickledFunction(self._compute)}

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        for indices in group_indices_by_label(ranges.episode):
            episode = int(ranges.episode[indices[0]])
            rows = self._validate_rows(episode, self._compute_rows(episode))
            for _, start, count, offset in zip(*(values.tolist() for values in ranges.select(indices)), strict=True):
                out[offset : offset + count] = rows[start : start + count]

    def _compute_rows(self, episode: int) -> np.ndarray:
        rows = convert_to_rows(self._compute(episode), str(self._catalog.names[episode]), self._key)
        return rows.ravel() if self._key == self._catalog.spec.reward_name and rows.size == len(rows) else rows

    def _validate_rows(self, episode: int, rows: np.ndarray) -> np.ndarray:
        row_shape, dtype = self.row_specs[0]
        shape = (int(self.lengths[episode]), *(() if self._key == self._catalog.spec.reward_name else row_shape))
        if rows.shape != shape or not np.can_cast(rows.dtype, dtype, "same_kind"):
            problem = f"Expected {dtype} {shape} from the function for {self._key!r}, got {rows.dtype} {rows.shape}."
            hint = "Return a row per step, of one shape and dtype."
            raise self._catalog.make_error(f"{problem} {hint}", episode, self._key)
        return rows


class PickledFunction:
    """A wrapper that unpickles as `function`."""

    def __init__(self, function: Callable[..., Any]):
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # `pickle` cannot serialize lambdas.

        return pickle.loads, (cloudpickle.dumps(self._function),)


def compute_per_episode_column(
    catalog: Catalog, episodes: np.ndarray, key: str, compute: Callable[[int], Any]
) -> PerEpisodeColumn:
    """Return the column `key`, with the value that `compute` returns for each index of `episodes` in `catalog`."""
    episodes, results = np.unique(episodes), list[np.ndarray]()
    for episode in episodes.tolist():
        # The list makes a copy, because `compute` may reuse its output array.
        results.append(convert_to_rows([compute(episode)], str(catalog.names[episode]), key))
        first, last = results[0], results[-1]
        if last.shape != first.shape or last.dtype.hasobject != first.dtype.hasobject:
            expected, actual = (RowSpec(rows.shape[1:], rows.dtype) for rows in (first, last))
            problem = f"Expected {expected} from the function for {key!r}, got {actual}."
            raise catalog.make_error(f"{problem} Return one shape and type for all episodes.", episode, key)
    stacked = np.concatenate(results)
    values = np.full((len(catalog.steps), *stacked.shape[1:]), b"" if stacked.dtype.hasobject else 0, stacked.dtype)
    values[episodes] = stacked
    column = PerEpisodeColumn(catalog.steps, values)
    column.row_spec_index[:] = ABSENT
    column.row_spec_index[episodes] = 0
    return column


def convert_to_rows(values: Any, episode: str, key: str) -> np.ndarray:
    """Return `values` as an array in native byte order, with text as bytes. Errors name `episode` and `key`."""
    try:
        rows = np.asarray(values)
    except ValueError as error:
        raise DataError(f"The rows of {key!r} differ in shape. Pad them to one shape.", None, episode, key) from error
    if rows.ndim == 0:
        raise DataError(f"Key {key!r} is a single value. Provide a row per step.", None, episode, key)
    if rows.dtype.kind in "biufc":
        return rows.astype(rows.dtype.newbyteorder("="), copy=False)
    text = [item.encode() if isinstance(item, str) else item for item in rows.ravel().tolist()]
    if not all(isinstance(item, bytes) for item in text):
        problem = f"The rows of {key!r} are neither numbers nor text. Provide an array, or a dict of arrays."
        raise DataError(problem, None, episode, key)
    return np.array(text, object).reshape(rows.shape)
