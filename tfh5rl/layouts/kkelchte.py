"""kkelchte's imitation files: flat arrays under `dataset`, with channel-first images and an enum in `done`."""

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import boundaries, datasets, flat, shuffling
from tfh5rl.layouts.inference.episode_splitter import is_episode_file
from tfh5rl.layouts.inference.success import KKELCHTE_FAILURE, KKELCHTE_SUCCESS
from tfh5rl.spec import Field

name = "kkelchte"

_TERMINAL_VALUES = (KKELCHTE_SUCCESS, KKELCHTE_FAILURE)


def recognise(root: Group) -> bool:
    dataset = root.get("dataset")
    keys = {"observations", "actions", "rewards", "done"}
    return isinstance(dataset, Group) and "observations" in dataset and dataset.names <= keys


def read(root: Group, builder: Listing) -> None:
    builder.set_roles("observations", "actions", "rewards")
    builder.set_attrs(root)
    stored = datasets.drop_placeholders(datasets.require_group(root, "dataset").arrays())
    reference_key = "actions" if "actions" in stored else "observations"
    arrays = datasets.select_same_length(builder, stored, reference_key)
    row_count = len(stored[reference_key])
    ends = terminals = boundaries.merge_rows()
    if "done" in stored:
        datasets.require_rows(stored, "done", row_count, reference_key)
        ends = boundaries.find_flagged_rows(stored, "done")
        terminals = boundaries.find_flagged_rows(stored, "done", lambda done: np.isin(done, _TERMINAL_VALUES))
    if (observations := arrays.get("observations")) is not None:
        if len(observations.shape) == 4 and not observations.shape[3] <= 4 < observations.shape[1]:
            builder.set_fields({"observations": Field(channel_axis=0)})
        other_arrays = [arrays[key] for key in arrays.keys() & {"actions", "rewards"}]
        if shuffling.detect_shuffled_rows(observations, other_arrays, ends):
            builder.mark_shuffled("its observations form trajectories, but adjacent rows are uncorrelated")
    flat.add_episodes(builder, root, arrays, range(row_count), ends[:0] if is_episode_file(root) else ends, terminals)
