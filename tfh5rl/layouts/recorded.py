"""The native format, which is written by `Recorder`, `ReplayBuffer` and `save`."""

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.native.format import ACTION, OBSERVATION, REWARD, ROOT_GROUP
from tfh5rl.native.log_reader import list_log
from tfh5rl.native.reader import read_file_metadata, translate_index_errors
from tfh5rl.native.ring_reader import list_ring

name = "tfh5rl"


def recognise(root: Group) -> bool:
    return ROOT_GROUP in root


def read(root: Group, builder: Listing) -> None:
    with translate_index_errors(root):
        metadata = read_file_metadata(root)
        observations, actions, rewards = map(metadata.get_names_by_role, (OBSERVATION, ACTION, REWARD))
        builder.set_roles(observations, actions, *rewards[:1])
        builder.set_fields({key: key_metadata.field for key, key_metadata in metadata.keys.items()})
        builder.set_attrs(attrs=metadata.attrs)
        {"log": list_log, "ring": list_ring}[metadata.kind](root, metadata, builder)
