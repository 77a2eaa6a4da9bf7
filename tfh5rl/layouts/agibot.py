"""AgiBot World: a file of states and actions per episode, with its videos in a parallel directory tree."""

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.cameras import add_sibling_videos
from tfh5rl.layouts.inference import datasets
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key

name = "agibot"

_PARTS = {"effector", "end", "head", "joint", "robot", "waist"}
_FISHEYE_POSITIONS = "head_center", "head_left", "head_right", "back_left", "back_right", "hand_left", "hand_right"
_OPTIONAL_CAMERAS = "hand_left_color", "hand_right_color", *(f"{name}_fisheye_color" for name in _FISHEYE_POSITIONS)


def recognise(root: Group) -> bool:
    if root.names != {"timestamp", "state", "action"}:
        return False
    groups = root.get("state"), root.get("action")
    return all(isinstance(group, Group) and any(isinstance(group.get(p), Group) for p in _PARTS) for group in groups)


def read(root: Group, builder: Listing) -> None:
    arrays = datasets.drop_placeholders(root.arrays())
    step_count = len(datasets.require_dataset(arrays, "timestamp"))
    index_keys = [key for key in filter_by_prefix(["action"], arrays) if key.endswith("/index")]
    # Some signals have rows only for the steps in an index. They fit no episode, and are listed as unserved.
    sparse_lengths = {len(arrays[key]) for key in index_keys} - {step_count}
    sparse_keys = [key for key in filter_by_prefix(["action"], arrays) if len(arrays[key]) in sparse_lengths]
    arrays = datasets.exclude_keys(arrays, *index_keys)
    role_keys = sorted(arrays.keys() - sparse_keys, key=natural_sort_key)
    builder.set_roles(filter_by_prefix(["state"], role_keys), filter_by_prefix(["action"], role_keys))
    builder.set_attrs(root)
    *_, tree, task, episode = ["", "", "", *datasets.get_directory_names(root)]
    is_in_tree = tree == "proprio_stats"
    builder.add(episode if is_in_tree else datasets.get_file_stem(root), step_count, arrays, False, root)
    directory = f"../../../observations/{task}/{episode}/videos" if is_in_tree else "videos"
    builder.set_roles(add_sibling_videos(builder, "videos", directory, step_count, ["head_color"], _OPTIONAL_CAMERAS))
