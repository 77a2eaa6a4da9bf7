"""The sources of virtual and externally stored datasets, which HDF5 opens by path and does not validate."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import h5py

from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.formats import get_dtype
from tfh5rl.io.files import File, LocalFile

_LOCAL_PATH_HINT = "Put all the files on this machine, and open this one by its path."
_VALIDATION_BLOCK_ROWS = 256

_validated_sources: weakref.WeakKeyDictionary[File, set[tuple[str, bool]]] = weakref.WeakKeyDictionary()


def register_sources(file: File, path: str, dataset: h5py.Dataset, load_member: Callable[[File, str], Any]) -> None:
    """Validate the sources of `dataset`, and add their files to `file.companions`. `load_member` loads a source.

    HDF5 returns fill values for a missing virtual source, and loops forever on one with a damaged heap.
    """
    properties, external, datatype = dataset.id.get_create_plist(), dataset.external or (), dataset.id.get_type()
    mappings = range(properties.get_virtual_count() if dataset.is_virtual else 0)
    sources = {(properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)) for index in mappings}
    uses_heap = get_dtype(dataset).hasobject and any(map(datatype.detect_class, (h5py.h5t.VLEN, h5py.h5t.STRING)))
    if file.path is None and (external or any(name != "." for name, _ in sources)):
        raise DataError(f"The dataset's rows are stored in other files. {_LOCAL_PATH_HINT}", file.name, key=path)
    for patterns in sources:
        first = _expand_block(patterns, 0)
        for block in itertools.count():
            name, source_path = source = _expand_block(patterns, block)
            if block and source == first:
                break
            source_file = _find_source_file(file, name)
            if source_file is None or not _validate_source(source_file, source_path, uses_heap, load_member):
                if block:  # HDF5 ends a `%b` series at the first missing block.
                    break
                problem = f"The virtual source {name}:{source_path} is missing. Restore it beside the file."
                raise DataError(problem, file.name, key=path)
    for name, _, _ in external:
        if not os.path.isfile(name):
            raise DataError(f"The external storage file {name!r} is missing. Restore it.", file.name, key=path)
        open_companion(file, name)


def open_companion(file: File, path: str) -> File:
    """Return the local file at `path`, which holds some of the data of `file`."""
    if file.path is None:
        raise DataError(f"A soft link resolves to the file {path!r}. {_LOCAL_PATH_HINT}", file.name)
    if path not in file.linked_files:
        file.linked_files[path] = LocalFile(path)
    return file.linked_files[path]


def _expand_block(patterns: tuple[str, str], block: int) -> list[str]:
    """Return a virtual source's file name and dataset path, with `%b` replaced by `block` and `%%` by `%`."""
    return ["%".join(part.replace("%b", str(block)) for part in pattern.split("%%")) for pattern in patterns]


def _find_source_file(file: File, name: str) -> File | None:
    if name == ".":
        return file
    directory = os.path.dirname(file.path or "")
    candidates = [os.path.join(directory, name), os.path.join(directory, os.path.basename(name)), name]
    return next((open_companion(file, path) for path in candidates if os.path.isfile(path)), None)


def _validate_source(file: File, path: str, uses_heap: bool, load_member: Callable[[File, str], Any]) -> bool:
    """Return whether `file` has a dataset at `path`. With `uses_heap`, read it once, which validates its heaps."""
    validated = _validated_sources.setdefault(file, set())
    if (path, uses_heap) not in validated:
        if (source := load_member(file, path)) is None:
            return False
        if uses_heap:
            for array in [source] if isinstance(source, Array) else source.arrays().values():
                for start in range(0, max(1, len(array)), _VALIDATION_BLOCK_ROWS):
                    array[start : start + _VALIDATION_BLOCK_ROWS]
        validated.add((path, uses_heap))
    return True
