"""The file of a `ReplayBuffer`: appending to its lanes, dropping their oldest steps, and reading rows back."""

import dataclasses
import mmap
import os
import secrets
import struct
from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.hdf5.arrays import view_bytes
from tfh5rl.native import format as stored
from tfh5rl.native import ring_reader
from tfh5rl.native.checksums import RawDatasets, RingEntry, RingSegments, combine_checksums, count_segment_slots
from tfh5rl.native.files import BYTE_DTYPE, INDEX_DTYPE, WritableFile, make_table_shape, pack_integers
from tfh5rl.native.format import ATTRS_JSON, CHECKSUMS, EPISODE_FIELDS, EPISODES, LANE_FIELDS, LANES, FileMetadata
from tfh5rl.native.generation_reader import GENERATION_SLOTS
from tfh5rl.native.ring_reader import LANE_STATE, NEXT_EPISODE, NEXT_ROW, OLDEST_EPISODE, OLDEST_ROW, RingDimensions
from tfh5rl.native.segments import ColumnBytes, hash_rows, split_rows

MAX_ATTRS_BYTES = 128

_STEPS_PER_EPISODE = 8  # Each episode needs a row for its final observation. With shorter episodes, the file grows.
_MIN_RESERVE_BYTES = 1 << 16
_MAX_MAPPED_BYTES = 64 << 20  # A larger key is read with system calls, so that it does not count as resident memory.
_COPY_BLOCK_BYTES = 4 << 20
_CHECKSUMS_PER_LANE, _MAX_CHECKSUM_BYTES = 32, 4 << 20

_ENTRY = struct.Struct(f"<{len(EPISODE_FIELDS)}q")

type _Tail = tuple[bytes, int, int, list[xxh3_64]]
"""A lane's packed state, its newest episode's first row and salt, and each key's hasher of the last checksum range."""


