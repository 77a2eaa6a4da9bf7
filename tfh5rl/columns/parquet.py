"""Columns of numbers, text or encoded images in Parquet files."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfh5rl.columns import image_codec
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.columns.video_index import FileRange
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.io.files import File
from tfh5rl.io.stores import MAX_CONNECTIONS
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.extras import import_video_library
from tfh5rl.utils.intervals import compute_offsets, group_indices_by_label, split_ranges
from tfh5rl.utils.threads import run_parallel

_FOOTER_EXPANSION = 8  # A parsed footer is about this many times its stored size.
_footer_cache, _row_group_cache = Cache(32 << 20), Cache(96 << 20)


@contextlib.contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    """Yield a `ParquetFile` for `file`, and turn pyarrow's errors in the block into `DataError`s."""
    arrow, parquet = import_video_library("pyarrow"), import_video_library("pyarrow.parquet")
    try:
        footer: list[Any] = _footer_cache.get(file, 1024, list)
        stream = FileRange(file, 0, file.size)
        reader = parquet.ParquetFile(stream, metadata=footer[0] if footer else None, pre_buffer=False)
        if not footer:
            _footer_cache.discard(file)
            _footer_cache.get(file, _FOOTER_EXPANSION * reader.metadata.serialized_size, lambda: [reader.metadata])
        yield reader
        file.verify()
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"The Parquet file cannot be read ({error}). {SKIP_HINT}", file.name) from error


class ParquetEpisodes(NamedTuple):
    """The location of each episode's rows, as parallel sequences.

    Attributes:
        directory: The file whose `open_linked` opens the paths.
        paths: The distinct Parquet files.
        file_index: The index in `paths`.
        first_row: The first row in that file.
        lengths: The row count.
        numbers: The value that the column `episode_index` must have in those rows.
    """

    directory: File
    paths: Sequence[str]
    file_index: np.ndarray
    first_row: np.ndarray
    lengths: np.ndarray
    numbers: np.ndarray


class ParquetColumn(Column):
    """The Parquet column `key` of numbers, text or nested lists of them, with the shape of `row_spec`."""

    def __init__(self, key: str, episodes: ParquetEpisodes, row_spec: RowSpec):
        self._key, self._episodes, self.lengths = key, episodes, episodes.lengths
        self.row_specs, self.row_spec_index = [row_spec], np.zeros(len(self.lengths), np.int8)
        self.decode_granularity = max(1, int(np.median(self.lengths)))  # A row group usually holds one episode.

    def describe_storage(self, episode: int) -> str:
        return "Parquet"

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        jobs = [ranges.select(i) for i in group_indices_by_label(self._episodes.file_index[ranges.episode])]
        is_latency_bound = self._episodes.directory.request_bytes and self.row_specs[0].nbytes < 1024
        run_parallel(lambda job: self._read_file(job, out), jobs, MAX_CONNECTIONS if is_latency_bound else None)

    def _read_file(self, ranges: RowRanges, out: np.ndarray) -> None:
        episodes, file_name = self._episodes, None
        try:
            file = episodes.directory.open_linked(episodes.paths[episodes.file_index[ranges.episode[0]]])
            file_name, starts = file.name, episodes.first_row[ranges.episode] + ranges.start
            with open_parquet(file) as reader:
                offsets = compute_offsets(self._get_row_group_sizes(file, reader))
                if (row_count := (episodes.first_row + episodes.lengths)[ranges.episode].max()) > offsets[-1]:
                    raise DataError(f"The file has {offsets[-1]} rows, but the metadata needs {row_count}. {SKIP_HINT}")
                range_index, row_group, begins, ends = split_ranges(starts, starts + ranges.row_count, offsets)
                for members in group_indices_by_label(row_group):
                    group = int(row_group[members[0]])
                    values, numbers = self._load_row_group(file, reader, group)
                    for index, begin, end in zip(range_index[members], begins[members], ends[members], strict=True):
                        rows = slice(begin - offsets[group], end - offsets[group])
                        if (numbers[rows] != episodes.numbers[ranges.episode[index]]).any():
                            raise DataError(f"The rows' episode_index does not match the metadata. {SKIP_HINT}")
                        offset = ranges.output_offset[index] + begin - starts[index]
                        self._store_rows(values[rows], out[offset : offset + end - begin])
        except DataError as error:
            numbers = np.unique(episodes.numbers[ranges.episode])
            episode_name = str(numbers[0]) if len(numbers) == 1 else None
            raise error.with_location(file_name, episode_name, self._key) from error.__cause__

    def _get_row_group_sizes(self, file: File, reader: Any) -> np.ndarray:
        footer = reader.metadata
        sizes = (footer.row_group(index).num_rows for index in range(footer.num_row_groups))
        return _footer_cache.get((file, "sizes"), 8 * footer.num_row_groups + 256, lambda: np.fromiter(sizes, np.int64))

    def _load_row_group(self, file: File, reader: Any, group: int) -> tuple[Any, np.ndarray]:
        """Return the values of a row group and its `episode_index`, from a cache of bounded size."""
        cache_key = file, self._key, group
        entry: list[Any] = _row_group_cache.get(cache_key, 256, list)
        if entry:
            return entry[0], entry[1]
        names = list(dict.fromkeys([self._key, "episode_index"]))
        table = reader.read_row_group(group, names, use_threads=False)
        if missing := [name for name in names if name not in table.column_names]:
            raise DataError(f"The Parquet file has no column {missing[0]!r}, which the metadata declares. {SKIP_HINT}")
        entry = [self._convert_values(table[self._key]), _flatten_lists(table["episode_index"], ())]
        _row_group_cache.discard(cache_key)
        _row_group_cache.get(cache_key, table.nbytes + 1024, lambda: entry)
        return entry[0], entry[1]

    def _convert_values(self, values: Any) -> Any:
        shape, dtype = self.row_specs[0]
        array = _flatten_lists(values, shape)
        if dtype.hasobject:
            return np.frompyfunc(lambda text: str(text or "").encode(), 1, 1)(array)
        if not np.can_cast(array.dtype, dtype, "same_kind"):
            raise DataError(f"The column holds {array.dtype}, but the metadata declares {dtype}. Correct the metadata.")
        return array

    def _store_rows(self, values: Any, out: np.ndarray) -> None:
        out[...] = values


