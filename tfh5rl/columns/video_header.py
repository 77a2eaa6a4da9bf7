"""Reads the frame size of an MP4 video from its box headers, which is far cheaper than indexing it."""

import struct
from collections.abc import Iterator

from tfh5rl.io.files import File

_SAMPLE_DESCRIPTION_PATH = b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"
_VISUAL_ENTRY = struct.Struct(">40xHH")  # The width and height in the first entry of an `stsd` box.
_MAX_BOX_COUNT = 64


def read_frame_shape(file: File, start: int, stop: int) -> tuple[int, int] | None:
    """Return the height and width of the video in bytes `start` to `stop`, or `None` if its header has none."""
    for offset in _find_boxes(file, start, stop, _SAMPLE_DESCRIPTION_PATH):
        width, height = _VISUAL_ENTRY.unpack(file.read(offset, _VISUAL_ENTRY.size).ljust(_VISUAL_ENTRY.size, b"\0"))
        return (height, width) if height and width else None
    return None


def _find_boxes(file: File, start: int, stop: int, path: tuple[bytes, ...]) -> Iterator[int]:
    """Yield the content offset of each box at `path`. Only video tracks are searched."""
    for _ in range(_MAX_BOX_COUNT):
        size, kind, large_size = struct.unpack(">I4sQ", file.read(start, 16).ljust(16, b"\0"))
        header_size, size = (16, large_size) if size == 1 else (8, size or stop - start)
        if size < header_size or start + size > stop:
            return
        content, start = start + header_size, start + size
        if kind == path[0] and len(path) == 1:
            yield content
        elif kind == path[0] and (kind != b"minf" or any(_find_boxes(file, content, start, (b"vmhd",)))):
            yield from _find_boxes(file, content, start, path[1:])
