"""Columns whose rows a function computes from the same rows of other columns."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT, Column, ColumnArrays, RowRanges
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.rollouts.computed import PickledFunction, convert_to_rows
from tfh5rl.spec import Field

type RowFunction = Callable[[ColumnArrays], Mapping[str, Any]]


class _BlockTransform:
    """Applies `function` to rows of `sources`. Each thread keeps the outputs of its last call until they are read."""

    def __init__(self, catalog: Catalog, sources: dict[str, Column], function: RowFunction):
        self.catalog, self.sources, self._function, self._pending = catalog, sources, function, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockTransform, (self.catalog, self.sources, PickledFunction(self._function))

    def read_output(self, key: str, ranges: RowRanges) -> np.ndarray | None:
        """Return the rows of `key` in `ranges`, or `None` if the function omitted `key`."""
        request, pending = np.stack(ranges[:3]).tobytes(), vars(self._pending)
        if pending.get("request") != request or key not in pending["outputs"]:
            pending.update(request=request, outputs=self.compute_outputs(ranges))
        rows: np.ndarray | None = pending["outputs"].pop(key, None)
        return rows

    def compute_outputs(self, ranges: RowRanges) -> ColumnArrays:
        """Return the function's result for `ranges`."""
        episode, row_count = int(ranges.episode[0]), int(ranges.row_count.sum())
        result = self._function({key: _read_clamped(column, ranges) for key, column in self.sources.items()})
        if not isinstance(result, Mapping) or not result:
            raise TypeError(f"The transform function must return a dict of keys to rows, got {type(result).__name__}.")
        outputs = {key: convert_to_rows(rows, str(self.catalog.names[episode]), key) for key, rows in result.items()}
        for key, rows in outputs.items():
            if len(rows) != row_count:
                problem = f"The transform function returned {len(rows)} rows for {row_count}. Keep the row count."
                raise self.catalog.make_error(problem, episode, key)
        return outputs


class TransformedColumn(Column):
    """The output `key` of `transform` for `episodes`, whose rows have `row_spec`."""

    def __init__(self, transform: _BlockTransform, key: str, row_spec: RowSpec, episodes: np.ndarray):
        self._transform, self._key, sources, spec = transform, key, transform.sources, transform.catalog.spec
        self.lengths = sources[key].lengths if key in sources else np.min([c.lengths for c in sources.values()], axis=0)
        if key in (*spec.action_names, spec.reward_name):
            self.lengths = transform.catalog.steps
        self.row_specs, self.row_spec_index = [row_spec], np.full(len(self.lengths), ABSENT)
        self.row_spec_index[episodes] = 0
        self.decode_granularity = max(column.decode_granularity for column in sources.values())

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        rows = self._transform.read_output(self._key, ranges)
        if rows is None or rows.shape[1:] != out.shape[1:] or not np.can_cast(rows.dtype, out.dtype, "same_kind"):
            actual = "no rows" if rows is None else RowSpec(rows.shape[1:], rows.dtype)
            problem = f"Expected {self.row_specs[0]} from the transform function, got {actual}. Return one row spec."
            raise self._transform.catalog.make_error(problem, int(ranges.episode[0]), self._key)
        out[ranges.split_into_rows().output_offset] = rows


def transform_catalog(catalog: Catalog, episodes: np.ndarray, keys: list[str], function: RowFunction) -> Catalog:
    """Return `catalog` with the columns that `function` computes from `keys`, for `episodes`."""
    if all(catalog.spec[key].per_episode for key in keys):
        raise DataError(f"transform needs a per-step key, got {keys}. Use assign(key, function, per='episode').")
    transform = _BlockTransform(catalog, {key: catalog.columns[key] for key in keys}, function)
    # Two block sizes, because a function that drops rows may return the right count for one.
    for row_count in (1, 3):
        zeros = np.zeros(row_count, np.int64)
        outputs = transform.compute_outputs(RowRanges(zeros + episodes[0], zeros, zeros + 1, zeros))
    columns, fields = dict(catalog.columns), {}
    for key, rows in outputs.items():
        row_spec = RowSpec(rows.shape[1:], rows.dtype)
        if key == catalog.spec.reward_name and row_spec.shape:
            raise DataError(f"A reward is a scalar, but the transform function returned rows of {row_spec}.", key=key)
        is_same_type = key in keys and row_spec.dtype == columns[key].list_row_specs(episodes)[0].dtype
        fields[key] = Field(kind=catalog.spec[key].kind if is_same_type and len(row_spec.shape) > 1 else None)
        columns[key] = TransformedColumn(transform, key, row_spec, episodes)
    return dataclasses.replace(catalog, columns=columns, spec=catalog.spec.with_fields(fields))


def _read_clamped(column: Column, ranges: RowRanges) -> np.ndarray:
    """Return the rows of `ranges`. A column without a row for the final observation repeats its last row there."""
    if (ranges.start + ranges.row_count > column.lengths[ranges.episode]).any():
        ranges = ranges.split_into_rows()
        ranges = ranges._replace(start=np.minimum(ranges.start, column.lengths[ranges.episode] - 1))
    return column.read_packed(ranges)
