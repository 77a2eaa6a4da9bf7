"""`StorageFormat`: the dtype, chunks and filters of a dataset, as h5py reports them."""

import functools
import math
from typing import NamedTuple

import h5py
import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.hdf5.chunks import FILTER_NAMES, SHUFFLE, can_decode_filters

_MAX_BAND_BYTES = 64 << 20


class StorageFormat(NamedTuple):
    """How a dataset stores its rows, and how they are decoded. Many datasets share one."""

    stored: RowSpec
    decoded: RowSpec
    is_direct: bool  # Whether its bytes can be read without h5py.
    chunks: tuple[int, ...] | None = None
    filters: tuple[int, ...] = ()
    fill: bytes = b""
    variable_length_kind: str = ""  # For elements of variable length: "text", "bytes" or "other".
    is_external: bool = False  # Whether it is virtual or has external storage.
    is_encoded: bool = False  # Whether each row is a JPEG or PNG frame.
    is_flipped: bool = False  # Whether decoding reverses the last axis.
    field: tuple[str, ...] = ()  # For a field of a compound dataset: its name at each level of nesting.

    @property
    def is_verbatim(self) -> bool:
        """Whether the stored bytes of a row equal the decoded ones."""
        is_same_layout = self.stored.nbytes == self.decoded.nbytes and self.stored.dtype.isnative
        return is_same_layout and not (self.is_encoded or self.is_flipped)

    @property
    def is_tiled(self) -> bool:
        """Whether a chunk holds anything other than whole rows."""
        return self.chunks is not None and self.chunks[1:] != self.stored.shape

    @property
    def decode_granularity(self) -> int:
        """The number of rows that are decoded to read one, or 0 if a row can be copied from the file."""
        if self.chunks and (self.filters or self.is_tiled):
            return self.chunks[0] if self.is_encoded else max(1, round(self.chunks[0] * self.rows_per_stored))
        if self.is_encoded or self.is_direct:
            return int(self.is_encoded)
        return max(1, (1 << 16) // max(1, self.decoded.nbytes))  # A call to h5py costs about as much as 64 kB.

    @property
    def rows_per_stored(self) -> float:
        """The number of decoded rows per stored row, which is 1 unless a layout has reshaped the dataset."""
        return 1 if self.is_encoded else (math.prod(self.stored.shape) or 1) / (math.prod(self.decoded.shape) or 1)

    @property
    def description(self) -> str:
        """A short human-readable summary."""
        filters = [FILTER_NAMES.get(code, f"filter {code}") for code in self.filters]
        layout = "chunked" if self.chunks else "in other files" if self.is_external else "contiguous"
        return ", ".join([layout, *filters, *(["encoded frames"] if self.is_encoded else [])])


def get_dtype(dataset: h5py.Dataset) -> np.dtype:
    """Return the dtype of `dataset`, or `object` for an HDF5 datatype that NumPy cannot represent."""
    try:
        return np.dtype(dataset.dtype)
    except TypeError:
        return np.dtype(object)


def read_element_format(dataset: h5py.Dataset) -> StorageFormat:
    """Return the format of a single element of `dataset`. `with_shape` completes it."""
    dtype, properties = get_dtype(dataset), dataset.id.get_create_plist()
    pipeline = [properties.get_filter(index) for index in range(properties.get_nfilters())]
    filters = tuple(code for code, *_ in pipeline)
    layout, fill_status = properties.get_layout(), properties.fill_value_defined()
    is_external = layout == h5py.h5d.VIRTUAL or properties.get_external_count() > 0
    has_fill = fill_status == h5py.h5d.FILL_VALUE_USER_DEFINED
    is_direct = (
        dtype.kind in "biufcS"
        and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)  # HDF5 would convert nothing.
        and layout in (h5py.h5d.CONTIGUOUS, h5py.h5d.CHUNKED)
        and not is_external
        and can_decode_filters(filters)
        and all(values == (dtype.itemsize,) for code, _, values, _ in pipeline if code == SHUFFLE)
        and not (has_fill and properties.get_fill_time() == h5py.h5d.FILL_TIME_NEVER)
    )
    fill = np.asarray(dataset.fillvalue, dtype).tobytes() if is_direct and has_fill else b""
    row_spec = RowSpec((), dtype)
    return with_dtype(StorageFormat(row_spec, row_spec, is_direct, None, filters, fill, is_external=is_external), dtype)


def with_dtype(element: StorageFormat, dtype: np.dtype) -> StorageFormat:
    """Return the element format `element` with `dtype`."""
    kind = ""
    if dtype.hasobject:
        is_bytes = h5py.check_vlen_dtype(dtype) in (np.dtype("u1"), np.dtype("i1"))
        kind = "text" if h5py.check_string_dtype(dtype) else "bytes" if is_bytes else "other"
    dtype = np.dtype(dtype.str)  # Without h5py's metadata.
    return element._replace(
        stored=RowSpec((), dtype), decoded=RowSpec((), dtype.newbyteorder("=")), variable_length_kind=kind
    )


def split_subarray(dtype: np.dtype) -> tuple[np.dtype, tuple[int, ...]]:
    """Return the innermost dtype and the shape of `dtype`, which is () unless it is a (nested) array dtype."""
    shape: tuple[int, ...] = ()
    while dtype.subdtype:
        dtype, shape = dtype.base, shape + dtype.shape
    return dtype, shape


def with_shape(element: StorageFormat, row_shape: tuple[int, ...], chunks: tuple[int, ...] | None) -> StorageFormat:
    """Return the format of a dataset with the element format `element`, `row_shape` and `chunks`."""
    stored, decoded = RowSpec(row_shape, element.stored.dtype), RowSpec(row_shape, element.decoded.dtype)
    # Direct reads decode all the chunks of a row at once. h5py decodes one at a time, which bounds memory.
    is_bounded = (
        chunks is None or (not element.filters and chunks[1:] == row_shape) or _is_band_within_limit(stored, chunks)
    )
    return element._replace(stored=stored, decoded=decoded, chunks=chunks, is_direct=element.is_direct and is_bounded)


@functools.lru_cache(maxsize=4096)
def compute_chunk_grid(row_shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """Return the chunk count along each axis of `row_shape`, for the chunk shape `chunks`."""
    return tuple(-(-size // length) for size, length in zip(row_shape, chunks[1:], strict=True))


def _is_band_within_limit(stored: RowSpec, chunks: tuple[int, ...]) -> bool:
    tile_count = math.prod(compute_chunk_grid(stored.shape, chunks))
    return tile_count == 1 or tile_count * math.prod(chunks) * stored.dtype.itemsize <= _MAX_BAND_BYTES
