"""The size limits that reject a dataset before any memory is allocated for it."""

import math

from tfh5rl.errors import DataError
from tfh5rl.hdf5.formats import StorageFormat, compute_chunk_grid
from tfh5rl.io.files import File

DAMAGED_FILE_HINT = "If the file is damaged, copy it again, or skip it with on_error='skip'."
MAX_ROWS = 1 << 33

_MAX_ROW_BYTES, _MAX_CHUNK_BYTES, _MAX_READ_BYTES = 1 << 28, 1 << 30, 1 << 31
_MAX_EXPANSION = 10_000  # gzip's ratio is at most 1,032, so a file that declares this much has unwritten rows.
# These are accepted at any file size. Above the two counts, a file needs `_BYTES_PER_ENTRY` per episode or link.
_MIN_BYTE_LIMIT, _MIN_EPISODE_LIMIT, _MIN_LINK_LIMIT = 1 << 27, 1 << 21, 1 << 15
_BYTES_PER_ENTRY = 8


def check_size(format: StorageFormat, row_count: int, file: File) -> None:
    """Raise if `row_count` rows of `format` exceed an absolute limit, or the limit for the size of `file`."""
    stored, chunks, stored_row_count = format.stored, format.chunks, row_count / format.rows_per_stored
    _check_limit("The dataset's row count", row_count, MAX_ROWS)
    _check_limit("The byte size of a row", stored.nbytes, _MAX_ROW_BYTES)
    nbytes = stored_row_count * max(1, stored.nbytes)
    if chunks:
        _check_limit("The byte size of a chunk", math.prod(chunks) * stored.dtype.itemsize, _MAX_CHUNK_BYTES)
        nbytes += 24 * stored_row_count / chunks[0] * math.prod(compute_chunk_grid(stored.shape, chunks))
    if nbytes > _MIN_BYTE_LIMIT and nbytes > _MAX_EXPANSION * (file_size := _get_total_size(file)):
        limit = f"past the limit of {_MAX_EXPANSION:,} times the file's {file_size:,} bytes"
        raise DataError(f"The dataset declares {row_count:,} rows of {stored}, {limit}. {DAMAGED_FILE_HINT}")


def check_read(format: StorageFormat, row_count: int) -> None:
    """Raise if `row_count` rows of `format` are more than finding episode boundaries can need in one read."""
    _check_limit("The byte size of one read on opening", row_count * format.decoded.nbytes, _MAX_READ_BYTES)


def check_episodes(count: int, file: File) -> None:
    """Raise if `count` episodes are too many for the size of `file`."""
    limit = max(_MIN_EPISODE_LIMIT, _get_total_size(file) // _BYTES_PER_ENTRY)
    _check_limit("The episode count", count, limit, " for a file of this size")


def check_links(count: int, file: File) -> None:
    """Raise if a group traversal has visited too many links, `count`, for the size of `file`."""
    if count > _MIN_LINK_LIMIT and count > (size := _get_total_size(file)) // _BYTES_PER_ENTRY:
        problem = f"Group traversal visited {count:,} links, past the limit for a {size:,}-byte file."
        raise DataError(f"{problem} Remove the cyclic or repeated links.", file.name)


def _check_limit(name: str, value: int, limit: int, scope: str = "") -> None:
    if value > limit:
        raise DataError(f"{name} is {value:,}, past the limit of {limit:,}{scope}. {DAMAGED_FILE_HINT}")


def _get_total_size(file: File) -> int:
    return file.size + sum(map(_get_total_size, file.linked_files.values()))
