"""A parser of HDF5's classic metadata, which finds addresses several times faster than h5py.

Only links, row counts and addresses are read here. The datatype and filters stay opaque, in `format_key`, and h5py is
queried once per key. Anything unexpected raises `UnsupportedStructureError`, and the caller falls back to h5py.
The structures are those of the HDF5 File Format Specification, version 3.0.
"""

import functools
import itertools
import math
import struct
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from tfh5rl.io.files import File

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DATASPACE, _DATATYPE, _OLD_FILL, _FILL, _EXTERNAL, _LAYOUT, _FILTERS = 1, 3, 4, 5, 7, 8, 11
_LINK, _CONTINUATION, _SYMBOL_TABLE = 6, 16, 17
_PARSED = {_DATASPACE, _DATATYPE, _OLD_FILL, _FILL, _EXTERNAL, _LAYOUT, _FILTERS, _SYMBOL_TABLE}
# Padding, attribute, comment, modification times, attribute info and reference count: none affects the stored bytes.
_IGNORED = {0, 12, 13, 14, 18, 21, 22}
_SHARED, _MODIFIED_UNKNOWINGLY = 2, 32  # Message flags.
_STRING = 3
_CHUNKED, _VIRTUAL = 2, 3  # Layout classes.
_FILTERED_SINGLE_CHUNK = 2  # A layout flag.
BTREE_V1, SINGLE_CHUNK, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_V2 = 0, 1, 3, 4, 5
_SIMPLE_TYPE_CLASSES = {0, 1, _STRING, 8, 9}  # Integer, float, string, enum, variable-length.
_FIRST_READ_BYTES = 512  # Most structures are smaller, and then take one read.

_unpack_message = struct.Struct("<HHB").unpack_from
_unpack_node = struct.Struct("<4sBBH").unpack_from
_unpack_address_pair = struct.Struct("<qq").unpack_from
_SYMBOL = struct.Struct("<qqI20x")


class UnsupportedStructureError(Exception):
    """The structure is newer than those read here, or damaged."""


PARSE_ERRORS = (UnsupportedStructureError, struct.error, LookupError, ValueError, OverflowError, OSError)
"""The exceptions that parsing an unsupported structure can raise."""


class DatasetHeader(NamedTuple):
    """The parsed object header of a dataset."""

    format_key: Hashable  # Equal for datasets with the same dtype, fill value, filters and layout class.
    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None
    address: int  # The file offset of the data or of the chunk index, or -1 if nothing is written.
    string_width: int  # The size of a fixed-width string, or 0. For frames it varies by file, so the key omits it.


def read_root_address(file: File) -> int:
    """Return the address of the root group's header in `file`."""
    block = file.read(0, 100)
    if block[:8] != _SIGNATURE or block[8] > 1 or block[13:15] != b"\x08\x08":
        raise UnsupportedStructureError
    base, _, end, driver, _, root = struct.unpack_from("<6q", block, 24 + 4 * block[8])
    if base != 0 or driver != -1 or end > file.size:
        raise UnsupportedStructureError
    return int(root)


def read_object(file: File, address: int) -> DatasetHeader | dict[str, int | None]:
    """Return the header of the dataset at `address`, or the links of the group there. A soft link has no address."""
    messages = _read_v1_messages(file, address)
    if _SYMBOL_TABLE in messages:
        return _read_links(file, *_unpack_address_pair(messages[_SYMBOL_TABLE]))
    dataspace, layout = messages[_DATASPACE], messages[_LAYOUT]
    if dataspace[0] != 1 or dataspace[2] > 1 or layout[0] != 3 or layout[1] not in (1, 2) or _EXTERNAL in messages:
        raise UnsupportedStructureError
    shape = _compile_struct("<", dataspace[1], "Q").unpack_from(dataspace, 8)
    datatype = messages[_DATATYPE]
    if datatype[0] & 15 not in _SIMPLE_TYPE_CLASSES:
        raise UnsupportedStructureError
    itemsize = int.from_bytes(datatype[4:8], "little")
    string_width = itemsize if datatype[0] & 15 == _STRING and itemsize < 1 << 31 else 0
    datatype = datatype[:4] if string_width else datatype
    format_key = layout[1], datatype, messages.get(_FILL), messages.get(_OLD_FILL), messages.get(_FILTERS)
    if layout[1] == 1:
        address, size = _unpack_address_pair(layout, 2)
        if size != math.prod(shape) * itemsize:
            raise UnsupportedStructureError
        return DatasetHeader(format_key, shape, None, address, string_width)
    index = _compile_struct("<q", len(shape), "I").unpack_from(layout, 3)
    element_size = int.from_bytes(layout[11 + 4 * len(shape) : 15 + 4 * len(shape)], "little")
    if not shape or layout[2] != len(shape) + 1 or 0 in index[1:] or element_size != itemsize:
        raise UnsupportedStructureError
    return DatasetHeader(format_key, shape, index[1:], index[0], string_width)


