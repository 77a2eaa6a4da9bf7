"""The constants and metadata of the native format, which docs/file-format.md describes."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.hdf5.groups import Group
from tfh5rl.spec import EnvSpec, Field, infer_channel_axis, infer_kind

VERSION = 2

ROOT_GROUP = "tfh5rl"
METADATA, STATE, SEGMENTS, ATTRS_JSON = (f"{ROOT_GROUP}/{name}" for name in ("description", "state", "pieces", "notes"))
EXTENTS, GOALS, LANES, EPISODES = (f"{ROOT_GROUP}/{name}" for name in ("extents", "goals", "lanes", "episodes"))
CHECKSUMS, SYNCED, GENERATIONS = (f"{ROOT_GROUP}/{name}" for name in ("checksums", "synced", "generations"))

# An entry is 32 or 64 bytes, so it fits in one sector and a power cut cannot tear it.
SEGMENT_FIELDS = ("episode", "step", "row", "steps", "ended", "terminated", "note_start", "note_stop")
LANE_FIELDS = ("oldest_row", "next_row", "oldest_episode", "next_episode")
EPISODE_FIELDS = ("row", "stop", "terminated", "note_bytes", "number", "salt", "checksum", "reserved")
NO_ROWS, PER_STEP, WITH_FINAL = range(3)
"""The values of `EXTENTS`: whether an episode has no rows of a key, one per step, or also a final one."""

OBSERVATION, ACTION, REWARD, EXTRA, INFO = "observation", "action", "reward", "extra", "info"


@dataclasses.dataclass
class KeyMetadata:
    """The metadata of a stored key. `has_final_row` is whether it has a row for the final observation."""

    role: str
    has_final_row: bool
    field: Field
    path: str = ""
    is_flipped: bool = False  # Whether its JPEG or PNG frames were encoded with their channels reversed.


@dataclasses.dataclass(eq=False)
class FileMetadata:
    """The immutable metadata of a file.

    Attributes:
        kind: `"log"` for episodes that are appended, or `"ring"`.
        keys: The metadata of each key, by name.
        attrs: The user's attributes.
        details: The fields that are specific to `kind`.
        version: The format version of the file that was read.
    """

    kind: str
    keys: dict[str, KeyMetadata]
    attrs: dict[str, Any]
    details: dict[str, Any]
    version: int = VERSION

    @classmethod
    def read(cls, root: Group) -> FileMetadata:
        """Read the metadata of the file of `root`."""
        stored = json.loads(root[METADATA][()].tobytes())
        if stored["version"] > VERSION:
            problem = f"The file has format version {stored['version']}, and this release reads up to {VERSION}."
            raise DataError(f"{problem} Upgrade tfh5rl.", root.file.name)
        keys = {}
        for name, key in stored["keys"].items():
            low, high = (_decode_limit(key[limit]) for limit in ("low", "high"))
            field = Field(low=low, high=high, channel_axis=key["channel_axis"])
            field = dataclasses.replace(field, kind=key.get("kind"), per_episode=key.get("per_episode", False))
            keys[name] = KeyMetadata(key["role"], key["final"], field, key["path"], key.get("flipped", False))
        return cls(stored["kind"], keys, stored["attrs"], stored["details"], stored["version"])

    def encode(self) -> np.ndarray:
        """Return the metadata as JSON bytes, and assign each key its dataset `path`."""
        paths = _assign_paths(self.keys)
        keys = {}
        for name, key in self.keys.items():
            key.path, field = paths[name], key.field
            keys[name] = {"path": key.path, "role": key.role, "final": key.has_final_row}
            low, high = _encode_limit(field.low), _encode_limit(field.high)
            keys[name] |= {"low": low, "high": high, "channel_axis": field.channel_axis}
            keys[name] |= _encode_optional_attributes(field) | ({"flipped": True} if key.is_flipped else {})
        stored = {"version": VERSION, "kind": self.kind, "keys": keys, "attrs": self.attrs, "details": self.details}
        return np.frombuffer(encode_json(stored), np.uint8)

    def get_names_by_role(self, role: str) -> list[str]:
        """Return the names of the keys that have `role`."""
        return [name for name, key in self.keys.items() if key.role == role]

    @property
    def spec(self) -> EnvSpec:
        """The keys' roles and fields."""
        roles = [[OBSERVATION], [ACTION], [REWARD], [EXTRA, INFO]]
        fields = [{name: key.field for name, key in self.keys.items() if key.role in role} for role in roles]
        return EnvSpec(fields[0], fields[1], fields[2], extras=fields[3])


def encode_json(value: Any) -> bytes:
    """Return `value` as compact JSON, in which arrays are lists and bytes are text."""
    return json.dumps(value, separators=(",", ":"), default=_to_json_value).encode()


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    raise TypeError(f"attrs are stored as JSON, which cannot hold a {type(value).__name__}. Convert it to text.")


def _assign_paths(names: Iterable[str]) -> dict[str, str]:
    """Return each key's dataset path: its name, unless that is invalid in HDF5 or is a group of another key."""
    parts = {name: name.split("/") for name in names}
    groups = {"/".join(path[:depth]) for path in parts.values() for depth in range(1, len(path))}

    def is_valid(name: str) -> bool:
        is_reserved = name in groups or parts[name][0] == ROOT_GROUP
        return not is_reserved and name.isprintable() and {"", "."}.isdisjoint(parts[name])

    return {name: name if is_valid(name) else f"{ROOT_GROUP}/columns/{index}" for index, name in enumerate(parts)}


def _encode_optional_attributes(field: Field) -> dict[str, Any]:
    """Return the `kind` and `per_episode` of `field`, where a reader would not infer them."""
    kind = field.kind
    if field.shape is not None and field.dtype is not None:
        axis = infer_channel_axis(field.shape) if field.channel_axis is None else field.channel_axis
        kind = None if kind == infer_kind(field.shape, field.dtype, axis) else kind
    return {name: value for name, value in (("kind", kind), ("per_episode", field.per_episode)) if value}


def _encode_limit(limit: Any) -> dict[str, Any] | None:
    if limit is None:
        return None
    values = np.asarray(limit)
    return {"shape": values.shape, "values": values.ravel()[: 1 if len(np.unique(values)) == 1 else None]}


def _decode_limit(stored: dict[str, Any] | None) -> Any:
    if stored is None:
        return None
    values = np.array(stored["values"])
    return (np.broadcast_to(values[0], stored["shape"]) if len(values) == 1 else values.reshape(stored["shape"]))[()]
