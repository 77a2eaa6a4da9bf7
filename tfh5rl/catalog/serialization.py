"""Serialises catalogs as JSON followed by raw arrays. Deserialisation creates only the types listed here."""

import dataclasses
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfh5rl.catalog.attrs import FileAttrs, StoredAttrs
from tfh5rl.catalog.table import Catalog, UnservedDataset
from tfh5rl.catalog.tasks import TaskColumn
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.hdf5.column import Hdf5Column
from tfh5rl.hdf5.formats import StorageFormat
from tfh5rl.spec import EnvSpec, Field

_RECORD_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Catalog,
        FileAttrs,
        StoredAttrs,
        UnservedDataset,
        Hdf5Column,
        TaskColumn,
        Field,
        RowSpec,
        StorageFormat,
    )
}
_JSON_TYPES = {str, int, float, bool, type(None)}
_HEADER = struct.Struct("<QQ")  # The checksum of all that follows, and the length of the JSON.
_ALIGNMENT = 16


class SerializationError(Exception):
    """A value has a type that cannot be restored exactly."""


def serialize(value: Any, externals: Sequence[object] = ()) -> list[Any]:
    """Return `value` as buffers to concatenate. `externals` are stored as references, which `deserialize` resolves."""
    encoder = _Encoder(externals)
    text = json.dumps(encoder.encode(value), separators=(",", ":")).encode()
    parts = [text + b" " * (-len(text) % _ALIGNMENT), *encoder.buffers]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [_HEADER.pack(checksum, len(parts[0])), *parts]


def deserialize(data: np.ndarray, externals: Sequence[object] = ()) -> Any:
    """Return the value that `serialize` stored. Arrays are views of `data`. Damaged bytes raise a `ValueError`."""
    checksum, length = _HEADER.unpack(data[: _HEADER.size].tobytes().ljust(_HEADER.size))
    text, arrays = data[_HEADER.size :][:length], data[_HEADER.size :][length:]
    if zlib.crc32(data[_HEADER.size :].data) != checksum or len(text) != length:
        raise ValueError("The serialised data does not match its checksum.")
    arrays_by_offset: dict[int, np.ndarray] = {}

    def decode(node: Any) -> Any:
        if type(node) is not list:
            return node
        kind, *parts = node
        if kind in _RECORD_TYPES:
            return _RECORD_TYPES[kind](*map(decode, parts))
        if kind in ("array", "scalar"):
            offset, dtype, shape = parts
            if offset not in arrays_by_offset:  # NumPy refuses to create object arrays from a buffer.
                arrays_by_offset[offset] = np.frombuffer(arrays, dtype, int(np.prod(shape)), offset).reshape(shape)
            return arrays_by_offset[offset] if kind == "array" else arrays_by_offset[offset][()]
        if kind == "dict":
            return dict(zip(map(decode, parts[::2]), map(decode, parts[1::2]), strict=True))
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(decode, parts))
        if kind == "EnvSpec":
            spec = EnvSpec()
            vars(spec).update(decode(parts[0]))
            return spec
        decoders: dict[str, Any] = {"external": externals.__getitem__, "bytes": bytes.fromhex, "dtype": np.dtype}
        return decoders[kind](parts[0])

    return decode(json.loads(text.tobytes()))


class _Encoder:
    def __init__(self, externals: Sequence[object]):
        self.buffers: list[Any] = []
        self._size = 0
        self._nodes: dict[int, list[Any]] = {id(value): ["external", index] for index, value in enumerate(externals)}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _JSON_TYPES:
            return value
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if kind in (list, tuple):
            return [kind.__name__, *map(self.encode, value)]
        if kind is dict:
            return ["dict", *(self.encode(part) for pair in value.items() for part in pair)]
        if _RECORD_TYPES.get(kind.__name__) is kind:
            parts = value if isinstance(value, tuple) else [getattr(value, f.name) for f in dataclasses.fields(value)]
            return [kind.__name__, *map(self.encode, parts)]
        if kind is EnvSpec:
            return ["EnvSpec", self.encode(vars(value))]
        if kind is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, np.dtype) and np.dtype(value.str) == value:
            return ["dtype", value.str]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            return self._add_array(value)
        raise SerializationError(f"A {kind.__name__} cannot be serialised.")

    def _add_array(self, value: Any) -> list[Any]:
        array = np.asarray(value)
        node = ["array" if array is value else "scalar", self._size, array.dtype.str, array.shape]
        padding = _ALIGNMENT - array.nbytes % _ALIGNMENT  # Never 0, so that each array has a unique offset.
        self.buffers += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, bytes(padding)]
        self._size += array.nbytes + padding
        self._nodes[id(value)] = node
        return node
