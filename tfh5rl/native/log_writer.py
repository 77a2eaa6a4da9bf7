"""The files of a `Recorder`: sizing them, appending segments, and sealing the full ones."""

import contextlib
import os
import secrets
import struct
import time
from typing import Any

from xxhash import xxh3_64, xxh3_64_intdigest

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.native import files
from tfh5rl.native.checksums import CHECKPOINT_SEGMENTS, CHECKSUM_MASK
from tfh5rl.native.file_lock import LOG_NAME, DirectoryLock
from tfh5rl.native.format import ATTRS_JSON, CHECKSUMS, SEGMENT_FIELDS, SEGMENTS, STATE, FileMetadata
from tfh5rl.native.segments import ColumnBytes, EpisodeCursor, KeySchema, drop_first_rows, hash_rows, split_rows
from tfh5rl.utils.atomic import sync_path

_FIRST_FILE_ROWS, _MIN_FIRST_FILE_BYTES, _MAX_FIRST_FILE_BYTES = 256, 1 << 18, 8 << 20
_SEGMENT_BYTES, _ALL_LANES_BYTES, _MAX_SEGMENT_STEPS = 1 << 18, 64 << 20, 4096
_ROWS_PER_SEGMENT, _EXTRA_SEGMENTS = 8, 32  # These size a file's segment table.
_MIN_ATTRS_BYTES, _MAX_ATTRS_BYTES = 32, 1 << 12  # The bounds of what is reserved for each segment's attrs.
_HEADER_BYTES = 1 << 11  # HDF5's metadata for a dataset and its parent group.
_WRITEBACK_SECONDS = 60  # By then the kernel has written a full file back, so syncing it is cheap.

_SEGMENT_ENTRY, _STATE = struct.Struct(f"<{len(SEGMENT_FIELDS)}q"), struct.Struct("<5q")


