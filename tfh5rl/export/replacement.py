"""Finding what a save would destroy if its target is, or contains, one of its source files."""

import contextlib
import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from tfh5rl.errors import format_names
from tfh5rl.export.exporter import ConsecutiveExporter, Exporter
from tfh5rl.hdf5 import handles
from tfh5rl.io.files import BinaryFile, File, LocalFile
from tfh5rl.rollouts.views import Rollouts

_NUMBERED_NAME = re.compile(r"([a-z]+_?)?\d+")

type FileReference = str | Path | IO[bytes]


class Replacement:
    """The files that a target has now, compared with those that `data` was opened from.

    Attributes:
        replaces_source: Whether any file of the target is a source file.
    """

    def __init__(self, data: Rollouts, target_files: Iterable[FileReference]):
        self._target_files = {_identify_file(file): file for file in target_files}
        # Other kinds are remote, or adapters over one of these.
        files = [file for file in data._catalog.files if isinstance(file, LocalFile | BinaryFile)]
        self._sources = [file for file in files if _identify_source(file) in self._target_files]
        companions = (companion for file in data._catalog.files for companion in file.linked_files.values())
        indirect = {_identify_source(companion) for companion in companions if isinstance(companion, LocalFile)}
        indirect |= {_identify_file(error.file) for error in data.skipped if error.file}
        self.replaces_source = bool(self._sources or indirect & self._target_files.keys())

    def find_unread_data(self) -> list[str]:
        """Return a message for each kind of file whose current contents were not read when the source was opened."""
        opened = set(map(_identify_source, self._sources))
        for file in self._sources:
            siblings = (name for name, digest in file.sibling_digests.items() if digest and file.path)
            opened.update(_identify_file(Path(str(file.path)).with_name(name)) for name in siblings)
        unread = [str(file) for identity, file in self._target_files.items() if identity not in opened]
        modified = [file.name for file in self._sources if _is_modified(file)]
        losses = _describe_loss("These files of the target were not opened as sources", unread)
        return losses + _describe_loss("These files were written to after they were opened, so reopen them", modified)

    def find_lost_metadata(self, exporter: Exporter) -> list[str]:
        """Return a message for each kind of metadata that `exporter` omits. This visits every replaced HDF5 object."""
        reader, catalog = exporter.reader, exporter.data._catalog
        attrs = list(reader.iter_all_attrs())
        saved = {(name, _encode_value(value)) for mapping in attrs for name, value in mapping.items()}
        lost_attrs = [name for name, encoded in saved if encoded is None]
        user_blocks = []
        for file_index in np.unique(catalog.file_index).tolist():
            lost_attrs += _find_missing_attrs(reader.get_file_attrs(file_index), saved)
        for file in self._sources:
            with handles.open_h5py(file, validate_heaps=True) as handle:
                for path in _find_objects_with_attrs(handle):
                    lost_attrs += (f"{path}@{name}" for name in _find_missing_attrs(handle[path].attrs, saved))
                user_blocks += [file.name] if handle.userblock_size else []
            handles.release_handle(file)
        numbers_episodes = isinstance(exporter, ConsecutiveExporter)
        names = catalog.names[exporter.data._episode_indices].tolist() if numbers_episodes else []
        renamed = [name for name in names if not _NUMBERED_NAME.fullmatch(name)]
        losses = _describe_loss("These attributes are omitted or converted to text", sorted(set(lost_attrs)))
        losses += _describe_loss("The HDF5 user blocks of these files are omitted", user_blocks)
        return losses + _describe_loss("These episode names become numbers", renamed)


def _describe_loss(message: str, names: list[str]) -> list[str]:
    return [f"{message}: {format_names(names)}."] if names else []


def _identify_file(file: FileReference) -> Hashable:
    """Return an identity of `file` that is equal for all paths, links and streams to the same file."""
    with contextlib.suppress(OSError):  # A missing file, a URL, or a stream in memory.
        status = os.stat(file if isinstance(file, str | Path) else file.fileno())
        return status.st_dev, status.st_ino
    return file


def _identify_source(file: File) -> Hashable:
    return _identify_file(file._stream if isinstance(file, BinaryFile) else file.identity)


def _is_modified(file: File) -> bool:
    """Return whether `file` has changed since it was opened. Unlike `verify`, this counts a recording's growth."""
    if not isinstance(file, LocalFile):
        return False
    status = os.stat(file.identity)
    return (status.st_ino, status.st_size, status.st_mtime_ns) != file.stamp


def _find_objects_with_attrs(handle: h5py.File) -> list[str]:
    paths = ["/"]

    def collect_path(name: bytes, info: Any) -> None:
        if info.num_attrs:
            paths.append(f"/{name.decode(errors='surrogateescape')}")

    h5py.h5o.visit(handle.id, collect_path, info=True)
    return paths


def _find_missing_attrs(attrs: Mapping[str, Any], saved: set[tuple[str, str | None]]) -> Iterator[str]:
    return (name for name, value in attrs.items() if (name, _encode_value(value)) not in saved)


def _encode_value(value: Any) -> str | None:
    """Return the attribute `value` as JSON, or `None` if JSON cannot represent it exactly."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.names:
            return value.tolist()
        return bytes.decode(value)

    try:
        return json.dumps(value, default=convert_value)
    except TypeError, UnicodeDecodeError:
        return None
