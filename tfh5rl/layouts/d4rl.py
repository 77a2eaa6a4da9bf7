"""D4RL and DSRL: flat arrays with a flag on the last row of each episode."""

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import datasets, flat, key_roles
from tfh5rl.layouts.inference.episode_splitter import EpisodeSplitter, is_episode_file

name = "d4rl"


def recognise(root: Group) -> bool:
    return datasets.has_members(root, "observations", "actions", "rewards", "terminals")


def read(root: Group, builder: Listing) -> None:
    builder.set_attrs(root)
    arrays = datasets.exclude_keys(datasets.drop_placeholders(root.arrays()), "metadata")
    datasets.require_dataset(arrays, "terminals")
    roles = key_roles.make_roles(arrays, ["observations"], ["actions"], "rewards")
    splitter = EpisodeSplitter(builder, root, arrays, roles)
    if is_episode_file(root) or not splitter.has_goal_terminals():
        splitter.add_flat()
        return
    ends, goals = splitter.find_ends("timeouts"), splitter.find_ends("terminals")
    arrays = datasets.select_same_length(builder, arrays, splitter.reference_key, roles.next_keys)
    flat.add_episodes(builder, root, arrays, range(splitter.row_count), ends, (), roles.next_keys)
    starts, stops = flat.compute_episode_bounds(ends, splitter.row_count)
    episodes = np.searchsorted(stops, goals, "right")
    builder.add_goals(episodes, goals - starts[episodes])
