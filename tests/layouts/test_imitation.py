"""kkelchte's files and ARoboCar's, either of which may have been shuffled."""

import pickle

import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, read_full_epoch, write_tree


def make_kkelchte_tree(observations, done, **overrides):
    return {"dataset": {"observations": observations, "actions": np.zeros((len(done), 2)), "done": done} | overrides}


def test_kkelchte_reads_done_enum_and_channel_first_images(open_tree):
    data = open_tree(
        "kkelchte", make_kkelchte_tree(np.zeros((7, 1, 3, 3), np.float32), np.array([0.0, 1, 2, 0, 3, 0, 0])[:, None])
    )
    assert [(len(episode), episode.terminated, episode.success) for episode in data] == [
        (2, False, False),
        (1, True, True),
        (2, True, False),
        (2, False, False),
    ]
    assert (data.spec.names, data.spec["observations"].channel_axis) == (["observations", "actions"], 0)


def test_kkelchte_observation_length_mismatch_raises(path):
    assert (
        assert_open_raises(write_tree(path, make_kkelchte_tree(np.zeros((3, 2)), [0, 1, 0, 1]))).key == "observations"
    )


def make_moving_bar_frames(row_count, rng):
    position = 8 + 6 * np.sin(np.arange(row_count) / 15)
    bars = np.exp(-np.square(np.arange(16) - position[:, None]) / 4)[:, None, None, :]
    return (bars + 0.02 * rng.random((row_count, 3, 16, 16))).astype(np.float32)


OBSERVATION_FACTORIES = {
    "bar": make_moving_bar_frames,
    "walk": lambda row_count, rng: np.cumsum(rng.normal(size=(row_count, 8)), axis=0),
    "counter": lambda row_count, rng: make_vectors(*range(row_count)),
}


def assert_single_steps_only(data, step_count):
    assert len(read_full_epoch(tfh5rl.numpy.windows, data, 1)["mask"]) == step_count
    for build in (lambda: tfh5rl.numpy.windows(data, 2), lambda: tfh5rl.numpy.transitions(data)):
        with pytest.raises(tfh5rl.DataError, match="shuffled"):
            build()


@pytest.mark.parametrize("row_count", [60, 1000])
@pytest.mark.parametrize("kind", OBSERVATION_FACTORIES)
def test_shuffled_file_allows_only_single_steps(tmp_path, kind, row_count):
    rng = np.random.default_rng(0)
    observations, done = OBSERVATION_FACTORIES[kind](row_count, rng), np.arange(row_count) % 20 == 19
    order = rng.permutation(row_count)
    assert not tfh5rl.open(write_tree(tmp_path / "a.h5", make_kkelchte_tree(observations, done)))._catalog.shuffled
    assert_single_steps_only(
        tfh5rl.open(write_tree(tmp_path / "b.h5", make_kkelchte_tree(observations[order], done[order]))), row_count
    )


@pytest.mark.parametrize("row_shape", [(1,), (2,), (4,), (3, 8, 8)])
def test_shuffle_detection_accepts_noise_and_constants(open_tree, row_shape):
    rng = np.random.default_rng(0)
    for observations in (rng.random((40, *row_shape)), rng.random((500, *row_shape)), np.ones((50, *row_shape))):
        with open_tree("kkelchte", make_kkelchte_tree(observations, np.zeros(len(observations)))) as data:
            assert not data._catalog.shuffled


def test_shuffle_detection_accepts_correlated_actions(open_tree):
    rng = np.random.default_rng(0)
    backgrounds = rng.random((200, 1, 1, 1)) * np.ones((3, 8, 8))
    data = open_tree("kkelchte", make_kkelchte_tree(backgrounds, np.zeros(200), actions=np.sin(np.arange(200) / 9)))
    assert not data._catalog.shuffled


def make_arobocar_tree(used_count=5, capacity=8, done_rows=(2,), action="actions"):
    rows = np.arange(capacity)
    is_used, is_done = rows < used_count, np.isin(rows, done_rows)
    camera = (np.full((capacity, 2, 2, 3), 200) + rows[:, None, None, None] % 50) * is_used[:, None, None, None]
    tree = {"frontcamera": camera.astype(np.uint8).view(np.int8), "@config": np.void(pickle.dumps({}, 0))}
    tree |= {
        "sensors": np.outer((100.0 + rows) * is_used, [0, 0, 1]),
        action: make_vectors(*(10 + rows) * (is_used & ~is_done)),
    }
    return tree | {"rewards": ((20.0 + rows) * is_used)[:, None], "dones": is_done[:, None].astype(np.float32)}


@pytest.mark.parametrize("action", ["actions", "steering.throttle"])
def test_arobocar_restores_pixels_and_drops_unused_rows(open_tree, action):
    data = open_tree("arobocar", make_arobocar_tree(action=action))
    assert (data.spec.names, data.spec["frontcamera"].dtype) == (
        ["frontcamera", "sensors", action, "rewards"],
        np.uint8,
    )
    assert get_first_values(data, "frontcamera") == [[200, 201, 202], [203, 204]]
    assert (get_first_values(data, action), get_first_values(data, "rewards")) == ([[10, 11], [13]], [[21, 22], [24]])
    assert data.terminated.tolist() == [True, False]


def test_arobocar_rl_controller_shifts_actions(open_tree):
    tree = make_arobocar_tree(done_rows=()) | {"sample_noise": np.zeros((8, 2))}
    tree["sensors"][3:5, 2] = 1, 2
    data = open_tree("arobocar", tree)
    assert (get_first_values(data, "actions"), get_first_values(data, "rewards")) == (
        [[11, 12], [14]],
        [[21, 22], [24]],
    )


def test_arobocar_reads_frames_and_controls_only(open_tree):
    tree = make_arobocar_tree(done_rows=(), action="steering.throttle")
    data = open_tree("arobocar", {key: tree[key] for key in ("frontcamera", "steering.throttle")})
    assert get_first_values(data, "steering.throttle") == [[10, 11, 12, 13, 14]]


def test_arobocar_detects_shuffling_from_odometer(open_tree):
    tree, order = make_arobocar_tree(40, 60, done_rows=(19,)), np.random.default_rng(0).permutation(60)
    data = open_tree("arobocar", {key: rows[order] for key, rows in tree.items() if key != "@config"})
    assert_single_steps_only(data, 39)
    batch = read_full_epoch(tfh5rl.numpy.windows, data, 1)
    assert (batch["frontcamera"][:, 0, 0, 0, 0] - 200 == batch["actions"][:, 0, 0] - 10).all()
    assert data.spec.reward_name is None