class ParquetImageColumn(ParquetColumn):
    """A column of encoded images in structs with the field `bytes`. One-channel pixels are multiplied by `scale`."""

    def __init__(self, key: str, episodes: ParquetEpisodes, row_spec: RowSpec, scale: float = 1):
        super().__init__(key, episodes, row_spec)
        self._scale = scale

    def describe_storage(self, episode: int) -> str:
        return "images in Parquet"

    def list_frame_orders(self, episodes: np.ndarray) -> set[str | None]:
        return {"rgb" if self.row_specs[0].shape[2] > 1 else None}

    def read_encoded(self, ranges: RowRanges, out: np.ndarray) -> None:
        self.read(ranges, out)

    def _convert_values(self, values: Any) -> Any:
        if "bytes" not in getattr(values.type, "names", ()):
            raise DataError(f"The column holds {values.type}. Expected encoded images. Correct the metadata.")
        return values.flatten()[values.type.get_field_index("bytes")]

    def _store_rows(self, values: Any, out: np.ndarray) -> None:
        if values.null_count:
            raise DataError("A row has no image bytes. Embed the images in the Parquet file.")
        if out.dtype.hasobject:
            out[:] = values.to_pylist()
        else:
            run_parallel(lambda row: self._decode_image(values[row].as_py(), out[row]), range(len(out)))

    def _decode_image(self, data: bytes, out: np.ndarray) -> None:
        if out.shape[2] > 1:
            image_codec.decode_image(data, out)
            return
        try:
            image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "TIFF"])
            if image.size != out.shape[1::-1]:
                raise ValueError(f"expected the size {out.shape[:2]}, got {image.size[::-1]}")
            np.copyto(out, np.asarray(image).reshape(out.shape), "safe")
        except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(f"A frame cannot be decoded ({error}). {SKIP_HINT}") from error
        out *= self._scale


def _flatten_lists(column: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return the Arrow `column` of scalars or nested lists as an array whose rows have `shape`."""
    values, row_count = column.combine_chunks(), len(column)
    values, is_regular = getattr(values, "storage", values), True  # An extension type wraps plain lists.
    while hasattr(values, "value_lengths"):
        is_regular &= not values.null_count and len(values.value_lengths().unique()) <= 1
        values = values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    if not is_regular or array.size != row_count * np.prod(shape):
        raise DataError(f"The column's rows do not all have the declared shape {shape}. {SKIP_HINT}")
    return np.asarray(array.reshape(row_count, *shape))
