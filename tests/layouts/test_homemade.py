import re

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, open_with_skip, write_tree
from tfh5rl.layouts import Homemade

NAN = np.nan
OBSERVATIONS, ACTIONS, ENDS = make_vectors(1, 2, 3, 4, 5), make_vectors(11, 12, 13, 14, 15), [0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    "names",
    [
        "obs act rew done",
        "state Actions Reward dones",
        "OBSERVATIONS acts REWARDS Terminated",
        "images action rews is_done",
    ],
)
@pytest.mark.parametrize("prefix", ["", "data/", "dataset/replay/"])
def test_reads_flat_arrays_with_conventional_names(open_tree, names, prefix):
    columns = zip(names.split(), [OBSERVATIONS, ACTIONS, np.ones(5), ENDS], strict=True)
    data = open_tree("homemade", {prefix + key: rows for key, rows in columns})
    assert data.spec.names == names.split()[:3]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3], [True, False])


@pytest.mark.parametrize(
    ("boundary_arrays", "terminated"),
    [
        ({"done": [0, 1, 0, 0, 1], "truncated": ENDS}, [False, True]),
        ({"terminated": [0, 0, 0, 0, 1], "truncated": [0, 1, 0, 0, 1]}, [False, True]),
        ({"not_done": [1, 0, 1, 1, 1]}, [True, False]),
        ({"episode_starts": [1, 0, 1, 0, 0]}, [False, False]),
        ({"episode_starts": [0, 2]}, [False, False]),
        ({"episode_ends": [2, 5]}, [False, False]),
        ({"episode_ends": [1, 4]}, [False, False]),
        ({"meta": {"episode_ends": [2, 5]}}, [False, False]),
        ({"episode_lengths": [2, 3]}, [False, False]),
        ({"episode_id": [7, 7, 3, 3, 3]}, [False, False]),
        ({"timestep": [0, 1, 0, 1, 2]}, [False, False]),
    ],
)
def test_splits_at_each_boundary_kind(open_tree, boundary_arrays, terminated):
    data = open_tree("homemade", {"obs": OBSERVATIONS, "act": ACTIONS} | boundary_arrays)
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3], terminated)


@pytest.mark.parametrize(
    ("key", "next_key"), [("obs", "next_obs"), ("State", "nextState"), ("observations", "obs_next")]
)
def test_next_keys_supply_final_observation_and_resets(open_tree, key, next_key):
    data = open_tree(
        "homemade", {key: {"pos": OBSERVATIONS}, next_key: {"pos": make_vectors(2, 9, 4, 5, 6)}, "act": ACTIONS}
    )
    assert get_first_values(data, f"{key}/pos") == [[1, 2, 9], [3, 4, 5, 6]]
    assert data.spec.extra_names == ["origin/episode", "origin/step"]


def make_episode_tree(start, **overrides):
    return {
        "obs": make_vectors(start, start + 1, start + 2),
        "action": make_vectors(10, 11),
        "done": [1, 1],
    } | overrides


@pytest.mark.parametrize(
    "pattern", ["{}", "episode_{}", "traj_{}", "Trial{}", "data/demo_{}", "runs/run-{}", "task_{}/a", "{}/steps"]
)
def test_episode_groups_override_flags(open_tree, pattern):
    data = open_tree(
        "homemade",
        {pattern.format(index): make_episode_tree(100 * index) for index in (10, 2)}
        | {"stats": make_episode_tree(0), "x": {}},
    )
    assert get_first_values(data, "obs") == [[200, 201, 202], [1000, 1001, 1002]]
    assert [episode.name for episode in data] == [
        re.sub("^(data|runs)/", "", pattern).format(index) for index in (2, 10)
    ]
    assert data.terminated.all()


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [({"done": True}, True), ({"done": [0, 0, 1]}, True), ({"done": [1, 0]}, False), ({"truncated": [0, 1]}, False)],
)
def test_infers_termination_of_episode_group(open_tree, flags, terminated):
    assert open_tree("homemade", {"0": make_episode_tree(0) | flags})[0].terminated == terminated


