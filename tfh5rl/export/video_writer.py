"""Encoding the frames of an episode, and appending episodes to a shared MP4 file without decoding them."""

import io
import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.video import VideoColumn
from tfh5rl.columns.video_index import Video, VideoIndex, open_container
from tfh5rl.utils.extras import import_video_library
from tfh5rl.utils.threads import Lock

ENCODER_OPTIONS = {"g": 2, "crf": 30, "preset": 12}  # LeRobot's defaults.

_encoder_lock = Lock()  # SVT-AV1 fills global tables when an encoder opens.


class Segment(NamedTuple):
    """The packets of `video` for one episode, in presentation order. They depend on no other packet."""

    video: Video
    video_index: VideoIndex
    packets: np.ndarray

    @property
    def reorder_delay(self) -> int:
        """The most frames by which a packet is decoded later than it is shown."""
        return int((self.packets - self.packets[0] - np.arange(len(self.packets))).max())


def find_stored_segment(column: Column, episode: int) -> Segment | None:
    """Return the stored video of `episode`, if `column` serves all of it unchanged and it can be cut from its file."""
    episodes = np.array([episode])
    (stored, ranges), *others = column.locate_rows(
        RowRanges(episodes, np.zeros(1, int), column.lengths[episodes], episodes)
    )
    if others or not isinstance(stored, VideoColumn) or len(ranges.episode) > 1:
        return None
    source_episode = int(ranges.episode[0])
    if ranges.row_count[0] < stored.lengths[source_episode] or not (found := stored.locate_frames(source_episode)):
        return None
    video, index, frames = found
    packets = index.frame_packets[frames].astype(np.int64)
    is_contiguous = np.array_equal(np.sort(packets), packets[0] + np.arange(len(packets)))
    return Segment(video, index, packets) if is_contiguous and index.packets["is_keyframe"][packets[0]] else None


def encode_segment(images: Iterable[np.ndarray], shape: tuple[int, ...], fps: int, is_parallel: bool) -> Segment:
    """Encode the RGB `images` of `shape` as AV1. With `is_parallel`, the encoder uses every core."""
    av, buffer = import_video_library("av"), io.BytesIO()
    os.environ.setdefault("SVT_LOG", "1")  # Otherwise each encoder prints its configuration.
    options = {name: str(value) for name, value in ENCODER_OPTIONS.items()}
    options |= {} if is_parallel else {"svtav1-params": "lp=1"}
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libsvtav1", fps, options=options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = shape[0], shape[1], "yuv420p"
        with _encoder_lock:
            container.start_encoding()
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")))
        container.mux(stream.encode())
    video = Video(buffer.getvalue)
    index = video.load_index()
    return Segment(video, index, index.frame_packets.astype(np.int64))


class VideoFile:
    """A new MP4 file with the codec of the segment `first`, at `fps` frames a second.

    Attributes:
        frame_count: The number of frames appended so far.
        nbytes: The size of their packets.
        codec: The codec's name.
        pixel_format: FFmpeg's name of the pixel format.
    """

    def __init__(self, path: Path, first: Segment, fps: int):
        self._av, self._signature, self._time_base = import_video_library("av"), _get_signature(first), Fraction(1, fps)
        self.frame_count = self.nbytes = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = self._av.open(str(path), "w", format="mp4")
        with open_container(first.video.open_stream()) as source:
            track = source.streams.video[0]
            self._stream = self._container.add_stream_from_template(track, opaque=True)
            self.codec, self.pixel_format = track.codec_context.codec.canonical_name, track.codec_context.pix_fmt
        self._stream.time_base = self._time_base

    def can_append(self, segment: Segment) -> bool:
        """Return whether `segment` has this file's codec parameters."""
        return _get_signature(segment) == self._signature

    def append(self, segment: Segment) -> None:
        """Copy the packets of `segment`, with the timestamps of the next frames."""
        file, delay = segment.video.open_file(), segment.reorder_delay
        for position, frame in enumerate(np.argsort(segment.packets).tolist()):
            offset, size, _, is_keyframe, _ = segment.video_index.packets[segment.packets[frame]].tolist()
            packet = self._av.Packet(size)
            packet.update(file.read(segment.video.offset + offset, size))
            packet.stream, packet.time_base, packet.is_keyframe = self._stream, self._time_base, is_keyframe
            packet.pts, packet.dts, packet.duration = self.frame_count + frame, self.frame_count + position - delay, 1
            self._container.mux_one(packet)
            self.nbytes += size
        file.verify()
        self.frame_count += len(segment.packets)

    def close(self) -> None:
        """Write the file's index."""
        self._container.close()


def _get_signature(segment: Segment) -> tuple[Any, ...]:
    return segment.video_index.codec, segment.video_index.parameters, segment.reorder_delay
