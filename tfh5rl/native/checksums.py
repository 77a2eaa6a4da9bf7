"""Checksums of a log's and a ring's rows, which show what reached the disk before a power cut."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tfh5rl.hdf5.groups import Group
from tfh5rl.native import format as stored
from tfh5rl.native.format import FileMetadata

CHECKPOINT_SEGMENTS = 8
"""The number of segments between the stored checkpoints of a log's running checksum."""

CHECKSUM_MASK = (1 << 63) - 1
"""A stored checksum is the part of an XXH3 that fits a non-negative int64."""

_SEGMENT_FIELDS = struct.Struct("<5q")


class RawDatasets(NamedTuple):
    """The stored bytes of contiguous datasets. `addresses` has each one's offset and row size, by path."""

    read_into: Callable[[int, memoryview], None]
    addresses: Mapping[str, tuple[int, int]]

    @classmethod
    def from_root(cls, root: Group) -> RawDatasets:
        """Locate every dataset below `root`."""
        arrays = root.arrays()
        if any(array.format.chunks for array in arrays.values()):
            raise ValueError("an unfinished file has chunked datasets")
        return cls(root.file.read_into, {path: (a.address, a.format.stored.nbytes) for path, a in arrays.items()})

    def read_rows(self, path: str, row: int, row_count: int) -> np.ndarray:
        """Return the bytes of `row_count` rows of the dataset at `path`, from `row` on."""
        address, row_bytes = self.addresses[path]
        data = np.empty(row_count * row_bytes, np.uint8)
        if len(data):
            self.read_into(address + row * row_bytes, data.data)
        return data


def count_intact_segments(root: Group, metadata: FileMetadata, state: Sequence[int], table: np.ndarray) -> int:
    """Count the segments of `table` up to the last matching checksum. Only those after the last sync are read."""
    segment_count, _, final_checksum, intact_count, checksum = state
    if not 0 <= intact_count <= segment_count:
        raise ValueError(f"{intact_count} of {segment_count} segments are counted as synced")
    if intact_count == segment_count:
        return segment_count
    datasets, checkpoints = RawDatasets.from_root(root), root[stored.CHECKSUMS][()].tolist()
    row_limit, text_limit = min(len(root[key.path]) for key in metadata.keys.values()), len(root[stored.ATTRS_JSON])
    for index in range(intact_count, segment_count):
        episode, _, row, steps, _, _, text_start, text_stop = table[index].tolist()
        if not (0 <= row < row + steps < row_limit and 0 <= text_start <= text_stop <= text_limit):
            break
        is_continuation = int(index > 0 and table[index - 1, 0] == episode)
        for key in metadata.keys.values():
            first_row = row + (key.has_final_row and is_continuation)
            rows = datasets.read_rows(key.path, first_row, row + steps + key.has_final_row - first_row)
            checksum = xxh3_64_intdigest(rows.data, checksum)
        attrs_json = datasets.read_rows(stored.ATTRS_JSON, text_start, text_stop - text_start).tobytes()
        checksum = xxh3_64_intdigest(attrs_json + table[index].tobytes(), checksum) & CHECKSUM_MASK
        checkpoint, remainder = divmod(index + 1, CHECKPOINT_SEGMENTS)
        matches_checkpoint = not remainder and checksum == checkpoints[checkpoint - 1]
        if matches_checkpoint or (index + 1 == segment_count and checksum == final_checksum):
            intact_count = index + 1
    return intact_count


class RingEntry(NamedTuple):
    """A row of a ring's episode table."""

    row: int
    stop: int
    terminated: int
    attrs_bytes: int
    number: int = 0
    salt: int = 0
    checksum: int = 0
    reserved: int = 0


def combine_checksums(
    number: int, row: int, salt: int, stop: int, terminated: int, hashers: Sequence[xxh3_64], attrs_json: bytes
) -> int:
    """Return the checksum of a segment that ends before row `stop`, in the episode that begins at `row`."""
    data = [_SEGMENT_FIELDS.pack(number, row, salt, stop, terminated), *map(xxh3_64.digest, hashers), attrs_json]
    return xxh3_64_intdigest(b"".join(data)) & CHECKSUM_MASK


class _Extent(NamedTuple):
    """Consecutive rows and their episodes, in the order of `LANE_FIELDS`."""

    start: int
    stop: int
    first_episode: int
    stop_episode: int