def test_reads_groups_with_next_keys_and_no_rewards(open_tree):
    data = open_tree("homemade", {"0": {"obs": make_vectors(1, 2), "action": [0, 1], "next_obs": make_vectors(2, 3)}})
    assert get_first_values(data, "obs") == [[1, 2, 3]]


def test_reads_group_per_key_with_dataset_per_episode(open_tree):
    data = open_tree(
        "homemade",
        {"obs": {"ep_10": OBSERVATIONS[:2], "ep_9": OBSERVATIONS}, "act": {"ep_10": ACTIONS[:1], "ep_9": ACTIONS[:4]}},
    )
    assert [(episode.name, len(episode)) for episode in data] == [("ep_9", 4), ("ep_10", 1)]


def test_split_groups_are_flat_and_define_splits(open_tree):
    flat = {"obs": OBSERVATIONS, "act": ACTIONS, "done": ENDS}
    data = open_tree("homemade", {"train": flat, "val": {"0": make_episode_tree(0)}})
    assert [data.subset(name).lengths.tolist() for name in data.splits] == [[2, 3], [2]]


@pytest.mark.parametrize(
    ("names", "done", "lengths"),
    [
        (["CartPole-v1"], ENDS, [2, 3]),
        (["hopper-v2", "walker-v2"], ENDS, [2, 3] * 2),
        (["monday", "tuesday"], [0, 0, 1, 1, 1], [5] * 2),
        (["demo_1", "demo_2"], ENDS, [5] * 2),
    ],
)
def test_group_without_episode_name_may_be_split(open_tree, names, done, lengths):
    assert (
        open_tree(
            "homemade", {name: {"obs": OBSERVATIONS, "act": ACTIONS, "done": done} for name in names}
        ).lengths.tolist()
        == lengths
    )


def test_sibling_group_is_not_episode(open_tree):
    assert open_tree(
        "homemade", {"obs": OBSERVATIONS, "info": {"image": OBSERVATIONS}, "done": True}
    ).terminated.tolist() == [True]


def test_reads_file_per_episode(tmp_path):
    write_tree(tmp_path / "Episode_10.h5", make_episode_tree(10))
    write_tree(tmp_path / "Episode_9.h5", {"data": make_episode_tree(20)})
    write_tree(tmp_path / "run.h5", make_episode_tree(30, done=[0, 1]))
    assert get_first_values(tfh5rl.open(tmp_path), "obs") == [[20, 21, 22], [10, 11, 12], [30, 31, 32]]


def test_keeps_all_rows_without_actions(open_tree):
    data = open_tree("homemade", {"state": OBSERVATIONS, "image": np.ones((5, 4, 4, 3), np.uint8), "done": ENDS})
    assert (data.spec.names, data.lengths.tolist()) == (["state", "image"], [2, 3])


@pytest.mark.parametrize(
    ("actions", "rewards"),
    [([10, 11, NAN], [20, 21, NAN]), ([10, 11, NAN], [NAN, 20, 21]), ([NAN, 10, 11], [0.0, 20, 21])],
)
@pytest.mark.parametrize("is_flat", [False, True])
def test_nan_action_row_is_not_step(open_tree, actions, rewards, is_flat):
    episode_tree = {
        "obs": make_vectors(1, 2, 3),
        "act": make_vectors(*actions),
        "rew": np.array(rewards),
        "done": np.array([0, 0, 1]),
    }
    data = open_tree(
        "homemade",
        {key: np.concatenate([rows, rows]) for key, rows in episode_tree.items()}
        if is_flat
        else {"0": episode_tree, "1": episode_tree},
    )
    assert [get_first_values(data, key) for key in ("obs", "act", "rew")] == [
        [[1, 2, 3]] * 2,
        [[10, 11]] * 2,
        [[20, 21]] * 2,
    ]
    assert data.terminated.all()


