"""LaND and RECON, ALOHA, DROID, ManiSkill and RoboHive."""

import json

import numpy as np
import pytest

import tfh5rl
from tests.trees import (
    assert_open_raises,
    encode_image,
    get_first_values,
    make_solid_frame,
    make_vectors,
    open_with_skip,
    pad_frames,
    write_tree,
)

NAN = np.nan


def make_land_tree(row_count, **overrides):
    frames = np.array([encode_image(make_solid_frame((40 * row,) * 3)) for row in range(row_count)], bytes)
    return {
        "images/front": frames,
        "commands/turn": 10.0 + np.arange(row_count),
        "collision": np.zeros(row_count),
    } | overrides


def test_land_reads_file_per_episode_and_drops_last_action(tmp_path):
    for name, row_count in {"run_10": 4, "run_2": 2, "run_3": 1}.items():
        write_tree(tmp_path / f"{name}.hdf5", make_land_tree(row_count))
    data = tfh5rl.open(tmp_path)
    assert (data.layout, [episode.name for episode in data], data.terminated.any()) == (
        "land",
        ["run_2", "run_10"],
        False,
    )
    assert data.spec.names == ["collision", "images/front", "commands/turn"]
    assert get_first_values(data, "commands/turn") == [[10], [10, 11, 12]]
    assert get_first_values(data, "images/front") == [[0, 40], [0, 40, 80, 120]]
    assert data.spec["images/front"].shape == (16, 24, 3)


@pytest.mark.parametrize(
    "tree", [make_land_tree(3, collision=np.zeros(2)), make_land_tree(3, lidar=np.zeros((4, 9))), make_land_tree(0), {}]
)
def test_land_unequal_lengths_or_empty_file_raise(tmp_path, tree):
    write_tree(tmp_path / "0.hdf5", make_land_tree(3))
    invalid_path = write_tree(tmp_path / "1.hdf5", tree)
    assert assert_open_raises(tmp_path, "no episodes|rows, but").file == str(invalid_path)
    assert len(open_with_skip(tmp_path)) == 1


def make_aloha_tree(camera, **overrides):
    return {
        "action": make_vectors(10, 11),
        "observations": {"qpos": make_vectors(0, 1), "images": {"top": camera}},
    } | overrides


RED = make_solid_frame((250, 0, 0))


def test_aloha_has_no_rewards_or_final_observation(open_tree):
    data = open_tree("aloha", make_aloha_tree([RED, RED], base_action=make_vectors(5, 6)) | {"@sim": False})
    assert data.spec.names == ["observations/images/top", "observations/qpos", "action", "base_action"]
    assert (get_first_values(data, "action"), get_first_values(data, "observations/images/top")) == (
        [[10, 11]],
        [[250, 250]],
    )
    assert data[0].attrs == {"sim": False}


@pytest.mark.parametrize(
    ("compression_entries", "pixel"),
    [({"@compress": True}, [0, 0, 250]), ({"compress_len": np.ones((2, 2))}, [0, 0, 250]), ({}, [250, 0, 0])],
)
def test_aloha_compressed_jpegs_use_opencv_channel_order(open_tree, compression_entries, pixel):
    data = open_tree("aloha", make_aloha_tree(pad_frames([encode_image(RED)] * 2)) | compression_entries)
    np.testing.assert_allclose(data[0]["observations/images/top"][1, 3, 3], pixel, atol=2)
    assert "compress_len" not in data.spec


def test_droid_bookkeeping_keys_are_extras(open_tree):
    observations = {
        "robot_state": {"joints": make_vectors(0, 1, 2)},
        "timestamp": {"skip_action": [True, False, False]},
    }
    actions = {"gripper": [1.0, 1, 0], "robot_state": {"joints": make_vectors(0, 1, 2)}}
    data = open_tree(
        "droid",
        {"observation": observations | {"camera_type": {"123": [0, 0, 0]}}, "action": actions, "@success": True},
    )
    assert data.spec.names == ["observation/robot_state/joints", "action/gripper"]
    assert (get_first_values(data, "observation/timestamp/skip_action"), data[0].success) == (
        [[True, False, False]],
        True,
    )


def make_trajectory_tree(**overrides):
    return {
        "actions": make_vectors(10, 11, 12),
        "env_states": {"actors": {"cube": make_vectors(0, 1, 2, 3)}},
    } | overrides


def test_maniskill_ignores_early_flags_and_matches_sidecar_by_id(open_tree, path):
    entries = [{"episode_id": 11, "success": True}, {"episode_id": 2, "success": False}]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "Push"}, "episodes": entries}))
    flags = {2: [False, True, False], 11: [False, True, True]}
    data = open_tree(
        "maniskill",
        {
            f"traj_{episode}": make_trajectory_tree(obs=make_vectors(0, 1, 2, 3), terminated=flags[episode])
            for episode in flags
        },
    )
    assert [(episode.name, len(episode), episode.terminated, episode.success) for episode in data] == [
        ("traj_2", 3, False, False),
        ("traj_11", 3, True, True),
    ]
    assert (data.spec.names, data.attrs) == (["obs", "actions"], {"env_info": {"env_id": "Push"}})


@pytest.mark.parametrize("empty", [{}, []])
def test_maniskill_without_observations_uses_env_states(open_tree, empty):
    assert open_tree("maniskill", {"traj_0": make_trajectory_tree(obs=empty)}).spec.names == [
        "env_states/actors/cube",
        "actions",
    ]


def test_maniskill_2_reshapes_concatenated_vectors(open_tree):
    data = open_tree(
        "maniskill", {"traj_0": {"actions": make_vectors(1, 2), "obs": np.arange(12.0), "env_init_state": [1, 2]}}
    )
    assert data[0]["obs"].tolist() == np.arange(12).reshape(3, 4).tolist()
    assert "env_init_state" not in data.spec


def test_robohive_shifts_rewards_and_drops_padding_action(open_tree):
    trial = {"observations": make_vectors(0, 1, 2), "actions": make_vectors(10, 11, NAN), "rewards": [-1.0, 20, 21]}
    data = open_tree("robohive", {"Trial0": trial | {"done": [False, False, True], "env_infos": {"time": [0, 1, 2]}}})
    expected = {"observations": [0, 1, 2], "actions": [10, 11], "rewards": [20, 21], "env_infos/time": [0, 1, 2]}
    assert {key: get_first_values(data, key)[0] for key in expected} == expected
    assert data[0].terminated
