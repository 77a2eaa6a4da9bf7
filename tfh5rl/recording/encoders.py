"""Validating the values of steps against their row specs, and encoding them as bytes."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfh5rl.columns.base import ColumnArrays
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError, format_names
from tfh5rl.native.segments import ColumnBytes
from tfh5rl.spec import Field
from tfh5rl.utils.names import flatten_tree

_MIN_TEXT_BYTES = 256
_MIN_UNJOINED_ROW_BYTES = 1 << 13  # Copying such a row costs more than hashing and writing it separately.


def convert_to_array(name: str, value: Any) -> np.ndarray:
    """Return `value` of the key `name` as numbers in native byte order, or as fixed-width UTF-8."""
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and array.size and all(isinstance(item, str | bytes) for item in array.flat):
            texts = [item.encode() if isinstance(item, str) else item for item in array.flat]
            array = np.array(texts).reshape(array.shape)
    except (ValueError, TypeError) as error:
        raise DataError(f"The value is not an array ({error}). Pass values of one shape.", key=name) from error
    if array.dtype.kind == "U":
        return np.asarray(np.char.encode(array))
    if array.dtype.kind not in "biufcS":
        raise DataError(f"Expected numbers or text, but got {type(value).__name__}. Convert the value.", key=name)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def choose_stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype that stores `dtype`. Text is widened, since later values may be longer."""
    if dtype.kind not in "OSU":
        return dtype.newbyteorder("=")
    return np.dtype(f"S{max(_MIN_TEXT_BYTES, 1 << (dtype.itemsize - 1).bit_length())}")


def cast_losslessly(name: str, values: np.ndarray, dtype: np.dtype, may_round: bool = False) -> np.ndarray:
    """Return `values` as `dtype`, or raise `DataError` if one would change. `may_round` permits float rounding."""
    if values.dtype == dtype:
        return values
    kinds = values.dtype.kind + dtype.kind
    if kinds != "SS" and ("S" in kinds or (kinds[0] == "c" and kinds[1] != "c")):
        raise DataError(f"The value is {values.dtype}, but the key is {dtype}. Pass values of that kind.", key=name)
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if may_round and dtype.kind in "fc":
            is_preserved = np.isfinite(result) == np.isfinite(values)
        else:
            round_trip = (result.real if kinds[1] == "c" and kinds[0] != "c" else result).astype(values.dtype)
            is_preserved = ((result == values) & (round_trip == values)) | ((values != values) & (result != result))
    if not is_preserved.all():
        hint = "Convert the value, or give the key another dtype in the spec of a new recording."
        raise DataError(
            f"The key is stored as {dtype}, which cannot hold {values[~is_preserved][0]!r}. {hint}", key=name
        )
    return result


class KeyEncoder:
    """Encodes one key with a known `row_spec`. Floats are rounded to its dtype only with `may_round`."""

    def __init__(self, name: str, row_spec: RowSpec, may_round: bool):
        self.name, self.row_spec, self._may_round = name, row_spec, may_round

    def check(self, values: Any, batch_axes: int = 0) -> np.ndarray:
        """Return one value, or rows of values with `batch_axes=1`, as an array that matches `row_spec`."""
        array, shape = convert_to_array(self.name, values), self.row_spec.shape
        if array.shape[batch_axes:] == (1,) and not shape:
            array = array[..., 0]
        if array.ndim < batch_axes or array.shape[batch_axes:] != shape:
            expected = f"rows of shape {shape}" if batch_axes else f"the shape {shape}"
            raise DataError(f"The value has the shape {array.shape}, but needs {expected}. Reshape it.", key=self.name)
        return cast_losslessly(self.name, array, self.row_spec.dtype, self._may_round)

    def make_encode_function(self) -> Callable[[Any], bytes]:
        """Return a function from one value to its bytes. It runs at every step, so common types have a fast path."""
        (shape, dtype), check, ndarray = self.row_spec, self.check, np.ndarray

        def encode_array(value: Any) -> bytes:
            if type(value) is ndarray and value.dtype == dtype and value.shape == shape:
                return value.tobytes()
            return check(value).tobytes()

        if shape or dtype.char not in "?bBhHiIlLqQd":
            return encode_array
        pack = struct.Struct(dtype.char).pack
        fast_types = {dtype.type, bool, *{"f": [float, np.float32], "b": []}.get(dtype.kind, [int, np.int32, np.int64])}

        def encode_scalar(value: Any) -> bytes:
            if type(value) in fast_types or (type(value) is int and dtype.kind == "f" and abs(value) < 1 << 53):
                try:
                    return pack(value)
                except struct.error:
                    pass
            return encode_array(value)

        return encode_scalar


