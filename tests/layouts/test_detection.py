"""Layouts shift rows only on producer-specific evidence, and a file is read the same way alone or with others."""

import json

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, write_tree
from tfh5rl.layouts import Homemade

STEPS = np.arange(6.0)
DONES = [0, 0, 1, 0, 0, 1]
FLAT = {"obs": make_vectors(*STEPS), "actions": make_vectors(*STEPS), "rewards": STEPS, "dones": DONES}
CAMERA = np.ones((6, 2, 2, 3), np.uint8)
NEXT_OBS = make_vectors(1, 2, 9, 4, 5, 9)
D4RL = {"observations": make_vectors(*STEPS), "actions": make_vectors(*STEPS), "rewards": STEPS, "terminals": DONES}


def make_trial(rows, **extras):
    keys = {"observations": make_vectors(*STEPS[rows]), "actions": make_vectors(*STEPS[rows]), "rewards": STEPS[rows]}
    return keys | {"done": [0, 0, 1]} | extras


AMBIGUOUS_TREES = {
    "frontcamera": FLAT | {"frontcamera": CAMERA},
    "signed frontcamera beside obs": FLAT | {"frontcamera": CAMERA.view(np.int8)},
    "commands and images": FLAT | {"commands": {"turn": STEPS}, "images": {"front": CAMERA}},
    "ep_offset": FLAT | {"ep_len": [3, 3], "ep_offset": [0, 3]},
    "step_type": FLAT | {"step_type": [0, 1, 2] * 2, "discount": np.ones(6), "next_obs": NEXT_OBS},
    "discrete_action per step": D4RL | {"discrete_action": np.arange(6)},
    "discrete_action beside timeouts": D4RL | {"discrete_action": False, "timeouts": np.zeros(6)},
    "trials": {"Trial0": make_trial(slice(3), time=STEPS[:3]), "Trial1": make_trial(slice(3, 6))},
    "trials with env_infos": {
        f"Trial{n}": make_trial(slice(3 * n, 3 * n + 3), env_infos={"x": DONES[:3]}) for n in (0, 1)
    },
}


@pytest.mark.parametrize("name", AMBIGUOUS_TREES)
def test_similar_key_names_do_not_shift_rows(path, name):
    data = tfh5rl.open(write_tree(path, AMBIGUOUS_TREES[name]))
    assert get_first_values(data, "rewards") == get_first_values(data, "actions") == [[0, 1, 2], [3, 4, 5]]
    assert data.terminated.tolist() == [True, True]


def test_unsigned_frontcamera_requires_arobocar_sensor_header(path):
    write_tree(
        path, {"frontcamera": CAMERA, "sensors": np.ones((6, 3)), "actions": STEPS, "rewards": STEPS, "dones": DONES}
    )
    with tfh5rl.open(path) as data:
        assert (data.layout, data.spec.names) == ("homemade", ["actions", "rewards"])
    with tfh5rl.open(path, spec=tfh5rl.EnvSpec("frontcamera", "actions", "rewards")) as data:
        assert get_first_values(data, "rewards") == [[0, 1, 2], [3, 4, 5]]
    with h5py.File(path, "a") as file:
        file["sensors"].attrs["cols"] = "speed,acceleration,odometer"
    assert get_first_values(tfh5rl.open(path), "rewards") == [[1, 2], [4, 5]]


def test_non_land_commands_keep_last_row(path):
    write_tree(path, {"commands": {"throttle": STEPS}, "images": {"front": CAMERA}})
    data = tfh5rl.open(path, spec=tfh5rl.EnvSpec("images/front", "commands/throttle"))
    assert get_first_values(data, "commands/throttle") == [STEPS.tolist()]


def test_step_type_with_unknown_alignment_raises(path):
    tree = {"observation": make_vectors(*STEPS), "action": STEPS, "reward": STEPS, "discount": np.ones(6)}
    write_tree(path, tree | {"step_type": [0, 1, 2] * 2, "next_step_type": [1, 2, 0] * 2})
    assert assert_open_raises(path, "layout='vd4rl'").key == "step_type"


def test_inconsistent_offsets_and_lengths_raise(path):
    assert_open_raises(
        write_tree(path, FLAT | {"ep_len": [2, 3], "ep_offset": [0, 3]}), "disagree on where episodes start"
    )


def test_initial_state_outside_isaac_lab_does_not_shift_states(path):
    demo = {"states": make_vectors(0, 1, 2), "initial_state": make_vectors(0), "actions": make_vectors(3, 4, 5)}
    data = tfh5rl.open(write_tree(path, {"data": {"demo_0": demo}}))
    assert (get_first_values(data, "states"), data[0].attrs["initial_state"].tolist()) == ([[0, 1, 2]], [[0, 0]])


