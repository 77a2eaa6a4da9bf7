"""Reconciles the info keys of a recording's files. Keys appear, and change their dtype, while it is recorded."""

import numpy as np

from tfh5rl.catalog.builder import Listing, Segments
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.hdf5.arrays import UNWRITTEN, Array


class SharedInfos:
    """Adds every info key to every episode, in the widest dtype. Where a file lacks a key, its rows are zeros."""

    def __init__(self) -> None:
        self._first_arrays: dict[str, Array] = {}
        self._row_counts: list[tuple[np.ndarray, np.ndarray]] = []  # The episodes and row counts of each file.

    def add_segments(
        self, builder: Listing, arrays: dict[str, Array], episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> None:
        """Add rows `starts` to `stops` of one file's info `arrays` to `episodes`."""
        for name, array in arrays.items():
            if name not in self._first_arrays:
                self._first_arrays[name] = array
                builder.segments[name] += [_make_zero_segments(array, *earlier) for earlier in self._row_counts]
            casts, first = builder.casts.get(name, {}), self._first_arrays[name].format.decoded
            if widest := promote_row_specs(casts.get(first, first), array.format.decoded):
                builder.casts[name] = dict.fromkeys([*casts, array.format.decoded], widest)
            builder.segments[name].append((episodes, array, starts, stops))
        for name in self._first_arrays.keys() - arrays.keys():
            builder.segments[name].append(_make_zero_segments(self._first_arrays[name], episodes, stops - starts))
        self._row_counts.append((episodes, stops - starts))


def promote_row_specs(first: RowSpec, second: RowSpec) -> RowSpec | None:
    """Return the row spec that can represent the values of both `first` and `second`, or `None`."""
    if first.shape != second.shape or (first.dtype.kind == "S") != (second.dtype.kind == "S"):
        return None
    return RowSpec(first.shape, np.result_type(first.dtype, second.dtype))


def _make_zero_segments(template: Array, episodes: np.ndarray, row_counts: np.ndarray) -> Segments:
    zeros = Array(template.file, template.path, template.format, int(row_counts.max()), UNWRITTEN)
    return episodes, zeros, 0, row_counts