def read_chunks(file: File, address: int, rank: int) -> Iterator[tuple[int, ...]]:
    """Yield (size, filter mask, *first element, address) for each written chunk in the B-tree at `address`."""
    return _iter_leaves(file, address, 1, _compile_struct("<II", rank, "Q", "8xq"))


def read_chunk_index_type(file: File, address: int) -> int:
    """Return the index type of the chunked dataset at `address`, if its messages, flags and index are supported."""
    messages = _read_any_messages(file, address)
    if not messages.keys() <= {*_PARSED, *_IGNORED, _CONTINUATION}:
        raise UnsupportedStructureError
    layout = messages[_LAYOUT]
    if layout[0] not in (3, 4) or layout[1] != _CHUNKED:
        raise UnsupportedStructureError
    if layout[0] == 3:
        return BTREE_V1
    flags, rank, dimension_size = layout[2:5]
    index_type = layout[5 + rank * dimension_size]
    # The other flag leaves partial edge chunks unfiltered, without a bit in their filter mask.
    if flags & ~_FILTERED_SINGLE_CHUNK or index_type not in (SINGLE_CHUNK, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_V2):
        raise UnsupportedStructureError
    return index_type


def is_virtual(file: File, address: int) -> bool:
    """Return whether the object at `address` is a virtual dataset. An unsupported header counts as false."""
    try:
        layout = _read_any_messages(file, address)[_LAYOUT]
        return layout[0] >= 4 and layout[1] == _VIRTUAL
    except PARSE_ERRORS:
        return False


def _read_any_messages(file: File, address: int) -> dict[int, bytes]:
    """Return the messages of an object header of either version. A shared message is only a reference."""
    if file.read(address, 4) == b"OHDR":
        return dict(_iter_v2_messages(file, address))
    return _read_v1_messages(file, address, unsupported_flags=_MODIFIED_UNKNOWINGLY)


def read_linked_addresses(file: File, address: int) -> list[int]:
    """Return the link targets in the version 2 header at `address`. Only for prefetching: checksums are ignored."""
    messages = _iter_v2_messages(file, address)
    # Bit 3 says that a link is not a hard one.
    return [_parse_hard_link(data) for message_type, data in messages if message_type == _LINK and not data[1] & 8]


def _parse_hard_link(message: bytes) -> int:
    flags = message[1]
    offset, width = 2 + 8 * bool(flags & 4) + bool(flags & 16), 1 << (flags & 3)
    name_size = int.from_bytes(message[offset : offset + width], "little")
    return int(struct.unpack_from("<q", message, offset + width + name_size)[0])


def _iter_v2_messages(file: File, address: int) -> Iterator[tuple[int, bytes]]:
    head = file.read(address, 40)
    if not head.startswith(b"OHDR"):
        raise UnsupportedStructureError
    flags = head[5]
    offset = 6 + 16 * bool(flags & 32) + 4 * bool(flags & 16)
    width, prefix_size = 1 << (flags & 3), 4 + 2 * bool(flags & 4)
    blocks = [(address + offset + width, int.from_bytes(head[offset : offset + width], "little"))]
    for start, length in itertools.islice(blocks, 64):
        data, offset = _read_bounded(file, start, length), 0
        while offset + prefix_size <= len(data):
            message_type, size = struct.unpack_from("<BH", data, offset)
            offset += prefix_size + size
            if message_type == _CONTINUATION:
                start, length = _unpack_address_pair(data, offset - size)
                blocks.append((start + 4, length - 8))  # Between a signature and a checksum.
            yield message_type, data[offset - size : offset]
    if len(blocks) > 64:
        raise UnsupportedStructureError