@pytest.mark.parametrize("combine", [tfh5rl.open, lambda paths: tfh5rl.mix(map(tfh5rl.open, paths))])
def test_success_uses_layout_of_source_file(tmp_path, combine):
    paths = [write_tree(tmp_path / "a.h5", {"data": {"demo_0": FLAT}}), write_tree(tmp_path / "b.h5", FLAT)]
    data = combine(paths)
    assert (data.layout, data[0].success) == ("robomimic+homemade", True)
    for view in data, tfh5rl.clean(data):
        with pytest.raises(tfh5rl.DataError, match="no success flag"):
            _ = view[1].success


@pytest.mark.parametrize("order", [1, -1])
def test_roles_do_not_constrain_extras_of_other_files(tmp_path, order):
    with_role = write_tree(tmp_path / "a.h5", {"states": make_vectors(0, 1), "actions": make_vectors(2, 3)})
    flat = write_tree(tmp_path / "b.h5", D4RL | {"states": make_vectors(0, 1)})
    grouped = write_tree(tmp_path / "c.h5", {"data": {"demo_0": FLAT | {"states": make_vectors(0, 1)}}})
    data = tfh5rl.open([with_role, flat, grouped][::order])
    assert data.lengths.tolist()[::order] == [2, 3, 3, 6]
    assert sum(dataset.count for dataset in data.unserved) == 2


def test_limits_span_all_files(tmp_path):
    for name, low, high in ("a", -1, 1), ("b", 0, 5):
        space = json.dumps({"type": "Box", "low": [low] * 2, "high": [high] * 2})
        episode = {"observations": make_vectors(0, 1), "actions": make_vectors(0), "terminations": [True]}
        write_tree(tmp_path / f"{name}.h5", {"episode_0": episode, "@action_space": space})
    field = tfh5rl.open(tmp_path).spec["actions"]
    assert (field.low.tolist(), field.high.tolist()) == ([-1, -1], [5, 5])


def write_transitions(path, states, convert, convert_next, flag_resets):
    """Write two episodes of 50 steps from `states`, which has shape (2, 51, features)."""
    observations, next_observations = (rows.reshape(100, -1) for rows in (states[:, :-1], states[:, 1:]))
    tree = {"observations": convert(observations), "next_observations": convert_next(next_observations)}
    tree |= {"actions": np.zeros(100), "rewards": np.zeros(100), "terminals": np.zeros(100, bool)}
    return write_tree(path, tree | {"timeouts": (np.arange(100) % 50 == 49) & flag_resets})


@pytest.mark.parametrize("flag_resets", [True, False])
@pytest.mark.parametrize(
    ("convert", "convert_next"),
    [
        (np.float64, lambda rows: rows + 1e-7),
        (np.float32, lambda rows: np.float32(rows) + np.float32(1e-7)),
        (np.float64, lambda rows: np.float64(np.float32(rows))),
        (np.float32, lambda rows: rows + 1e-7),
        (np.float16, np.float32),
        (np.float64, lambda rows: np.float16(rows + 1e-5 * rows)),
    ],
)
def test_rounding_in_next_observations_is_not_reset(path, convert, convert_next, flag_resets):
    states = np.random.default_rng(0).normal(size=(2, 51, 4)) * [0, 1e-3, 1, 100]
    assert tfh5rl.open(write_transitions(path, states, convert, convert_next, flag_resets)).lengths.tolist() == [50, 50]


@pytest.mark.parametrize(("offset", "increment"), [(1e9, 0.25), (0, 1e-9), (1, 1e-5)])
def test_detects_reset_at_any_scale(path, offset, increment):
    states = np.tile(offset + increment * np.arange(51), (2, 1))[..., None]
    assert tfh5rl.open(write_transitions(path, states, np.float64, np.float64, False)).lengths.tolist() == [50, 50]


@pytest.mark.parametrize(("tree", "lengths"), [(FLAT, [3, 3]), ({"run_0": FLAT}, [6])])
def test_homemade_respects_terminated_false(path, tree, lengths):
    data = tfh5rl.open(write_tree(path, tree), layout=Homemade(terminated=False))
    assert (data.lengths.tolist(), data.terminated.any()) == (lengths, False)


def test_homemade_ends_override_episode_file_name(tmp_path):
    assert tfh5rl.open(write_tree(tmp_path / "episode_0.h5", FLAT), layout=Homemade(ends="dones")).lengths.tolist() == [
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [("terminated", True), ("terminated", ""), ("terminated", ["a"]), ("ends", False), ("ends", 50), ("ends", [2, 5])],
)
def test_homemade_rejects_non_key_arguments(name, value):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        Homemade(**{name: value})
