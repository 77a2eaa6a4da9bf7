"""A column whose rows are stored in HDF5 datasets."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np

from tfh5rl.columns.base import ABSENT, Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.hdf5 import remote_reads
from tfh5rl.hdf5.arrays import Array, get_encoded_rows, get_job_row_count, view_bytes
from tfh5rl.hdf5.formats import StorageFormat
from tfh5rl.io.files import File
from tfh5rl.utils.intervals import compute_offsets, expand_counts, split_ranges
from tfh5rl.utils.threads import count_cores, run_parallel

_MIN_BYTES_PER_JOB = 1 << 15  # Threads with smaller jobs spend their time waiting for the GIL.
_COPY_JOB_BYTES, _MIN_BYTES_FOR_ALL_CORES = 1 << 22, 1 << 25

FILE, FORMAT, STORED_ROWS, ADDRESS = range(4)
EPISODE, ARRAY, START, ROWS = range(4)

type RowVerifier = Callable[[np.ndarray], None]
"""Takes the first dataset row of each range just read, and raises a `DataError` if a writer has overwritten any."""

type _Job = list[list[int]]
"""Reads from one dataset, each as (array index, first row, row count, output offset, episode)."""


@dataclasses.dataclass(eq=False, repr=False)
class Hdf5Column(Column):
    """Each episode is one or more segments of datasets, such as its steps and its final observation.

    The state is kept in integer tables, so that a million episodes create no Python objects.
    """

    key: str
    episode_names: np.ndarray
    files: list[File]
    formats: list[StorageFormat]
    paths: np.ndarray  # The path of each dataset, as bytes.
    arrays: np.ndarray  # A row per dataset: FILE, FORMAT, STORED_ROWS, ADDRESS.
    segments: np.ndarray  # A row per segment, in row order: EPISODE, ARRAY, START, ROWS.
    casts: dict[RowSpec, RowSpec]  # The wider row spec that rows of a decoded one are cast to.
    row_verifiers: dict[int, RowVerifier]  # The verifier of each file that is overwritten in place, by file index.

    def __post_init__(self) -> None:
        self._segment_offsets = compute_offsets(self.segments[:, ROWS])
        self._first_segments = np.searchsorted(self.segments[:, EPISODE], np.arange(len(self.episode_names) + 1))
        self._episode_offsets = self._segment_offsets[self._first_segments]
        self.lengths = np.diff(self._episode_offsets)
        format_indices = np.append(self.arrays[self.segments[:, ARRAY], FORMAT], ABSENT)[self._first_segments[:-1]]
        format_indices[self.lengths == 0] = ABSENT
        decoded = [format.decoded for format in self.formats]
        row_specs = [self.casts.get(row_spec, row_spec) for row_spec in decoded]
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, format_indices)
        request_bytes = max((file.request_bytes for file in self.files), default=0)
        self._is_remote = request_bytes > 0
        self._job_row_counts = np.array([get_job_row_count(format) for format in self.formats], np.int64)
        granularities = (max(f.decode_granularity, request_bytes // max(1, f.decoded.nbytes)) for f in self.formats)
        self.decode_granularity = max(granularities, default=0)
        self._chunked_arrays: dict[int, Array] = {}
        is_uniform = len({*decoded, *row_specs}) == 1
        is_raw = np.array([is_uniform and f.is_direct and f.is_verbatim and not f.chunks for f in self.formats], bool)
        self._is_raw = is_raw[self.arrays[:, FORMAT]] & (self.arrays[:, ADDRESS] >= 0)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        reads, job_offsets = self._plan_reads(ranges)
        nbytes = int(ranges.row_count.sum()) * out[:1].nbytes
        if nbytes and not self._is_remote and self._is_raw[reads[:, 0]].all():
            with contextlib.suppress(DataError):  # `_run_job` raises it again, with the episode's name.
                return self._copy_rows(reads, out, nbytes)
        read_list = reads.tolist()
        jobs = [read_list[start:stop] for start, stop in itertools.pairwise(job_offsets)]
        if self._is_remote:
            return remote_reads.run_jobs([self._make_remote_job(job, out) for job in jobs])
        max_threads = 1 if nbytes < _MIN_BYTES_PER_JOB * len(jobs) else None
        return run_parallel(lambda job: self._run_job(job, out), jobs, max_threads)

    def describe_storage(self, episode: int) -> str:
        return self.formats[self.arrays[self.segments[self._first_segments[episode], ARRAY], FORMAT]].description

    def list_frame_orders(self, episodes: np.ndarray) -> set[str | None]:
        arrays = self.segments[np.isin(self.segments[:, EPISODE], episodes), ARRAY]
        formats = (self.formats[index] for index in np.unique(self.arrays[arrays, FORMAT]))
        return {
            ("bgr" if format.is_flipped else "rgb") if format.is_encoded and format.decoded not in self.casts else None
            for format in formats
        }

    def read_encoded(self, ranges: RowRanges, out: np.ndarray) -> None:
        for index, row, row_count, offset, episode in self._plan_reads(ranges)[0].tolist():
            array = self._get_array(index)
            stored = array.format.stored.allocate(row_count)
            try:
                array.with_format(decoded=array.format.stored, is_encoded=False, is_flipped=False).read([(row, stored)])
            except DataError as error:
                episode_name = str(self.episode_names[episode])
                raise error.with_location(array.file.name, episode_name, self.key) from error.__cause__
            # Neither format ends with a zero byte, so these are padding.
            out[offset : offset + row_count] = [frame.tobytes().rstrip(b"\0") for frame in get_encoded_rows(stored)]

    def _plan_reads(self, ranges: RowRanges) -> tuple[np.ndarray, list[int]]:
        """Split `ranges` into jobs that share no chunk. Return all reads, as in `_Job`, and the jobs' offsets."""
        range_starts = self._episode_offsets[ranges.episode] + ranges.start
        range_stops = range_starts + ranges.row_count
        source, segment, starts, stops = split_ranges(range_starts, range_stops, self._segment_offsets)
        array = self.segments[segment, ARRAY]
        first_row = self.segments[segment, START] + starts - self._segment_offsets[segment]
        stop_row, job_size = first_row + stops - starts, self._job_row_counts[self.arrays[array, FORMAT]]
        part, job_in_part = expand_counts((stop_row - 1) // job_size - first_row // job_size + 1)
        job = (first_row // job_size)[part] + job_in_part
        row = np.maximum(first_row[part], job * job_size[part])
        row_count = np.minimum(stop_row[part], (job + 1) * job_size[part]) - row
        output_offset = (ranges.output_offset[source] + starts - range_starts[source] - first_row)[part] + row
        order = np.lexsort((row, array[part]))
        reads = np.stack([array[part], row, row_count, output_offset, ranges.episode[source][part]], axis=1)[order]
        starts_job = (np.diff(reads[:, 0], prepend=-1) != 0) | (np.diff(job[order], prepend=-1) != 0)
        return reads, [*np.flatnonzero(starts_job).tolist(), len(reads)]

    def _copy_rows(self, reads: np.ndarray, out: np.ndarray, nbytes: int) -> None:
        """Read rows that need no decoding, with one system call per range."""
        arrays, buffer = self.arrays[reads[:, 0]], view_bytes(out)
        source, size, target = reads[:, 1:4].T * out[:1].nbytes
        copies = np.stack([arrays[:, FILE], arrays[:, ADDRESS] + source, target, target + size], axis=1)

        def copy_bytes(job: np.ndarray) -> None:
            for file_index, file_copies in itertools.groupby(job.tolist(), lambda copy: copy[0]):
                file = self.files[file_index]
                for _, offset, start, stop in file_copies:
                    file.read_into(offset, buffer[start:stop])
                file.verify()

        # Half of the cores, since two batches are gathered at once.
        max_threads = None if nbytes > _MIN_BYTES_FOR_ALL_CORES else max(1, count_cores() // 2)
        run_parallel(copy_bytes, np.array_split(copies, min(len(copies), 1 + nbytes // _COPY_JOB_BYTES)), max_threads)
        for file_index in self.row_verifiers.keys() & arrays[:, FILE].tolist() if self.row_verifiers else ():
            self.row_verifiers[file_index](reads[arrays[:, FILE] == file_index, 1])

    def _make_remote_job(self, job: _Job, out: np.ndarray) -> remote_reads.ReadJob:
        row_ranges = [(row, row_count) for _, row, row_count, _, _ in job]
        return remote_reads.ReadJob(self._get_array(job[0][0]), row_ranges, functools.partial(self._run_job, job, out))

    def _run_job(self, job: _Job, out: np.ndarray) -> None:
        array = self._get_array(job[0][0])
        targets = [(row, out[offset : offset + row_count]) for _, row, row_count, offset, _ in job]
        try:
            if array.dtype == out.dtype:
                array.read(targets)
            else:  # One of `casts`, or a final observation that has another dtype than the rest.
                staged = [(row, array.format.decoded.allocate(len(target))) for row, target in targets]
                array.read(staged)
                for (_, target), (_, rows) in zip(targets, staged, strict=True):
                    target[...] = rows
            if self.row_verifiers and (verify_rows := self.row_verifiers.get(self.arrays[job[0][0], FILE])):
                verify_rows(np.array(job)[:, 1])
        except DataError as error:
            for read in job[:-1]:  # Find the episode that fails.
                self._run_job([read], out)
            episode_name = str(self.episode_names[job[-1][4]])
            raise error.with_location(array.file.name, episode_name, self.key) from error.__cause__

    def _get_array(self, index: int) -> Array:
        array = self._chunked_arrays.get(index)
        if array is None:
            file, format, row_count, address = self.arrays[index].tolist()
            array = Array(self.files[file], self.paths[index].decode(), self.formats[format], row_count, address)
            if array.format.chunks:  # An `Array` caches its chunk index.
                self._chunked_arrays[index] = array
        return array
