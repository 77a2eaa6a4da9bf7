"""DROID's raw recordings: a file per episode, with nested observations and actions."""

import re

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.cameras import add_sibling_videos
from tfh5rl.layouts.inference.datasets import count_steps, drop_placeholders, exclude_keys, get_file_stem
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key

name = "droid"

# Keys without a role: bookkeeping, keys named after each rig's cameras, and a duplicate of the robot state.
_EXTRAS = (
    "observation/timestamp",
    "observation/controller_info",
    "observation/camera_type",
    "observation/camera_intrinsics",
    "observation/camera_extrinsics",
    "observation/videos",
    "action/robot_state",
)
_CAMERA_KEY = re.compile(r"observation/(?:camera_(?:type|intrinsics|extrinsics)|timestamp/cameras)/([0-9A-Za-z]+)")
_STEREO_SUFFIX = "-stereo"


def recognise(root: Group) -> bool:
    has_droid_key = "action" in root and ("observation/robot_state" in root or "observation/timestamp" in root)
    return has_droid_key and len(root) == 2 and isinstance(root.get("action"), Group)


def read(root: Group, builder: Listing) -> None:
    arrays = drop_placeholders(root.arrays())
    role_arrays = exclude_keys(arrays, *_EXTRAS)
    keys = sorted(role_arrays, key=natural_sort_key)
    builder.set_roles(filter_by_prefix(["observation"], keys), filter_by_prefix(["action"], keys))
    builder.set_attrs(root)
    step_count = count_steps(role_arrays, "action", ["observation"])
    builder.add(get_file_stem(root), step_count, arrays, False, root)
    serials = {match[1] for match in map(_CAMERA_KEY.match, arrays) if match}
    stereo_names = [serial + _STEREO_SUFFIX for serial in serials]
    cameras = add_sibling_videos(builder, "observation/image", "recordings/MP4", step_count, serials, stereo_names)
    builder.set_roles(key for key in cameras if not key.endswith(_STEREO_SUFFIX))
