"""A DQN ring buffer: flat transitions, with no flag between the newest row and the oldest."""

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference.datasets import drop_placeholders, has_members
from tfh5rl.layouts.inference.episode_splitter import EpisodeSplitter
from tfh5rl.layouts.inference.key_roles import make_roles

name = "dqn"


def recognise(root: Group) -> bool:
    return has_members(root, "states", "next_states", "actions", "rewards") and isinstance(root.get("states"), Array)


def read(root: Group, builder: Listing) -> None:
    builder.set_attrs(root)
    arrays = drop_placeholders(root.arrays())
    splitter = EpisodeSplitter(builder, root, arrays, make_roles(arrays, ["states"], ["actions"], "rewards"))
    splitter.add_flat(is_ring=arrays[splitter.reference_key].maxshape[:1] == (splitter.row_count,))
