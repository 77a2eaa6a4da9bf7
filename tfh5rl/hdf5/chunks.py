"""Reversing HDF5's filters and tiling, in calls that release the GIL."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import imagecodecs
import numpy as np

DEFLATE, SHUFFLE, CHECKSUM, LZF, BLOSC, ZSTD = 1, 2, 3, 32000, 32001, 32015
FILTER_NAMES = {DEFLATE: "gzip", SHUFFLE: "shuffle", CHECKSUM: "fletcher32", LZF: "lzf", BLOSC: "blosc", ZSTD: "zstd"}


def _decode_blosc(data: Any, out: np.ndarray) -> Any:
    if int.from_bytes(data[12:16], "little") > len(data):  # Blosc trusts its header.
        raise ValueError(f"the Blosc header declares more than the stored {len(data)} bytes")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out.data)


_DECOMPRESSORS: dict[int, Callable[..., Any]] = {
    DEFLATE: lambda data, out: imagecodecs.deflate_decode(data, out=out),
    LZF: lambda data, out: imagecodecs.lzf_decode(data, out=out),
    ZSTD: lambda data, out: imagecodecs.zstd_decode(data, out=out),
    BLOSC: _decode_blosc,
}


def can_decode_filters(filters: Sequence[int]) -> bool:
    """Return whether `filters` are a subsequence of a shuffle, a supported compressor and a checksum."""
    stages = [{SHUFFLE: 0, CHECKSUM: 2}.get(code, 1) for code in filters]
    return all(code in FILTER_NAMES for code in filters) and stages == sorted(set(stages))


def decode_chunk(data: Any, filters: Sequence[int], filter_mask: int, itemsize: int, out: np.ndarray) -> None:
    """Decode the stored chunk `data` into the bytes `out`. Bit n of `filter_mask` means that filter n was skipped."""
    if filter_mask:
        filters = [code for position, code in enumerate(filters) if not filter_mask >> position & 1]
    is_shuffled = itemsize > 1 and SHUFFLE in filters
    decoded = np.empty_like(out) if is_shuffled else out
    is_decompressed = False
    for code in reversed(filters):
        if code == CHECKSUM:
            data, checksum = data[:-4], int.from_bytes(data[-4:], "little")
            if imagecodecs.h5checksum_fletcher32(data) != checksum:
                raise ValueError("Fletcher-32 checksum mismatch")
        elif code != SHUFFLE:
            data, is_decompressed = _DECOMPRESSORS[code](data, decoded), True
    if len(data) != len(out):
        raise ValueError(f"expected {len(out)} decoded bytes, got {len(data)}")
    if not is_decompressed:
        decoded[:] = data
    if is_shuffled:
        for index, plane in enumerate(decoded.reshape(itemsize, -1)):
            out[index::itemsize] = plane


def assemble_tiles(tiles: np.ndarray, out: np.ndarray) -> None:
    """Assemble the rows `out` from `tiles`, whose axes are (*grid, rows, *tile)."""
    for region, split, source, axes in _plan_copies(out.shape[1:], tiles.shape[out.ndim :]):
        out[region].reshape(len(out), *split)[...] = tiles[source].transpose(axes)


@functools.lru_cache(maxsize=1024)
def _plan_copies(shape: tuple[int, ...], tile: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """Return the few strided copies that cover a row of `shape`. Each axis is whole tiles and a remainder."""
    axis_parts = []
    for axis, (size, length) in enumerate(zip(shape, tile, strict=True)):
        tile_count, remainder = divmod(size, length)
        if 0 < axis == len(shape) - 1 and length < size <= 4:
            # Channel by channel, or NumPy's inner loop would be two or three bytes long.
            parts = [(start // length, 1, start % length, 1) for start in range(size)]
        else:
            parts = [
                part for part in [(0, tile_count, 0, length), (tile_count, 1, 0, remainder)] if part[1] and part[3]
            ]
        axis_parts.append(
            [(first * length + inner, first, count, inner, width) for first, count, inner, width in parts]
        )
    rank, full_axis = len(shape), slice(None)
    axes = (rank, *itertools.chain.from_iterable((axis, rank + 1 + axis) for axis in range(rank)))
    copies = []
    for combination in itertools.product(*axis_parts):
        region = [slice(start, start + count * width) for start, _, count, _, width in combination]
        split = [size for _, _, count, _, width in combination for size in (count, width)]
        grid = [slice(first, first + count) for _, first, count, _, _ in combination]
        in_tile = [slice(inner, inner + width) for _, _, _, inner, width in combination]
        copies.append(((full_axis, *region), split, (*grid, full_axis, *in_tile), axes))
    return copies
