"""Replacing files atomically and durably."""

import contextlib
import ctypes
import errno
import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # macOS calls it RENAME_SWAP.
UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write a file to, which replaces `path` if the block succeeds and is removed if not.

    A symbolic link at `path` is followed. With `is_durable`, the new file is on the disk when the block ends.
    """
    path = os.path.realpath(path)
    temporary_path = Path(make_temporary_path(path))
    try:
        yield temporary_path
        if is_durable:
            sync_path(str(temporary_path))
        temporary_path.replace(path)
        if is_durable:
            sync_path(os.path.dirname(path))
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def make_temporary_path(path: str) -> str:
    """Return a hidden, unique path beside `path`, which `tfh5rl.open` ignores."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}.{secrets.token_hex(4)}.part")


def sync_path(path: str) -> None:
    """Wait until the file or directory at `path` is on the disk, unless it has been removed.

    A directory is skipped if it is unreadable, or if its file system cannot sync directories.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno == errno.ENOENT or (error.errno == errno.EACCES and os.path.isdir(path)):
            return
        raise
    try:
        if sys.platform == "darwin":  # Its fsync leaves the data in the drive's cache.
            with contextlib.suppress(OSError):  # Network file systems have only fsync.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    except OSError as error:
        is_unsupported = error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)
        if not (is_unsupported and stat.S_ISDIR(os.fstat(descriptor).st_mode)):
            raise
    finally:
        os.close(descriptor)


def exchange_paths(first: Path, second: Path) -> None:
    """Swap two existing files or directories. Without support, the `OSError` has one of `UNSUPPORTED_ERRNOS`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    elif sys.platform == "darwin":
        status = libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE)
    else:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if status:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(second))
