"""HDF5 files whose datasets are preallocated and written by offset, so that the files are always valid."""

import contextlib
import contextvars
import errno
import io
import operator
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil as h5py_lock

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.hdf5 import handles
from tfh5rl.hdf5.groups import Group
from tfh5rl.hdf5.output import CLASSIC_LIBVER, apply_writes
from tfh5rl.io.files import LocalFile
from tfh5rl.native import reader
from tfh5rl.native.file_lock import DescriptorOwner
from tfh5rl.native.format import METADATA, ROOT_GROUP, FileMetadata
from tfh5rl.native.ring_reader import RingIndex, read_ring_index
from tfh5rl.native.segments import RowBytes
from tfh5rl.utils.atomic import make_temporary_path, sync_path
from tfh5rl.utils.process import defer_signals

INDEX_DTYPE = np.dtype("<i8")
BYTE_DTYPE = np.dtype(np.uint8)

may_wait_for_h5py = contextvars.ContextVar("may_wait_for_h5py", default=True)
"""If false, creating a file raises `BlockingIOError` while another thread holds h5py's global lock."""

_IOV_MAX = 1024  # The maximum buffer count of one `pwritev`, on Linux and macOS.
_get_identity = operator.attrgetter("st_dev", "st_ino", "st_size")

type DatasetShape = tuple[int, RowSpec]
"""The row count and the row spec of a dataset."""

type DatasetOffsets = dict[str, tuple[int, int]]
"""The file offset and the bytes per row of each dataset, by path."""


