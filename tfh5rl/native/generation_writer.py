"""The writer of a `ReplayBuffer`: locking, creating, reopening, replacing and syncing its ring file."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.native import files
from tfh5rl.native.file_lock import WriterLock
from tfh5rl.native.format import GENERATIONS, LANES, STATE, SYNCED, VERSION, FileMetadata
from tfh5rl.native.generation_reader import GENERATION_ENTRY, GENERATION_SLOTS
from tfh5rl.native.ring_reader import NEXT_EPISODE, NEXT_ROW
from tfh5rl.native.ring_writer import Ring, plan_dimensions
from tfh5rl.native.segments import ColumnBytes, EpisodeCursor, KeySchema, drop_first_rows
from tfh5rl.utils.atomic import sync_path

_SEGMENT_BYTES = 1 << 18  # A segment of this size stays in the CPU's cache.
_MAX_SEGMENT_STEPS, _SEGMENTS_PER_LANE = 4096, 32


class RingWriter:
    """A `SegmentWriter` for the ring at `path`, or for a temporary one that is never synced if `path` is `None`.

    Attributes:
        ring: The open ring, which is replaced when its episode table grows. `None` until a segment is stored.
    """

    def __init__(self, path: str | None, schema: KeySchema, attrs: dict[str, Any], capacity: int, lane_count: int):
        self._schema, self._attrs, self._capacity, self.lane_count = schema, attrs, capacity, lane_count
        self.ring: Ring | None = None
        self._generation: _Generation | None = None
        self._next_generation: _Generation | None = None  # Its file is about to be renamed to `path`.
        self._temporary_directory = tempfile.mkdtemp(prefix="tfh5rl-") if path is None else ""
        self.path = os.path.realpath(path or os.path.join(self._temporary_directory, "buffer.hdf5"))
        self._directories = files.create_directory(os.path.dirname(self.path))
        self._lock = WriterLock(self.path)

    def reopen(self, adopt_keys: Callable[[FileMetadata, dict[str, RowSpec], str], None]) -> None:
        """Open the ring that exists at `path`, if any, after passing its keys to `adopt_keys`, which may raise."""
        if not os.path.exists(self.path) or (os.path.isfile(self.path) and not os.path.getsize(self.path)):
            return
        metadata, row_specs, dataset_offsets, index = files.inspect_file(self.path)
        if not index:
            problem = "The file is a recording, not a buffer, and is left as it is."
            raise DataError(f"{problem} Choose another path.", self.path)
        adopt_keys(metadata, row_specs, self.path)
        self._schema.freeze_keys()
        self.ring = ring = Ring(files.WritableFile(self.path, dataset_offsets), metadata, row_specs)
        if ring.dimensions.capacity != self._capacity:
            problem = f"The buffer has a capacity of {ring.dimensions.capacity:,}, not {self._capacity:,}."
            raise DataError(f"{problem} Pass that capacity, or choose another path.", self.path)
        requested_count, self.lane_count = self.lane_count, ring.dimensions.lane_count
        if requested_count > 1:
            self.set_lane_count(requested_count)
        if metadata.version < VERSION:
            self._replace_ring(ring.copy_with_more_slots(index.state, ring.dimensions.slot_count))
        else:
            self._generation = _Generation(ring, index.state, is_durable=True)
            self._lock.announce_token(self._generation.token)

    def set_lane_count(self, lane_count: int, has_pending_steps: bool = False) -> None:
        """Change the lane count, which raises `DataError` once there are stored or pending steps."""
        if lane_count != self.lane_count and (self.ring or has_pending_steps):
            problem = f"The buffer has {self.lane_count} lanes, which cannot become {lane_count} once it holds steps."
            raise DataError(f"{problem} Use as many envs as before, or a new buffer.", self.path)
        self.lane_count = lane_count

    def get_max_segment_steps(self) -> int:
        if self.ring:
            return self.ring.dimensions.margin - 1
        self._schema.freeze_keys()  # The first step has been received.
        max_steps = min(_MAX_SEGMENT_STEPS, -(-self._capacity // self.lane_count) // _SEGMENTS_PER_LANE)
        return min(max_steps, _SEGMENT_BYTES // self._schema.get_step_bytes()) or 1

    def store(self, cursor: EpisodeCursor, columns: ColumnBytes, step_count: int, terminated: bool | None) -> None:
        lane = cursor.lane
        self.verify_file(lane)
        ring = self.ring or self._create_ring()
        _, next_row, oldest_episode, next_episode = ring.get_lane_state(lane)
        if next_episode - oldest_episode >= ring.dimensions.slot_count:
            ring = self._replace_ring(ring.copy_with_more_slots(ring.state, 4 * ring.dimensions.slot_count))
        if cursor.number < 0:
            cursor.position, cursor.number = next_row, next_episode
        row = cursor.position + cursor.stored_count
        if cursor.number < next_episode and (duplicate_count := next_row - 1 - row):  # Ctrl-C came after their commit.
            if (step_count := step_count - duplicate_count) <= 0:
                return
            row, columns = row + duplicate_count, drop_first_rows(columns, ring.row_specs, duplicate_count)
        ring.append(lane, row, cursor.number, columns, step_count, bool(terminated), cursor.attrs_json)

    def verify_file(self, lane: int | None = None) -> None:
        """Complete a pending replacement. Then raise unless `path` has all writes to `lane`, or to every lane."""
        try:
            if generation := self._next_generation:
                generation.ring.file.publish(self.path, is_durable=False)  # The generation has synced it.
                self._lock.announce_token(generation.token)
                self.ring, self._generation, self._next_generation = generation.ring, generation, None
            if generation := self._generation:
                ring = generation.ring
                ring.file.verify_path()  # First, since reading the map of a truncated file raises SIGBUS.
                for index in range(len(ring.state)) if lane is None else (lane,):
                    if not ring.is_current(index, generation.entry_offset, generation.entry):
                        raise files.make_replaced_error(self.path)
        except OSError as error:
            raise files.make_write_error(error, self.path) from error

    def sync(self, is_final: bool = False) -> None:
        self.verify_file()
        if self._generation and not self._temporary_directory:
            self._generation.sync()
            if is_final:
                self._generation.close()
            for directory in self._directories:
                sync_path(directory)

    def close(self) -> None:
        try:
            if not self._temporary_directory:
                self.sync(is_final=True)
        finally:
            self.ring = self._generation = self._next_generation = None
            self._lock.release()
            if self._temporary_directory:
                shutil.rmtree(self._temporary_directory, ignore_errors=True)

    def reset_after_fork(self) -> bool:
        self.ring = self._generation = self._next_generation = None
        return False

    def _create_ring(self) -> Ring:
        if not self._lock.is_held():
            raise files.make_replaced_error(self.path)
        schema, segment_steps = self._schema, self.get_max_segment_steps()
        dimensions = plan_dimensions(self._capacity, self.lane_count, schema.get_step_bytes(), segment_steps)
        metadata = FileMetadata("ring", schema.get_keys(), self._attrs, {})
        return self._replace_ring(Ring.create_temporary(self.path, metadata, schema.get_row_specs(), dimensions))

    def _replace_ring(self, ring: Ring) -> Ring:
        with ring.file.discard_on_error():
            generation = _Generation(ring, ring.state.copy(), is_durable=not self._temporary_directory)
        self._next_generation = generation
        self.verify_file()
        return ring


class _Generation:
    """One writer's use of `ring`. The file is flagged as open before any row is overwritten, so readers verify it.

    Args:
        state: The lane states, which recovery may have narrowed.
        is_durable: False for a temporary file, which is never synced.
    """

    def __init__(self, ring: Ring, state: np.ndarray, is_durable: bool):
        self.ring, self.token, self._is_durable = ring, secrets.randbits(62) + 1, is_durable
        self._number = int(ring.datasets.read_rows(STATE, 0, 1).view(files.INDEX_DTYPE)[0]) + 1
        file, slot, previous_slot = ring.file, self._number % GENERATION_SLOTS, (self._number - 1) % GENERATION_SLOTS
        previous_token = ring.datasets.read_rows(GENERATIONS, previous_slot, 1).view(files.INDEX_DTYPE)[0]
        self.entry = GENERATION_ENTRY.pack(self.token, -1)
        self.entry_offset = file.dataset_offsets[GENERATIONS][0] + slot * GENERATION_ENTRY.size
        file.write_rows(GENERATIONS, previous_slot, GENERATION_ENTRY.pack(previous_token, state[:, NEXT_ROW].sum()))
        file.write_rows(GENERATIONS, slot, self.entry)
        file.write_rows(STATE, 0, files.pack_integers(self._number, False))
        file.write_rows(LANES, 0, state.tobytes())
        self.sync()

    def sync(self) -> None:
        """Sync every row, and then a copy of each lane's newest episode entry, which later steps overwrite."""
        ring, lanes = self.ring, range(len(self.ring.state))
        for lane in lanes:
            ring.resume_lane(lane)
        if self._is_durable:
            sync_path(ring.file.path)
            newest_entries = ring.table[lanes, (ring.state[:, NEXT_EPISODE] - 1) % ring.dimensions.slot_count]
            ring.file.write_rows(SYNCED, 0, newest_entries.tobytes())
            sync_path(ring.file.path)

    def close(self) -> None:
        """Flag the synced ring as closed."""
        with contextlib.suppress(OSError):  # Without the flag, readers verify the ring and can still read it.
            self.ring.file.write_rows(STATE, 0, files.pack_integers(self._number, True))
        sync_path(self.ring.file.path)
