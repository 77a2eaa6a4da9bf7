"""RoboNet: a file per trajectory, with each camera as one MP4 dataset or as a JPEG dataset per frame."""

import itertools
import re

from tfh5rl.catalog.builder import Listing
from tfh5rl.catalog.table import MISSING_VIDEO
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.frame_columns import DatasetPerFrameColumn
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts import cameras
from tfh5rl.layouts.inference import datasets

name = "robonet"

_CAMERA_NAME = re.compile("cam[0-9]+_video")


def recognise(root: Group) -> bool:
    return datasets.has_members(root, "env", "policy", "env/state", "policy/actions")


def read(root: Group, builder: Listing) -> None:
    camera_keys = [f"env/{name}" for name in datasets.require_group(root, "env") if _CAMERA_NAME.fullmatch(name)]
    arrays = datasets.drop_placeholders(root.arrays())
    step_count, row_count = (len(datasets.require_dataset(arrays, key)) for key in ("policy/actions", "env/state"))
    metadata = root.get("metadata")
    builder.set_roles([*camera_keys, "env/state"], "policy/actions")
    builder.set_attrs(root if metadata is None else metadata)
    episode, columns = datasets.get_file_stem(root), datasets.exclude_keys(arrays, *camera_keys, "metadata", "misc")
    builder.add(episode, step_count, columns, False, root, metadata.attrs if metadata is not None else None)
    for key in camera_keys:
        frame_keys = (f"{key}/frame{index}" for index in itertools.count())
        frames = [arrays[frame_key] for frame_key in itertools.takewhile(arrays.__contains__, frame_keys)]
        if video := arrays.get(f"{key}/frames"):
            cameras.add_embedded_video(builder, key, video, row_count, _has_image_format(video, "BGR"))
        elif frames and cameras.is_requested(builder, key):
            builder.mark_used(key)
            # `image_format` describes what OpenCV decodes, whose channel order is the reverse of other decoders'.
            builder.add_column(key, DatasetPerFrameColumn(key, episode, frames, _has_image_format(frames[0], "RGB")))
        elif not frames:
            cameras.add_unserved_camera(builder, key, MISSING_VIDEO)


def _has_image_format(array: Array, image_format: str) -> bool:
    value = array.attrs.get("image_format")
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)) == image_format
