"""Resolving a `source` argument to files."""

import functools
import glob
import os
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.io import remote
from tfh5rl.io.directories import MANIFEST_PATH, DatasetDirectory
from tfh5rl.io.files import MAX_SAMPLE_BYTES, BinaryFile, File, LocalFile
from tfh5rl.io.stores import MAX_CONNECTIONS, Stat, Store
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.names import natural_sort_key
from tfh5rl.utils.threads import run_parallel

type Source = str | os.PathLike[str] | IO[bytes] | Iterable[Source]

SUFFIXES = (".hdf5", ".h5", ".hdf", ".he5")
_NO_FILES_MESSAGE = (
    f"The directory holds no file that ends in {', '.join(SUFFIXES)}, and no LeRobot dataset ({MANIFEST_PATH}). "
    "List the files, or use a glob."
)
_LEROBOT_TABLES = ("tasks.parquet", "tasks.jsonl", "episodes.jsonl")  # One is beside the manifest of every dataset.


class RemoteObject(NamedTuple):
    """An object in a store: the arguments of `RemoteFile`."""

    store: Store
    path: str
    stat: Stat | None
    blocks: Cache

    def __repr__(self) -> str:
        return self.store.get_display_name(self.path)


type ResolvedSource = str | IO[bytes] | RemoteObject


def find_sources(source: Any, storage_options: Mapping[str, Any] | None = None) -> list[ResolvedSource]:
    """Expand `source` to single files. Directories and globs expand in natural order, and a list keeps its order."""
    items, blocks = _flatten_source(source), Cache(remote.BLOCK_CACHE_BYTES)
    urls = dict.fromkeys(item for item in items if isinstance(item, str) and remote.is_url(item))
    stores = {url: remote.make_store(url, storage_options or {}) for url in urls}
    listings: dict[str, list[ResolvedSource]] = {}
    run_parallel(lambda url: listings.update({url: _find_remote(stores[url], blocks)}), list(urls), MAX_CONNECTIONS)
    expanded = (listings.get(item) or _find_local(item) if isinstance(item, str) else [item] for item in items)
    return [file for files in expanded for file in files]


def open_file(source: ResolvedSource, file_count: int = 1) -> File:
    """Open `source`. The `file_count` files of one call share the checksum budget, `MAX_SAMPLE_BYTES`."""
    if isinstance(source, RemoteObject):
        file: File = remote.RemoteFile(*source)
        open_member = functools.partial(_open_remote_member, source)
        return DatasetDirectory(file, open_member) if _is_manifest(file.name) else file
    if not isinstance(source, str):
        return BinaryFile(source)
    file = LocalFile(source, MAX_SAMPLE_BYTES // file_count)
    return DatasetDirectory(file) if _is_manifest(str(file.path)) else file


def _is_manifest(path: str) -> bool:
    return path.endswith(f"/{MANIFEST_PATH}")


def _open_remote_member(manifest: RemoteObject, name: str) -> File:
    directory, _, query = manifest.path.rpartition(MANIFEST_PATH)
    path = manifest.store.get_sibling_path(f"{directory}meta{query}", name)
    return remote.RemoteFile(manifest.store, path, None, manifest.blocks)


def open_files(sources: list[ResolvedSource]) -> list[File | DataError]:
    """Open `sources`, in parallel if any is remote. Return the file or the `DataError` for each."""
    files: dict[int, File | DataError] = {}

    def try_open(index: int) -> None:
        try:
            files[index] = open_file(sources[index], len(sources))
        except DataError as error:
            files[index] = error

    thread_count = MAX_CONNECTIONS if any(isinstance(source, RemoteObject) for source in sources) else 1
    run_parallel(try_open, range(len(sources)), thread_count)
    return [files[index] for index in range(len(sources))]


def _flatten_source(source: Any) -> list[str | IO[bytes]]:
    if hasattr(source, "read"):
        return [source]
    if isinstance(source, str | bytes | os.PathLike):
        return [os.fsdecode(source).removeprefix("file://")]
    if not isinstance(source, Iterable):
        raise TypeError(f"source must be a path, URL, binary file object or list of them, not {type(source).__name__}.")
    return [item for element in source for item in _flatten_source(element)]


def _find_remote(store: Store, blocks: Cache) -> list[ResolvedSource]:
    stats, is_single_object = store.list_objects()
    paths = sorted(stats, key=natural_sort_key)
    if not is_single_object:
        paths_by_name = {store.get_display_name(path): path for path in paths}  # A name has no query after its suffix.
        selected = [paths_by_name[name] for name in _select_data_files(list(paths_by_name))]
        paths = selected or (paths if glob.has_magic(store.root) else [])
    if not paths:
        raise DataError(_NO_FILES_MESSAGE, store.get_display_name(store.root))
    return [RemoteObject(store, path, stats[path], blocks) for path in paths]


def _find_local(path: str) -> list[ResolvedSource]:
    path = os.path.expanduser(path)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True), key=natural_sort_key)
    if not matches:
        directory, name = os.path.split(path)
        siblings = sorted(os.listdir(directory or "."), key=natural_sort_key) if os.path.isdir(directory or ".") else []
        hint = format_suggestion(name, siblings) if siblings else "Check the path."
        raise DataError(f"There is no such file or directory. {hint}", path)
    expanded = (_walk_directory(match) if os.path.isdir(match) else [match] for match in matches)
    files = list(dict.fromkeys(file for paths in expanded for file in paths))
    if matches != [path]:  # A pattern such as `runs/*` also matches files that are not HDF5.
        selected = set(_select_data_files(files))
        files = [file for file in files if file in selected or _is_manifest(f"/{file}")] or files
    if not files:
        raise DataError(_NO_FILES_MESSAGE, path)
    return list(files)


def _walk_directory(directory: str) -> list[str]:
    files, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(parent))
        unvisited = (name for name in subdirectories if os.path.realpath(os.path.join(parent, name)) not in visited)
        subdirectories[:] = [name for name in unvisited if not name.startswith(".")]
        files += [os.path.join(parent, name) for name in names]
    return sorted(_select_data_files(files), key=natural_sort_key)


def _select_data_files(paths: list[str]) -> list[str]:
    """Return the LeRobot manifests and HDF5 files among `paths`, except hidden files and Minari's linked ones."""
    path_set = set(paths)

    def is_data_file(path: str) -> bool:
        directory, name = os.path.split(path)
        if _is_manifest(f"/{path}"):
            return any(os.path.join(directory, table) in path_set for table in _LEROBOT_TABLES)
        is_linked = name.startswith("additional_data_") and os.path.join(directory, "main_data.hdf5") in path_set
        return name.lower().endswith(SUFFIXES) and not name.startswith(".") and not is_linked

    return list(filter(is_data_file, paths))
