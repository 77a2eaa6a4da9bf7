import numpy as np
import pytest

import tfh5rl
from tests.trees import get_first_values, make_vectors, write_tree


def make_flat_tree(row_count=6, **extras):
    return {"observations": make_vectors(*range(1, row_count + 1)), "actions": np.arange(row_count) + 10.0, **extras}


def test_episode_length_cuts_flat_arrays_and_keeps_the_remainder(open_tree):
    data = open_tree("homemade", make_flat_tree(7), episode_length=3)
    assert get_first_values(data, "observations") == [[1, 2, 3], [4, 5, 6], [7]]
    assert not data.terminated.any()


def test_episode_length_restarts_after_each_flag(open_tree):
    tree = make_flat_tree(8, rewards=np.ones(8), terminals=np.arange(8) == 1)
    data = open_tree("d4rl", tree, episode_length=3)
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3, 3], [True, False, False])


@pytest.mark.parametrize("actions", [[1, 2, np.nan, 3, 4, np.nan], [np.nan, 1, 2, np.nan, 3, 4]])
def test_episode_length_excludes_padding_rows(open_tree, actions):
    data = open_tree("homemade", make_flat_tree(actions=np.array(actions)), episode_length=2)
    assert get_first_values(data, "actions") == [[1, 2], [3, 4]]
    assert get_first_values(data, "observations") == [[1, 2, 3], [4, 5, 6]]


def test_episode_length_cuts_each_split(open_tree):
    data = open_tree("homemade", {"train": make_flat_tree(6), "valid": make_flat_tree(4)}, episode_length=2)
    assert [data.subset(name).lengths.tolist() for name in ("train", "valid")] == [[2, 2, 2], [2, 2]]


def test_index_cache_distinguishes_episode_lengths(path, monkeypatch):
    monkeypatch.setattr("tfh5rl.io.files.LocalFile.get_version", lambda file: "1")
    write_tree(path, make_flat_tree())
    assert [len(tfh5rl.open(path, episode_length=length)) for length in (None, 2, 3, None, 2)] == [1, 3, 2, 1, 3]


def test_returns_table_without_flags_requires_episode_length(path):
    write_tree(path, make_flat_tree(returns=np.ones(3)))
    with pytest.raises(tfh5rl.DataError, match=r"6 rows.*'returns'.*3 episodes.*episode_length=2"):
        tfh5rl.open(path)
    assert [len(tfh5rl.open(path, episode_length=length)) for length in (2, 6)] == [3, 1]


@pytest.mark.parametrize("extras", [{"returns": np.ones(6)}, {"returns": np.ones(1)}, {"goal": np.ones(3)}])
def test_other_datasets_do_not_require_episode_length(open_tree, extras):
    assert open_tree("homemade", make_flat_tree(**extras)).lengths.tolist() == [6]


def test_episode_length_raises_for_a_group_per_episode(path):
    write_tree(path, {"episode_0": make_flat_tree(), "episode_1": make_flat_tree()})
    with pytest.raises(tfh5rl.DataError, match=r"episode_0.*episode_length=3.*6 steps.*max_length"):
        tfh5rl.open(path, episode_length=3)


@pytest.mark.parametrize("length", [0, -1, 2.5, "3"])
def test_invalid_episode_length_raises(path, length):
    with pytest.raises((TypeError, ValueError), match="episode_length"):
        tfh5rl.open(write_tree(path, make_flat_tree()), episode_length=length)
