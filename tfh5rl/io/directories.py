"""A dataset that is a directory of files, which its manifest names."""

import functools
import os
from collections.abc import Callable

from tfh5rl.errors import DataError
from tfh5rl.io.files import MIN_SAMPLE_BYTES, File, LocalFile

MANIFEST_PATH = "meta/info.json"


class DatasetDirectory(File):
    """A local or remote directory. As a `File` it has the bytes of its manifest, and its members are linked files.

    Args:
        manifest: The file at `MANIFEST_PATH`.
        open_member: Opens a path relative to the directory. The default is for a local `manifest`.
    """

    def __init__(self, manifest: File, open_member: Callable[[str], File] | None = None):
        super().__init__()
        self._manifest, self.linked_files[MANIFEST_PATH] = manifest, manifest
        self.name = manifest.name.removesuffix(MANIFEST_PATH).rstrip("/") or "."
        self.size, self.request_bytes = manifest.size, manifest.request_bytes
        self.path = manifest.path and os.path.dirname(os.path.dirname(manifest.path))
        self._open_member = open_member or functools.partial(_open_local_member, str(self.path))

    @property
    def identity(self) -> str:
        return self._manifest.identity

    def read(self, offset: int, size: int) -> bytes:
        return self._manifest.read(offset, size)

    def open_linked(self, name: str) -> File:
        """Open the member `name` on first use. A path that leaves the directory is a `DataError`."""
        if name not in self.linked_files:
            if {"", ".."} & set(name.split("/")) or "::" in name or "\\" in name or not name.isprintable():
                problem = f"The metadata names the path {name!r}. Expected a relative path inside the dataset."
                raise DataError(f"{problem} Correct {MANIFEST_PATH}.", self.name)
            self.verify()  # The members of a rewritten dataset do not match the metadata that was read.
            self.linked_files.setdefault(name, self._open_member(name))
        return self.linked_files[name]

    def _is_modified(self) -> bool:
        return self._manifest._is_modified()


def _open_local_member(directory: str, name: str) -> File:
    if not os.path.isfile(path := os.path.join(directory, name)):
        raise DataError("The dataset's metadata names this file, but it is missing. Copy or download it.", path)
    return LocalFile(path, MIN_SAMPLE_BYTES)
