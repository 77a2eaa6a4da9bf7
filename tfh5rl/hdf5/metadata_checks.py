"""Checks and corrections of metadata that HDF5 reads through a stream, applied before HDF5 parses it."""

import struct

import imagecodecs

from tfh5rl.errors import DataError
from tfh5rl.hdf5.limits import DAMAGED_FILE_HINT
from tfh5rl.io.files import File

GLOBAL_HEAP_SIGNATURE = b"GCOL\x01"

_SUPERBLOCK_V3_PREFIX = b"\x89HDF\r\n\x1a\n\x03\x08"  # With 8-byte addresses.
_HEAP_HEADER_BYTES = 16  # The header size of a collection, and of each object in it.
_HEAP_HEADERS = {2: struct.Struct("<H6xH"), 4: struct.Struct("<H6xI"), 8: struct.Struct("<H6xQ")}
_SWMR_WRITE_FLAG = 4


def validate_global_heap(file: File, address: int, data: bytes, length_size: int) -> None:
    """Raise unless the objects of a global heap collection fit in it. HDF5 loops forever on one that takes no space.

    `data` is the start of the collection, and `length_size` the width in bytes of the file's size fields.
    """
    unpack_header = _HEAP_HEADERS[length_size].unpack_from
    size, offset = unpack_header(data)[1], _HEAP_HEADER_BYTES
    if size <= file.size - address:
        if size > len(data):
            data += file.read(address + len(data), size - len(data))
        while offset + _HEAP_HEADER_BYTES <= min(size, len(data)):
            index, object_size = unpack_header(data, offset)
            # Object 0 is the free space, whose size includes its header.
            span = _HEAP_HEADER_BYTES + (object_size + 7 & ~7) if index else object_size
            if not _HEAP_HEADER_BYTES <= span <= size - offset:
                break
            offset += span
        else:
            return
    problem = f"The heap of variable-length values at byte {address:,} is damaged"
    raise DataError(f"{problem}: its object sizes do not add up to {size:,} bytes. {DAMAGED_FILE_HINT}", file.name)


def clear_swmr_flag(file: File, address: int) -> bytes:
    """Return the 48 bytes at `address`, rewritten as after a clean close if they are an SWMR writer's superblock.

    HDF5 has no SWMR mode for streams, and such a writer appends past the end address that the superblock records.
    """
    block = bytearray(file.read(address, 48))
    is_supported = len(block) == 48 and block.startswith(_SUPERBLOCK_V3_PREFIX)
    if is_supported and block[11] & _SWMR_WRITE_FLAG and block[44:] == _compute_checksum(block):
        block[11], block[28:36] = 0, file.size.to_bytes(8, "little")
        block[44:] = _compute_checksum(block)
    return bytes(block)


def _compute_checksum(superblock: bytearray) -> bytes:
    return int(imagecodecs.h5checksum_lookup3(bytes(superblock[:44]))).to_bytes(4, "little")
