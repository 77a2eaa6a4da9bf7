"""`Video`: the bytes of an MP4 file, and the index of its packets."""

import io
import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfh5rl.columns.video_header import read_frame_shape
from tfh5rl.errors import DataError
from tfh5rl.io.files import BinaryFile, File
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.extras import import_video_library
from tfh5rl.utils.threads import Lock

MAX_PIXELS = 1 << 26
MAX_FRAMES = 1 << 24
DAMAGED_HINT = "Copy or download the video again, or leave its episodes out with on_error='skip'."

# Only the MP4 demuxer runs, with no protocol and no data references, so a video cannot make FFmpeg open anything.
_DEMUXER_OPTIONS = {"protocol_whitelist": "none", "enable_drefs": "0", "fflags": "+noparse"}
_PACKET_DTYPE = np.dtype([("offset", "i8"), ("size", "i4"), ("pts", "i8"), ("is_keyframe", "?"), ("is_hidden", "?")])
_index_cache = Cache(64 << 20)


@dataclass(eq=False)
class VideoIndex:
    """The locations of a video's packets, which are numbered in decoding order. Frames are in presentation order.

    Attributes:
        codec: The decoder's name.
        parameters: The attributes to set on a decoder.
        packets: A record of `_PACKET_DTYPE` for each packet.
        frame_packets: The packet of each frame.
        frame_times: The timestamp of each frame in seconds.
        keyframe_packets: The packets at which decoding can start.
        frame_keyframes: For each frame, the index in `keyframe_packets` of the last one that it can be decoded from.
    """

    codec: str
    parameters: dict[str, Any]
    packets: np.ndarray
    frame_packets: np.ndarray
    frame_times: np.ndarray
    keyframe_packets: np.ndarray
    frame_keyframes: np.ndarray

    @property
    def frame_shape(self) -> tuple[int, int]:
        return self.parameters["height"], self.parameters["width"]

    @property
    def keyframe_interval(self) -> int:
        return int(np.bincount(self.frame_keyframes).max())


class Video:
    """An MP4 file that is opened and indexed on first use.

    Args:
        source: A file, or a picklable function that returns a file or the video's bytes. It is called for each read.
        offset: The video's first byte in the file.
        size: The video's length in bytes. The default is the rest of the file.
    """

    def __init__(self, source: File | Callable[[], File | bytes], offset: int = 0, size: int | None = None):
        self._source, self.offset, self._size = source, offset, size
        self._index: weakref.ref[VideoIndex] | None = None
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Video, (self._source, self.offset, self._size)

    def open_file(self) -> File:
        """Return the file that holds the video at `offset`."""
        source = self._source if isinstance(self._source, File) else self._source()
        return source if isinstance(source, File) else _BytesFile(source)

    def read_frame_shape(self) -> tuple[int, int]:
        """Return the height and width of the frames. The video is indexed only if its header does not state them."""
        stream = self.open_stream()
        shape = read_frame_shape(stream.file, stream.offset, stream.offset + stream.size)
        return shape if shape and shape[0] * shape[1] <= MAX_PIXELS else self.load_index().frame_shape

    def open_stream(self) -> FileRange:
        """Return the video's bytes as a stream."""
        file = self.open_file()
        return FileRange(file, self.offset, file.size - self.offset if self._size is None else self._size)

    def load_index(self) -> VideoIndex:
        """Return the index, which stays in a cache of bounded size."""
        with self._lock:
            if (index := self._index() if self._index else None) is None:
                stream = self.open_stream()
                try:
                    index = _build_index(stream)
                except DataError as error:
                    raise error.with_location(stream.file.name) from error.__cause__
                self._index = weakref.ref(index)
        return _index_cache.get(index, 2 * index.packets.nbytes + 2048, lambda: index)


class _BytesFile(BinaryFile):
    def __init__(self, data: bytes):
        super().__init__(io.BytesIO(data))
        self.name = ""  # Errors name the file that the column's clip names.


