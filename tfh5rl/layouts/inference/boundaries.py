"""Block-wise scans of flat arrays for episode boundaries. A set of rows is a sorted array of row indices."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.arrays import Array, get_job_row_count
from tfh5rl.hdf5.limits import check_episodes, check_read, check_size
from tfh5rl.layouts.inference.datasets import Arrays, NextKeys, require_dataset

_JOBS_PER_BLOCK = 16
_MAX_FULLY_SCANNED_ROW_BYTES, _PROBE_BYTES = 1 << 12, 1 << 22
_ROUNDING_TOLERANCE = 1e-6  # Relative: a few float32 roundings.
_MAX_ROUNDING_ERROR = 1e-3  # Absolute, so that a reset is still detected in large float64 values such as timestamps.


def merge_rows(*row_sets: Any) -> np.ndarray:
    """Return the sorted union of `row_sets`, as int64."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *(np.asarray(rows, np.int64) for rows in row_sets)]))


def find_rows(predicate: Callable[[slice], Any], array: Array, stop: int) -> np.ndarray:
    """Return the rows before `stop` that satisfy `predicate`, which is called with slices sized for `array`."""
    block_size, matches, match_count = _JOBS_PER_BLOCK * get_job_row_count(array.format), [], 0
    for start in range(0, stop, block_size):
        matches.append(start + np.flatnonzero(predicate(slice(start, min(start + block_size, stop)))))
        check_episodes(match_count := match_count + len(matches[-1]), array.file)
    return np.concatenate([np.empty(0, np.int64), *matches])


def require_scalar_column(arrays: Arrays, key: str) -> Array:
    """Return `arrays[key]`, which must have one number per row and be small enough to scan while opening."""
    array = require_dataset(arrays, key)
    try:
        if array.dtype.kind not in "biuf" or array.format.decoded.nbytes != array.dtype.itemsize:
            hint = "Describe the file with a custom layout, as layout=..."
            raise DataError(f"Expected one number per row in {key!r}, got {array.format.decoded}. {hint}")
        check_size(array.format, array.row_count, array.file)
        check_read(array.format, array.row_count)
    except DataError as error:
        raise error.with_location(array.file.name, key=key) from None
    return array