class RingSegments:
    """A ring's episodes, cut into segments at every multiple of `segment` rows. Each segment has a checksum."""

    def __init__(self, datasets: RawDatasets, metadata: FileMetadata):
        self._datasets, self._keys = datasets, list(metadata.keys.values())
        self._row_count, self._entry_count = metadata.details["rows"], metadata.details["slots"]
        self._segment_rows = metadata.details.get("segment", 1)
        self.slot_count = count_segment_slots(self._row_count, self._segment_rows)

    def get_slot(self, lane: int, row: int) -> int:
        """Return the index in `CHECKSUMS` of the segment that contains the step at `row` of `lane`."""
        return int(lane * self.slot_count + row // self._segment_rows % self.slot_count)

    def list_segments(self, entry: RingEntry, oldest_row: int, next_row: int) -> Iterator[tuple[int, int]]:
        """Yield the (start, stop) of the steps of each segment that has a row from `oldest_row` to `next_row`."""
        start = max(entry.row, (oldest_row - 1) // self._segment_rows * self._segment_rows)
        while start < min(entry.stop - 1, next_row):
            stop = min((start // self._segment_rows + 1) * self._segment_rows, entry.stop - 1)
            yield start, stop
            start = stop

    def hash_keys(self, lane: int, entry: RingEntry, start: int, stop: int) -> list[xxh3_64]:
        """Return a hasher per key, updated with its rows in the segment of the steps from `start` to `stop`."""
        hashers = [xxh3_64() for _ in self._keys]
        for key, hasher in zip(self._keys, hashers, strict=True):
            row = start + (key.has_final_row and start > entry.row)
            while row < stop + key.has_final_row:
                offset = row % self._row_count
                row_count = min(stop + key.has_final_row - row, self._row_count - offset)
                hasher.update(self._datasets.read_rows(key.path, lane * self._row_count + offset, row_count).data)
                row += row_count
        return hashers

    def compute_checksum(self, lane: int, entry: RingEntry, start: int, stop: int) -> int:
        """Return the checksum of the stored segment of the steps from `start` to `stop`."""
        slot = lane * self._entry_count + entry.number % self._entry_count
        attrs_json = self._datasets.read_rows(stored.ATTRS_JSON, slot, entry.attrs_bytes > 0)[
            : entry.attrs_bytes
        ].tobytes()
        terminated = entry.terminated and stop + 1 == entry.stop
        hashers = self.hash_keys(lane, entry, start, stop)
        return combine_checksums(entry.number, entry.row, entry.salt, stop + 1, terminated, hashers, attrs_json)

    def recover_lane(self, lane: int, state: Sequence[int], entries: np.ndarray) -> tuple[int, ...]:
        """Return `state` narrowed to consecutive intact rows. Those up to the lane's last sync take priority."""
        oldest_row, next_row, oldest_episode, next_episode = state
        synced = RingEntry(*self._datasets.read_rows(stored.SYNCED, lane, 1).view("<i8").tolist())
        extents: list[_Extent] = []
        for number in range(oldest_episode, next_episode):
            entry = RingEntry(*entries[number % self._entry_count].tolist())
            if entry.number != number:  # The slot was never written, or a newer episode has reused it.
                continue
            # An episode that was open at the sync has had its entry overwritten since.
            versions = {entry, synced} if (synced.number, synced.salt) == (number, entry.salt) else {entry}
            intact = sorted(rows for v in versions for rows in self._iter_intact(lane, v, oldest_row, next_row))
            for start, stop in _merge_ranges(intact):
                start, stop = max(start, oldest_row), min(stop, next_row)
                is_adjacent = extents and extents[-1].stop == start == entry.row and extents[-1].stop_episode == number
                if is_adjacent and RingEntry(*entries[(number - 1) % self._entry_count]).stop == start:
                    extents[-1] = extents[-1]._replace(stop=stop, stop_episode=number + 1)
                elif stop - start >= 2:
                    extents.append(_Extent(start, stop, number, number + 1))
        return max(
            extents,
            key=lambda extent: (extent.start < synced.stop <= extent.stop, extent.stop - extent.start),
            default=(next_row, next_row, next_episode, next_episode),
        )

    def _iter_intact(self, lane: int, entry: RingEntry, oldest_row: int, next_row: int) -> Iterator[tuple[int, int]]:
        for start, stop in self.list_segments(entry, oldest_row, next_row):
            expected = entry.checksum
            if stop + 1 < entry.stop:
                expected = int(self._datasets.read_rows(stored.CHECKSUMS, self.get_slot(lane, start), 1).view("<i8")[0])
            if self.compute_checksum(lane, entry, start, stop) == expected:
                yield start + (start > entry.row), stop + 1


def count_segment_slots(lane_rows: int, segment_rows: int) -> int:
    """Return the number of rows of `CHECKSUMS` per lane."""
    return lane_rows // segment_rows + 2


def _merge_ranges(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged
