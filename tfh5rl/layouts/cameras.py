"""Adds cameras that are stored as MP4, inside a dataset or beside the file, to the most recently added episode."""

import functools
import os
from collections.abc import Collection

from tfh5rl.catalog.builder import Listing
from tfh5rl.catalog.table import MISSING_VIDEO, UnservedDataset
from tfh5rl.columns.video import Clip
from tfh5rl.columns.video_index import DAMAGED_HINT, Video
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.io.files import File
from tfh5rl.io.paths import join_sibling_path
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key

_SUFFIX = ".mp4"


def is_requested(builder: Listing, key: str) -> bool:
    """Return whether the user's spec names `key` or a group that contains it. Without a spec, every key is."""
    return builder.spec is None or bool(filter_by_prefix(builder.spec.list_sources(*builder.spec), [key]))


def add_unserved_camera(builder: Listing, key: str, reason: str) -> None:
    """List the camera `key` of the current file in `unserved`, with `reason`."""
    builder.unserved.append(UnservedDataset(builder.files[-1].name, key, reason, 1))


def add_embedded_video(builder: Listing, key: str, array: Array, row_count: int, is_flipped: bool = False) -> None:
    """Add the camera `key`, whose MP4 file of `row_count` frames is stored as the bytes of `array`."""
    format = array.format
    if format.is_direct and not format.chunks and array.address >= 0:
        video = Video(array.file, array.address, len(array) * format.stored.nbytes)
    else:
        video = Video(functools.partial(_read_bytes, array))
    builder.mark_used(array.path)
    _add_clip(builder, key, Clip(video, row_count, array.file.name, builder.entries[-1].name, is_flipped=is_flipped))


def add_sibling_videos(
    builder: Listing, group: str, directory: str, row_count: int, expected: Collection[str], optional: Collection[str]
) -> list[str]:
    """Add each `<directory>/<camera>.mp4` as the key `<group>/<camera>`, and return the keys.

    Args:
        builder: The listing, whose current file `directory` is relative to.
        group: The prefix of the keys.
        directory: The relative path of the videos.
        row_count: The frame count of each video.
        expected: The cameras to list in `unserved` if their video is missing.
        optional: Other cameras to look for if `directory` cannot be listed.
    """
    file, episode, keys = builder.files[-1], builder.entries[-1].name, []
    entries = os.fsdecode(file.sibling(f"{directory}/") or b"").splitlines()
    listed = {name.removesuffix(_SUFFIX) for name in entries if name.endswith(_SUFFIX) and not name.startswith(".")}
    sources = builder.spec.list_sources(*builder.spec) if builder.spec else []
    named = {source.rpartition("/")[2] for source in sources if source.rpartition("/")[0] == group}
    for camera in sorted({*listed, *named, *expected, *(() if entries else optional)}, key=natural_sort_key):
        key, path = f"{group}/{camera}", f"{directory}/{camera}{_SUFFIX}"
        file_name = join_sibling_path(file.path or file.name, path)
        if camera in listed or (not entries and is_requested(builder, key) and file.open_sibling(path)):
            _add_clip(
                builder, key, Clip(Video(functools.partial(_open_video, file, path)), row_count, file_name, episode)
            )
            keys.append(key)
        elif camera in named:
            builder.dropped.add(builder.episode_count - 1)
            builder.report(DataError(f"The camera's video is missing. {DAMAGED_HINT}", file_name, episode, key))
        elif camera in expected:
            builder.clips.setdefault(key, {})[builder.episode_count - 1] = None
            add_unserved_camera(builder, key, MISSING_VIDEO)
    if not (listed or keys or expected):
        add_unserved_camera(builder, group, MISSING_VIDEO)
    return keys


def _add_clip(builder: Listing, key: str, clip: Clip) -> None:
    if is_requested(builder, key):
        builder.clips.setdefault(key, {})[builder.episode_count - 1] = clip
    else:
        add_unserved_camera(builder, key, "it is a video that the spec does not name")


def _read_bytes(array: Array) -> bytes:
    return bytes(array[()].tobytes())


def _open_video(file: File, path: str) -> File:
    if (video_file := file.open_sibling(path)) is None:
        raise DataError(f"The camera's video is missing. {DAMAGED_HINT}")
    return video_file
