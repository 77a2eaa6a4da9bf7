"""Writing whole episodes, with any keys, into one file of our format."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Buffer, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import h5py
import imagecodecs
import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.hdf5.output import ErrorCheck, write_file
from tfh5rl.native import format as stored
from tfh5rl.native.files import INDEX_DTYPE, make_write_error
from tfh5rl.native.format import FileMetadata, KeyMetadata, encode_json
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.atomic import write_atomically
from tfh5rl.utils.intervals import compute_offsets
from tfh5rl.utils.threads import run_parallel

_ENCODERS = {
    "gzip": lambda data: imagecodecs.deflate_encode(data, 4),
    "zstd": lambda data: imagecodecs.zstd_encode(data, 3),
}
COMPRESSIONS = ("gzip", "lzf", "zstd")
FRAME_DTYPE = h5py.vlen_dtype(np.uint8)

_CHUNK_BYTES = 1 << 15  # A chunk holds whole rows: one large row, or about this many bytes of small ones.
_BLOCK_BYTES = 4 << 20

type Blocks = np.ndarray | Iterable[np.ndarray]
"""Rows as one array, or as consecutive blocks."""


@dataclasses.dataclass
class EpisodeToWrite:
    """One episode for `write_episodes`.

    Attributes:
        columns: T or T+1 rows by key, as an array or as an iterable of consecutive blocks of rows. Text is an `object`
            array of bytes, and JPEG or PNG frames are one of `FRAME_DTYPE`. A key has one row spec in all episodes.
        terminated: Whether the task ended.
        goals: The steps at which the task ended although the episode went on.
        name: The episode's name. The default is its index in the file.
        attrs: The episode's attributes, which must be JSON-serializable.
    """

    columns: Mapping[str, Blocks]
    terminated: bool = False
    goals: Sequence[int] | np.ndarray = ()
    name: str | None = None
    attrs: Mapping[str, Any] | None = None


def write_episodes(
    path: str | os.PathLike[str],
    episodes: Iterable[EpisodeToWrite],
    lengths: Sequence[int] | np.ndarray,
    spec: EnvSpec,
    attrs: Mapping[str, Any] | None = None,
    splits: Mapping[str, Iterable[int]] | None = None,
    compression: str | None = None,
    shuffled: str | None = None,
    flipped_keys: Collection[str] = (),
) -> None:
    """Stream `episodes` into a file, which atomically replaces `path` once it is complete.

    Args:
        path: The output path, in an existing directory.
        episodes: The episodes, which are consumed one at a time.
        lengths: The step count of each episode.
        spec: The keys' roles, limits and channel axes. Keys that it does not name are extras.
        attrs: The file's attributes, which must be JSON-serializable.
        splits: The episode indices of each split.
        compression: One of `COMPRESSIONS`, or `None`.
        shuffled: The evidence of shuffling, if the rows of an episode are not consecutive steps.
        flipped_keys: The keys whose JPEG or PNG frames were encoded with their channels reversed.
    """
    if compression not in (None, *COMPRESSIONS):
        hint = format_suggestion(str(compression), COMPRESSIONS)
        raise ValueError(f"There is no compression {compression!r}. {hint}")
    path = os.fspath(path)
    details = {"splits": {name: list(members) for name, members in (splits or {}).items()}, "shuffled": shuffled}
    metadata, steps = FileMetadata("log", {}, dict(attrs or {}), details), np.asarray(lengths, np.int64)
    fill = functools.partial(_fill_file, metadata, steps, spec, compression, flipped_keys)
    try:
        with write_atomically(path) as temporary_path:
            stream_episodes(str(temporary_path), episodes, fill)
    except OSError as error:
        raise make_write_error(error, path) from error
    except DataError as error:
        raise error.with_location(path) from error.__cause__


def iter_blocks(blocks: Blocks) -> Iterable[np.ndarray]:
    """Return `blocks` as an iterable of blocks, also if it is one array."""
    return [blocks] if isinstance(blocks, np.ndarray) else blocks


def stream_episodes(
    path: str, episodes: Iterable[EpisodeToWrite], fill: Callable[[h5py.File, Iterable[EpisodeToWrite]], None]
) -> None:
    """Create `path` and call `fill(file, episodes)`. An I/O error or Ctrl-C stops it at the next block of rows."""

    def check_episodes(check_error: ErrorCheck) -> Iterator[EpisodeToWrite]:
        for episode in _check_before_each(episodes, check_error):
            streamed = {
                key: _check_before_each(blocks, check_error)
                for key, blocks in episode.columns.items()
                if not isinstance(blocks, np.ndarray)
            }
            yield dataclasses.replace(episode, columns={**episode.columns, **streamed}) if streamed else episode

    write_file(path, lambda file, check_error: fill(file, check_episodes(check_error)))


def _check_before_each[T](items: Iterable[T], check_error: ErrorCheck) -> Iterator[T]:
    for item in items:
        check_error()
        yield item


def _fill_file(
    metadata: FileMetadata,
    lengths: np.ndarray,
    spec: EnvSpec,
    compression: str | None,
    flipped_keys: Collection[str],
    file: h5py.File,
    episodes: Iterable[EpisodeToWrite],
) -> None:
    offsets, count = compute_offsets(lengths + 1), len(lengths)
    columns: dict[str, _ColumnWriter] = {}
    terminated, episode_json, goals = [], [], []
    for index, (steps, episode) in enumerate(zip(lengths.tolist(), episodes, strict=True)):
        for key, rows in episode.columns.items():
            if key not in columns:
                columns[key] = _ColumnWriter(file, offsets, compression)
            try:
                columns[key].add(index, steps, iter_blocks(rows))
            except DataError as error:
                raise error.with_location(episode=episode.name or str(index), key=key) from error.__cause__
        record = {"name": None if episode.name == str(index) else episode.name, "attrs": dict(episode.attrs or {})}
        record = {name: value for name, value in record.items() if value}
        episode_json.append(encode_json(record) if record else b"")
        terminated.append(bool(episode.terminated))
        goals += [(index, step) for step in episode.goals]

    roles = dict.fromkeys(spec.observation_names, stored.OBSERVATION) | dict.fromkeys(spec.action_names, stored.ACTION)
    roles |= dict.fromkeys(filter(None, [spec.reward_name]), stored.REWARD)
    for key in [key for key in roles | columns if key in columns]:
        has_final = bool((columns[key].extents == stored.WITH_FINAL).any())
        field = spec[key] if key in spec else Field()
        metadata.keys[key] = KeyMetadata(roles.get(key, stored.EXTRA), has_final, field, is_flipped=key in flipped_keys)
    file[stored.METADATA] = metadata.encode()
    for key, key_metadata in metadata.keys.items():
        file[key_metadata.path] = columns[key].finish()
    extents = np.array([columns[key].extents for key in metadata.keys]).reshape(-1, count).T
    if (extents != [stored.PER_STEP + key.has_final_row for key in metadata.keys.values()]).any():
        file[stored.EXTENTS] = extents
    json_offsets = compute_offsets(np.array([len(record) for record in episode_json], np.int64))
    segments = [np.arange(count), np.zeros(count), offsets[:-1], lengths, np.ones(count), terminated]
    segments += [json_offsets[:-1], json_offsets[1:]]
    file[stored.SEGMENTS] = np.array(segments, INDEX_DTYPE).T
    file[stored.ATTRS_JSON] = np.frombuffer(b"".join(episode_json), np.uint8)
    file[stored.STATE] = np.array([count, True], INDEX_DTYPE)
    if goals:
        file[stored.GOALS] = np.array(goals, INDEX_DTYPE)


class _ColumnWriter:
    """Buffers the rows of one key into blocks of whole chunks, since each call to h5py is expensive."""

    def __init__(self, file: h5py.File, offsets: np.ndarray, compression: str | None):
        self._file, self._offsets, self._compression = file, offsets, compression
        self.extents = np.full(len(offsets) - 1, stored.NO_ROWS, np.int8)
        self._row_spec: RowSpec | None = None
        self._written_rows = 0  # The rows before this one are in the file, and no block may write over them.

    def add(self, index: int, steps: int, blocks: Iterable[np.ndarray]) -> None:
        """Write `blocks` as the rows of episode `index`, which has `steps` steps."""
        first, row_count = int(self._offsets[index]), 0
        for rows in blocks:
            row_spec = RowSpec(rows.shape[1:], rows.dtype)
            if self._row_spec is None:
                self._create_dataset(row_spec)
            if row_spec != self._row_spec:
                raise DataError(f"Expected {self._row_spec} as before, got {row_spec}. Convert the key with a Field.")
            if row_count + len(rows) <= steps + 1:
                self._write_rows(first + row_count, rows)
            row_count += len(rows)
        if row_count not in (steps, steps + 1):
            raise DataError(f"Expected {steps} or {steps + 1} rows for an episode of {steps} steps, got {row_count}.")
        self.extents[index] = stored.PER_STEP + row_count - steps

    def finish(self) -> h5py.Dataset:
        """Write the buffered rows, and return the dataset, which has no name yet."""
        self._flush_block()
        return self._dataset

    def _create_dataset(self, row_spec: RowSpec) -> None:
        total_rows, options = int(self._offsets[-1]), dict[str, Any]()
        chunk_rows = min(total_rows, max(1, _CHUNK_BYTES // max(1, row_spec.nbytes)))
        if self._compression and row_spec.nbytes and not row_spec.dtype.hasobject:
            options = {"chunks": (chunk_rows, *row_spec.shape), "compression": self._compression}
            if self._compression == "zstd":
                options |= importlib.import_module("hdf5plugin").Zstd()
        self._is_encoded = h5py.check_vlen_dtype(row_spec.dtype) == np.uint8
        dtype = h5py.string_dtype("ascii") if row_spec.dtype.hasobject and not self._is_encoded else row_spec.dtype
        self._row_spec = row_spec
        self._dataset = self._file.create_dataset(None, (total_rows, *row_spec.shape), dtype, **options)
        chunk_count = min(-(-total_rows // chunk_rows), _BLOCK_BYTES // max(1, chunk_rows * row_spec.nbytes))
        self._block, self._block_start, self._filled_rows = row_spec.allocate(chunk_rows * max(1, chunk_count)), -1, 0
        self._fill_value = b"" if row_spec.dtype.kind in "OS" else 0

    def _write_rows(self, row: int, rows: np.ndarray) -> None:
        if self._is_encoded:  # Indexing would stack frames of equal length into a matrix.
            self._dataset.write_direct(rows, dest_sel=np.s_[row : row + len(rows)])
            return
        if rows.nbytes >= _BLOCK_BYTES // 4 and not (self._dataset.chunks or rows.dtype.hasobject):  # Avoid a copy.
            self._flush_block()
            self._block_start, self._written_rows = -1, row + len(rows)
            self._dataset[row : self._written_rows] = rows
            return
        while len(rows):
            offset = row % len(self._block)
            if row - offset != self._block_start:
                self._flush_block()
                self._block_start, self._filled_rows = row - offset, 0
            count = min(len(rows), len(self._block) - offset)
            self._block[self._filled_rows : offset] = self._fill_value
            self._block[offset : offset + count], self._filled_rows = rows[:count], offset + count
            row, rows = row + count, rows[count:]

    def _flush_block(self) -> None:
        dataset, start = self._dataset, self._block_start
        if start < 0:
            return
        self._block[self._filled_rows :] = self._fill_value
        count = min(len(self._block), len(dataset) - start)
        if dataset.chunks and self._compression in _ENCODERS:
            encode, chunk_rows = _ENCODERS[self._compression], dataset.chunks[0]
            chunks: dict[int, Buffer] = {}
            rows = range(0, count, chunk_rows)
            run_parallel(lambda row: chunks.update({row: encode(self._block[row : row + chunk_rows].tobytes())}), rows)
            for row in rows:
                dataset.id.write_direct_chunk((start + row, *[0] * (dataset.ndim - 1)), chunks[row])
        elif self._block.dtype.hasobject and any(b"\0" in text for text in self._block.flat):
            raise DataError("HDF5 strings cannot hold the zero byte in this text. Store it as uint8 rows.")
        else:
            skipped = max(0, self._written_rows - start)
            dataset[start + skipped : start + count] = self._block[skipped:count]
