"""A new HDF5 file that is written once through h5py, and whose disk may fill up.

HDF5 can crash after an exception in a file callback, so none reaches it: I/O errors and signals are deferred.
"""

import io
import os
from collections.abc import Callable
from typing import Any

import h5py

from tfh5rl.utils.process import defer_signals

CLASSIC_LIBVER = ("earliest", "v108")
_WRITEBACK_BYTES = 4 << 20

type ErrorCheck = Callable[[], None]


def write_file(path: str, fill: Callable[[h5py.File, ErrorCheck], None]) -> None:
    """Create `path` and call `fill(file, check_error)`.

    `fill` must call `check_error` between blocks of rows. It raises after an I/O error or a `KeyboardInterrupt`.
    """
    with defer_signals() as run_pending_handlers:
        disk = _ErrorCapturingFile(path, "w+")

        def check_error() -> None:
            run_pending_handlers()
            if disk.first_error:
                raise disk.first_error

        try:
            # Given a Python file, HDF5 takes no lock, and the original `OSError` is available.
            with io.BufferedRandom(disk) as stream, h5py.File(stream, "w", libver=CLASSIC_LIBVER) as file:
                fill(file, check_error)
        finally:
            check_error()


def apply_writes(writes: list[tuple[int, bytes]], view: memoryview, start: int) -> None:
    """Copy into `view`, which holds the file from byte `start`, the parts of `writes` that overlap it."""
    for offset, data in writes:
        first, stop = max(offset, start), min(offset + len(data), start + len(view))
        if first < stop:
            view[first - start : stop - start] = data[first - offset : stop - offset]


class _ErrorCapturingFile(io.FileIO):
    """Stores its first error instead of raising it. Later writes stay in memory, since HDF5 may read them back."""

    first_error: OSError | None = None
    _dirty_bytes = 0

    def __init__(self, path: str, mode: str):
        super().__init__(path, mode)
        self._buffered_writes: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        if not self.first_error:
            try:
                return self._write_to_disk(data)
            except OSError as error:
                self.first_error = error.with_traceback(None)  # The traceback would keep a view of HDF5's buffer.
        self._buffered_writes.append((self.tell(), copy := bytes(data)))
        self.seek(len(copy), os.SEEK_CUR)
        return len(copy)

    def readinto(self, buffer: Any) -> int:
        if not self.first_error:
            try:
                return super().readinto(buffer) or 0
            except OSError as error:
                self.first_error = error.with_traceback(None)
        view, start = memoryview(buffer).cast("B"), self.tell()
        try:
            stored = os.pread(self.fileno(), len(view), start)
        except OSError:
            stored = b""
        view[:] = stored.ljust(len(view), b"\0")
        apply_writes(self._buffered_writes, view, start)
        self.seek(len(view), os.SEEK_CUR)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.first_error = self.first_error or error
            return size or 0

    def _write_to_disk(self, data: Any) -> int:
        # Start the writeback early, so that dirty pages neither fill the page cache nor delay the final sync.
        if self._dirty_bytes >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._dirty_bytes = 0
        self._dirty_bytes += (count := super().write(data))
        return count
