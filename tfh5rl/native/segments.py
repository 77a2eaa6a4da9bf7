"""The interface between the sinks and the writers of logs and rings. A segment is consecutive steps of one episode."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

from xxhash import xxh3_64

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.native.format import KeyMetadata

type RowBytes = bytes | memoryview | tuple[bytes, ...]
"""Consecutive rows as flat bytes or, to avoid copying large rows, as a tuple with one item per row."""

type ColumnBytes = dict[str, RowBytes]
"""The rows of each key. Observations and infos have one row more than there are steps."""


@dataclasses.dataclass(eq=False, slots=True)
class EpisodeCursor:
    """The write position of an episode.

    Attributes:
        lane: The index of the env that the episode comes from.
        attrs_json: The episode's attributes as JSON, or empty.
        stored_count: The steps that the caller knows to be stored. After Ctrl-C, the file may have more.
        number: The episode number, which the writer assigns with the first segment.
        position: In a ring, the episode's first row. In a log, the count of its committed steps.
    """

    lane: int
    attrs_json: bytes
    stored_count: int = 0
    number: int = -1
    position: int = -1


class KeySchema(Protocol):
    """The keys to write. `Schema` documents the members."""

    @property
    def revision(self) -> object: ...
    def get_step_bytes(self) -> int: ...
    def get_row_specs(self) -> dict[str, RowSpec]: ...
    def get_keys(self) -> dict[str, KeyMetadata]: ...
    def freeze_keys(self) -> None: ...


class SegmentWriter(Protocol):
    """Owns the files and file locks of one sink. Its methods may raise `OSError`."""

    path: str
    lane_count: int

    def get_max_segment_steps(self) -> int:
        """Return the largest `step_count` that `store` accepts."""

    def store(self, cursor: EpisodeCursor, columns: ColumnBytes, step_count: int, terminated: bool | None) -> None:
        """Append a segment atomically. `terminated` is `None` if the episode continues."""

    def sync(self) -> None:
        """Wait until every stored segment is on the disk."""

    def close(self) -> None:
        """Sync and release the files. After Ctrl-C, a second call completes it."""

    def reset_after_fork(self) -> bool:
        """Drop the parent's files in a forked child, and return whether the child can write."""


def drop_first_rows(columns: ColumnBytes, row_specs: Mapping[str, RowSpec], row_count: int) -> ColumnBytes:
    """Return `columns` without the first `row_count` rows of each key."""
    return {key: split_rows(data, row_specs[key].nbytes, row_count)[1] for key, data in columns.items()}


def split_rows(data: RowBytes, row_bytes: int, index: int) -> tuple[RowBytes, RowBytes]:
    """Return the rows of `data` before and from `index`, which may be negative, without copying them."""
    if isinstance(data, tuple):
        return data[:index], data[index:]
    view = memoryview(data)
    return view[: index * row_bytes], view[index * row_bytes :]


def hash_rows(hasher: xxh3_64, data: RowBytes) -> xxh3_64:
    """Update `hasher` with `data`, and return it."""
    for chunk in data if isinstance(data, tuple) else (data,):
        hasher.update(chunk)
    return hasher