class RoleEncoder:
    """Encodes the observations, the actions or the reward. The first value resolves what the spec omits.

    Attributes:
        fields: The fields from the spec or from an earlier recording.
        key_encoders: The encoder of each key. Empty until the row specs are resolved.
        encode: Validates one value and returns its bytes, or a tuple of bytes for several keys.
    """

    def __init__(self, name: str, fields: Mapping[str, Field]):
        self.name, self.fields = name, dict(fields)
        self.key_encoders: dict[str, KeyEncoder] = {}
        self.encode: Callable[[Any], Any] = self._encode_first
        self.is_absent = False  # Whether the recording has no key of this role.
        self._declared_keys = {key for key, field in fields.items() if field.dtype is not None}

    def resolve(self, row_specs: Mapping[str, RowSpec]) -> None:
        """Fix the keys to `row_specs`. Without any, the role is absent and takes only `None`."""
        if not row_specs:
            self.is_absent, self.encode = True, self._require_none
            return
        key_encoders = {
            key: KeyEncoder(key, row_spec, key in self._declared_keys) for key, row_spec in row_specs.items()
        }
        functions = {key: encoder.make_encode_function() for key, encoder in key_encoders.items()}

        def encode_leaves(value: Any) -> Any:
            leaves = self._flatten_value(value)
            encoded = tuple([encode(leaves[key]) for key, encode in functions.items()])
            return encoded if len(encoded) > 1 else encoded[0]

        encode = functions[self.name] if list(functions) == [self.name] else encode_leaves
        self.key_encoders, self.encode = key_encoders, encode  # Together, so that Ctrl-C cannot separate them.

    def apply_env_fields(self, fields: Mapping[str, Field]) -> None:
        """Adopt an env's `fields` if no keys are known yet. Otherwise count the matching dtypes as declared."""
        if not self.key_encoders and not self.fields and not self.is_absent:
            self.fields, self._declared_keys = dict(fields), set(fields)
        elif self.key_encoders:
            row_specs = {key: encoder.row_spec for key, encoder in self.key_encoders.items()}
            shared_keys = row_specs.keys() & fields.keys()
            self._declared_keys |= {key for key in shared_keys if row_specs[key].dtype == fields[key].dtype}
            self.resolve(row_specs)

    def get_declared_row_specs(self) -> dict[str, RowSpec] | None:
        """Return the row specs, or `None` unless `fields` has every shape and dtype."""
        if not self.fields or any(field.shape is None or field.dtype is None for field in self.fields.values()):
            return None
        return {key: RowSpec(field.shape, choose_stored_dtype(field.dtype)) for key, field in self.fields.items()}

    def check_rows(self, values: Any) -> ColumnArrays:
        """Validate the `values` of many steps, and return them by key without resolving the row specs."""
        if self.is_absent or self._is_omitted(values):
            self._require_none(values)
            return {}
        leaves = self._flatten_value(values)
        encoders = self.key_encoders or {key: self._infer_encoder(key, rows, 1) for key, rows in leaves.items()}
        return {key: encoder.check(leaves[key], 1) for key, encoder in encoders.items()}

    def join_rows(self, encoded: tuple[Any, ...], columns: ColumnBytes) -> None:
        """Concatenate the results of `encode` for consecutive steps, and add them to `columns` by key."""
        rows_by_key = zip(*encoded, strict=True) if len(self.key_encoders) > 1 else (encoded,)
        for key, rows in zip(self.key_encoders, rows_by_key):  # noqa: B905 (Faster.)
            columns[key] = b"".join(rows) if len(rows[0]) < _MIN_UNJOINED_ROW_BYTES else rows

    def encode_row(self, columns: ColumnArrays, row: int) -> Any:
        """Return the result of `encode` for `row` of the validated `columns`."""
        encoded = tuple(columns[key][row : row + 1].tobytes() for key in self.key_encoders)
        return encoded[0] if len(encoded) == 1 else encoded

    def _is_omitted(self, value: Any) -> bool:
        return value is None and self.name != "observations" and not self.fields and not self.key_encoders

    def _require_none(self, value: Any) -> None:
        if value is not None:
            raise DataError(f"The recording has no {self.name}. Pass None, or start a new recording.", key=self.name)

    def _encode_first(self, value: Any) -> Any:
        if self._is_omitted(value):
            return self.resolve({})
        leaves = self._flatten_value(value)
        encoders = {key: self._infer_encoder(key, array, 0) for key, array in leaves.items()}
        for key, encoder in encoders.items():
            encoder.check(leaves[key])
        self.resolve({key: encoder.row_spec for key, encoder in encoders.items()})
        return self.encode(value)

    def _infer_encoder(self, key: str, value: Any, batch_axes: int) -> KeyEncoder:
        array, field = convert_to_array(key, value), self.fields.get(key, Field())
        dtype = array.dtype if field.dtype is None else field.dtype
        if self.name == "rewards" and field.dtype is None and not (batch_axes and dtype.kind == "f"):
            dtype = np.dtype(np.float64)  # An env's rewards are of different types at different steps.
        shape = () if self.name == "rewards" else array.shape[batch_axes:] if field.shape is None else field.shape
        return KeyEncoder(key, RowSpec(shape, choose_stored_dtype(dtype)), key in self._declared_keys)

    def _flatten_value(self, value: Any) -> dict[str, Any]:
        """Return the leaves of `value` by key."""
        names = self.key_encoders.keys() or self.fields.keys()
        leaves = flatten_tree(self.name, value)
        if leaves.keys() == names or (leaves and not names):
            return leaves
        if len(names) == 1 and not isinstance(value, Mapping):
            return dict.fromkeys(names, value)
        unprefixed = {key.removeprefix(f"{self.name}/"): array for key, array in leaves.items()}
        if not unprefixed or unprefixed.keys() != names:
            expected = format_names(names) if names else "at least one"
            problem = f"The value has the keys {format_names(leaves)}, but needs {expected}."
            raise DataError(f"{problem} Pass the same keys at every step.", key=self.name)
        return unprefixed
