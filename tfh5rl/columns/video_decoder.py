"""Decoding chosen frames of a video, with a bounded pool of single-threaded decoders."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfh5rl.columns.video_index import DAMAGED_HINT, MAX_PIXELS, Video, VideoIndex
from tfh5rl.errors import DataError
from tfh5rl.utils.extras import import_video_library
from tfh5rl.utils.threads import count_cores

_READ_BYTES = 4 << 20
_STRICT_OPTIONS = {"err_detect": "crccheck+explode"}  # Raise instead of concealing damage.
# `strict` keeps H.264 from dropping B-frames that no header announces.
_DECODER_OPTIONS = {"strict": "strict", "max_pixels": str(MAX_PIXELS)}
_idle_decoders: collections.deque[Decoder] = collections.deque(maxlen=count_cores())


class Decoder:
    """A codec context and a colour converter, which one thread uses at a time."""

    def __init__(self) -> None:
        self._av = import_video_library("av")
        self._resizer, self._reformatter = (self._av.video.reformatter.VideoReformatter() for _ in range(2))
        # From version 17, PyAV converts on all cores by default.
        self._reformat_options = {"threads": 1} if int(self._av.__version__.partition(".")[0]) >= 17 else {}
        self._context: Any = None
        self._configuration: tuple[str, dict[str, Any], bool] | None = None

    def convert_frame(self, frame: Any, pixel_format: str, height: int, width: int) -> np.ndarray:
        """Return the pixels of `frame` in `pixel_format`, resized with an antialiased bilinear filter."""
        if (height, width) != (frame.height, frame.width):
            # Resized in planar RGB, since swscale resizes chroma at half the width for packed output.
            frame = self._resizer.reformat(frame, width, height, "gbrp", **self._reformat_options)
        converted = self._reformatter.reformat(frame, width, height, pixel_format, **self._reformat_options)
        if pixel_format == "rgb24":
            return np.asarray(converted.to_ndarray())
        plane = converted.planes[0]  # Grey, in 16-bit words.
        return np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)[:height, :width]

    def decode_frames(
        self, video: Video, index: VideoIndex, frames: np.ndarray, visit: Callable[[int, Any], None]
    ) -> None:
        """Call `visit` with the number and the PyAV frame of each of the ascending `frames`."""
        requested = dict(zip(index.frame_packets[frames].tolist(), frames.tolist(), strict=True))
        keyframe, stop = int(index.frame_keyframes[frames[0]]), max(requested) + 1
        first, reason = int(index.keyframe_packets[keyframe]), "the decoder returned no intact picture"
        attempts = [(first, True)]
        if index.codec == "h264":
            # After a seek, an open GOP lacks references that it only releases, which strict decoding rejects.
            # With intra refresh, pictures are complete only if decoding starts at an earlier keyframe.
            starts = index.keyframe_packets[max(0, keyframe - 2) : keyframe + 1][::-1]
            attempts += [(start, False) for start in starts.tolist()]
        for start, is_strict in attempts:
            pending = set(requested)
            if not is_strict:  # Any picture that is missing or concealed may be a reference of the requested ones.
                pts = index.packets["pts"][first:stop]
                pending.update((first + np.flatnonzero(pts >= pts[0])).tolist())
            try:
                for frame in self._decode_packets(video, index, start, stop, is_strict):
                    if frame.pts in pending and not frame.is_corrupt:
                        pending.remove(frame.pts)
                        if frame.pts in requested:
                            visit(requested[frame.pts], frame)
            except self._av.FFmpegError as error:
                reason = error.strerror
            if not pending:
                return
        raise DataError(f"The video's frames {frames[0]} to {frames[-1]} cannot be decoded ({reason}). {DAMAGED_HINT}")

    def _decode_packets(self, video: Video, index: VideoIndex, start: int, stop: int, is_strict: bool) -> Iterator[Any]:
        """Yield the frames of packets `start` to `stop`. The `pts` of each is its packet's number."""
        configuration = index.codec, index.parameters, is_strict
        if self._configuration != configuration:
            self._context = self._av.CodecContext.create(index.codec, "r")
            self._context.thread_count, self._context.options = (
                1,
                _DECODER_OPTIONS | (_STRICT_OPTIONS if is_strict else {}),
            )
            for name, value in index.parameters.items():
                setattr(self._context, name, value)
        self._configuration = None  # A context that has failed is not reused.
        for number, data in enumerate(_read_packets(video, index.packets[start:stop]), start):
            packet = self._av.Packet(len(data))  # FFmpeg's own buffer, which has the padding that decoders overread.
            packet.update(data)
            packet.pts = number
            yield from self._context.decode(packet)
        yield from self._context.decode(None)
        self._context.flush_buffers()
        self._configuration = configuration


@contextlib.contextmanager
def acquire_decoder() -> Iterator[Decoder]:
    """Lend an idle or new decoder to this thread."""
    try:
        decoder = _idle_decoders.pop()
    except IndexError:
        decoder = Decoder()
    yield decoder
    _idle_decoders.append(decoder)


def _read_packets(video: Video, packets: np.ndarray) -> Iterator[memoryview]:
    """Yield the bytes of `packets`. Those within `_READ_BYTES` of each other are read together."""
    file, starts = video.open_file(), packets["offset"] + video.offset
    stops, buffer, buffer_start = starts + packets["size"], memoryview(b""), 0
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        if start < buffer_start or stop > buffer_start + len(buffer):
            buffer_stop = int(stops[stops <= max(stop, start + _READ_BYTES)].max())
            buffer, buffer_start = memoryview(bytearray(buffer_stop - start)), start
            file.read_into(start, buffer)
            file.verify()
        yield buffer[start - buffer_start : stop - buffer_start]
