"""The locks of live writers, which exclude a second `ReplayBuffer` and `save` from their files."""

import contextlib
import errno
import fcntl
import os
import re
import weakref
from collections.abc import Iterator
from typing import Any

from tfh5rl.errors import DataError
from tfh5rl.native.generation_reader import get_lock_path
from tfh5rl.utils.process import register_fork_hook

LOG_NAME = re.compile(r"([0-9]+)-[0-9a-f]+\.hdf5")

_UNSUPPORTED_ERRNOS = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP})

_locks: weakref.WeakSet[_FileLock] = weakref.WeakSet()


class DescriptorOwner:
    """Closes its file descriptor when it is garbage collected."""

    descriptor = -1

    def close(self, close: Any = os.close) -> None:
        """Close the descriptor, if it is open. `close` is bound early, since `os` may be cleared at shutdown."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            close(descriptor)

    __del__ = close


class _FileLock(DescriptorOwner):
    """A non-blocking `flock`. It ends with the process, and a forked child does not inherit it."""

    def __init__(self, path: str, flags: int, operation: int):
        self.path = path
        _locks.add(self)
        self.descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(self.descriptor, operation | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def is_linked(self) -> bool:
        """Return whether `path` still names the locked inode."""
        try:
            return self.descriptor >= 0 and os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except FileNotFoundError, NotADirectoryError:
            return False

    def release(self) -> None:
        if self.descriptor >= 0:  # A child that was forked just now may not have closed its duplicate yet.
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self.close()

    def unlink(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_linked():
                os.unlink(self.path)
        self.release()


class DirectoryLock:
    """A shared lock on the directory that a writer writes into. Writers need none to be correct, so it is optional."""

    def __init__(self, directory: str):
        try:
            self._lock = _lock_directory(directory, fcntl.LOCK_SH)
        except BlockingIOError:
            raise DataError("A save is replacing this directory. Record once it has finished.", directory) from None

    def release(self) -> None:
        """Release the lock, if one was acquired."""
        if self._lock:
            self._lock.release()


class WriterLock:
    """A lock on a hidden file beside `path`, since HDF5's readers lock the file itself. It ends with the process."""

    def __init__(self, path: str):
        directory, name = os.path.split(path)
        self._directory_lock = DirectoryLock(directory)
        try:
            self._lock = _lock_file(path)
        except OSError as error:
            self._directory_lock.release()
            if isinstance(error, BlockingIOError):
                problem = "Another ReplayBuffer, or a save, is writing to this file."
                raise DataError(f"{problem} Close that one, or read the file with tfh5rl.open.", path) from None
            if error.errno in _UNSUPPORTED_ERRNOS:
                problem = f"The file system does not support flock ({error.strerror}), which a ReplayBuffer needs."
                remedy = "Choose a path on another one, or mount it with locking (on Lustre, -o flock)."
                raise DataError(f"{problem} {remedy}", path) from error
            raise
        for sibling in os.listdir(directory):
            if re.fullmatch(rf"\.{re.escape(name)}\.[^.]*\.part", sibling):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(directory, sibling))  # A killed writer left it.

    def is_held(self) -> bool:
        """Return whether the lock file still exists under its name."""
        return self._lock.is_linked()

    def announce_token(self, token: int) -> None:
        """Write `token` to the lock file, so that readers know its generation is live and skip verification."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._lock.descriptor, 0)
            os.write(self._lock.descriptor, b"%d" % token)

    def release(self) -> None:
        """Delete the lock file, and release the locks."""
        self._lock.unlink()
        self._directory_lock.release()


@contextlib.contextmanager
def exclude_writers(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keep writers from opening an existing file or directory until the block ends. A missing `path` is not created.

    Raises:
        DataError: If a `Recorder` or `ReplayBuffer` of any process writes to `path`, or to a file below it.
    """
    path = os.path.realpath(path)
    with contextlib.ExitStack() as releases:
        try:
            _acquire_exclusive_locks(path, releases)
        except BlockingIOError:
            problem = "A Recorder, a ReplayBuffer or another save is writing to this path, so it cannot be replaced."
            raise DataError(f"{problem} Close the writer, or choose another path.", path) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise DataError(f"Locking failed ({error.strerror}). Check the permissions.", path) from error
        yield


def _acquire_exclusive_locks(path: str, releases: contextlib.ExitStack) -> None:
    # Kept out of the caller's `with`: CPython 3.14 skips `__exit__` on Ctrl-C at the end of a loop that ends in `if`.
    parent, name = os.path.split(path)
    if os.path.isdir(path):
        for directory, _, _ in os.walk(path):
            if lock := _lock_directory(directory, fcntl.LOCK_EX):
                releases.callback(lock.release)
                if directory != path:  # Only probed, since a tree may have more than RLIMIT_NOFILE directories.
                    lock.release()
    elif os.path.exists(path) or os.path.exists(get_lock_path(path)):
        if LOG_NAME.fullmatch(name) and (lock := _lock_directory(parent, fcntl.LOCK_EX)):
            releases.callback(lock.release)
        releases.callback(_lock_file(path).unlink)


def _lock_directory(directory: str, operation: int) -> _FileLock | None:
    """Lock `directory`, or return `None` if it is unreadable or its file system has no locks."""
    try:
        return _FileLock(directory, os.O_RDONLY | os.O_DIRECTORY, operation)
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS | {errno.EACCES, errno.EBADF}:  # NFS may lock only writable descriptors.
            return None
        raise


def _lock_file(path: str) -> _FileLock:
    lock_path = get_lock_path(path)
    while True:
        try:
            lock = _FileLock(lock_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno in _UNSUPPORTED_ERRNOS:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(lock_path)
            raise
        if lock.is_linked():  # Otherwise the previous owner has unlinked it meanwhile.
            os.ftruncate(lock.descriptor, 0)  # It may contain the token of a killed writer.
            return lock
        lock.close()


def _close_inherited_locks() -> None:
    for lock in list(_locks):
        lock.close()


register_fork_hook(_close_inherited_locks)