def plan_dimensions(
    capacity: int, lanes: int, step_bytes: int, segment_steps: int, episodes: int = 0
) -> RingDimensions:
    """Return the dimensions of a ring with slots for at least `episodes` episodes in each lane."""
    lane_steps, margin = -(-capacity // lanes), segment_steps + 1
    min_episodes = _MIN_RESERVE_BYTES // lanes // (step_bytes + MAX_ATTRS_BYTES)
    episodes = min(lane_steps, max(lane_steps // _STEPS_PER_EPISODE, min_episodes, episodes, 2))
    checksum_rows = max(margin, min(lane_steps // _CHECKSUMS_PER_LANE, _MAX_CHECKSUM_BYTES // step_bytes))
    # The additional `checksum_rows` keep the oldest checksum range complete, so that it can be verified.
    row_count = lane_steps + episodes + margin + checksum_rows + 1
    return RingDimensions(capacity, lanes, row_count, episodes + 1, margin, checksum_rows)


def divide_capacity(capacity: int, lane_count: int) -> list[int]:
    """Return the step capacity of each lane."""
    return [capacity // lane_count + (lane < capacity % lane_count) for lane in range(lane_count)]


class Ring:
    """An open ring file. A write never touches a row that the lane's state counts, and the state is written last.

    Attributes:
        state: The `LANE_FIELDS` of each lane. Like `table`, it is a view of the file.
        table: The episode entries, by lane and slot.
    """

    def __init__(self, file: WritableFile, metadata: FileMetadata, row_specs: Mapping[str, RowSpec]):
        self.file, self.metadata, self.row_specs = file, metadata, dict(row_specs)
        self.dimensions = RingDimensions.from_details(metadata.details)
        capacity, lane_count, row_count, slot_count, *_ = self.dimensions
        self._capacities, self._columns = divide_capacity(capacity, lane_count), file.list_columns(metadata)
        # Only reads use the map. A write to it on a full disk would raise SIGBUS.
        self._map = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        self._state_offset = file.dataset_offsets[LANES][0]
        self._table_offset, entry_bytes = file.dataset_offsets[EPISODES]  # Version 1 has shorter entries.
        self.state = np.ndarray((lane_count, len(LANE_FIELDS)), INDEX_DTYPE, self._map, self._state_offset)
        table_shape = lane_count, slot_count, entry_bytes // INDEX_DTYPE.itemsize
        self.table = np.ndarray(table_shape, INDEX_DTYPE, self._map, self._table_offset)
        self.datasets = RawDatasets(file.read_into, file.dataset_offsets)
        self._segments, self._salt = RingSegments(self.datasets, metadata), _generate_salt()
        self._tails: list[_Tail | None] = [None] * lane_count
        self._mapped_columns = {
            key: np.ndarray((lane_count * row_count, *row_specs[key].shape), row_specs[key].dtype, self._map, offset)
            for key, offset, row_bytes, _ in self._columns
            if lane_count * row_count * row_bytes <= _MAX_MAPPED_BYTES
        }

    @classmethod
    def create_temporary(
        cls, path: str, metadata: FileMetadata, row_specs: Mapping[str, RowSpec], dimensions: RingDimensions
    ) -> Ring:
        """Create an empty ring in a temporary file beside `path`."""
        metadata = dataclasses.replace(metadata, details=dimensions.to_details(), version=stored.VERSION)
        _, lane_count, row_count, slot_count, _, checksum_rows = dimensions
        tables = {
            LANES: make_table_shape(lane_count, len(LANE_FIELDS)),
            stored.STATE: make_table_shape(2),
            stored.GENERATIONS: make_table_shape(GENERATION_SLOTS, 2),
            stored.SYNCED: make_table_shape(lane_count, len(EPISODE_FIELDS)),
            CHECKSUMS: make_table_shape(lane_count * count_segment_slots(row_count, checksum_rows)),
            EPISODES: make_table_shape(lane_count * slot_count, len(EPISODE_FIELDS)),
            ATTRS_JSON: (lane_count * slot_count, RowSpec((MAX_ATTRS_BYTES,), BYTE_DTYPE)),
        }
        file = WritableFile.create_temporary(path, metadata, row_specs, lane_count * row_count, tables)
        with file.discard_on_error():
            file.write_rows(LANES, 0, bytes(lane_count * LANE_STATE.size))  # Even reading a hole can need disk space.
            return cls(file, metadata, row_specs)

    def resume_lane(self, lane: int) -> _Tail:
        """Return the tail of `lane`. After Ctrl-C or recovery, first truncate its newest entry to its state."""
        if tail := self._tails[lane]:
            return tail
        oldest_row, next_row, oldest_episode, next_episode = self.get_lane_state(lane)
        state = LANE_STATE.pack(oldest_row, next_row, oldest_episode, next_episode)
        tail, self._salt = (state, 0, 0, [xxh3_64() for _ in self._columns]), _generate_salt()
        if next_episode > oldest_episode:
            entry = RingEntry(*self.table[lane, (next_episode - 1) % self.dimensions.slot_count].tolist())
            if entry.stop != next_row:
                self._write_entry(lane, entry := entry._replace(stop=next_row, terminated=False), next_row - 1)
            *_, last_range = self._segments.list_segments(entry, max(oldest_row, next_row - 1), next_row)
            tail = state, entry.row, entry.salt, self._segments.hash_keys(lane, entry, *last_range)
        self._tails[lane] = tail
        return tail

    def is_current(self, lane: int, generation_offset: int, generation_entry: bytes) -> bool:
        """Return whether the file has `generation_entry` and the last segment of `lane`, unlike an older copy."""
        tail, offset = self._tails[lane], self._state_offset + lane * LANE_STATE.size
        if tail and self._map[offset : offset + LANE_STATE.size] != tail[0]:
            return False
        return self._map[generation_offset : generation_offset + len(generation_entry)] == generation_entry

    def get_lane_state(self, lane: int) -> tuple[int, ...]:
        """Return the `LANE_FIELDS` of `lane`."""
        return LANE_STATE.unpack_from(self._map, self._state_offset + lane * LANE_STATE.size)

    def count_steps(self, lane: int) -> int:
        """Return the number of steps that are stored in `lane`."""
        oldest_row, next_row, oldest_episode, next_episode = self.get_lane_state(lane)
        return next_row - oldest_row - (next_episode - oldest_episode)

    def count_received_steps(self) -> list[int]:
        """Return the number of steps that each lane has ever stored."""
        return list((self.state[:, NEXT_ROW] - self.state[:, NEXT_EPISODE]).tolist())

    def append(
        self, lane: int, row: int, episode: int, columns: ColumnBytes, step_count: int, terminated: bool, attrs: bytes
    ) -> None:
        """Write a segment of the episode number `episode` at `row`, which follows the last step of `lane`."""
        file, (_, _, row_count, slot_count, _, checksum_rows) = self.file, self.dimensions
        state, first_row, salt, hashers = self._tails[lane] or self.resume_lane(lane)
        self._tails[lane] = None
        oldest_row, _, oldest_episode, next_episode = LANE_STATE.unpack(state)
        next_row, slot, lane_row = row + step_count + 1, lane * slot_count + episode % slot_count, lane * row_count
        if is_new := episode == next_episode:
            first_row, salt = row, self._salt
        boundary = (next_row - 2) // checksum_rows * checksum_rows  # A segment crosses at most one.
        crosses_boundary, finished_hashers = row <= boundary and first_row < boundary, []
        for (key, offset, row_bytes, has_final_row), hasher in zip(self._columns, hashers):  # noqa: B905 (Faster.)
            data, index = columns[key], row % row_count
            if is_new:
                hasher.reset()
            elif has_final_row:  # The previous segment ended with this one's first row.
                data, index = split_rows(data, row_bytes, 1)[1], (row + 1) % row_count
            if crosses_boundary:
                head, tail = split_rows(data, row_bytes, boundary - row - step_count)
                finished_hashers.append(hash_rows(hasher, head).copy())
                hasher.reset()
                hash_rows(hasher, tail)
            elif isinstance(data, bytes):
                hasher.update(data)
            else:
                hash_rows(hasher, data)
            if index + step_count + (is_new and has_final_row) > row_count:
                data, wrapped = split_rows(data, row_bytes, row_count - index)
                file.write_at(offset + lane_row * row_bytes, wrapped)
            file.write_at(offset + (lane_row + index) * row_bytes, data)
        if is_new and attrs:
            file.write_rows(ATTRS_JSON, slot, attrs)
        if crosses_boundary:
            checksum = combine_checksums(episode, first_row, salt, boundary + 1, False, finished_hashers, attrs)
            file.write_rows(CHECKSUMS, self._segments.get_slot(lane, boundary - 1), pack_integers(checksum))
        checksum = combine_checksums(episode, first_row, salt, next_row, terminated, hashers, attrs)
        entry = _ENTRY.pack(first_row, next_row, terminated, len(attrs), episode, salt, checksum, 0)
        file.write_at(self._table_offset + slot * len(entry), entry)
        next_episode += is_new
        oldest_step = next_row - next_episode - self._capacities[lane]
        if oldest_step > oldest_row - oldest_episode:
            while oldest_episode < episode and self._get_first_step(lane, oldest_episode + 1) <= oldest_step:
                oldest_episode += 1
            oldest_row = oldest_step + oldest_episode
        state = LANE_STATE.pack(oldest_row, next_row, oldest_episode, next_episode)
        file.write_at(self._state_offset + lane * len(state), state)
        self._tails[lane] = state, first_row, salt, hashers

    def locate_steps(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lane, episode number and row of the steps at `indices`, counted lane by lane from the oldest."""
        state, slot_count, table = self.state, self.dimensions.slot_count, self.table.reshape(-1)
        start, stop = state[:, OLDEST_ROW] - state[:, OLDEST_EPISODE], state[:, NEXT_ROW] - state[:, NEXT_EPISODE]
        lane_ends = np.cumsum(stop - start)
        lane = np.searchsorted(lane_ends, indices, "right")
        step, episode = indices + (stop - lane_ends).take(lane), state[:, OLDEST_EPISODE].take(lane)
        newest, first_slot = state[:, NEXT_EPISODE].take(lane) - 1, lane * slot_count
        # A binary search. Each earlier episode has one row that is not a step.
        for bit in reversed(range(int((newest - episode).max(initial=0)).bit_length())):
            candidate = np.minimum(episode + (1 << bit), newest)
            first_row = table.take((first_slot + candidate % slot_count) * len(EPISODE_FIELDS) + ring_reader.ROW)
            np.copyto(episode, candidate, where=first_row - candidate <= step)
        return lane, episode, step + episode

    def gather_rows(self, key: str, lane: np.ndarray, row: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the rows of `key` at `lane` and `row`."""
        indices = lane * self.dimensions.row_count + row % self.dimensions.row_count
        if key in self._mapped_columns:
            self._mapped_columns[key].take(indices, axis=0, out=out, mode="clip")
        elif indices.size:
            key_offset, row_bytes = self.file.dataset_offsets[self.metadata.keys[key].path]
            buffer, indices = view_bytes(out), indices.ravel()
            run_starts = np.flatnonzero(np.diff(indices, prepend=-2, append=-2) != 1)
            starts, offsets = (run_starts * row_bytes).tolist(), key_offset + indices[run_starts[:-1]] * row_bytes
            for start, stop, offset in zip(starts, starts[1:], offsets.tolist(), strict=False):
                self.file.read_into(offset, buffer[start:stop])

    def copy_with_more_slots(self, state: np.ndarray, episode_count: int) -> Ring:
        """Copy the rows that `state` counts to a temporary ring with slots for `episode_count` episodes per lane."""
        old, step_bytes = self.dimensions, sum(row_spec.nbytes for row_spec in self.row_specs.values())
        new = plan_dimensions(old.capacity, old.lane_count, step_bytes, old.margin - 1, episode_count)
        ring = Ring.create_temporary(self.file.path, self.metadata, self.row_specs, new)
        with ring.file.discard_on_error():
            for lane, (oldest_row, next_row, oldest_episode, next_episode) in enumerate(state.tolist()):
                for key in self.metadata.keys.values():
                    self._copy_rows(ring, key.path, lane, range(oldest_row, next_row), old.row_count, new.row_count)
                self._copy_rows(
                    ring, ATTRS_JSON, lane, range(oldest_episode, next_episode), old.slot_count, new.slot_count
                )
            spans = ring_reader.get_episode_spans(state, self.table, *ring_reader.list_episodes(state))
            start, stop = spans.first_row - spans.first_step, spans.first_row + spans.steps + 1
            attrs_bytes = self.table[spans.lane, spans.number % old.slot_count, ring_reader.ATTRS_BYTES]
            fields = spans.lane, spans.first_row, start, stop, spans.terminated, attrs_bytes, spans.number
            for lane, oldest_row, *entry in np.column_stack(fields).tolist():
                ring._write_entry(lane, RingEntry._make([*entry, ring._salt, 0, 0]), oldest_row)
            ring.file.write_rows(LANES, 0, state.tobytes())
            os.fchmod(ring.file.descriptor, os.fstat(self.file.descriptor).st_mode)
        return ring

    def _write_entry(self, lane: int, entry: RingEntry, oldest_row: int) -> None:
        """Write `entry`, and recompute its checksums from the file's rows from `oldest_row` on."""
        for start, stop in self._segments.list_segments(entry, oldest_row, entry.stop):
            checksum = self._segments.compute_checksum(lane, entry, start, stop)
            if stop + 1 < entry.stop:
                self.file.write_rows(CHECKSUMS, self._segments.get_slot(lane, start), pack_integers(checksum))
            else:
                slot = lane * self.dimensions.slot_count + entry.number % self.dimensions.slot_count
                self.file.write_rows(EPISODES, slot, _ENTRY.pack(*entry._replace(checksum=checksum)))

    def _copy_rows(self, target: Ring, dataset: str, lane: int, rows: range, old_size: int, new_size: int) -> None:
        """Copy the unwrapped `rows` of `dataset` from a lane of `old_size` rows to one of `new_size` in `target`."""
        row, block_rows = rows.start, 1 + _COPY_BLOCK_BYTES // max(1, self.file.dataset_offsets[dataset][1])
        while row < rows.stop:
            row_count = min(rows.stop - row, block_rows, old_size - row % old_size, new_size - row % new_size)
            data = self.datasets.read_rows(dataset, lane * old_size + row % old_size, row_count)
            target.file.write_rows(dataset, lane * new_size + row % new_size, data.data)
            row += row_count

    def _get_first_step(self, lane: int, episode: int) -> int:
        """Return the number of steps that `lane` had received before the episode number `episode`."""
        slot = lane * self.dimensions.slot_count + episode % self.dimensions.slot_count
        return int(_ENTRY.unpack_from(self._map, self._table_offset + slot * _ENTRY.size)[ring_reader.ROW]) - episode


def _generate_salt() -> int:
    """Return a value that distinguishes an episode from an abandoned one with the same number and row on the disk."""
    return secrets.randbits(63)
