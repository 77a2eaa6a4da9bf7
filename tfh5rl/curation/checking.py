"""Reading all data once, to find what would abort or corrupt a training run."""

import warnings
from collections.abc import Callable

import numpy as np

from tfh5rl.columns.base import RowRanges
from tfh5rl.columns.verification import find_read_errors
from tfh5rl.errors import DataError
from tfh5rl.rollouts.views import Rollouts, Session
from tfh5rl.utils.names import KeyNames, to_name_list
from tfh5rl.utils.progress import open_progress_bar


def find_errors(data: Rollouts, keys: KeyNames = None) -> list[DataError]:
    """Read every row of `keys`, by default all keys, and return the errors.

    They cover what `open` skipped, episodes that disagree on a key's shape or dtype, unreadable rows, and
    values that are not finite. An extra key may differ between episodes unless it is named. Without `keys`, the
    attributes are read too.
    """
    names = list(data._catalog.columns) if keys is None else to_name_list(keys)
    episodes, columns = np.unique(data._episode_indices), [data._get_column(name) for name in names]
    errors = data.skipped + _find_inconsistent_keys(data, data.spec.names if keys is None else names)
    total_bytes = 0
    for column in columns:
        row_bytes = np.array([*(row_spec.nbytes for row_spec in column.row_specs), 0])  # `ABSENT` indexes the 0.
        total_bytes += int(row_bytes[column.row_spec_index[episodes]] @ column.lengths[episodes])
    with open_progress_bar(total_bytes, "Checking") as bar:
        for name in names:
            errors += _find_row_errors(data, name, bar.update)
    return errors + (_find_attribute_errors(data, episodes) if keys is None else [])


def _find_attribute_errors(data: Rollouts, episodes: np.ndarray) -> list[DataError]:
    errors: dict[tuple[str | None, str], DataError] = {}  # Many episodes may share one damaged heap.
    for episode in [None, *episodes.tolist()]:
        try:
            data._catalog.read_attrs(episode)
        except DataError as error:
            name = None if episode is None else str(data._catalog.names[episode])
            errors.setdefault((error.file, error.problem), error.with_location(episode=name))
    return list(errors.values())


def _find_inconsistent_keys(data: Rollouts, keys: list[str]) -> list[DataError]:
    skipping_view, errors = Rollouts(data._catalog, data._episode_indices, Session(data._session.cache, skip=True)), []
    with warnings.catch_warnings(action="ignore"):
        for key in keys:
            try:
                skipping_view._check_consistent_keys([key])
            except DataError as error:  # No episode has the key.
                errors.append(error)
    return errors + skipping_view.skipped


def _find_row_errors(data: Rollouts, key: str, report_progress: Callable[[int], object]) -> list[DataError]:
    nonfinite_rows: dict[int, list[int]] = {}  # By episode: the first such row, and their count.

    def check_finite(ranges: RowRanges, rows: np.ndarray) -> None:
        report_progress(rows.nbytes)
        if rows.dtype.kind in "fc" and not (is_finite := np.isfinite(rows)).all():
            invalid = ranges.split_into_rows().select(~is_finite.reshape(len(rows), -1).all(axis=1))
            episodes, first, counts = np.unique(invalid.episode, return_index=True, return_counts=True)
            for episode, start, count in np.stack([episodes, invalid.start[first], counts], axis=1).tolist():
                nonfinite_rows.setdefault(episode, [start, 0])[1] += count

    read_errors = find_read_errors(data._get_column(key), np.unique(data._episode_indices), check_finite)
    errors = [error for _, error in read_errors]
    for episode, (first, count) in nonfinite_rows.items():
        problem = f"Row {first:,} holds NaN or infinity" + (f", as do {count - 1:,} more" if count > 1 else "")
        hint = "Drop the episode with filter, or replace the key with assign."
        errors.append(data._catalog.make_error(f"{problem}. {hint}", episode, key))
    return errors
