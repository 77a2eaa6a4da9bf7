"""Opens a native file, for both the layout and the writers."""

import contextlib
from collections.abc import Iterator

from tfh5rl.errors import DataError
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import LocalFile
from tfh5rl.native.format import STATE, FileMetadata


@contextlib.contextmanager
def translate_index_errors(root: Group) -> Iterator[None]:
    """Raise a `DataError` for any error in the block that comes from parsing the tables of `root`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        problem = f"The file's index is damaged ({error!r}). Copy it again, or leave it out with on_error='skip'."
        raise DataError(problem, root.file.name) from error


def read_file_metadata(root: Group) -> FileMetadata:
    """Read the metadata of `root`, and set its file's `is_growing` if a writer may still modify it."""
    file = root.file
    if not isinstance(file, LocalFile):
        return FileMetadata.read(root)
    file.is_growing = True
    metadata = FileMetadata.read(root)
    # A version 1 ring has no identity, and a writer replaces it with a copy.
    if root[STATE][1] if metadata.kind == "log" else metadata.version < 2:
        file.is_growing = False
        try:
            file.verify()
        except DataError:  # Its writer finished just now.
            file.is_growing = True
    return metadata
