"""Statistical detection of files whose rows were shuffled before writing, which no attribute records."""

import contextlib
from collections.abc import Sequence

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array

_SEGMENT_COUNT, _MAX_SEGMENT_ROWS = 8, 32
_MAX_SAMPLE_BYTES, _MAX_FEATURES, _MIN_PAIRS = 1 << 26, 512, 20
_MAX_ODOMETER_ROWS, _MIN_ODOMETER_PAIRS = 512, 8


def detect_shuffled_rows(observations: Array, other_arrays: Sequence[Array], ends: np.ndarray) -> bool:
    """Return whether `observations` form trajectories, yet adjacent rows are uncorrelated, in `other_arrays` too.

    Rows in `ends` are not compared with their successors. Noise is uncorrelated as well, but forms no trajectories.
    """
    row_count, row_bytes = len(observations), max(1, observations.format.decoded.nbytes)
    segment_length = min(_MAX_SEGMENT_ROWS, _MAX_SAMPLE_BYTES // _SEGMENT_COUNT // row_bytes)
    if row_count <= _MIN_PAIRS or segment_length < 2:
        return False
    starts = np.linspace(0, max(0, row_count - segment_length), _SEGMENT_COUNT).astype(np.int64)
    rows = np.unique(np.minimum(starts[:, None] + np.arange(segment_length), row_count - 1))
    pairs = np.flatnonzero((np.diff(rows) == 1) & ~np.isin(rows[:-1], ends))
    with contextlib.suppress(DataError):  # An unreadable row is reported when it is served.
        samples = [_sample_features(array, rows) for array in (observations, *other_arrays)]
        if len(pairs) >= _MIN_PAIRS and not any(_are_neighbors_correlated(sample, pairs) for sample in samples):
            return _forms_trajectories(samples[0])
    return False


def detect_shuffled_odometer(odometer: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether `odometer` often decreases, other than after `ends`, and its adjacent rows are uncorrelated.

    Zeros are ignored, because preallocated rows are shuffled with the rest.
    """
    rows = np.flatnonzero(odometer)[:_MAX_ODOMETER_ROWS]
    values, pairs = odometer[rows], np.flatnonzero(~np.isin(rows[:-1], ends))
    if len(pairs) < _MIN_ODOMETER_PAIRS or np.mean(values[pairs + 1] < values[pairs]) < 0.3:
        return False
    return not _are_neighbors_correlated(values[:, None], pairs)


def _are_neighbors_correlated(values: np.ndarray, pairs: np.ndarray) -> bool:
    """Return whether the rows `pairs` of `values` are significantly near to, or far from, their successors."""
    distances = _compute_squared_distances(values)[pairs]
    to_next = distances[np.arange(len(pairs)), pairs + 1, None]
    ranks = ((distances < to_next).sum(axis=1) + ((distances == to_next).sum(axis=1) - 1) / 2 + 0.5) / (len(values) - 1)
    return bool(abs(ranks.mean() - 0.5) > 3.5 / np.sqrt(12 * len(pairs)))  # 3.5 standard errors of a uniform mean.


def _forms_trajectories(values: np.ndarray) -> bool:
    """Return whether nearest neighbors in `values` are much closer than after permuting each feature separately."""
    permuted = np.random.default_rng(0).permuted(values, axis=0)
    actual, baseline = (np.sqrt(_compute_squared_distances(rows).min(axis=1)).mean() for rows in (values, permuted))
    return bool(actual < 0.6 * baseline)


def _sample_features(array: Array, rows: np.ndarray) -> np.ndarray:
    """Read a fixed random subset of the features of `array` at `rows`."""
    size = array.format.decoded.nbytes // array.dtype.itemsize if array.dtype.kind in "biuf" else 0
    if not size:
        return np.zeros((len(rows), 1))
    features = np.random.default_rng(0).choice(size, min(size, _MAX_FEATURES), replace=False)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    blocks = [array[int(run[0]) : int(run[-1]) + 1].reshape(len(run), size)[:, features] for run in runs]
    return np.concatenate(blocks).astype(float)


def _compute_squared_distances(values: np.ndarray) -> np.ndarray:
    """Return the squared distances between all rows of `values`, with infinity on the diagonal."""
    values = np.nan_to_num(values).clip(-1e100, 1e100)
    values = values - values[0]
    squares = np.square(values).sum(axis=1)
    distances = np.maximum(squares[:, None] + squares - 2 * values @ values.T, 0)
    np.fill_diagonal(distances, np.inf)
    return np.asarray(distances)
