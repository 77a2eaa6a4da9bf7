"""fsspec file systems that are safe to use from several threads, after a fork and after unpickling."""

import contextlib
import functools
import os
import queue
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from tfh5rl.utils.threads import Lock

MAX_SYNC_CONNECTIONS = 8
"""The connection limit per server. OpenSSH, for example, starts to reject logins at 10 concurrent handshakes."""

_MAX_OPEN_FILES = 256  # Per connection.

# A forked child must never finalise its parent's connections, since the two share one poller.
_retained_file_systems: dict[int, Any] = {}
_pools: weakref.WeakValueDictionary[tuple[int, type, object], _ConnectionPool] = weakref.WeakValueDictionary()
_pools_lock = Lock()


class Connection:
    """An instance of a file system, and the files that it has open."""

    def __init__(self, fs: Any):
        self.fs = fs
        self._get_reader = functools.lru_cache(_MAX_OPEN_FILES)(functools.partial(_open_range_reader, fs))

    def read_range(self, path: str, version: Hashable, start: int, stop: int) -> bytes:
        """Read bytes `start` to `stop` of `path` without read-ahead, opening the file once per `version`."""
        if self.fs.async_impl or _is_wrapper(self.fs):
            return bytes(self.fs.cat_file(path, start=start, end=stop))
        return bytes(self._get_reader(path, version)(start, stop))


class Client:
    """The file system of a URL. Each process opens its own connections, on first use."""

    def __init__(self, url: str, options: Mapping[str, Any]):
        self._url, self._options = url, dict(options)
        self._pid_and_pool: tuple[int, _ConnectionPool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pid_and_pool": None}

    @property
    def fs(self) -> Any:
        """The file system, for reading attributes and for any call if it is asynchronous. Otherwise use `acquire`."""
        return self._get_pool().primary.fs

    def acquire(self) -> contextlib.AbstractContextManager[Connection]:
        """Acquire a connection, exclusively unless the file system is asynchronous and therefore thread-safe."""
        pool = self._get_pool()
        return contextlib.nullcontext(pool.primary) if pool.primary.fs.async_impl else pool.acquire()

    def connect(self) -> str:
        """Connect to the file system, and return the URL's path as the file system normalises it."""
        import fsspec

        fs, path = fsspec.core.url_to_fs(self._url, **self._options)
        if fs.async_impl:
            _retained_file_systems[id(fs)] = fs
        # URLs on one server share a pool, so that a long list of them opens no more connections than one URL.
        is_cloneable = not (fs.async_impl or _is_wrapper(fs))
        key = fsspec.utils.tokenize(fs.storage_args, **fs.storage_options) if is_cloneable else id(fs)
        with _pools_lock:
            pool = _ConnectionPool(fs, MAX_SYNC_CONNECTIONS if is_cloneable else 1)
            self._pid_and_pool = os.getpid(), _pools.setdefault((os.getpid(), type(fs), key), pool)
        return str(path)

    def _get_pool(self) -> _ConnectionPool:
        while self._pid_and_pool is None or self._pid_and_pool[0] != os.getpid():
            self.connect()
        return self._pid_and_pool[1]


class _ConnectionPool:
    """Up to `size` connections with the options of `fs`, each used by one thread at a time."""

    def __init__(self, fs: Any, size: int):
        self.primary = Connection(fs)
        # `None` is an unopened connection. Those are dequeued last, so the pool grows only under contention.
        self._idle: queue.LifoQueue[Connection | None] = queue.LifoQueue()
        for connection in [None] * (size - 1) + [self.primary]:
            self._idle.put(connection)

    @contextlib.contextmanager
    def acquire(self) -> Iterator[Connection]:
        """Yield an idle or new connection, blocking while all are in use."""
        fs = self.primary.fs
        while (connection := self._idle.get()) is None:
            with contextlib.suppress(Exception):  # The server's connection limit is lower, so the pool shrinks.
                connection = Connection(type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True))
                break
        try:
            yield connection
        finally:
            self._idle.put(connection)


def _is_wrapper(fs: Any) -> bool:
    """Return whether `fs` is an archive or a cache, whose clones would share its inner file or file system."""
    return hasattr(fs, "fo") or hasattr(getattr(fs, "fs", None), "async_impl")


def _open_range_reader(fs: Any, path: str, _version: Hashable) -> Any:
    """Return a function of `start` and `stop` that reads that byte range of `path`.

    A synchronous `cat_file` opens the file for each range, and a buffered file reads 5 MiB ahead.
    """
    from fsspec.spec import AbstractBufferedFile

    fs.invalidate_cache(path)
    file = fs.open(path, "rb")
    if isinstance(file, AbstractBufferedFile):
        return file.cache.fetcher
    file.close()
    return lambda start, stop: fs.cat_file(path, start=start, end=stop)
