"""robomimic and the producers that use its structure."""

import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, open_with_skip, write_tree


def make_demo_tree(**overrides):
    return {"@num_samples": 3, "actions": make_vectors(10, 11, 12), "obs": {"pos": make_vectors(0, 1, 2)}} | overrides


def test_dones_do_not_split_and_masks_define_splits(open_tree):
    demos = {
        "demo_10": make_demo_tree(dones=[0, 1, 0], rewards=[0.0, 1, 0]),
        "demo_2": make_demo_tree(dones=[0, 1, 1], rewards=[0.0, 1, 1]),
        "demo_1": make_demo_tree(dones=[0, 0, 0], rewards=[0.0, 0, 0]),
    }
    masks = {"train": np.array([b"demo_10", b"demo_1"]), "valid": ["demo_2"], "none": np.array([])}
    data = open_tree("robomimic", {"data": demos | {"@total": 9}, "mask": masks})
    assert [(episode.name, len(episode), episode.terminated, episode.success) for episode in data] == [
        ("demo_1", 3, False, False),
        ("demo_2", 3, True, True),
        ("demo_10", 3, False, True),
    ]
    assert [[episode.name for episode in data.subset(name)] for name in ("train", "valid")] == [
        ["demo_1", "demo_10"],
        ["demo_2"],
    ]
    assert (len(data.subset("none")), data.attrs) == (0, {"total": 9})


def test_reads_legacy_masks_under_data(open_tree):
    data = open_tree(
        "robomimic", {"data": {"demo_0": make_demo_tree(), "demo_1": make_demo_tree(), "mask": {"valid": ["demo_1"]}}}
    )
    assert (len(data), [episode.name for episode in data.subset("valid")]) == (2, ["demo_1"])


def test_next_obs_supplies_final_observation(open_tree):
    data = open_tree(
        "robomimic", {"data": {"demo_0": make_demo_tree(next_obs={"pos": make_vectors(1, 2, 3)}, states=np.empty(0))}}
    )
    assert get_first_values(data, "obs/pos") == [[0, 1, 2, 3]]
    assert list(data.spec) == ["obs/pos", "actions", "origin/episode", "origin/step"]


def test_num_samples_mismatch_raises(path):
    write_tree(path, {"data": {"demo_0": make_demo_tree(), "demo_1": make_demo_tree(actions=make_vectors(1, 2))}})
    error = assert_open_raises(path, "2 rows, but num_samples is 3")
    assert (error.file, error.episode, error.key) == (str(path), "demo_1", "actions")
    assert [episode.name for episode in open_with_skip(path)] == ["demo_0"]


def test_raw_robosuite_uses_states_as_observations(open_tree):
    data = open_tree("robomimic", {"data": {"demo_1": {"states": make_vectors(0, 1), "actions": make_vectors(5, 6)}}})
    assert data.spec.names == ["states", "actions"]


def test_mimicgen_excludes_per_subtask_dataset(open_tree):
    extras = {"src_demo_inds": [4, 4, 7], "src_demo_labels": [4, 4, 7], "datagen_info": {"pose": {"cube": np.eye(3)}}}
    data = open_tree("robomimic", {"data": {"@env_args": "", "demo_0": make_demo_tree(**extras)}})
    assert data.spec.extra_names[:-2] == ["datagen_info/pose/cube", "src_demo_labels"]


@pytest.mark.parametrize("step_count", [1, 3])
def test_isaac_lab_prepends_initial_state(open_tree, step_count):
    rows = make_vectors(*range(step_count))
    states = {"states": {"robot": {"joints": rows + 1}}, "initial_state": {"robot": {"joints": make_vectors(0)}}}
    demo = {"@num_samples": step_count, "@success": True, "actions": rows + 10, "obs": {"actions": rows + 9}} | states
    data = open_tree("robomimic", {"data": {"demo_0": {"@num_samples": 0, "obs": {"actions": rows}}, "demo_4": demo}})
    assert list(data.spec)[:-2] == ["obs/actions", "actions", "states/robot/joints"]
    assert (data.spec.action_names, [episode.success for episode in data]) == (["actions"], [True])
    assert get_first_values(data, "states/robot/joints") == [list(range(step_count + 1))]


def make_libero_tree():
    outcome = {"rewards": np.array([0, 0, 1], np.uint8), "dones": np.array([0, 0, 1], np.uint8)}
    post_action = {"obs": {"pos": make_vectors(1, 2, 3)}, "robot_states": make_vectors(1, 2, 3)}
    return {
        "data": {
            "@problem_info": "{}",
            "demo_0": make_demo_tree(states=make_vectors(0, 1, 2), **post_action, **outcome),
        }
    }


def test_libero_shifts_actions_and_rewards(open_tree):
    data = open_tree("libero", make_libero_tree())
    assert get_first_values(data, "obs/pos") == get_first_values(data, "robot_states") == [[1, 2, 3]]
    assert [get_first_values(data, key) for key in ("actions", "states", "rewards")] == [[[11, 12]], [[1, 2]], [[0, 1]]]
    assert (data[0].terminated, data[0].success) == (True, True)


def test_libero_with_robomimic_layout_is_not_shifted(path):
    assert get_first_values(tfh5rl.open(write_tree(path, make_libero_tree()), layout="robomimic"), "actions") == [
        [10, 11, 12]
    ]


def test_missing_success_flag_raises(open_tree):
    with pytest.raises(tfh5rl.DataError, match=r"demo_0.*no success flag"):
        _ = open_tree("robomimic", {"data": {"demo_0": make_demo_tree()}})[0].success