def find_flagged_rows(arrays: Arrays, key: str, predicate: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
    """Return the rows of `arrays[key]` whose value satisfies `predicate` or, by default, is neither zero nor NaN."""
    array = require_scalar_column(arrays, key)
    try:
        return find_rows(lambda rows: (predicate or _is_set)(array[rows].ravel()), array, len(array))
    except DataError as error:
        raise error.with_location(key=key) from error.__cause__


def find_changes(arrays: Arrays, key: str, predicate: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the rows of `arrays[key]` for which `predicate(value, next_value)` is true."""
    array = require_scalar_column(arrays, key)

    def test_block(rows: slice) -> np.ndarray:
        values = array[rows.start : rows.stop + 1].ravel()
        return predicate(values[:-1], values[1:])

    return find_rows(test_block, array, len(array) - 1)


def read_counts(arrays: Arrays, key: str, max_value: int) -> np.ndarray:
    """Read `arrays[key]`, which must contain one integer from 0 to `max_value` per episode."""
    array = require_scalar_column(arrays, key)
    check_episodes(len(array), array.file)
    values = np.ravel(array[()])
    if not (is_valid := (values >= 0) & (values <= np.int64(max_value)) & (values == np.floor(values))).all():
        problem = f"Expected integers from 0 to {max_value} in {key!r}, got {values[~is_valid][0]}."
        raise DataError(f"{problem} {SKIP_HINT}", key=key)
    return values.astype(np.int64)


def find_discontinuities(
    arrays: Arrays, next_keys: NextKeys, row_count: int, known_ends: np.ndarray | None = None
) -> np.ndarray:
    """Return the rows whose next observation differs from the observation of the following row.

    Args:
        arrays: The flat arrays.
        next_keys: The next-observation key of each observation key.
        row_count: The number of rows to scan.
        known_ends: The flagged rows, if the file flags every end. A key with large rows, such as images, is then
            scanned in full only if its first rows have an unflagged discontinuity.
    """
    matches = []
    for key, next_key in next_keys.items():
        array, next_array = arrays[key], arrays[next_key]
        check_size(array.format, row_count, array.file)
        row_bytes = array.format.decoded.nbytes
        probe_count = row_count if row_bytes <= _MAX_FULLY_SCANNED_ROW_BYTES else 2 + _PROBE_BYTES // row_bytes
        if known_ends is None or _has_unflagged_mismatch(array, next_array, min(row_count, probe_count), known_ends):
            matches.append(_find_mismatches(array, next_array, row_count))
    return merge_rows(*matches)


def _has_unflagged_mismatch(array: Array, next_array: Array, row_count: int, known_ends: np.ndarray) -> bool:
    with contextlib.suppress(DataError):  # A corrupt chunk is reported when its episodes are read.
        return not np.isin(_find_mismatches(array, next_array, row_count), known_ends).all()
    return False


def _find_mismatches(array: Array, next_array: Array, stop: int) -> np.ndarray:
    return find_rows(lambda rows: rows_differ(next_array[rows], array[rows.start + 1 : rows.stop + 1]), array, stop - 1)


def rows_differ(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return, per row, whether `left` and `right` differ by more than rounding. Incomparable rows count as equal."""
    kinds = {left.dtype.kind, right.dtype.kind}
    if left.shape != right.shape or (len(kinds) > 1 and kinds - set("biuf")):
        return np.zeros(len(left), bool)
    if kinds == {"O"}:
        return np.array([not np.array_equal(*pair) for pair in zip(left, right, strict=True)], bool)
    if kinds == {"f"} and left.dtype != right.dtype:
        narrower_dtype = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            left, right = left.astype(narrower_dtype), right.astype(narrower_dtype)
    unequal = left != right
    if "f" in kinds and unequal.any():
        unequal[unequal] = _exceeds_rounding(left[unequal], right[unequal], left)
    return _any_in_row(unequal)


def _exceeds_rounding(left: np.ndarray, right: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Compare the unequal elements of `block`. Values near 0 may have the rounding error of its larger values."""
    epsilon = max(float(np.finfo(values.dtype).eps) for values in (left, right) if values.dtype.kind == "f")
    scale = max(1e3 * abs(float(reduce(block, initial=0, where=np.isfinite(block)))) for reduce in (np.min, np.max))
    left, right = left.astype(np.float64), right.astype(np.float64)
    magnitude = np.minimum(np.abs(left), np.abs(right))
    tolerance = np.minimum(_ROUNDING_TOLERANCE * np.maximum(magnitude, min(scale, 1) or 1), _MAX_ROUNDING_ERROR)
    with np.errstate(over="ignore"):
        is_close = np.abs(left - right) < np.maximum(tolerance, 1.5 * epsilon * magnitude)
    return np.asarray(~is_close & ~(np.isnan(left) & np.isnan(right)))


def are_rows_zero(arrays: Iterable[Array], rows: slice) -> np.ndarray:
    """Return whether each of `rows` is zero in all `arrays`. Large arrays are read only where small ones are zero."""
    is_zero = np.ones(rows.stop - rows.start, bool)
    for array in sorted(arrays, key=lambda array: array.format.decoded.nbytes):
        if len(candidates := np.flatnonzero(is_zero)) and array.dtype.kind in "biuf":
            start, stop = int(candidates[0]), int(candidates[-1]) + 1
            is_zero[start:stop] &= ~_any_in_row(array[rows.start + start : rows.start + stop])
    return is_zero


def count_used_rows(arrays: Arrays, row_count: int) -> int:
    """Return `row_count` minus the trailing all-zero rows of `arrays`, which a preallocated file has."""
    widest_array = max(arrays.values(), key=lambda array: array.format.decoded.nbytes)
    stop, block_size = row_count, 1
    while stop:
        start = max(0, stop - block_size)
        if len(used_rows := np.flatnonzero(~are_rows_zero(arrays.values(), slice(start, stop)))):
            return start + int(used_rows[-1]) + 1
        stop, block_size = start, min(64 * block_size, _JOBS_PER_BLOCK * get_job_row_count(widest_array.format))
    return 0


def is_nan_row(array: Array, row: int) -> bool:
    """Return whether `array[row]` is NaN padding. An unreadable row is not: its error is raised when it is served."""
    with contextlib.suppress(DataError):
        if array.dtype.kind == "f" and array.format.decoded.nbytes and 0 <= row < len(array):
            return bool(np.isnan(array[row]).all())
    return False


def _is_set(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == bool else (values > 0) | (values < 0)


def _any_in_row(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.any(axis=tuple(range(1, values.ndim))))
