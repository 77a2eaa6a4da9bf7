"""The h5py handles for whatever is not read directly, and the translation of HDF5's errors."""

import contextlib
import importlib
import io
import os
import weakref
from collections.abc import Iterator
from typing import Any

import h5py

from tfh5rl.errors import DataError
from tfh5rl.hdf5 import metadata_checks
from tfh5rl.hdf5.limits import DAMAGED_FILE_HINT
from tfh5rl.io.files import File, LocalFile
from tfh5rl.utils.process import ExitStage, pause_garbage_collection, register_exit_hook, register_fork_guard
from tfh5rl.utils.threads import Lock

_MAX_OPEN_FILES = 4
_CHUNK_CACHE = {"rdcc_nbytes": 32 << 20, "rdcc_nslots": 10007}

_HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, AttributeError)

# Each file's handles, by whether they read through a `_FileStream`. Collecting a file releases HDF5's lock.
_handles: weakref.WeakKeyDictionary[File, dict[bool, h5py.File]] = weakref.WeakKeyDictionary()
_lock = Lock()


@contextlib.contextmanager
def open_h5py(file: File, key: str | None = None, validate_heaps: bool = False) -> Iterator[h5py.File]:
    """Yield an h5py handle of `file`. HDF5's errors inside the block become `DataError`s for `key`.

    Pass `validate_heaps` to read variable-length values. That handle cannot follow links or sources to other files.
    """
    with _lock:
        file.verify()
        try:
            handles = _handles[file] = _handles.pop(file, {})
            while len(_handles) > _MAX_OPEN_FILES:
                release_handle(next(iter(_handles)))
            if handle := None if validate_heaps else handles.get(False) or _open_by_path(file):
                handles[False] = handle
                yield handle
            else:
                with pause_collector():
                    handles[True] = handles.get(True) or _open_stream(file)
                    yield handles[True]
        except Exception as error:
            if (callback_error := _find_callback_exception(error)) is not None:
                raise callback_error from callback_error.__cause__
            if not isinstance(error, _HDF5_ERRORS):
                raise
            file.verify()
            raise DataError(_format_problem(file, str(error)), file.name, key=key) from error
        file.verify()


def release_handle(file: File) -> None:
    """Close the h5py handles of `file`, which releases HDF5's file lock."""
    with _lock:
        for handle in _handles.pop(file, {}).values():
            handle.close()


def load_plugins() -> None:
    """Register the third-party filters, which takes too long to do for files that need none."""
    importlib.import_module("hdf5plugin")


def _find_callback_exception(error: BaseException) -> BaseException | None:
    """Return the interrupt or `DataError` that a callback raised, if h5py has turned it into `error`."""
    cause: BaseException | None = error
    while isinstance(cause, SystemError):
        cause = cause.__cause__ or cause.__context__
    return cause if isinstance(cause, DataError) or not isinstance(cause, Exception) else None


def _open_by_path(file: File) -> h5py.File | None:
    """Open `file` by its path. Return `None` if it has none, or if the path now refers to another file."""
    if not _is_at_path(file):
        return None
    handle = _open_with_retries(str(file.path))
    return handle if _is_at_path(file) else handle.close()


def _is_at_path(file: File) -> bool:
    if not isinstance(file, LocalFile):
        return False
    try:
        file.verify_path()
    except DataError:
        return False
    return True


def _open_with_retries(path: str, **options: bool) -> h5py.File:
    try:
        return h5py.File(path, "r", **_CHUNK_CACHE, **options)
    except OSError as error:
        # All opens in a process must agree on locking and on SWMR, and some file systems have no locks.
        if "lock" in str(error) and "locking" not in options:
            return _open_with_retries(path, locking=False, **options)
        if ("already open for write" in str(error) or "SWMR read" in str(error)) and "swmr" not in options:
            return _open_with_retries(path, swmr=True, **options)
        raise


def _open_stream(file: File) -> h5py.File:
    handle = h5py.File(cursor := _FileStream(file), "r", **_CHUNK_CACHE)
    cursor.length_size = handle.id.get_create_plist().get_sizes()[1]
    return handle


def _format_problem(file: File, message: str) -> str:
    if "signature not found" in message:
        if file.read(0, 64).startswith(b"version https://git-lfs"):
            return "The file is a Git LFS pointer, not the data. Run `git lfs pull`."
        return "The file is not an HDF5 file. Check the path, and unpack it if it is an archive."
    if "truncated file" in message:
        return "The file is cut off before its end. Copy or download it again."
    if "bad version number for datatype" in message:
        return (
            f"The file needs HDF5 2.0, and h5py here has HDF5 {h5py.version.hdf5_version}. "
            "Write it again without libver='latest', or run `h5repack --high=2` from HDF5 2.0 on it."
        )
    if "already open for write" in message:
        return "The file is flagged as being written. Close its writer or, if that has exited, run `h5clear -s` on it."
    return f"HDF5 cannot read the file: {message.strip(chr(39))}. {DAMAGED_FILE_HINT}"


class _FileStream(io.RawIOBase):
    """A `File` as the seekable stream that h5py reads."""

    def __init__(self, file: File):
        self._file, self._position = file, 0
        self.length_size = 0  # The width of the file's size fields, or 0 while HDF5 reads the superblock.
        self._valid_heaps: set[int] = set()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._file.read(self._position, len(view))
        if not self.length_size:
            data = self._correct_superblock(data)
        elif data.startswith(metadata_checks.GLOBAL_HEAP_SIGNATURE) and self._position not in self._valid_heaps:
            metadata_checks.validate_global_heap(self._file, self._position, data, self.length_size)
            self._valid_heaps.add(self._position)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _correct_superblock(self, data: bytes) -> bytes:
        """Clear the SWMR flag in `data`, which may be part of a superblock. Superblocks start at multiples of 512."""
        offset = self._position % 512
        if offset >= 48:
            return data
        superblock = metadata_checks.clear_swmr_flag(self._file, self._position - offset)
        return superblock[offset : offset + len(data)] + data[48 - offset :]


def pause_collector() -> contextlib.AbstractContextManager[None]:
    """Pause garbage collection, which in an h5py callback would re-enter HDF5, or deadlock with fsspec's thread."""
    return pause_garbage_collection(_lock)


def _release_all_handles() -> None:
    for file in list(_handles):
        release_handle(file)


def _prepare_fork() -> None:
    """Acquire the lock and close all handles, so that a child inherits no active call and no HDF5 descriptor."""
    _lock.acquire()
    _release_all_handles()


register_exit_hook(ExitStage.FILE_HANDLES, _release_all_handles)
register_fork_guard(_prepare_fork, _lock.release)
