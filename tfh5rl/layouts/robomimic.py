"""robomimic, MimicGen, RoboCasa, Isaac Lab and raw robosuite: a group per demonstration under `data`."""

from collections.abc import Callable

import numpy as np

from tfh5rl.catalog.builder import ColumnSources, Listing, Rows
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import datasets
from tfh5rl.layouts.inference.datasets import Arrays

name = "robomimic"


def recognise(root: Group) -> bool:
    return datasets.has_numbered_group(root.get("data"), "demo_", _is_demo)


def read(root: Group, builder: Listing) -> None:
    read_demos(root, builder, _align_demo)


def read_demos(root: Group, builder: Listing, align: Callable[[Arrays, int], tuple[int, ColumnSources]]) -> None:
    """Add the demos and splits of `root` to `builder`. `align(arrays, row_count)` returns a step count and columns."""
    data = datasets.require_group(root, "data")
    builder.set_attrs(data)

    def add_episode(demo: str, group: Group, arrays: Arrays) -> None:
        observations = "obs" if datasets.has_values(arrays, "obs") else "states"
        is_early_robosuite = "actions" not in group and "joint_velocities" in arrays  # Release 0.1.
        actions = ["joint_velocities", "gripper_actuations"] if is_early_robosuite else ["actions"]
        row_count = datasets.count_steps(arrays, actions[0], [observations])
        declared_count = group.read_attr("num_samples")
        if declared_count is not None and not np.array_equal(np.ravel(declared_count), [row_count]):
            if "actions" not in group and np.array_equal(declared_count, 0):  # Isaac Lab was reset, and then stopped.
                return
            problem = f"The episode has {row_count} rows, but num_samples is {declared_count}."
            raise DataError(f"{problem} {SKIP_HINT}", key="actions")
        if row_count:
            builder.set_roles(observations, actions, "rewards")
            arrays.pop("src_demo_inds", None)  # MimicGen stores one entry per subtask.
            builder.add(demo, *align(arrays, row_count), "dones", group)

    datasets.read_numbered_groups(builder, data, "demo_", add_episode)
    for masks in root.get("mask"), data.get("mask"):
        for split, members in masks.arrays().items() if isinstance(masks, Group) else ():
            if datasets.is_text(members) or members.shape == (0,):
                builder.mark_used(members.path)
                builder.add_split(split, (demo.decode(errors="replace") for demo in np.ravel(members[()]).tolist()))


def _is_demo(group: Group) -> bool:
    """Return whether `group` has robomimic's key names. The homemade layout reads this structure with other names."""
    return ("obs" in group or "states" in group) and not group.names & {"action", "observations", "done", "reward"}


def _align_demo(arrays: Arrays, step_count: int) -> tuple[int, ColumnSources]:
    """Append the final observations. Isaac Lab stores `states` after the action, so prepend its `initial_state`."""
    next_keys = datasets.pair_next_keys(arrays, "obs", "next_obs")
    columns = datasets.append_final_observations(datasets.exclude_keys(arrays, "initial_state"), next_keys, step_count)
    for key, initial_key in datasets.pair_next_keys(arrays, "states", "initial_state").items():
        is_scene_state = key.count("/") > 1  # Isaac Lab nests them by asset.
        if is_scene_state and (len(arrays[initial_key]), len(arrays[key])) == (1, step_count):
            columns[key] = [Rows(arrays[initial_key], 0, 1), Rows(arrays[key], 0, step_count)]
    return step_count, columns
