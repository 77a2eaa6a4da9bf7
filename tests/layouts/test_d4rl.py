import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, read_full_epoch, write_tree


def make_flat_tree(terminals, **overrides):
    steps = np.arange(len(terminals))
    tree = {
        "observations": make_vectors(*steps),
        "actions": 10 + steps,
        "rewards": 20.0 + steps,
        "terminals": terminals,
    }
    return tree | overrides


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.float64])
def test_splits_at_flags_of_any_dtype_and_keeps_trailing_rows(open_tree, dtype, shape):
    data = open_tree("d4rl", make_flat_tree(np.array([0, 1, 1, 0, 0], dtype).reshape(shape), rewards=np.ones(shape)))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 1, 2], [True, True, False])
    assert data[0]["rewards"].shape == (2,)


def test_next_observations_supply_final_observation(open_tree):
    observations = {"observations": make_vectors(0, 1, 10, 11), "next_observations": make_vectors(1, 2, 11, 12)}
    data = open_tree("d4rl", make_flat_tree([0, 0, 0, 0], timeouts=[0, 1, 0, 0], **observations))
    batch = read_full_epoch(tfh5rl.numpy.transitions, data)
    assert batch["observations"][:, 0].tolist() == [0, 1, 10, 11]
    assert batch["next/observations"][:, 0].tolist() == [1, 2, 11, 12]
    assert "next_observations" not in data.spec


@pytest.mark.parametrize("timeouts", [{}, {"timeouts": [0, 0, 0, 0, 1]}])
def test_detects_unflagged_reset_from_next_observations(open_tree, timeouts):
    data = open_tree(
        "d4rl", make_flat_tree([0, 0, 0, 0, 0], next_observations=make_vectors(1, 99, 3, 4, 5), **timeouts)
    )
    assert get_first_values(data, "observations") == [[0, 1, 99], [2, 3, 4, 5]]


def test_nan_and_wider_dtype_are_not_resets(open_tree):
    exact = np.array([[0.1, 1], [0.2, np.nan], [0.3, 1], [0.4, 1]])
    data = open_tree(
        "d4rl", make_flat_tree([0, 0, 0], observations=exact[:-1].astype(np.float32), next_observations=exact[1:])
    )
    np.testing.assert_array_equal(data[0]["observations"], exact.astype(np.float32), strict=True)


def test_detects_resets_across_blocks(open_tree, monkeypatch):
    monkeypatch.setattr("tfh5rl.layouts.inference.boundaries.get_job_row_count", lambda format: 1)
    next_observations = np.arange(1, 101.0)
    next_observations[[15, 16, 31, 98]] = -1
    data = open_tree("d4rl", make_flat_tree(np.zeros(100), next_observations=make_vectors(*next_observations)))
    assert data.lengths.tolist() == [16, 1, 15, 67, 1]


def test_metadata_with_matching_length_is_excluded(open_tree):
    data = open_tree(
        "d4rl", make_flat_tree([0, 1], metadata={"policy": {"bias": [1.0, 2.0]}, "algorithm": "SAC"}, infos=[7, 7])
    )
    assert data.spec.extra_names == ["infos", "terminals", "origin/episode", "origin/step"]


def test_dsrl_reads_costs_and_allows_both_flags(open_tree):
    data = open_tree(
        "d4rl",
        make_flat_tree([0, 1, 0], timeouts=[0, 1, 1], costs=[[1], [2], [3]], next_observations=make_vectors(1, 7, 8)),
    )
    assert data.terminated.tolist() == [True, False]
    assert get_first_values(data, "costs") == [[1, 2], [3]]


def make_antmaze_tree(**overrides):
    goal_flags = np.array([0, 1, 1, 1, 0, 0, 0, 1, 0], np.float32)
    return make_flat_tree(goal_flags, rewards=goal_flags, timeouts=np.arange(9) == 4) | overrides


def test_antmaze_splits_at_timeouts_and_reports_goals(open_tree):
    data = open_tree("d4rl", make_antmaze_tree())
    assert [(len(episode), episode.terminated, episode.goals.tolist()) for episode in data] == [
        (5, False, [1, 2, 3]),
        (4, False, [2]),
    ]
    assert read_full_epoch(tfh5rl.numpy.transitions, data, gamma=0.5)["discount"].tolist() == [
        0.5,
        0,
        0,
        0,
        0.5,
        0.5,
        0,
    ]


@pytest.mark.parametrize(
    ("overrides", "lengths"),
    [
        ({"rewards": np.ones(9)}, [2, 1, 1, 1, 3, 1]),
        ({"timeouts": np.zeros(9)}, [2, 1, 1, 4, 1]),
        (dict.fromkeys(["rewards", "terminals"], (0, 1, 1, 0, 0, 0, 0, 1, 0)), [2, 1, 2, 3, 1]),
    ],
)
def test_antmaze_detection_requires_all_conditions(open_tree, overrides, lengths):
    assert open_tree("d4rl", make_antmaze_tree(**overrides)).lengths.tolist() == lengths


def test_episode_file_is_not_split(tmp_path):
    data = tfh5rl.open(write_tree(tmp_path / "episode_7.hdf5", make_flat_tree([0, 1, 1, 1])))
    assert [(episode.name, len(episode), episode.terminated) for episode in data] == [("episode_7", 4, True)]


@pytest.mark.parametrize("key", ["observations", "next_observations", "rewards", "timeouts"])
def test_unequal_column_lengths_raise(path, key):
    tree = make_flat_tree([0, 1, 0, 0], timeouts=[0, 0, 0, 1], next_observations=make_vectors(1, 2, 3, 4))
    error = assert_open_raises(write_tree(path, tree | {key: tree[key][:-1]}), "3 rows")
    assert error.file == str(path)
    assert repr(key) in str(error)


def test_short_column_outside_spec_is_ignored(open_tree):
    data = open_tree("d4rl", make_flat_tree([0, 1, 0], rewards=[1.0]), spec=tfh5rl.EnvSpec("observations", "actions"))
    assert data.lengths.tolist() == [2, 1]
    assert "rewards" not in data.spec


def test_detects_late_unflagged_reset_despite_timeouts(tmp_path):
    states = np.random.default_rng(0).random((200_001, 11), np.float32)
    next_observations, rows = states[1:].copy(), np.arange(200_000)
    next_observations[150_499] = -1
    arrays = {"observations": states[:-1], "next_observations": next_observations, "actions": rows, "rewards": rows}
    data = tfh5rl.open(write_tree(tmp_path / "a.h5", arrays | {"terminals": rows < 0, "timeouts": rows % 1000 == 999}))
    assert data.lengths.tolist() == [1000] * 150 + [500, 500] + [1000] * 49
    assert data[150]["observations"][-1].tolist() == [-1] * 11
