"""RoboMIND: a file per episode, with encoded frames or raw pixels in variable-length rows."""

import math
import re

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.columns import image_codec
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.frame_columns import RawFrameColumn
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts import cameras
from tfh5rl.layouts.inference import datasets
from tfh5rl.layouts.inference.datasets import Arrays
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key

name = "robomind"

_RGB, _DEPTH = "observations/rgb_images", "observations/depth_images"
_RAW_FRAME_SIZES = (720, 1280), (480, 640)
_TIEN_KUNG_JOINT_COUNTS = 14, 26
_TIEN_KUNG_DIRECTORY = re.compile("h5_(tienkung|tiangong)")


def recognise(root: Group) -> bool:
    if "franka" in root:
        return "franka/joint_position" in root and _RGB in root
    return all(key in root and isinstance(root.get(key), Group) for key in ("master", "puppet"))


def read(root: Group, builder: Listing) -> None:
    arrays = datasets.drop_placeholders(root.arrays())
    keys = sorted(arrays, key=natural_sort_key)
    states = filter_by_prefix(["puppet", "franka"], keys)
    actions = [key for key in keys if key.startswith("master/joint_position")] or filter_by_prefix(["master"], keys)
    step_count = len(datasets.require_dataset(arrays, next(iter(actions + states), "master/joint_position")))
    camera_keys = filter_by_prefix([_RGB, _DEPTH], keys)
    if "franka" in root:  # The simulator records its cameras at a lower rate than its states.
        camera_keys = [key for key in camera_keys if len(arrays[key]) == step_count]
    raw_rows = {key: row for key in camera_keys if (row := _read_raw_row(arrays[key])) is not None}
    if _swaps_channels(root, arrays):
        encoded_keys = [key for key in filter_by_prefix([_RGB], keys) if len(arrays[key].shape) <= 2]
        arrays |= {key: arrays[key].flip() for key in encoded_keys if key not in raw_rows}
    builder.set_roles([*camera_keys, *states], actions)
    builder.set_attrs(root)
    *_, episode, directory = ["", "", *datasets.get_directory_names(root)]
    stem = datasets.get_file_stem(root)
    episode = episode if (directory, stem) == ("data", "trajectory") else stem
    builder.add(episode, step_count, datasets.exclude_keys(arrays, *raw_rows), False, root)
    for key, row in raw_rows.items():
        builder.mark_used(key)
        if row_spec := _infer_raw_row_spec(builder, key, row):
            builder.add_column(key, RawFrameColumn(key, episode, arrays[key], row_spec))
        elif not row.size:
            cameras.add_unserved_camera(builder, key, "its rows are empty")
        elif builder.spec and cameras.is_requested(builder, key):
            problem = f"The rows have {row.size:,} raw {row.dtype} values. Pass a Field whose shape has that many."
            raise DataError(problem, episode=episode, key=key)
        else:
            cameras.add_unserved_camera(builder, key, "its rows are raw pixels, whose shape a Field must give")


def _read_raw_row(array: Array) -> np.ndarray | None:
    """Return the first row of `array` if its rows are variable-length numbers that are neither JPEG nor PNG."""
    if array.format.variable_length_kind not in ("bytes", "other") or len(array.shape) != 1 or not len(array):
        return None
    if not isinstance(row := array[0], np.ndarray) or row.dtype.kind not in "iuf":
        return None
    # The first frame may be damaged, and raw pixels may begin with a signature by chance.
    is_encoded = image_codec.read_image_spec(row.tobytes()) or image_codec.is_encoded(array[-1].tobytes())
    return None if is_encoded else row


def _swaps_channels(root: Group, arrays: Arrays) -> bool:
    """Return whether the robot is an AgileX or a Tien Kung, whose recorders pass RGB frames to OpenCV's encoder."""
    joints = arrays.get("master/joint_position")
    if "master/joint_position_left" in arrays or (joints and math.prod(joints.shape[1:]) in _TIEN_KUNG_JOINT_COUNTS):
        return True
    return any(map(_TIEN_KUNG_DIRECTORY.match, datasets.get_directory_names(root)))


def _infer_raw_row_spec(builder: Listing, key: str, row: np.ndarray) -> RowSpec | None:
    """Return the row spec of the raw pixels `row`, from the `Field` of `key` or else from the usual frame sizes."""
    spec, channels = builder.spec, (3,) if key.startswith(_RGB) else ()
    fields = [spec[name] for name in spec if filter_by_prefix([spec.source(name)], [key])] if spec else []
    shapes = [field.shape for field in fields if field.shape]
    if channels:  # The pixels are stored channel-last, whatever the `Field` converts them to.
        shapes = [(*shape[1:], 3) if shape[0] == 3 != shape[-1] else shape for shape in shapes]
    shapes += [(*size, *channels) for size in _RAW_FRAME_SIZES]
    return next((RowSpec(shape, row.dtype) for shape in shapes if math.prod(shape) == row.size), None)