@pytest.mark.parametrize("unused_count", [1, 70, 5000])
@pytest.mark.parametrize(("flag", "values"), [("done", ENDS), ("not_done", [1, 0, 1, 1, 1])])
def test_drops_preallocated_rows(open_tree, unused_count, flag, values):
    tree = {"obs": OBSERVATIONS, "act": 0 * ACTIONS, flag: np.array(values)}
    data = open_tree(
        "homemade",
        {key: np.concatenate([rows, np.zeros((unused_count, *rows.shape[1:]))]) for key, rows in tree.items()},
    )
    assert data.lengths.tolist() == [2, 3]


@pytest.mark.parametrize("observations", [np.zeros((5, 2)), [3, 2, 1, 0, 0]])
def test_keeps_possibly_valid_zero_rows(open_tree, observations):
    assert open_tree("homemade", {"obs": observations, "act": np.zeros(5), "done": ENDS}).lengths.tolist() == [2, 3]


@pytest.mark.parametrize(
    "tree",
    [
        {"obs": OBSERVATIONS, "state": OBSERVATIONS, "act": ACTIONS},
        {"obs": OBSERVATIONS, "action": ACTIONS, "actions": ACTIONS},
    ],
)
@pytest.mark.parametrize("is_flat", [False, True])
def test_ambiguous_roles_error_lists_keys_without_guessing(path, tree, is_flat):
    write_tree(path, tree | {"done": ENDS} if is_flat else {"a1": tree, "a2": tree})
    message = str(assert_open_raises(path, "layout="))
    assert all(f"{key!r} (5, 2)" in message for key in tree)
    assert "EnvSpec(observations=..., actions=...)" in message
    data = tfh5rl.open(path, spec=tfh5rl.EnvSpec("obs", list(tree)[-1]))
    assert data.lengths.tolist() == ([2, 3] if is_flat else [5, 5])
    assert len(data.spec.names) == 2


def test_spec_renames_arbitrary_keys(open_tree):
    spec = tfh5rl.EnvSpec({"renamed": tfh5rl.Field(source="sensors/x")}, "u", "gain")
    data = open_tree("homemade", {"sensors/x": OBSERVATIONS, "u": ACTIONS, "gain": np.ones(5), "done": ENDS}, spec=spec)
    assert get_first_values(data, "renamed") == [[1, 2], [3, 4, 5]]


def test_unconventional_flag_name_requires_explicit_ends(path):
    write_tree(path, {"obs": OBSERVATIONS, "act": ACTIONS, "game_over": ENDS, "end_effector": OBSERVATIONS[:, 0]})
    assert_open_raises(path, re.escape("layout=tfh5rl.layouts.Homemade(ends='game_over')"))
    assert tfh5rl.open(path, layout=Homemade(ends=[])).lengths.tolist() == [5]
    assert tfh5rl.open(path, layout=Homemade(ends="game_over")).terminated.tolist() == [False, False]
    assert tfh5rl.open(path, layout=Homemade(terminated="game_over")).terminated.tolist() == [True, False]
    assert_open_raises(path, "Did you mean 'game_over'", layout=Homemade(ends="gameover"))


def test_explicit_ends_split_groups(open_tree):
    flat = {"obs": OBSERVATIONS, "act": ACTIONS, "done": ENDS}
    assert open_tree("homemade", {"1": flat, "2": flat}, layout=Homemade("done")).lengths.tolist() == [2, 3, 2, 3]


def test_invalid_groups_are_skipped_individually(path):
    write_tree(
        path, {"0": make_episode_tree(0), "1": make_episode_tree(0, obs=OBSERVATIONS), "2": h5py.SoftLink("/nowhere")}
    )
    assert [error.episode for error in open_with_skip(path).skipped] == ["2", "1"]


def test_multi_env_flags_raise(path):
    assert (
        assert_open_raises(
            write_tree(path, {"obs": OBSERVATIONS, "act": ACTIONS, "done": np.zeros((5, 2))}), "layout="
        ).key
        == "done"
    )
