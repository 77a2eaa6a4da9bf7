"""One HDF5 dataset, and the reading of its rows."""

import array
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from tfh5rl.columns import image_codec
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.hdf5.chunk_index import UNWRITTEN, read_chunk_table
from tfh5rl.hdf5.chunks import assemble_tiles, decode_chunk
from tfh5rl.hdf5.formats import StorageFormat, compute_chunk_grid
from tfh5rl.hdf5.handles import load_plugins, open_h5py
from tfh5rl.hdf5.limits import DAMAGED_FILE_HINT, check_read, check_size
from tfh5rl.io.files import File, LocalFile
from tfh5rl.utils.threads import run_parallel

type Run = tuple[int, np.ndarray]
"""The index of a first row, and the output array for that row and the following ones."""


class Array:
    """A dataset in a file. Like h5py's, it has a `shape`, a `dtype`, `attrs` and a length, and is read by slicing.

    Attributes:
        file: The file that contains the dataset.
        path: The path in `file`. For a field of a compound dataset, it is `<dataset>/<field>`.
        format: How the rows are stored and decoded.
        stored_row_count: The length of the stored first axis, or `None` for a scalar.
        address: The file offset of the data or of the chunk index, or `UNWRITTEN`, or `UNKNOWN_ADDRESS`.
    """

    __slots__ = ("_chunk_table", "address", "file", "format", "path", "row_count", "stored_row_count")

    def __init__(self, file: File, path: str, format: StorageFormat, stored_row_count: int | None, address: int):
        self.file, self.path, self.format = file, path, format
        self.stored_row_count, self.address = stored_row_count, address
        self.row_count = stored_row_count or 0
        if format.stored.shape != format.decoded.shape:
            self.row_count = round(self.row_count * format.rows_per_stored)
        self._chunk_table: array.array[int] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.stored_row_count is None else (self.row_count, *self.format.decoded.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.format.decoded.dtype

    @property
    def attrs(self) -> dict[str, Any]:
        return read_attrs(self.file, self.dataset_path)

    @property
    def dataset_path(self) -> str:
        """The path of the HDF5 dataset: `path` without the names of compound fields."""
        return self.path.removesuffix("".join(f"/{name}" for name in self.format.field))

    @property
    def maxshape(self) -> tuple[int | None, ...]:
        with open_h5py(self.file, self.path) as file:
            return tuple(file[self.dataset_path].maxshape)

    def __len__(self) -> int:
        return min(self.row_count, 1 << 62)

    def __repr__(self) -> str:
        return f"<Array {self.path!r} {self.dtype} {self.shape}>"

    def reshape(self, *row_shape: int) -> Array:
        """Return the same elements as rows of `row_shape`: `reshape(D)` turns (E, T, D) or (N * D,) into rows of D."""
        if not math.prod(row_shape) or math.prod(self.shape) % math.prod(row_shape):
            problem = f"The shape {self.shape} does not divide into rows of shape {row_shape}. Check the layout."
            raise DataError(problem, self.file.name, key=self.path)
        return self.with_format(decoded=RowSpec(row_shape, self.dtype))

    def view(self, dtype: Any) -> Array:
        """Return the same bytes as `dtype`, which has the same item size."""
        return self.with_format(decoded=RowSpec(self.format.decoded.shape, np.empty(1, self.dtype).view(dtype).dtype))

    def flip(self) -> Array:
        """Return the array with its last axis reversed after any decoding, which swaps red and blue."""
        return self.with_format(is_flipped=not self.format.is_flipped)

    def with_format(self, **changes: Any) -> Array:
        """Return the same dataset with `changes` applied to the fields of its format."""
        return Array(self.file, self.path, self.format._replace(**changes), self.stored_row_count, self.address)

    def __getitem__(self, rows: int | slice | tuple[()]) -> Any:
        """Read one row, a range of rows or, with `()`, everything."""
        all_rows = range(1 if self.stored_row_count is None else len(self))
        selection = all_rows if isinstance(rows, tuple) else all_rows[rows]
        span = range(selection, selection + 1) if isinstance(selection, int) else selection
        if span.step != 1:
            raise ValueError(f"Expected a slice with step 1, got {span.step}. Apply the step to the result.")
        try:
            check_size(self.format, self.row_count, self.file)
            check_read(self.format, len(span))
            out, size = self.format.decoded.allocate(len(span)), get_job_row_count(self.format)
            starts = range(span.start - span.start % size, span.stop, size) if span else ()
            bounds = [(max(start, span.start), start + size) for start in starts]
            runs = [(start, out[start - span.start : stop - span.start]) for start, stop in bounds]
            run_parallel(lambda run: self.read([run]), runs)
        except DataError as error:
            raise error.with_location(self.file.name, key=self.path) from error.__cause__
        return out[0] if isinstance(selection, int) or self.stored_row_count is None else out

    def read(self, runs: Sequence[Run]) -> None:
        """Fill the output of each of `runs` with decoded rows. If `runs` is sorted, no chunk is decoded twice."""
        format = self.format
        if not format.decoded.nbytes:
            return
        if format.is_verbatim:
            stored = format.stored
            if stored != format.decoded:
                runs = [(start, out.view(stored.dtype).reshape(-1, *stored.shape)) for start, out in runs]
            self._read_stored(runs)
            return
        stored_size, size = (1 if format.is_encoded else math.prod(s.shape) for s in (format.stored, format.decoded))
        stored_ranges = [
            (start * size // stored_size, -(-(start + len(out)) * size // stored_size)) for start, out in runs
        ]
        staged = [(first, format.stored.allocate(stop - first)) for first, stop in stored_ranges]
        self._read_stored(staged)
        for (start, out), (first, rows) in zip(runs, staged, strict=True):
            if format.is_encoded:
                for data, frame in zip(get_encoded_rows(rows), out, strict=True):
                    image_codec.decode_image(data, frame)
            else:
                offset = start * size - first * stored_size
                elements = rows.ravel()[offset : offset + out.size].astype(rows.dtype.newbyteorder("="), copy=False)
                out[...] = elements.view(out.dtype).reshape(out.shape)
            if format.is_flipped and out.ndim > (3 if format.is_encoded else 1):
                _reverse_last_axis(out)

    @property
    def is_located(self) -> bool:
        """Whether the chunk index is already loaded, or is not needed."""
        return not (self.format.is_direct and self.format.chunks and self.address >= 0 and self._chunk_table is None)

    def get_extents(self, runs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return the (offset, size) byte ranges of `runs`, which are (first row, row count). Loads the chunk index."""
        format, scale = self.format, self.format.rows_per_stored
        spans = [(int(start / scale), math.ceil((start + count) / scale)) for start, count in runs]
        row_bytes = format.stored.nbytes
        if format.chunks is None:
            return [(self.address + start * row_bytes, (stop - start) * row_bytes) for start, stop in spans]
        table, chunk_rows = self._get_chunk_table(), format.chunks[0]
        stride = 3 * math.prod(compute_chunk_grid(format.stored.shape, format.chunks))
        parts = (table[start // chunk_rows * stride : -(-stop // chunk_rows) * stride] for start, stop in spans)
        return [extent for part in parts for extent in zip(part[0::3], part[1::3], strict=True)]

    def _read_stored(self, runs: Sequence[Run]) -> None:
        format = self.format
        if not format.is_direct or (format.chunks and not self._get_chunk_table()):
            self._read_by_h5py(runs)
        elif format.chunks is not None and (format.filters or format.is_tiled):
            self._read_bands(runs, format.chunks)
        else:
            self._read_unfiltered(runs)
        self.file.verify()

    def _read_by_h5py(self, runs: Sequence[Run]) -> None:
        format = self.format
        if format.filters or format.is_external:
            load_plugins()
        uses_heap = bool(format.variable_length_kind) and not format.is_external
        with open_h5py(self.file, self.path, validate_heaps=uses_heap) as file:
            if format.is_external:
                _verify_source_paths(self.file, file)
            dataset = file[self.dataset_path]
            for start, out in runs:
                _read_rows(dataset, self.format, start, out)
            if format.is_external:
                _verify_source_paths(self.file, file)

    def _read_unfiltered(self, runs: Sequence[Run]) -> None:
        """Read rows that are stored whole and unfiltered, contiguously or in chunks."""
        row_bytes = self.format.stored.nbytes
        if self.format.chunks is None:
            chunk_rows, table = max(1, self.stored_row_count or 1), array.array("q", [self.address])
        else:
            chunk_rows, table = self.format.chunks[0], self._get_chunk_table()
        for start, out in runs:
            buffer, position = view_bytes(out), 0
            while position < len(out):
                chunk, row = divmod(start + position, chunk_rows)
                count = min(len(out) - position, chunk_rows - row)
                if (address := table[3 * chunk]) == UNWRITTEN:
                    self._write_fill_value(out[position : position + count])
                else:
                    self.file.read_into(
                        address + row * row_bytes, buffer[position * row_bytes : (position + count) * row_bytes]
                    )
                position += count

    def _read_bands(self, runs: Sequence[Run], chunks: tuple[int, ...]) -> None:
        """Decode each band that `runs` touch, and copy their rows out. A band is all the chunks of a row range."""
        grid, chunk_rows = compute_chunk_grid(self.format.stored.shape, chunks), chunks[0]
        tiles, decoded_band = np.empty(grid + chunks, self.format.stored.dtype), -1
        all_tiles = (slice(None),) * len(grid)
        for start, out in runs:
            position = 0
            while position < len(out):
                band, row = divmod(start + position, chunk_rows)
                count = min(len(out) - position, chunk_rows - row)
                if band != decoded_band:
                    self._decode_band(band, tiles.reshape(math.prod(grid), -1).view(np.uint8))
                    decoded_band = band
                assemble_tiles(tiles[(*all_tiles, slice(row, row + count))], out[position : position + count])
                position += count

    def _decode_band(self, band: int, tiles: np.ndarray) -> None:
        entries = self._get_chunk_table()[3 * band * len(tiles) : 3 * (band + 1) * len(tiles)]
        addresses, sizes, masks = entries[0::3], entries[1::3], entries[2::3]
        filters, dtype = self.format.filters, self.format.stored.dtype
        try:
            if max(sizes) > 2 * tiles.shape[1] + 4096:
                raise ValueError(f"{max(sizes):,} bytes are stored for a chunk of {tiles.shape[1]:,}")
            stored = self._fetch_chunks(addresses, sizes)
            for data, mask, tile in zip(stored, masks, tiles, strict=True):
                if data is None:
                    self._write_fill_value(tile.view(dtype))
                else:
                    decode_chunk(data, filters, mask, dtype.itemsize, tile)
        except (ValueError, RuntimeError) as error:
            self.file.verify()
            raise DataError(f"A chunk is damaged ({error}). {DAMAGED_FILE_HINT}", self.file.name) from error

    def _fetch_chunks(self, addresses: Sequence[int], sizes: Sequence[int]) -> list[memoryview | None]:
        """Return the stored bytes of each chunk, or `None` if unwritten. Nearby chunks are fetched in one read."""
        pairs, first = list(zip(addresses, sizes, strict=True)), min(addresses)
        span = max(map(sum, pairs)) - first
        if first != UNWRITTEN and span <= 2 * sum(sizes) + max(1 << 14, self.file.request_bytes):
            data = np.empty(span, np.uint8).data
            self.file.read_into(first, data)
            return [data[address - first : address - first + size] for address, size in pairs]
        return [None if address == UNWRITTEN else self._fetch_chunks([address], [size])[0] for address, size in pairs]

    def _write_fill_value(self, out: np.ndarray) -> None:
        out[...] = np.frombuffer(self.format.fill or bytes(out.itemsize), out.dtype)[0]

    def _get_chunk_table(self) -> array.array[int]:
        """Return the address, size and filter mask of every chunk, or an empty table if h5py must read the dataset."""
        if self._chunk_table is None:
            table = read_chunk_table(self.file, self.path, self.format, self.stored_row_count or 0, self.address)
            self._chunk_table = table or array.array("q")
        return self._chunk_table


@functools.lru_cache(maxsize=4096)
def get_job_row_count(format: StorageFormat) -> int:
    """Return the row count of one thread's job: whole chunks, and enough of them to amortise the dispatch."""
    decode_granularity = max(1, format.decode_granularity)
    return decode_granularity * max(1, (1 << 20) // max(1, decode_granularity * format.decoded.nbytes))


def view_bytes(rows: np.ndarray) -> memoryview:
    """Return a flat byte view of the C-contiguous array `rows`."""
    return rows.reshape(-1).view(np.uint8).data


def get_encoded_rows(rows: np.ndarray) -> Any:
    """Return the encoded frames in `rows` as buffers, with the trailing zeros that NumPy drops from strings."""
    return rows.reshape(-1) if rows.dtype.hasobject else rows.view(np.uint8).reshape(len(rows), -1)


def read_attrs(file: File, path: str) -> dict[str, Any]:
    """Return the HDF5 attributes of the group or dataset at `path` in `file`."""
    with open_h5py(file, validate_heaps=True) as handle:
        return dict(handle[path or "/"].attrs)


def _verify_source_paths(file: File, handle: h5py.File | None = None) -> None:
    """Raise if a source of `file` has moved, since HDF5 returns fill values for a source that it does not find."""
    if handle and handle.driver == "fileobj" and file.linked_files and file.path:
        problem = "The file was moved or replaced, and HDF5 finds this dataset's sources by its path. Open it again."
        raise DataError(problem, file.name)
    for companion in file.linked_files.values():
        companion.verify()
        if isinstance(companion, LocalFile):
            companion.verify_path()
        _verify_source_paths(companion)


def _read_rows(dataset: h5py.Dataset, format: StorageFormat, start: int, out: np.ndarray) -> None:
    """Fill `out` with the stored rows of `dataset` from `start` on, through h5py."""
    rows = np.s_[start : start + len(out)]
    if dataset.shape and not (format.field or format.variable_length_kind or dataset.dtype.subdtype):
        out.view(np.uint8).fill(0)  # HDF5 may leave unwritten elements untouched.
        dataset.read_direct(out.view(dataset.dtype), rows)  # The dtype's metadata has the character set.
        return
    source = dataset.astype(_select_field(dataset.dtype, format.field)) if format.field else dataset
    values = source[rows if dataset.shape else ()]
    for name in format.field:
        values = values[name]
    if not dataset.shape:  # The axes of an array dtype are its only ones.
        values = values[rows] if _has_subarray(dataset.dtype, format.field) else [values]
    if format.variable_length_kind in ("bytes", "other"):
        for index, row in enumerate(values):
            out[index] = row  # One by one, since h5py stacks rows that happen to be equally long.
    else:
        out[...] = values


def _select_field(dtype: np.dtype, field: tuple[str, ...]) -> np.dtype:
    """Return `dtype` with only the nested `field`, so that HDF5 converts no other."""
    if not field:
        return dtype
    if dtype.subdtype:
        return np.dtype((_select_field(dtype.base, field), dtype.shape))
    return np.dtype([(field[0], _select_field(dtype[field[0]], field[1:]))])


def _has_subarray(dtype: np.dtype, field: tuple[str, ...]) -> bool:
    return bool(dtype.subdtype or (field and _has_subarray(dtype[field[0]], field[1:])))


def _reverse_last_axis(values: np.ndarray) -> None:
    for index in range(values.shape[-1] // 2):
        values[..., index], values[..., -1 - index] = values[..., -1 - index], values[..., index].copy()
