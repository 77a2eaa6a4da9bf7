"""A file in an object store or on a web server."""

import functools
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfh5rl.errors import DataError
from tfh5rl.io.buckets import GcsStore, S3Store
from tfh5rl.io.files import File
from tfh5rl.io.http_store import WebStore
from tfh5rl.io.hub import HubStore
from tfh5rl.io.stores import MAX_CONNECTIONS, ObjectModifiedError, ObjectUnavailableError, Stat, Store
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.threads import Lock, run_parallel

BLOCK_BYTES = 1 << 14
"""The block size. Small reads are expanded to whole blocks, which are cached for adjacent reads."""

LARGE_READ_BYTES = 1 << 17
"""The minimum size of a read that is sent as its own request and bypasses the cache."""

BLOCK_CACHE_BYTES = 64 << 20
"""The size of the block cache, which all files of one `open` call share."""

_MAX_REQUEST_BLOCKS, _MAX_GAP_BLOCKS = 64, 3  # The limits for merging blocks into one request.
_PREFETCH_ADDRESS_COUNT = 512  # Small enough that their blocks stay cached until they are read.
_MAX_LINK_DEPTH = 16
_STORE_TYPES: dict[str, type[Store]] = {"s3": S3Store, "s3a": S3Store, "gs": GcsStore, "gcs": GcsStore, "hf": HubStore}


def is_url(path: str) -> bool:
    """Return whether `path` is a URL, including fsspec's chained form."""
    return re.match(r"(?:[a-zA-Z][a-zA-Z0-9_]*::)*[a-zA-Z][a-zA-Z0-9+._-]*://", path) is not None


def make_store(url: str, options: Mapping[str, Any]) -> Store:
    """Create the `Store` for the scheme of `url`, with fsspec's storage `options`."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("http", "https"):
        return WebStore(f"{scheme.lower()}://{rest}", options)
    return (Store if "::" in rest else _STORE_TYPES.get(scheme, Store))(url, options)


class _Block:
    """`BLOCK_BYTES` of a file. `data` is empty until `request` completes."""

    __slots__ = ("data", "index", "request")

    def __init__(self, index: int):
        self.index, self.data = index, b""
        self.request: _Request | None = None


class _Request:
    """Blocks that are fetched together, by the first thread that needs one of them."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.pending_blocks: list[_Block] = []


class RemoteFile(File):
    """An object in a store. Each request is checked against the opened version, so `verify` sends no request."""

    request_bytes = LARGE_READ_BYTES

    def __init__(self, store: Store, path: str, stat: Stat | None, blocks: Cache, link_depth: int = 0):
        super().__init__()
        self._store, self._key, self._blocks, self._lock = store, path, blocks, Lock()
        self._stat = stat or store.get_stat(path)
        self._cache_key, self._was_modified, self._link_depth = object(), False, link_depth
        self.name, self.size = store.get_display_name(path), self._stat.size

    @property
    def identity(self) -> str:
        return self._store.get_identity(self._key)

    def get_version(self) -> str | None:
        return f"{self.size} {self._stat.tag}" if self._stat.is_exact else None

    def read(self, offset: int, size: int) -> bytes:
        self._require_open()
        stop = min(offset + size, self.size)
        if not 0 <= offset < stop:
            return b""
        if stop - offset >= LARGE_READ_BYTES:
            return self._fetch_range(offset, stop)
        blocks = self._load_blocks(self._get_block_range(offset, size))
        return b"".join([block.data for block in blocks])[offset % BLOCK_BYTES :][: stop - offset]

    def prefetch(self, extents: Iterable[tuple[int, int]]) -> None:
        """Fetch the blocks of `extents`, which are `(offset, size)` pairs, in merged parallel requests."""
        ranges = {self._get_block_range(offset, size) for offset, size in extents if 0 <= offset < self.size}
        self._load_blocks(sorted(set().union(*ranges)))

    def prefetch_metadata(self, addresses: Sequence[int]) -> Iterator[int]:
        for batch in itertools.batched(addresses, _PREFETCH_ADDRESS_COUNT, strict=False):
            self.prefetch((address, 1024) for address in batch)
            yield from batch

    def open_linked(self, name: str) -> File:
        if name not in self.linked_files:
            if self._link_depth >= _MAX_LINK_DEPTH:
                raise DataError(f"External links nest over {_MAX_LINK_DEPTH} files deep. Remove the loop.", self.name)
            relative_path = posixpath.basename(name) if posixpath.isabs(name) else posixpath.normpath(name)
            path = self._store.get_sibling_path(self._key, relative_path)
            self.linked_files[name] = RemoteFile(self._store, path, None, self._blocks, self._link_depth + 1)
        return self.linked_files[name]

    def close(self) -> None:
        super().close()
        self._blocks.clear()

    def _read_sibling(self, name: str, size: int) -> bytes | None:
        path = self._store.get_sibling_path(self._key, name)
        return self._store.read_listing(path) if name.endswith("/") else self._store.read_sidecar(path, size)

    def _open_sibling(self, name: str) -> File | None:
        try:
            return self.open_linked(name)
        except ObjectUnavailableError:
            return None

    def _is_modified(self) -> bool:
        return self._was_modified

    def _fetch_range(self, start: int, stop: int) -> bytes:
        self.verify()
        try:
            return self._store.fetch_range(self._key, self._stat, start, stop)
        except ObjectModifiedError:
            self._was_modified = True
        raise self._make_modified_error()

    def _get_block_range(self, offset: int, size: int) -> range:
        return range(offset // BLOCK_BYTES, (min(offset + size, self.size) - 1) // BLOCK_BYTES + 1)

    def _load_blocks(self, indices: Iterable[int]) -> list[_Block]:
        """Return the blocks at the ascending `indices`, fetching those that have no data."""
        with self._lock:
            blocks = self._assign_requests(indices)
        if pending := list({block.request: None for block in blocks if block.request and not block.data}):
            run_parallel(self._complete_request, pending, MAX_CONNECTIONS)
        return blocks

    def _assign_requests(self, indices: Iterable[int]) -> list[_Block]:
        """Return the cached or new blocks at `indices`, and group nearby new ones into requests.

        This is a separate function because CPython 3.14 skips the `__exit__` of an enclosing `with` when Ctrl-C
        arrives at the backward jump of a loop that ends in an `if`.
        """
        blocks = [self._blocks.get((self._cache_key, i), BLOCK_BYTES, functools.partial(_Block, i)) for i in indices]
        members: list[_Block] = []
        for block in (block for block in blocks if block.request is None):
            is_near = members and block.index - members[-1].index <= _MAX_GAP_BLOCKS + 1
            if not is_near or block.index - members[0].index >= _MAX_REQUEST_BLOCKS:
                request = _Request()
                members = request.pending_blocks
            members.append(block)
            block.request = request
        return blocks

    def _complete_request(self, request: _Request) -> None:
        with request.lock:
            if blocks := request.pending_blocks:
                start = blocks[0].index * BLOCK_BYTES
                data = self._fetch_range(start, min((blocks[-1].index + 1) * BLOCK_BYTES, self.size))
                for block in blocks:
                    block.data = data[block.index * BLOCK_BYTES - start : (block.index + 1) * BLOCK_BYTES - start]
                request.pending_blocks = []
