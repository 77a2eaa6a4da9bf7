"""RoboHive: a group per trial, whose last row is the final observation. A row stores the reward that led to it."""

import contextlib

from tfh5rl.catalog.builder import Listing
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import boundaries, datasets
from tfh5rl.layouts.inference.key_roles import has_next_key

name = "robohive"

_KEYS = {"observations", "actions", "rewards", "done"}


def recognise(root: Group) -> bool:
    return datasets.has_numbered_group(root, "Trial", _is_trial)


def read(root: Group, builder: Listing) -> None:
    builder.set_attrs(root)

    def add_episode(trial: str, group: Group, arrays: datasets.Arrays) -> None:
        if arrays:
            builder.set_roles("observations" if "observations" in group else "env_infos/obs_dict", "actions", "rewards")
            arrays = datasets.select_same_length(builder, arrays, "actions")
            columns = datasets.align_rows(arrays, 0, len(arrays["actions"]), ["actions"], ["rewards", "done"])
            builder.add(trial, len(arrays["actions"]) - 1, columns, "done", group)

    datasets.read_numbered_groups(builder, root, "Trial", add_episode)


def _is_trial(group: Group) -> bool:
    """Require a padding value in `group` that shows the alignment, since rllab and its forks have the same keys."""

    def ends_with_nan(key: str) -> bool:
        return isinstance(array := group.get(key), Array) and boundaries.is_nan_row(array, len(array) - 1)

    if not ("env_infos" in group or group.names >= _KEYS) or has_next_key(group.names) or ends_with_nan("rewards"):
        return False
    if ends_with_nan("actions"):
        return True
    with contextlib.suppress(DataError):  # The reward of the reset is 0.
        if group.names == _KEYS and isinstance(rewards := group["rewards"], Array) and rewards.dtype.kind in "iuf":
            return bool(len(rewards)) and not rewards[0].any()
    return False
