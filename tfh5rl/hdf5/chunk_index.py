"""The table of a dataset's chunks, for the chunk indexes that the direct reader supports."""

import array
import math
from collections.abc import Iterable

import h5py

from tfh5rl.hdf5 import headers
from tfh5rl.hdf5.formats import StorageFormat, compute_chunk_grid
from tfh5rl.hdf5.handles import open_h5py, pause_collector
from tfh5rl.io.files import File

UNWRITTEN, UNKNOWN_ADDRESS = -1, -2


def read_chunk_table(
    file: File, path: str, format: StorageFormat, row_count: int, address: int
) -> array.array[int] | None:
    """Return the address, size and filter mask of every chunk of the dataset at `path`, in row-major order.

    `None` means that the index is unsupported or inconsistent, and that h5py has to read the dataset.
    """
    chunks: Iterable[tuple[int, ...]] = ()
    try:
        if address == UNKNOWN_ADDRESS:
            chunks = _list_chunks_by_h5py(file, path)
        elif address != UNWRITTEN:
            chunks = headers.read_chunks(file, address, len(format.stored.shape) + 1)
        return _build_table(chunks, format, row_count)
    except headers.PARSE_ERRORS:
        return None


def _list_chunks_by_h5py(file: File, path: str) -> list[tuple[int, ...]]:
    chunks: list[h5py.h5d.StoreInfo] = []
    with open_h5py(file, path) as handle, pause_collector():
        dataset = h5py.h5d.open(handle.id, path.encode())
        is_supported = handle.id.get_create_plist().get_sizes() == (8, 8) and _has_supported_index(file, dataset)
        if is_supported:
            dataset.chunk_iter(chunks.append)
    if not is_supported:
        raise headers.UnsupportedStructureError
    return [(chunk.size, chunk.filter_mask, *chunk.chunk_offset, chunk.byte_offset) for chunk in chunks]


def _has_supported_index(file: File, dataset: h5py.h5d.DatasetID) -> bool:
    try:
        index_type = headers.read_chunk_index_type(file, h5py.h5g.get_objinfo(dataset).objno[0])
    except headers.PARSE_ERRORS:
        return False
    if index_type != headers.EXTENSIBLE_ARRAY:
        return True
    # An extensible array moves its unlimited axis to the front, and `chunk_iter` does not move it back.
    return bool(dataset.get_space().get_simple_extent_dims(True)[0] == h5py.h5s.UNLIMITED)


def _build_table(chunks: Iterable[tuple[int, ...]], format: StorageFormat, row_count: int) -> array.array[int]:
    """Validate and tabulate `chunks`, which are (size, filter mask, *first element, address) in ascending order."""
    chunk_shape = format.chunks or ()
    counts = (-(-row_count // chunk_shape[0]), *compute_chunk_grid(format.stored.shape, chunk_shape))
    table = array.array("q", (UNWRITTEN, 0, 0)) * math.prod(counts)
    axes = tuple(zip(range(2, len(chunk_shape) + 2), chunk_shape, counts, strict=True))
    unfiltered_size = 0 if format.filters else math.prod(chunk_shape) * format.stored.dtype.itemsize
    mask_limit, previous_index = 1 << len(format.filters), -1
    for chunk in chunks:
        index, size, mask, address = 0, chunk[0], chunk[1], chunk[-1]
        for field, chunk_length, count in axes:
            offset = chunk[field]
            if offset % chunk_length or offset >= count * chunk_length:
                raise headers.UnsupportedStructureError
            index = index * count + offset // chunk_length
        if index <= previous_index or address <= 0 or mask >= mask_limit or (unfiltered_size or size) != size:
            raise headers.UnsupportedStructureError
        table[3 * index], table[3 * index + 1], table[3 * index + 2] = address, size, mask
        previous_index = index
    return table
