"""Reading remote rows. Large reads are requests of their own, and small ones are merged with their neighbours."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.io.remote import BLOCK_BYTES, BLOCK_CACHE_BYTES, LARGE_READ_BYTES, RemoteFile
from tfh5rl.io.stores import MAX_CONNECTIONS
from tfh5rl.utils.threads import run_parallel

_GROUP_BYTES = BLOCK_CACHE_BYTES // 4  # Several threads may each be running a group of jobs.
_NODE_BYTES = 4096  # The size of a node of a chunk index.


class ReadJob(NamedTuple):
    """A function that reads some rows of `array`, and the row ranges to prefetch for it."""

    array: Array
    runs: list[tuple[int, int]]  # The first row and the row count of each range.
    read: Callable[[], None]


def run_jobs(jobs: Sequence[ReadJob]) -> None:
    """Run `jobs`, after prefetching the bytes of those with small reads."""
    for group in _group_jobs(jobs):
        with contextlib.suppress(DataError):  # The job raises it again, with the episode's name.
            _prefetch_extents(group, lambda job: [] if job.array.is_located else [(job.array.address, _NODE_BYTES)])
            unlocated = {job.array: None for job in group if not job.array.is_located}
            run_parallel(lambda array: array.get_extents([]), list(unlocated), MAX_CONNECTIONS)
            _prefetch_extents(list(filter(_estimate_cached_bytes, group)), lambda job: job.array.get_extents(job.runs))
        run_parallel(lambda job: job.read(), group, MAX_CONNECTIONS)


def _group_jobs(jobs: Sequence[ReadJob]) -> Iterator[list[ReadJob]]:
    """Split `jobs` into groups whose bytes fit in the block cache."""
    group: list[ReadJob] = []
    nbytes = 0
    for job in jobs:
        group.append(job)
        nbytes += _estimate_cached_bytes(job) + BLOCK_BYTES
        if nbytes >= _GROUP_BYTES:
            yield group
            group, nbytes = [], 0
    yield group


def _estimate_cached_bytes(job: ReadJob) -> int:
    """Estimate the bytes that `job` reads through the block cache, which is 0 if its reads are large."""
    format = job.array.format
    row_bytes = format.stored.nbytes / format.rows_per_stored
    counts = [max(count, format.decode_granularity) for _, count in job.runs]
    read_bytes = format.chunks[0] * format.stored.nbytes if format.chunks else max(counts) * row_bytes
    is_small = format.is_direct and read_bytes < LARGE_READ_BYTES
    return int(sum(counts) * row_bytes) + BLOCK_BYTES * (len(counts) - 1) if is_small else 0


def _prefetch_extents(jobs: Sequence[ReadJob], get_extents: Callable[[ReadJob], list[tuple[int, int]]]) -> None:
    by_file: dict[RemoteFile, list[tuple[int, int]]] = collections.defaultdict(list)
    for job in jobs:
        if isinstance(job.array.file, RemoteFile):
            by_file[job.array.file] += get_extents(job)
    run_parallel(lambda file: file.prefetch(by_file[file]), list(by_file), MAX_CONNECTIONS)
