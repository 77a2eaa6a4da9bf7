"""A column whose rows are the frames of MP4 videos."""

import collections
import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfh5rl.columns.base import Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.columns.video_decoder import acquire_decoder
from tfh5rl.columns.video_index import DAMAGED_HINT, MAX_PIXELS, Video, VideoIndex
from tfh5rl.errors import DataError
from tfh5rl.io.remote import is_url
from tfh5rl.io.stores import MAX_CONNECTIONS
from tfh5rl.utils.intervals import group_indices_by_label
from tfh5rl.utils.threads import run_parallel

_JOB_FRAMES = 32  # Longer reads are split at keyframes, so that they use every core.
_MIN_GRANULARITY, _MIN_REMOTE_GRANULARITY = 3, 16  # A keyframe, or a request, costs as much as several other frames.
_PROBED_CLIP_COUNT = 3


class Clip(NamedTuple):
    """The frames of one episode.

    Attributes:
        video: The video, which several episodes may share.
        row_count: The number of rows.
        file_name: The name of the video's file, for errors.
        episode_name: The episode's name, for errors.
        start_time: The timestamp of the first row in seconds. If `None`, the video must have `row_count` frames.
        stop_time: The timestamp at which the next episode begins, if it is known.
        is_flipped: Whether the video was encoded with red and blue swapped.
    """

    video: Video
    row_count: int
    file_name: str
    episode_name: str
    start_time: float | None = None
    stop_time: float = np.inf
    is_flipped: bool = False


