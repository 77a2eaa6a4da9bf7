"""Prefetching a remote file's object headers in batches, before a layout requests them one by one."""

import contextlib
import weakref
from collections.abc import Sequence

from tfh5rl.hdf5 import headers
from tfh5rl.hdf5.headers import DatasetHeader
from tfh5rl.io.files import File
from tfh5rl.io.stores import MAX_CONNECTIONS
from tfh5rl.utils.threads import run_parallel

MAX_MEMBERS = 256
"""The number of a group's members that are prefetched together. A larger group is prefetched when it is accessed."""

_MAX_OBJECTS = 8192  # Per call of `prefetch_subtrees`.
_BATCH_SIZE = 512

type Header = DatasetHeader | dict[str, int | None] | None

_cached_headers: weakref.WeakKeyDictionary[File, dict[int, Header]] = weakref.WeakKeyDictionary()


def get_cached_headers(file: File) -> dict[int, Header]:
    """Return the prefetched headers of `file` by address. Those that only h5py can parse are `None`."""
    return _cached_headers.setdefault(file, {})


def clear_cached_headers(file: File) -> None:
    """Discard the prefetched headers of `file`."""
    _cached_headers.pop(file, None)


def prefetch_root(file: File) -> None:
    """Prefetch the headers of the root group of `file` and of its descendants."""
    with contextlib.suppress(*headers.PARSE_ERRORS):
        block = file.read(0, 48)
        # In a superblock of version 2 or 3, the root's address is the fourth from byte 12.
        address = int.from_bytes(block[36:44], "little") if block[8] > 1 else headers.read_root_address(file)
        prefetch_subtrees(file, [address])


def prefetch_subtrees(file: File, addresses: Sequence[int]) -> None:
    """Prefetch the headers at `addresses` and their descendants, breadth first. A level costs a few round trips."""
    cached, budget = get_cached_headers(file), _MAX_OBJECTS
    children: list[int] = []
    data_addresses: list[int] = []

    def read_header(address: int) -> None:
        header = None
        with contextlib.suppress(*headers.PARSE_ERRORS):
            try:
                header = headers.read_object(file, address)
            except headers.UnsupportedStructureError:
                children.extend(headers.read_linked_addresses(file, address))
        if isinstance(header, dict) and len(header) <= MAX_MEMBERS:
            children.extend(member for member in header.values() if member is not None)
        elif isinstance(header, DatasetHeader) and len(header.shape) <= 1:  # Opening reads flags and frames.
            data_addresses.append(header.address)
        cached[address] = header

    while addresses := sorted({address for address in addresses if address not in cached})[:budget]:
        budget -= len(addresses)
        for first in range(0, len(addresses), _BATCH_SIZE):
            batch = file.prefetch_metadata(addresses[first : first + _BATCH_SIZE])
            run_parallel(read_header, list(batch), MAX_CONNECTIONS)
        addresses, children = children, []
    for _ in file.prefetch_metadata(sorted(data_addresses)):
        pass