@functools.cache
def _compile_struct(head: str, count: int, item: str, tail: str = "") -> struct.Struct:
    return struct.Struct(f"{head}{count}{item}{tail}")


def _read_bounded(file: File, address: int, size: int) -> bytes:
    if not 0 <= size <= min(file.size - address, 1 << 28):
        raise UnsupportedStructureError
    return file.read(address, size)


def _read_v1_messages(
    file: File, address: int, unsupported_flags: int = _SHARED | _MODIFIED_UNKNOWINGLY
) -> dict[int, bytes]:
    data = file.read(address, _FIRST_READ_BYTES)
    if data[0] != 1:
        raise UnsupportedStructureError
    message_count, end = struct.unpack_from("<H4xI", data, 2)
    offset, end = 16, end + 16
    if end > len(data):
        data = _read_bounded(file, address, end)
    messages: dict[int, bytes] = {}
    continuations: list[tuple[int, ...]] = []
    for _ in range(message_count):
        if offset >= end:
            address, end = continuations.pop()
            offset, data = 0, _read_bounded(file, address, end)
        message_type, size, flags = _unpack_message(data, offset)
        offset += 8 + size
        if message_type in _PARSED:
            if flags & unsupported_flags:
                raise UnsupportedStructureError
            messages[message_type] = data[offset - size : offset]
            if message_type == _SYMBOL_TABLE:
                break  # The rest are attributes.
        elif message_type == _CONTINUATION:
            continuations.append(_unpack_address_pair(data, offset - size))
        elif message_type not in _IGNORED:
            raise UnsupportedStructureError
    return messages


def _read_links(file: File, tree: int, heap: int) -> dict[str, int | None]:
    signature, size, address = struct.unpack("<4s4xq8xq", file.read(heap, 32))
    if signature != b"HEAP":
        raise UnsupportedStructureError
    names, links = _read_bounded(file, address, size), {}
    nodes = [node for (node,) in _iter_leaves(file, tree, 0, _compile_struct("<8x", 1, "q"))]
    for address in file.prefetch_metadata(nodes):
        for start, header, cache_type in _read_node(file, address, b"SNOD\x01", 8, _SYMBOL)[1]:
            links[names[start : names.index(0, start)].decode()] = None if cache_type == 2 else header
    return links


def _iter_leaves(file: File, address: int, tree_type: int, entry: struct.Struct) -> Iterator[Any]:
    """Yield the leaf entries of the B-tree at `address`, each of which ends in an address."""
    signature = b"TREE\x01" if tree_type else b"TREE\x00"
    nodes: Iterable[int] = (address,)
    visited = set()
    while nodes:
        children = []
        for address in nodes:
            if address in visited:
                raise UnsupportedStructureError
            visited.add(address)
            level, entries = _read_node(file, address, signature, 24, entry)
            if level:
                children += [fields[-1] for fields in entries]
            else:
                yield from entries
        nodes = children and file.prefetch_metadata(children)


def _read_node(
    file: File, address: int, signature: bytes, start: int, entry: struct.Struct
) -> tuple[int, Iterator[Any]]:
    """Return the level and the entries of a B-tree node or a symbol node, whose headers have the same prefix."""
    data = file.read(address, _FIRST_READ_BYTES)
    if not data.startswith(signature):
        raise UnsupportedStructureError
    _, _, level, entry_count = _unpack_node(data)
    end = start + entry_count * entry.size
    if end > len(data):
        data = _read_bounded(file, address, end)
    return level, entry.iter_unpack(data[start:end])