class VideoColumn(Column):
    """The RGB frames of one camera. If `frame_shape` is passed, no video is opened until its rows are needed.

    Args:
        key: The camera's key, for errors.
        clips: The clip of each episode, or `None` for an episode without this camera.
        frame_shape: The height and width of every frame. By default each video's header gives its own.
        timestamps: The time of each row since its clip's `start_time`. By default, rows are consecutive frames.
        tolerance: The largest accepted difference in seconds between a row's time and its frame's.
        lookup_table: For 12-bit grey video, the value of each code. Rows then have one channel, and its dtype.
    """

    def __init__(
        self,
        key: str,
        clips: Sequence[Clip | None],
        frame_shape: tuple[int, int] | None = None,
        timestamps: Column | None = None,
        tolerance: float = 1e-3,
        lookup_table: np.ndarray | None = None,
    ):
        self._key, self._timestamps, self._tolerance, self._lookup_table = key, timestamps, tolerance, lookup_table
        self._clips = {episode: clip for episode, clip in enumerate(clips) if clip}
        if frame_shape and not (min(frame_shape) > 0 and frame_shape[0] * frame_shape[1] <= MAX_PIXELS):
            problem = f"The frames are declared as {frame_shape}. Expected 1 to {MAX_PIXELS:,} pixels."
            raise DataError(f"{problem} Correct the metadata.", key=key)
        self._frame_shapes = dict.fromkeys(self._clips, frame_shape) if frame_shape else self._read_frame_shapes()
        channels, dtype = (3, np.dtype(np.uint8)) if lookup_table is None else (1, lookup_table.dtype)
        row_specs = [RowSpec((*self._frame_shapes[e], channels), dtype) if c else None for e, c in enumerate(clips)]
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, np.arange(len(clips)))
        self.lengths = np.array([clip.row_count if clip else 0 for clip in clips], np.int64)

    def _read_frame_shapes(self) -> dict[int, tuple[int, int]]:
        """Return each episode's frame shape. An unreadable video gets the most common one, and fails when read."""
        shapes: dict[int, tuple[int, int]] = {}

        def read_shape(episode: int) -> None:
            with contextlib.suppress(DataError):
                shapes[episode] = self._clips[episode].video.read_frame_shape()

        is_remote = any(is_url(clip.file_name) for clip in self._clips.values())
        run_parallel(read_shape, list(self._clips), MAX_CONNECTIONS if is_remote else 1)
        counts = collections.Counter(sorted(shapes.values()))
        return dict.fromkeys(self._clips, max(counts, key=counts.__getitem__, default=(1, 1))) | shapes

    @functools.cached_property
    def decode_granularity(self) -> int:  # type: ignore[override]
        """A multiple of the keyframe interval of the first readable video."""
        for clip in list(self._clips.values())[:_PROBED_CLIP_COUNT]:
            with contextlib.suppress(DataError):  # Reading that episode reports it.
                interval, is_remote = clip.video.load_index().keyframe_interval, clip.video.open_file().request_bytes
                minimum = _MIN_REMOTE_GRANULARITY if is_remote else _MIN_GRANULARITY if interval > 1 else 1
                return -(-minimum // interval) * interval
        return _MIN_REMOTE_GRANULARITY

    def resize_rows(self, row_spec: RowSpec) -> Column | None:
        """Return a column that resizes to `row_spec` in the colour conversion, or `None` unless both are RGB."""
        if self._lookup_table is not None or row_spec.shape[2:] != (3,) or row_spec.dtype != np.uint8:
            return None
        resized = copy.copy(self)
        resized.row_specs, resized.row_spec_index = [row_spec], np.minimum(self.row_spec_index, 0)
        return resized

    def describe_storage(self, episode: int) -> str:
        return "MP4 video"

    def locate_frames(self, episode: int) -> tuple[Video, VideoIndex, np.ndarray] | None:
        """Return the video of `episode`, its index and the frame of each row, or `None` if rows differ from frames."""
        clip, row_spec = self._clips[episode], self.row_specs[self.row_spec_index[episode]]
        index, rows = self._load_index(clip), np.arange(clip.row_count)
        if self._lookup_table is not None or clip.is_flipped or row_spec.shape[:2] != index.frame_shape:
            return None
        times = self._read_times(RowRanges(*np.array([[episode], [0], [clip.row_count], [0]])))
        return clip.video, index, self._find_frames(episode, index, rows, times)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        rows, jobs = ranges.split_into_rows(), []
        times = self._read_times(ranges)
        for members in group_indices_by_label(rows.episode):
            episode = int(rows.episode[members[0]])
            index = self._load_index(self._clips[episode])
            frames = self._find_frames(episode, index, rows.start[members], None if times is None else times[members])
            order = np.argsort(frames, kind="stable")
            frames, offsets = frames[order], rows.output_offset[members[order]]
            keyframes = index.frame_keyframes[frames]
            # Decoding restarts where that skips frames, and at the first keyframe of each `_JOB_FRAMES`.
            is_new_keyframe = np.diff(keyframes) > 0
            is_after_gap = index.keyframe_packets[keyframes[1:]] > index.frame_packets[frames[:-1]] + 1
            is_new_job = np.diff(
                (index.keyframe_packets[keyframes] - index.frame_packets[frames[0]]).clip(0) // _JOB_FRAMES
            )
            cuts = np.flatnonzero(is_new_keyframe & (is_after_gap | (is_new_job > 0))) + 1
            jobs += [
                (episode, index, *job) for job in zip(np.split(frames, cuts), np.split(offsets, cuts), strict=True)
            ]
        run_parallel(lambda job: self._decode_rows(out, *job), jobs)

    def _decode_rows(
        self, out: np.ndarray, episode: int, index: VideoIndex, frames: np.ndarray, offsets: np.ndarray
    ) -> None:
        clip, height, width = self._clips[episode], out.shape[1], out.shape[2]

        def store_frame(number: int, frame: Any) -> None:
            if (shape := (frame.height, frame.width)) != self._frame_shapes[episode]:
                problem = f"Frame {number} has the size {shape}. Expected {self._frame_shapes[episode]}."
                raise DataError(f"{problem} Correct the metadata, or encode the video at one size.")
            if self._lookup_table is None:
                pixels = decoder.convert_frame(frame, "rgb24", height, width)[..., :: -1 if clip.is_flipped else 1]
            else:
                codes = decoder.convert_frame(frame, "gray12le", height, width)
                pixels = self._lookup_table.take(codes, mode="clip")[..., None]
            for offset in offsets[frames.searchsorted(number) : frames.searchsorted(number, "right")].tolist():
                out[offset] = pixels

        try:
            with acquire_decoder() as decoder:
                decoder.decode_frames(clip.video, index, frames, store_frame)
        except DataError as error:
            raise error.with_location(clip.file_name, clip.episode_name, self._key) from error.__cause__

    def _read_times(self, ranges: RowRanges) -> np.ndarray | None:
        return self._timestamps.read_packed(ranges).ravel().astype(float) if self._timestamps else None

    def _load_index(self, clip: Clip) -> VideoIndex:
        try:
            return clip.video.load_index()
        except DataError as error:
            raise error.with_location(clip.file_name, clip.episode_name, self._key) from error.__cause__

    def _find_frames(self, episode: int, index: VideoIndex, rows: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Return the frame number of each of `rows`, whose timestamps are `times` if the column has any."""
        clip, frame_times = self._clips[episode], index.frame_times

        def make_error(problem: str) -> DataError:
            return DataError(f"{problem} {DAMAGED_HINT}", clip.file_name, clip.episode_name, self._key)

        def match_times(expected: np.ndarray) -> np.ndarray:
            frames = frame_times.searchsorted(expected - self._tolerance).clip(max=len(frame_times) - 1)
            if not (is_near := np.abs(frame_times[frames] - expected) <= self._tolerance).all():
                span = f"Its {len(frame_times)} frames span {frame_times[0]:.4f} to {frame_times[-1]:.4f} s."
                raise make_error(f"The video has no frame at {expected[~is_near][0]:.4f} s. {span}")
            return frames

        if clip.start_time is None:
            first, frame_count = 0, len(frame_times)
        else:
            first = int(match_times(np.array([clip.start_time]))[0])
            frame_count = int(frame_times.searchsorted(clip.stop_time - self._tolerance)) - first
        if frame_count < clip.row_count or (clip.start_time is None and frame_count > clip.row_count):
            raise make_error(f"The video has {frame_count} frames for the episode's {clip.row_count} rows.")
        return first + rows if times is None else match_times(frame_times[first] + times)
