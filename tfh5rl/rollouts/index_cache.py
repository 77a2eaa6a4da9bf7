"""Stores catalogs in the user's cache directory, so that the same files open quickly the next time.

An entry is used only if every input of the scan is unchanged. Any mismatch or failure causes a new scan.
"""

import contextlib
import hashlib
import inspect
import os
import pathlib
import sys
from collections.abc import Sequence

import h5py
import numpy as np

from tfh5rl import layouts
from tfh5rl.catalog.serialization import SerializationError, deserialize, serialize
from tfh5rl.catalog.table import Catalog
from tfh5rl.errors import DataError
from tfh5rl.io.files import File, LocalFile, compute_digest
from tfh5rl.io.stores import MAX_CONNECTIONS
from tfh5rl.layouts import Layout, Listing
from tfh5rl.utils.atomic import write_atomically
from tfh5rl.utils.threads import run_parallel

MAX_BYTES = 1 << 30
MAX_ENTRIES = 256

_SUFFIX = ".index"


def _compute_code_digest() -> str | None:
    """Hash the source code, since an edit or an upgrade need not change the version number."""
    package = pathlib.Path(__file__).parents[1]
    try:
        code = [path.read_bytes() for path in sorted(package.rglob("*.py"))]
    except OSError:
        return None
    versions = f"{np.__version__} {h5py.__version__} {h5py.version.hdf5_version} {sys.byteorder}"
    return compute_digest(b"".join([versions.encode(), *code])) if code else None


_CODE_DIGEST = _compute_code_digest()


def get_cache_directory() -> pathlib.Path:
    """Return the directory of the entries, which is safe to delete at any time."""
    import platformdirs

    return platformdirs.user_cache_path("tfh5rl") / "index"


class IndexCacheEntry:
    """The cache entry of one scan. Create it before the scan, since it records the versions of `files`."""

    def __init__(self, files: Sequence[File | DataError], layout: Layout | None, builder: Listing):
        self._files = [file for file in files if isinstance(file, File)]
        self._builder, self._path, self._versions = builder, None, None
        candidates = [layout] if layout else layouts.LAYOUTS
        if not _CODE_DIGEST or len(self._files) < len(files) or not all(map(_is_built_in, candidates)):
            return
        versions = [file.get_version() for file in self._files]
        if all(versions):
            with contextlib.suppress(SerializationError, OSError, RuntimeError):  # There may be no home directory.
                identities = [f"{file.name}\0{file.identity}" for file in self._files]
                names = [candidate.name for candidate in candidates]
                key = _CODE_DIGEST, bool(layout), names, builder.spec, builder.skip, builder.episode_length, identities
                self._path = get_cache_directory() / (hashlib.sha256(b"".join(serialize(key))).hexdigest() + _SUFFIX)
                self._versions = compute_digest(repr(versions).encode())

    def load(self) -> Catalog | None:
        """Return the cached catalog, or `None` if the entry is missing, stale or damaged."""
        if self._path is None:
            return None
        try:
            with self._path.open("rb") as stream:
                if stream.readline(256) != self._make_header():
                    return None
                data = np.fromfile(stream, np.uint8, min(MAX_BYTES, os.fstat(stream.fileno()).st_size))
            siblings, checksums, catalog = deserialize(data, [self._files, *self._files])
            if not isinstance(catalog, Catalog) or not self._match_siblings(siblings):
                return None
        except Exception:  # Whatever is wrong with an entry, a scan returns the correct catalog.
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)
        for file, checksum in zip(self._files, checksums, strict=True):
            if isinstance(file, LocalFile):  # Without it, a metadata change before the first read would be an error.
                file.checksum = checksum
        return catalog

    def save(self, catalog: Catalog) -> None:
        """Store `catalog` if its scan had no errors and read only these files, none of which is being recorded."""
        if self._path is None or self._builder.errors or catalog.files != self._files:
            return
        if any(file.linked_files or getattr(file, "is_growing", False) for file in self._files):
            return
        siblings = {index: file.sibling_digests for index, file in enumerate(self._files) if file.sibling_digests}
        checksums = [getattr(file, "checksum", None) for file in self._files]
        with contextlib.suppress(SerializationError, OSError):
            parts = [self._make_header(), *serialize((siblings, checksums, catalog), [catalog.files, *catalog.files])]
            if (size := sum(map(len, parts))) <= MAX_BYTES // 2:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                _evict_entries(self._path.parent, size)
                # The checksum detects an entry that a crash has damaged, so no fsync is needed.
                with write_atomically(self._path, is_durable=False) as path, path.open("xb") as stream:
                    stream.writelines(parts)

    def _make_header(self) -> bytes:
        return f"{self._path and self._path.name} {self._versions}\n".encode()

    def _match_siblings(self, siblings: dict[int, dict[str, str | None]]) -> bool:
        def read_siblings(index: int) -> None:
            for name in siblings[index]:
                self._files[index].sibling(name)

        max_threads = MAX_CONNECTIONS if any(file.request_bytes for file in self._files) else 1
        run_parallel(read_siblings, list(siblings), max_threads)
        return all(self._files[index].sibling_digests == digests for index, digests in siblings.items())


def _is_built_in(layout: Layout) -> bool:
    """Return whether `layout` is a module of `tfh5rl.layouts`. A user's layout may depend on anything."""
    return inspect.ismodule(layout) and layout.__name__.startswith(f"{layouts.__name__}.")


def _evict_entries(directory: pathlib.Path, size: int) -> None:
    """Free `size` bytes by deleting the least recently used entries, and temporary files of killed processes."""
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # Another process is evicting entries too.
            if _SUFFIX in entry.name:
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for count, (_, nbytes, path) in enumerate(sorted(entries, reverse=True), 2):
        size += nbytes
        if size > MAX_BYTES or count > MAX_ENTRIES:
            pathlib.Path(path).unlink(missing_ok=True)
