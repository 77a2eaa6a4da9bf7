"""Byte ranges of a file that must not change while it is read."""

import collections
import contextlib
import hashlib
import io
import os
import resource
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from tfh5rl.errors import DataError
from tfh5rl.io.paths import encode_listing, join_sibling_path
from tfh5rl.utils.threads import Lock

MAX_SIBLING_BYTES = 64 << 20

# Timestamps advance in clock ticks, so a second write within one tick does not change them.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_100_000_000
_MIN_BYTES_FOR_MTIME_WAIT = (
    1 << 20
)  # The minimum file size at which waiting for the next tick is cheaper than a rescan.
_MAX_READ_BYTES = 4 << 20
MIN_SAMPLE_BYTES, MAX_SAMPLE_BYTES = 16 << 10, 8 << 20
_SAMPLE_COUNT = 4  # Byte ranges in a checksum. Each costs a seek on a cold disk.


class File(ABC):
    """A file as it was when it was opened. Reads are thread-safe, and `verify` validates all earlier reads.

    Attributes:
        name: The display name, for messages.
        size: The length in bytes.
        path: The absolute path, or `None` unless the file was opened from a local path.
        linked_files: The other files that store part of the data, such as the sources of a virtual dataset.
        sibling_digests: The digest of each file that `sibling` has read, by name.
        request_bytes: The preferred read size if request latency dominates the cost. 0 for a local file.
    """

    name: str
    size: int
    path: str | None = None
    request_bytes = 0

    def __init__(self) -> None:
        self.linked_files: dict[str, File] = {}
        self.sibling_digests: dict[str, str | None] = {}
        self.closed = False

    @property
    def identity(self) -> str:
        """A unique name that is independent of the working directory. Never display it: it may contain credentials."""
        return self.path or self.name

    def get_version(self) -> str | None:
        """Return a string that differs after any later modification, or `None` if that cannot be guaranteed."""
        return None

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes of metadata at `offset`."""

    def _read_partial(self, offset: int, into: memoryview) -> int:
        """Read from `offset` into a prefix of `into`, and return the byte count."""
        data = self.read(offset, min(len(into), _MAX_READ_BYTES))
        into[: len(data)] = data
        return len(data)

    @abstractmethod
    def _is_modified(self) -> bool:
        """Return whether the file has been modified since it was opened."""

    def read_into(self, offset: int, into: memoryview) -> None:
        """Fill the flat byte buffer `into` from `offset`, or raise `DataError`."""
        while (byte_count := self._read_partial(offset, into)) < len(into):
            if not byte_count:
                self.verify()
                problem = f"The data at byte {offset:,} is past the end of the file. Copy or download the file again."
                raise DataError(problem, self.name)
            offset, into = offset + byte_count, into[byte_count:]

    def sibling(self, name: str) -> bytes | None:
        """Return the bytes of the small file at the relative path `name`, or `None` if it is missing.

        A `name` that ends in "/" is a directory. The result then has its sorted entries, one per line.
        """
        data = self._read_sibling(name, MAX_SIBLING_BYTES + 1)
        if data is not None and len(data) > MAX_SIBLING_BYTES:
            problem = f"The sibling file {name!r} is larger than {MAX_SIBLING_BYTES >> 20} MiB. Move it elsewhere."
            raise DataError(problem, self.name)
        self.sibling_digests[name] = compute_digest(data)
        return data

    def open_sibling(self, name: str) -> File | None:
        """Return the file at the relative path `name` as one of `linked_files`, or `None` if it is missing."""
        self._require_open()
        if name not in self.linked_files:
            if (file := self._open_sibling(name)) is None:
                self.sibling_digests[name] = None
                return None
            self.linked_files.setdefault(name, file)
        return self.linked_files[name]

    def _open_sibling(self, name: str) -> File | None:
        return None

    def open_linked(self, name: str) -> File:
        """Open `name`, the target of an external link that HDF5 cannot resolve itself."""
        raise DataError(f"A file object cannot resolve the external link to {name!r}. Open it by its path.", self.name)

    def prefetch_metadata(self, addresses: Sequence[int]) -> Iterable[int]:
        """Iterate over `addresses`. A remote file fetches the metadata at them ahead of time, in batches."""
        return addresses

    def _read_sibling(self, name: str, size: int) -> bytes | None:
        return None

    def verify(self) -> None:
        """Raise `DataError` unless all earlier reads came from the file as it was opened."""
        self._require_open()
        if self._is_modified():
            raise self._make_modified_error()

    def close(self) -> None:
        """Close the file and its companions."""
        self.closed = True
        for companion in self.linked_files.values():
            companion.close()

    def _require_open(self) -> None:
        if self.closed:
            raise DataError("The rollouts are closed. Keep them open until all reads have finished.", self.name)

    def _make_modified_error(self) -> DataError:
        return DataError("The file has changed since it was opened. Open it again.", self.name)


class _Descriptor:
    """A reference-counted file descriptor, so that it can be evicted while another thread reads from it."""

    def __init__(self, fileno: int):
        self.fileno = fileno

    def __del__(self, close: Any = os.close) -> None:
        close(self.fileno)


class LocalFile(File):
    """A file on a local path. Only the most recently opened files keep a descriptor.

    Attributes:
        is_growing: Whether a recorder may still write to the file. If so, only replacement and truncation are detected.
        stamp: The inode, size and modification time when the file was opened.
        sample_bytes: The maximum number of bytes that `checksum` covers.
        checksum: The content hash from the first `verify`, which distinguishes a metadata change from a rewrite.
    """

    _open_files: collections.deque[weakref.ref[LocalFile]] = collections.deque()  # noqa: RUF012
    _descriptor: _Descriptor | None = None

    def __init__(self, path: str, sample_bytes: int = MAX_SAMPLE_BYTES):
        super().__init__()
        self.name, self.path, self.is_growing = path, os.path.abspath(path), False
        status = os.fstat(self._cache_descriptor(self._open()).fileno)
        self.size, self.stamp = status.st_size, get_file_stamp(status)
        self._ctime_ns = status.st_ctime_ns  # Unlike mtime, ctime cannot be set back.
        self.sample_bytes = max(sample_bytes, MIN_SAMPLE_BYTES)
        self.checksum: int | None = None
        self._expected_bytes: dict[int, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def get_version(self) -> str | None:
        tick_ns = _FINE_TICK_NS if self._ctime_ns % 10_000_000 else _COARSE_TICK_NS
        if (wait_ns := self._ctime_ns + tick_ns - time.time_ns()) > 0:
            if wait_ns > _FINE_TICK_NS or self.size < _MIN_BYTES_FOR_MTIME_WAIT:
                return None
            time.sleep(wait_ns / 1e9)
        return None if self.is_growing else f"{self.stamp} {self._ctime_ns}"

    def expect_bytes(self, offset: int, data: bytes) -> None:
        """Treat the file as changed whenever `data` is no longer stored at `offset`."""
        self._expected_bytes[offset] = data

    def read(self, offset: int, size: int) -> bytes:
        descriptor = self._descriptor or self._reopen()
        return os.pread(descriptor.fileno, size, offset)

    def _read_partial(self, offset: int, into: memoryview) -> int:
        descriptor = self._descriptor or self._reopen()
        try:
            return os.preadv(descriptor.fileno, (into,), offset)
        except (OSError, OverflowError) as error:
            raise DataError(f"Reading failed ({error}). Check the disk, and copy the file again.", self.name) from error

    def _read_sibling(self, name: str, size: int) -> bytes | None:
        path = join_sibling_path(str(self.path), name)
        if not (os.path.isdir if name.endswith("/") else os.path.isfile)(path):
            return None
        try:
            if name.endswith("/"):
                return encode_listing(os.listdir(path))
            with open(path, "rb") as stream:
                return stream.read(min(size, os.fstat(stream.fileno()).st_size))
        except OSError as error:
            problem = f"The sibling file {name!r} cannot be read ({error.strerror}). Check its permissions."
            raise DataError(problem, self.name) from error

    def _open_sibling(self, name: str) -> File | None:
        path = join_sibling_path(str(self.path), name)
        return LocalFile(path, MIN_SAMPLE_BYTES) if os.path.isfile(path) else None

    def verify_path(self) -> None:
        """Raise `DataError` unless `path` still refers to this file. Call it before opening the file by name."""
        self._reopen()

    def close(self) -> None:
        super().close()
        self._descriptor = None

    def _is_modified(self, descriptor: _Descriptor | None = None) -> bool:
        descriptor = descriptor or self._descriptor or self._reopen()
        status = os.fstat(descriptor.fileno)
        for offset, data in self._expected_bytes.items():
            if os.pread(descriptor.fileno, len(data), offset) != data:
                return True
        if self.is_growing:
            return status.st_ino != self.stamp[0] or status.st_size < self.size
        if get_file_stamp(status) != self.stamp:
            return True
        if status.st_ctime_ns != self._ctime_ns:
            # Either metadata changed, or a rewrite restored the modification time. The checksum distinguishes them.
            if self._compute_checksum(descriptor) != self.checksum:
                return True
            self._ctime_ns = status.st_ctime_ns
        elif self.checksum is None:
            self.checksum = self._compute_checksum(descriptor)
        return False

    def _compute_checksum(self, descriptor: _Descriptor) -> int:
        range_bytes, checksum = -(-min(self.size, self.sample_bytes) // _SAMPLE_COUNT), 0
        for index in range(_SAMPLE_COUNT):
            offset = (self.size - range_bytes) * index // (_SAMPLE_COUNT - 1)
            checksum = xxh3_64_intdigest(os.pread(descriptor.fileno, range_bytes, offset), checksum)
        return checksum

    def _open(self) -> _Descriptor:
        try:
            return _Descriptor(os.open(str(self.path), os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            raise DataError(f"The file cannot be opened ({error.strerror}). Check the path.", self.name) from error

    def _reopen(self) -> _Descriptor:
        self._require_open()
        descriptor = self._open()
        if self._is_modified(descriptor):
            raise self._make_modified_error()
        return self._descriptor or self._cache_descriptor(descriptor)

    def _cache_descriptor(self, descriptor: _Descriptor) -> _Descriptor:
        """Cache `descriptor`, and evict the oldest ones beyond a quarter of the process's limit."""
        self._descriptor = descriptor
        self._open_files.append(weakref.ref(self))
        fd_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        with contextlib.suppress(IndexError):  # Another thread emptied the queue first.
            while len(self._open_files) > (min(512, fd_limit // 4) if fd_limit > 0 else 512):
                if oldest := self._open_files.popleft()():
                    oldest._descriptor = None
        return descriptor


class BinaryFile(File):
    """A seekable file object. The caller keeps ownership and closes it."""

    def __init__(self, stream: IO[bytes]):
        super().__init__()
        self.name = str(getattr(stream, "name", f"<{type(stream).__name__}>"))
        if isinstance(stream, io.TextIOBase) or not (stream.readable() and stream.seekable()):
            raise DataError("A file object must be binary, readable and seekable. Open it with mode 'rb'.", self.name)
        self._stream, self._lock = stream, Lock()
        self._has_fileno = isinstance(getattr(stream, "raw", stream), io.FileIO)
        stream.flush()
        stream.seek(0, os.SEEK_END)
        self.size, self._stamp = stream.tell(), self._get_stamp()

    def read(self, offset: int, size: int) -> bytes:
        self._require_open()
        if not 0 <= offset <= self.size:  # A corrupt address.
            return b""
        if self._has_fileno:  # A forked child shares the file position, so use a positional read.
            return os.pread(self._stream.fileno(), size, offset)
        with self._lock:
            self._stream.seek(offset)
            return self._stream.read(size)

    def _is_modified(self) -> bool:
        return self._get_stamp() != self._stamp

    def _get_stamp(self) -> Hashable:
        if self._has_fileno:
            return get_file_stamp(os.fstat(self._stream.fileno()))
        with self._lock:
            return self._stream.seek(0, os.SEEK_END)

    def _require_open(self) -> None:
        self.closed |= self._stream.closed
        super()._require_open()


def compute_digest(data: bytes | None) -> str | None:
    """Return the hexadecimal SHA-256 of `data`, or `None` for `None`."""
    return None if data is None else hashlib.sha256(data).hexdigest()


def get_file_stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Return the inode, size and modification time in `status`."""
    return status.st_ino, status.st_size, status.st_mtime_ns