class LogWriter:
    """A `SegmentWriter` that appends to numbered files of at most `max_bytes` in the directory `path`."""

    def __init__(self, path: str, schema: KeySchema, attrs: dict[str, Any], max_bytes: int):
        self.path, self._schema, self._attrs, self._max_bytes = path, schema, attrs, max_bytes
        self.lane_count, self._directories = 1, files.create_directory(path)
        self.reset_after_fork()

    def reset_after_fork(self) -> bool:
        """Begin a new run, so that a child records into its own files."""
        self._run_id, self._episode_count, self._written_bytes = secrets.token_hex(8), 0, 0
        self._log: _LogFile | None = None
        self._directory_lock: DirectoryLock | None = None
        self._unsealed: dict[_LogFile, float] = {}  # Full files, with the `time.monotonic` of their last write.
        return True

    def find_newest_file(self) -> tuple[int, str]:
        """Return the number and the name of the directory's newest log, or `(0, "")`."""
        matches = filter(None, map(LOG_NAME.fullmatch, os.listdir(self.path)))
        return max(((int(match[1]), match[0]) for match in matches), default=(0, ""))

    def lock_directory(self) -> None:
        """Keep `save` from replacing the directory until `close`."""
        self._directory_lock = DirectoryLock(self.path)

    def get_max_segment_steps(self) -> int:
        # The segments of several lanes are interleaved in a file, so longer ones justify their memory.
        max_bytes = _SEGMENT_BYTES if self.lane_count == 1 else max(_SEGMENT_BYTES, _ALL_LANES_BYTES // self.lane_count)
        return min(_MAX_SEGMENT_STEPS, min(max_bytes, self._max_bytes // 2) // self._schema.get_step_bytes()) or 1

    def store(self, cursor: EpisodeCursor, columns: ColumnBytes, step_count: int, terminated: bool | None) -> None:
        if log := self._log:
            log.verify()
        if cursor.number < 0:
            self._episode_count += 1
            cursor.number = self._episode_count - 1
        if (duplicate_count := cursor.position - cursor.stored_count) > 0:  # Ctrl-C came after their commit.
            if (step_count := step_count - duplicate_count) <= 0:
                return
            columns = drop_first_rows(columns, self._schema.get_row_specs(), duplicate_count)
        if log is None or log.revision is not self._schema.revision or not log.has_capacity(cursor, step_count):
            log = self._rotate_file(step_count, len(cursor.attrs_json))
        log.append(cursor, columns, step_count, terminated)

    def sync(self) -> None:
        if self._log:
            self._log.verify()
            self._log.sync()
        self._seal_files(time.monotonic())
        for directory in self._directories:
            sync_path(directory)

    def close(self) -> None:
        try:
            if self._log:
                self._log.verify()
                self._close_file(self._log)
            if self._unsealed:
                self.sync()
        finally:
            if self._directory_lock:
                self._directory_lock.release()

    def _rotate_file(self, step_count: int, attrs_bytes: int) -> _LogFile:
        """Begin a file that is as large as all previous ones together, so that a small recording stays small."""
        self.lock_directory()  # A forked child has no lock, and the directory may have been replaced.
        schema, previous = self._schema, self._log
        metadata = FileMetadata("log", schema.get_keys(), self._attrs, {"run": self._run_id})
        rows_per_segment = min(_ROWS_PER_SEGMENT, self.get_max_segment_steps())
        if previous and previous.segment_count > _EXTRA_SEGMENTS:  # The timed stores of a slow env make short segments.
            rows_per_segment = min(rows_per_segment, previous.row_count // previous.segment_count)
        segment_attrs_bytes = min(max(_MIN_ATTRS_BYTES, attrs_bytes), _MAX_ATTRS_BYTES)
        segment_bytes = _SEGMENT_ENTRY.size + segment_attrs_bytes + 1
        row_bytes = schema.get_step_bytes() + segment_bytes / rows_per_segment
        fixed_bytes = len(metadata.encode()) + _HEADER_BYTES * (len(metadata.keys) + 3)
        fixed_bytes += _EXTRA_SEGMENTS * segment_bytes + 4 * attrs_bytes
        if previous:
            self._written_bytes += int(previous.estimate_used_rows() * row_bytes)
            self._close_file(previous)
        self._seal_files(time.monotonic() - _WRITEBACK_SECONDS)
        first_file_bytes = min(max(_FIRST_FILE_ROWS * row_bytes, _MIN_FIRST_FILE_BYTES), _MAX_FIRST_FILE_BYTES)
        file_bytes = min(max(first_file_bytes, self._written_bytes), self._max_bytes - fixed_bytes)
        max_rows = max(step_count + 1, int(file_bytes / row_bytes))
        max_segments = max_rows // rows_per_segment + _EXTRA_SEGMENTS
        max_attrs_bytes = max_segments * segment_attrs_bytes + 4 * attrs_bytes
        path = os.path.join(self.path, f"{self.find_newest_file()[0] + 1:06d}-{self._run_id[:8]}.hdf5")
        self._log = _LogFile(path, metadata, schema, max_rows, max_segments, max_attrs_bytes)
        return self._log

    def _close_file(self, log: _LogFile) -> None:
        self._unsealed[log], self._log = time.monotonic(), None
        log.file.close()

    def _seal_files(self, written_before: float) -> None:
        for log, write_time in list(self._unsealed.items()):
            if write_time <= written_before and log is not self._log:
                log.seal()
                del self._unsealed[log]


class _LogFile:
    """One new file. A segment's rows are written first, then its table entry, and last the count that commits it."""

    def __init__(
        self, path: str, metadata: FileMetadata, schema: KeySchema, max_rows: int, max_segments: int, max_attrs: int
    ):
        tables = {
            STATE: files.make_table_shape(_STATE.size // files.INDEX_DTYPE.itemsize),
            SEGMENTS: files.make_table_shape(max_segments, len(SEGMENT_FIELDS)),
            CHECKSUMS: files.make_table_shape(max_segments // CHECKPOINT_SEGMENTS),
            ATTRS_JSON: (max_attrs, RowSpec((), files.BYTE_DTYPE)),
        }
        self.file = file = files.WritableFile.create_temporary(path, metadata, schema.get_row_specs(), max_rows, tables)
        with file.discard_on_error():
            file.publish(path)
        self.revision, self._columns = schema.revision, file.list_columns(metadata)
        self._max_rows, self._max_segments, self._max_attrs_bytes = max_rows, max_segments, max_attrs
        self._table_offset, self._state_offset = file.dataset_offsets[SEGMENTS][0], file.dataset_offsets[STATE][0]
        self.row_count = self.segment_count = self._attrs_bytes = self._checksum = 0
        self._last_episode, self._state = -1, bytes(_STATE.size)
        self._synced = 0, 0  # The count of segments that are on the disk, and their checksum.
        self._uncommitted: tuple[EpisodeCursor, int, int, int, int, int] | None = None

    def estimate_used_rows(self) -> float:
        """Return the row count, or the equivalent fraction of the file if the segment table is fuller."""
        return max(self.row_count, self._max_rows * self.segment_count / self._max_segments)

    def has_capacity(self, cursor: EpisodeCursor, step_count: int) -> bool:
        """Return whether a segment of `step_count` steps fits."""
        fits = self.row_count + step_count < self._max_rows and self.segment_count < self._max_segments
        return fits and self._attrs_bytes + len(cursor.attrs_json) <= self._max_attrs_bytes

    def verify(self) -> None:
        """Raise unless the path names this file with all its segments, and complete an interrupted commit."""
        self.file.verify_path()
        if self._uncommitted:
            self._commit_segment()
        elif os.pread(self.file.descriptor, _STATE.size, self._state_offset) != self._state:
            raise files.make_replaced_error(self.file.path)

    def append(self, cursor: EpisodeCursor, columns: ColumnBytes, step_count: int, terminated: bool | None) -> None:
        """Write and commit one segment."""
        file, is_continuation = self.file, cursor.number == self._last_episode
        row, attrs_json = self.row_count - is_continuation, b"" if is_continuation else cursor.attrs_json
        checksum, step = self._checksum, max(cursor.stored_count, cursor.position)
        for key, offset, row_bytes, has_final_row in self._columns:
            data = columns[key]
            if is_continuation and has_final_row:  # The previous segment ended with this one's first row.
                offset, data = offset + row_bytes, split_rows(data, row_bytes, 1)[1]
            if isinstance(data, tuple):
                checksum = hash_rows(xxh3_64(seed=checksum), data).intdigest()
            else:
                checksum = xxh3_64_intdigest(data, checksum)
            file.write_at(offset + row * row_bytes, data)
        attrs_start, attrs_stop = self._attrs_bytes, self._attrs_bytes + len(attrs_json)
        if attrs_json:
            file.write_rows(ATTRS_JSON, attrs_start, attrs_json)
        has_ended, segment_count = terminated is not None, self.segment_count + 1
        entry = _SEGMENT_ENTRY.pack(
            cursor.number, step, row, step_count, has_ended, bool(terminated), attrs_start, attrs_stop
        )
        file.write_at(self._table_offset + self.segment_count * len(entry), entry)
        checksum = xxh3_64_intdigest(attrs_json + entry, checksum) & CHECKSUM_MASK
        if not segment_count % CHECKPOINT_SEGMENTS:
            file.write_rows(CHECKSUMS, segment_count // CHECKPOINT_SEGMENTS - 1, files.pack_integers(checksum))
        self._uncommitted = cursor, step + step_count, row + step_count + 1, segment_count, attrs_stop, checksum
        self._commit_segment()

    def sync(self) -> None:
        """Sync the file. The next commit stores the synced count, and until then readers verify the checksums."""
        sync_path(self.file.path)
        self._synced = self.segment_count, self._checksum

    def seal(self) -> None:
        """Sync the closed file and flag it as finished, unless it has since been deleted or replaced."""
        self.sync()
        path, offsets = self.file.path, self.file.dataset_offsets
        # An unsealed file is still readable.
        with contextlib.suppress(OSError), contextlib.closing(files.WritableFile(path, offsets)) as file:
            if os.pread(file.descriptor, _STATE.size, self._state_offset) == self._state:
                file.write_rows(STATE, 0, _STATE.pack(self.segment_count, True, self._checksum, *self._synced))
        sync_path(path)

    def _commit_segment(self) -> None:
        """Write the new state. This is idempotent, so the next `verify` completes it after Ctrl-C."""
        assert self._uncommitted
        cursor, step_stop, self.row_count, self.segment_count, self._attrs_bytes, self._checksum = self._uncommitted
        cursor.position, self._last_episode = step_stop, cursor.number
        self._state = _STATE.pack(self.segment_count, False, self._checksum, *self._synced)
        self.file.write_at(self._state_offset, self._state)
        self._uncommitted = None
