"""Encoding infos, whose keys may differ from step to step."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import view_bytes
from tfh5rl.native.infos import promote_row_specs
from tfh5rl.native.segments import ColumnBytes
from tfh5rl.recording.encoders import KeyEncoder, choose_stored_dtype, convert_to_array
from tfh5rl.spec import Field
from tfh5rl.utils.names import flatten_tree
from tfh5rl.utils.threads import Lock

PRESENCE_PREFIX = "present/"

type EncodedInfo = dict[str, Any] | None

_PYTHON_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}


class InfoEncoder:
    """Each key is stored with a presence mask, `present/<key>`, that distinguishes a missing value from a zero.

    Attributes:
        row_specs: The row spec of each key so far. A dtype is promoted for a later value, unless the spec declares it.
        is_frozen: Whether `row_specs` can no longer change. New keys are then skipped.
    """

    def __init__(self, fields: Mapping[str, Field], lock: Lock):
        self.row_specs = {
            name: RowSpec(field.shape or (), choose_stored_dtype(field.dtype))
            for name, field in fields.items()
            if name.startswith("infos/") and field.dtype is not None
        }
        self.is_frozen, self._lock = False, lock
        self._declared_keys, self._skipped_keys = set(self.row_specs), set[str]()

    def encode(self, info: Mapping[str, Any]) -> EncodedInfo:
        """Validate `info`, and return a flat copy of it."""
        if not isinstance(info, Mapping):
            raise TypeError(f"info must be a dict, but is a {type(info).__name__}.")
        encoded, changed = {}, {}
        for name, value in flatten_tree("infos", info).items():
            row_spec = self.row_specs.get(name)
            has_same_type = row_spec == ((), _PYTHON_DTYPES.get(type(value), ""))
            if has_same_type and (type(value) is not int or abs(value) < 1 << 63):
                encoded[name] = value
            elif value is not None:
                try:
                    encoded[name], promoted = self._check_value(name, value)
                except DataError as error:
                    if name in self._declared_keys:
                        raise
                    self._warn_skipped(name, error.problem)
                else:
                    if promoted != row_spec:
                        changed[name] = promoted
        if changed:
            with self._lock:  # Another thread may be storing columns of the current row specs.
                self.row_specs = self.row_specs | changed
        return encoded

    def join_rows(self, infos: Sequence[EncodedInfo]) -> ColumnBytes:
        """Concatenate the results of `encode` into a column and a presence mask for each key."""
        columns: ColumnBytes = {}
        for name, row_spec in self.row_specs.items():
            rows = [row for row, info in enumerate(infos) if info and name in info]
            values, present = np.zeros((len(infos), *row_spec.shape), row_spec.dtype), np.zeros(len(infos), bool)
            if rows:
                values[rows], present[rows] = [info[name] for info in infos if info and name in info], True
            columns[name], columns[PRESENCE_PREFIX + name] = view_bytes(values), view_bytes(present)
        return columns

    def _check_value(self, name: str, value: Any) -> tuple[np.ndarray, RowSpec]:
        """Return a copy of `value`, and the row spec that the key `name` has from now on."""
        array, row_spec = convert_to_array(name, value).copy(), self.row_specs.get(name)
        if row_spec and (self.is_frozen or name in self._declared_keys):
            return KeyEncoder(name, row_spec, name in self._declared_keys).check(array), row_spec
        if self.is_frozen:
            hint = "Give it a Field with a dtype in the spec's extras."
            raise DataError(f"A buffer's keys are fixed at its first step. {hint}")
        actual = RowSpec(array.shape, choose_stored_dtype(array.dtype))
        if promoted := promote_row_specs(row_spec or actual, actual):
            return array, promoted
        raise DataError(f"The value is {actual}, but was {row_spec} before. Use one shape and kind.")

    def _warn_skipped(self, name: str, reason: str) -> None:
        """Warn once per key. Users do not control an env's infos, so an invalid one must not stop the recording."""
        if name not in self._skipped_keys:
            self._skipped_keys.add(name)
            warnings.warn(f"{name!r} is not recorded. {reason}", stacklevel=4)
