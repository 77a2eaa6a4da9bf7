"""V-D4RL and stable-worldmodel, where a row stores what led to its observation."""

import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, open_with_skip, write_tree

NAN = np.nan


def make_shard_tree(rows=slice(None)):
    steps = np.arange(8.0)
    tree = {"observation": make_vectors(*steps), "action": make_vectors(*(10 + steps)), "reward": 20 + steps}
    tree |= {"step_type": np.array([0.0, 1, 1, 2, 0, 1, 1, 2]), "discount": np.array([1.0, 1, 1, 1, 1, 1, 1, 0])}
    return {key: values[rows] for key, values in tree.items()}


@pytest.mark.parametrize("split_indices", [[], [1], [3], [4], [5], [7], [1, 2, 6]])
def test_vd4rl_episodes_are_independent_of_shard_boundaries(tmp_path, split_indices):
    for shard_index, rows in enumerate(np.split(np.arange(8), split_indices), 9):
        write_tree(tmp_path / f"{shard_index}.hdf5", make_shard_tree(rows), compression="gzip")
    data = tfh5rl.open(tmp_path)
    assert (data.layout, data.terminated.tolist()) == ("vd4rl", [False, True])
    assert get_first_values(data, "observation") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert get_first_values(data, "action") == [[11, 12, 13], [15, 16, 17]]
    assert get_first_values(data, "reward") == [[21, 22, 23], [25, 26, 27]]


def test_vd4rl_does_not_join_nonconsecutive_shards(tmp_path):
    write_tree(tmp_path / "0.hdf5", make_shard_tree(slice(0, 2)))
    write_tree(tmp_path / "2.hdf5", make_shard_tree(slice(5, 8)))
    data = tfh5rl.open(tmp_path)
    assert (get_first_values(data, "observation"), get_first_values(data, "action")) == (
        [[0, 1], [5, 6, 7]],
        [[11], [16, 17]],
    )


def make_worldmodel_tree(**overrides):
    tree = {"ep_len": [3, 2], "ep_offset": [0, 3], "pixels": make_vectors(0, 1, 2, 3, 4), "step_idx": [0, 1, 2, 0, 1]}
    tree |= {
        "action": make_vectors(10, 11, NAN, 13, 99),
        "reward": [NAN, 21, 22, NAN, 24],
        "terminated": [0, 0, 0, 0, 1],
    }
    return tree | overrides


def test_stable_worldmodel_drops_last_action_and_first_reward(open_tree):
    data = open_tree("stable_worldmodel", make_worldmodel_tree())
    assert data.spec.names == ["pixels", "action", "reward"]
    assert get_first_values(data, "pixels") == [[0, 1, 2], [3, 4]]
    assert (get_first_values(data, "action"), get_first_values(data, "reward")) == ([[10, 11], [13]], [[21, 22], [24]])
    assert data.terminated.tolist() == [False, True]


def test_stable_worldmodel_without_actions_keeps_all_rows(open_tree):
    data = open_tree(
        "stable_worldmodel", {"ep_len": [3, 2], "ep_offset": [0, 3], "camera": make_vectors(0, 1, 2, 3, 4)}
    )
    assert (data.lengths.tolist(), data.spec.names) == ([3, 2], ["camera"])


@pytest.mark.parametrize(
    "table", [{"ep_offset": [0, 2]}, {"ep_offset": [-1, 3]}, {"ep_len": [3]}, {"ep_len": [3, 10**13]}]
)
def test_invalid_episode_table_raises(path, table):
    assert assert_open_raises(write_tree(path, make_worldmodel_tree(**table))).key.startswith("ep_")


def test_out_of_range_episode_can_be_skipped(path):
    assert assert_open_raises(write_tree(path, make_worldmodel_tree(ep_len=[3, 4]))).episode == "1"
    assert open_with_skip(path).lengths.tolist() == [2]