class WritableFile(DescriptorOwner):
    """An HDF5 file at `path` that is open for positional reads and writes."""

    def __init__(self, path: str, dataset_offsets: DatasetOffsets, flags: int = 0):
        self.path, self.dataset_offsets = path, dataset_offsets
        self.descriptor = os.open(path, os.O_RDWR | flags, 0o666)
        self._identity = _get_identity(os.fstat(self.descriptor))

    @classmethod
    def create_temporary(
        cls, path: str, metadata: FileMetadata, keys: Mapping[str, RowSpec], rows: int, tables: dict[str, DatasetShape]
    ) -> WritableFile:
        """Create a hidden, zero-filled file beside `path`, with `tables` and with `rows` rows of each of `keys`."""
        metadata_json = metadata.encode().tobytes()
        shapes = {METADATA: (len(metadata_json), RowSpec((), BYTE_DTYPE)), **tables}
        shapes |= {metadata.keys[key].path: (rows, row_spec) for key, row_spec in keys.items()}
        stream, dataset_offsets = _WriteCaptureStream(), {}
        alignment = {"alignment_threshold": 1, "alignment_interval": 64}
        with defer_signals(), _lock_h5py(), h5py.File(stream, "w", libver=CLASSIC_LIBVER, **alignment) as root:
            for name, (row_count, row_spec) in shapes.items():
                options, shape = h5py.h5p.create(h5py.h5p.DATASET_CREATE), (row_count, *row_spec.shape)
                options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                dataset = root.create_dataset(name, shape, row_spec.dtype, dcpl=options, fill_time="never")
                dataset_offsets[name] = dataset.id.get_offset() or 0, row_spec.nbytes
        file = cls(make_temporary_path(path), dataset_offsets, os.O_CREAT | os.O_EXCL)
        with file.discard_on_error():
            os.ftruncate(file.descriptor, stream.size)
            file._identity = _get_identity(os.fstat(file.descriptor))
            for offset, data in stream.writes:
                file.write_at(offset, data)
            file.write_rows(METADATA, 0, metadata_json)
        return file

    def list_columns(self, metadata: FileMetadata) -> list[tuple[str, int, int, bool]]:
        """Return the name, file offset, bytes per row and `has_final_row` of each key of `metadata`."""
        return [(name, *self.dataset_offsets[key.path], key.has_final_row) for name, key in metadata.keys.items()]

    def publish(self, path: str, is_durable: bool = True) -> None:
        """Rename the temporary file to `path`. After Ctrl-C, a second call completes it."""
        if is_durable:  # Otherwise a power failure could leave a file that does not open.
            sync_path(self.path)
        with contextlib.suppress(FileNotFoundError):  # It is renamed already, or `verify_path` will raise.
            os.replace(self.path, path)
        self.path = path

    def verify_path(self) -> None:
        """Raise `DataError` unless `path` still names this file, since later writes would be lost."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError, NotADirectoryError:
            raise make_replaced_error(self.path) from None
        if _get_identity(status) != self._identity:
            raise make_replaced_error(self.path)

    @contextlib.contextmanager
    def discard_on_error(self) -> Iterator[None]:
        """Delete and close the file if the block raises."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            self.close()
            raise

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes at `offset`."""
        while (byte_count := os.preadv(self.descriptor, (buffer,), offset)) < len(buffer):
            if not byte_count:
                raise DataError("The file was truncated while it was in use. Record into a new one.", self.path)
            offset, buffer = offset + byte_count, buffer[byte_count:]

    def write_rows(self, dataset: str, first_row: int, data: bytes | memoryview) -> None:
        """Overwrite `dataset` with `data` from `first_row` on."""
        offset, row_bytes = self.dataset_offsets[dataset]
        self.write_at(offset + first_row * row_bytes, data)

    def write_at(self, offset: int, data: RowBytes) -> None:
        """Write all of `data` at `offset`."""
        if isinstance(data, tuple):
            byte_count = os.pwritev(self.descriptor, data[:_IOV_MAX], offset)
            if byte_count == sum(map(len, data)):
                return
            offset, data = offset + byte_count, memoryview(b"".join(data))[byte_count:]
        while (byte_count := os.pwrite(self.descriptor, data, offset)) < len(data):
            offset, data = offset + byte_count, memoryview(data)[byte_count:]


def inspect_file(path: str) -> tuple[FileMetadata, dict[str, RowSpec], DatasetOffsets, RingIndex | None]:
    """Return the metadata, row specs, dataset offsets and, for a ring, the index of the file at `path`."""
    file = LocalFile(path)
    file.is_growing = True
    try:
        root = Group.open_root(file)
        if ROOT_GROUP not in root:
            raise DataError("The file was not written by tfh5rl, and is left as it is. Choose another path.", path)
        with reader.translate_index_errors(root):
            metadata, arrays = reader.read_file_metadata(root), root.arrays()
            row_specs = {name: arrays[key.path].format.decoded for name, key in metadata.keys.items()}
            index = read_ring_index(root, metadata) if metadata.kind == "ring" else None
        return metadata, row_specs, {name: (a.address, a.format.stored.nbytes) for name, a in arrays.items()}, index
    finally:
        handles.release_handle(file)


def make_table_shape(row_count: int, *row_shape: int) -> DatasetShape:
    """Return the shape of an index table with `row_count` rows."""
    return row_count, RowSpec(row_shape, INDEX_DTYPE)


def pack_integers(*values: int) -> bytes:
    """Return `values` as the bytes of an index table."""
    return struct.pack(f"<{len(values)}q", *values)


def create_directory(path: str) -> list[str]:
    """Create `path` with its parents. Return the directories to sync so that a new file in it is durable."""
    directories = [path, os.path.dirname(path)]
    while not os.path.lexists(directories[-1]):
        directories.append(os.path.dirname(directories[-1]))
    os.makedirs(path, exist_ok=True)
    return directories


def make_write_error(error: OSError, path: str) -> DataError:
    """Return the `DataError` for an `error` in writing to `path`."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some disk space." if is_full else "Check the path, its permissions and its file system."
    return DataError(f"Writing failed ({error.strerror or error}). What was written before is intact. {remedy}", path)


def make_replaced_error(path: str) -> DataError:
    """Return the `DataError` for a `path` that no longer names the file being written."""
    problem = "The file was deleted, moved or replaced while it was being recorded, so this path lacks its steps."
    return DataError(f"{problem} Record with a new Recorder or ReplayBuffer.", path)


@contextlib.contextmanager
def _lock_h5py() -> Iterator[None]:
    if may_wait_for_h5py.get():  # h5py takes the lock itself.
        yield
        return
    if not h5py_lock.acquire(False):
        raise BlockingIOError(errno.EAGAIN, "another thread is inside h5py")
    try:
        yield
    finally:
        h5py_lock.release()


class _WriteCaptureStream(io.RawIOBase):
    """Captures HDF5's writes in memory. HDF5 does not recover from a full disk, and its locks outlive a fork."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self.size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        view[:] = bytes(len(view))
        apply_writes(self.writes, view, start)
        return len(view)