class FileRange(io.RawIOBase):
    """`size` bytes of `file` from `offset` as a stream, for libraries that read file objects.

    Attributes:
        blank_ranges: Sorted (start, stop) rows of byte ranges that are returned as zeros instead of being read.
    """

    def __init__(self, file: File, offset: int, size: int):
        self.file, self.offset, self.size, self._position = file, offset, size, 0
        self.blank_ranges = np.empty((0, 2), np.int64)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self.size if size < 0 else min(self.size, self._position + size)
        boundary_index = int(np.searchsorted(boundaries := self.blank_ranges.ravel(), start, "right"))
        if boundary_index < len(boundaries):
            stop = min(stop, int(boundaries[boundary_index]))
        size = max(0, stop - start)
        data = bytes(size) if boundary_index % 2 or not size else self.file.read(self.offset + start, size)
        self._position += len(data)
        return data


def _find_media_ranges(stream: FileRange) -> np.ndarray:
    """Return the (start, stop) rows of the contents of the top-level `mdat` boxes, which hold the packets."""
    ranges, start = [], 0
    while start + 8 <= stream.size:
        stream.seek(start)
        size, kind, large_size = struct.unpack(">I4sQ", stream.read(16).ljust(16))
        header_size, size = (16, large_size) if size == 1 else (8, size or stream.size - start)
        if size < header_size or not kind.isalnum():
            break  # Padding, or no MP4 at all, which the demuxer reports.
        if start + size > stream.size:
            problem = f"The MP4 video is cut off or damaged: it needs {start + size:,} bytes, and has {stream.size:,}."
            raise DataError(f"{problem} {DAMAGED_HINT}")
        if kind == b"mdat":
            ranges.append((start + header_size, start + size))
        start += size
    stream.seek(0)
    return np.array(ranges, np.int64).reshape(-1, 2)


def open_container(stream: FileRange) -> Any:
    """Return PyAV's container for the MP4 `stream`."""
    av, options = import_video_library("av"), {"max_pixels": str(MAX_PIXELS), "threads": "1"}
    return av.open(stream, "r", format="mp4", options=options, container_options=_DEMUXER_OPTIONS)


def _build_index(stream: FileRange) -> VideoIndex:
    av, media_ranges = import_video_library("av"), _find_media_ranges(stream)
    try:
        with open_container(stream) as container:
            if not container.streams.video or (track := container.streams.video[0]).codec_context is None:
                raise DataError("The file has no video track in a known codec. Encode it as H.264, HEVC or AV1.")
            context, time_base = track.codec_context, float(track.time_base)
            codec, names = context.name, ("width", "height", "extradata", "colorspace", "color_range")
            parameters = {name: getattr(context, name) for name in names}
            if not 0 < context.width * context.height <= MAX_PIXELS or track.frames > MAX_FRAMES:
                problem = f"The video declares {track.frames:,} frames of {context.height}x{context.width} pixels."
                limits = f"Expected at most {MAX_FRAMES:,} frames of 1 to {MAX_PIXELS:,} pixels."
                raise DataError(f"{problem} {limits} {DAMAGED_HINT}")
            stream.blank_ranges = media_ranges  # Only the packets' locations are needed, so nothing is downloaded.
            demuxed = (packet for packet in container.demux(track) if packet.size and packet.pts is not None)
            packets = np.fromiter(((p.pos, p.size, p.pts, p.is_keyframe, p.is_discard) for p in demuxed), _PACKET_DTYPE)
    except av.FFmpegError as error:
        raise DataError(f"The video is not a readable MP4 file ({error.strerror}). {DAMAGED_HINT}") from error
    stream.file.verify()
    shown = np.flatnonzero(~packets["is_hidden"]).astype(np.int32)  # An edit list hides the frames before a cut.
    if not len(shown):
        raise DataError(f"The video has no frames. {DAMAGED_HINT}")
    frame_packets = shown[np.argsort(packets["pts"][shown], kind="stable")]
    frame_pts, keyframe_packets = packets["pts"][frame_packets], np.union1d(0, np.flatnonzero(packets["is_keyframe"]))
    # By timestamp, since a B-frame that is stored after a keyframe but shown before it needs the previous keyframe.
    keyframes = np.searchsorted(np.maximum.accumulate(packets["pts"][keyframe_packets]), frame_pts, "right") - 1
    keyframes = keyframes.clip(0).astype(np.int32)
    return VideoIndex(codec, parameters, packets, frame_packets, frame_pts * time_base, keyframe_packets, keyframes)
