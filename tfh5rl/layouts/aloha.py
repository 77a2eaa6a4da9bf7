"""ALOHA and ACT: a file per episode, with raw or JPEG frames."""

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import datasets, key_roles
from tfh5rl.layouts.inference.episode_splitter import EpisodeSplitter
from tfh5rl.utils.names import filter_by_prefix

name = "aloha"


def recognise(root: Group) -> bool:
    return datasets.has_members(root, "action", "observations/qpos")


def read(root: Group, builder: Listing) -> None:
    """Add the file as one episode. Other recorders that use this layout may add rewards and flags."""
    builder.set_attrs(root)
    builder.mark_used("compress_len")
    arrays = datasets.exclude_keys(datasets.drop_placeholders(root.arrays()), "compress_len")
    jpeg_keys = [key for key in filter_by_prefix(["observations/images"], arrays) if len(arrays[key].shape) <= 2]
    if jpeg_keys and _is_encoded_by_opencv(root):
        arrays |= {key: arrays[key].flip() for key in jpeg_keys}  # OpenCV encoded the RGB frames as BGR.
    reward = "rewards" if "rewards" in arrays else "reward"
    roles = key_roles.make_roles(arrays, ["observations"], ["action", "base_action"], reward)
    with builder.episode(episode := datasets.get_file_stem(root)):
        EpisodeSplitter(builder, root, arrays, roles).add_as_one_episode(episode, detect_padding=False)


def _is_encoded_by_opencv(root: Group) -> bool:
    """Return whether the file is from ALOHA's compressing recorder, or from RoboTwin's export for RDT."""
    markers = "compress_len", "observations/left_arm_dim", "observations/right_arm_dim"
    return any(key in root for key in markers) or np.array_equal(root.read_attr("compress"), True)
