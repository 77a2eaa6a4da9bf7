"""LaND, RECON and BADGR: a file per rollout, whose last row is the final observation."""

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.cameras import add_embedded_video
from tfh5rl.layouts.inference import key_roles
from tfh5rl.layouts.inference.datasets import (
    align_rows,
    drop_placeholders,
    exclude_keys,
    get_file_stem,
    select_same_length,
)
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key

name = "land"

_COMMANDS = {"turn", "linear_velocity", "angular_velocity"}


def recognise(root: Group) -> bool:
    if not all(isinstance(root.get(key), Group) for key in ("commands", "images")):
        return False
    if key_roles.has_observation_key(root.names) or key_roles.has_transition_key(root.names):
        return False
    return "collision" in root or bool(root["commands"].names & _COMMANDS)


def read(root: Group, builder: Listing) -> None:
    arrays = drop_placeholders(root.arrays())
    reference_key = next(iter(filter_by_prefix(["commands"], arrays)), "commands")
    observation_keys = (key for key in arrays if arrays[key].shape and not key.startswith("commands/"))
    builder.set_roles(sorted(observation_keys, key=natural_sort_key), "commands")
    builder.set_attrs(root)
    with builder.episode(episode := get_file_stem(root)):
        videos = {key: arrays[key] for key in filter_by_prefix(["images"], arrays) if _is_video(arrays[key])}
        arrays = select_same_length(builder, exclude_keys(arrays, *videos), reference_key)
        row_count = len(arrays[reference_key])
        builder.add(episode, row_count - 1, align_rows(arrays, 0, row_count, drop_last=["commands"]), False, root)
        for key, array in videos.items():
            add_embedded_video(builder, key, array, row_count)


def _is_video(array: Array) -> bool:
    return array.dtype == "u1" and len(array.shape) == 1
