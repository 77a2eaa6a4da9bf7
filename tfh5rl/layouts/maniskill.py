"""ManiSkill: a group per trajectory, with the final observation, and a JSON file of the same name."""

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import datasets

name = "maniskill"

_SPECIFIC_KEYS = {"env_states", "env_init_state"}
_GENERIC_KEYS = {"obs", "actions", "rewards", "terminated", "truncated", "success", "fail"}


def recognise(root: Group) -> bool:
    return datasets.has_numbered_group(root, "traj_", _is_trajectory)


def read(root: Group, builder: Listing) -> None:
    sidecar = datasets.parse_json_object(root.file.sibling(datasets.get_file_stem(root) + ".json"))
    entries = sidecar.pop("episodes", None)
    entries = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    attrs = {f"traj_{entry.get('episode_id')}": entry for entry in entries}
    builder.set_attrs(root, sidecar)

    def add_episode(trajectory: str, group: Group, arrays: datasets.Arrays) -> None:
        observation_key = "obs" if datasets.has_values(arrays, "obs") else "env_states"
        if step_count := datasets.count_steps(arrays, "actions", [observation_key]):
            builder.set_roles(observation_key, "actions", "rewards")
        arrays.pop("env_init_state", None)
        row_size, remainder = divmod(len(arrays.get("obs", ())), step_count + 1)
        if row_size > 1 and not remainder and len(arrays["obs"].shape) == 1 and arrays["obs"].dtype.kind == "f":
            arrays["obs"] = arrays["obs"].reshape(row_size)  # ManiSkill 2 concatenates the vectors.
        builder.add(trajectory, step_count, arrays, "terminated", group, attrs.get(trajectory))

    datasets.read_numbered_groups(builder, root, "traj_", add_episode)


def _is_trajectory(group: Group) -> bool:
    return "actions" in group and bool(group.names & _SPECIFIC_KEYS or group.names <= _GENERIC_KEYS)
