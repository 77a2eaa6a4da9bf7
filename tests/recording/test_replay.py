import os
import subprocess
import sys

import numpy as np
import pytest

import tfh5rl
from tests.factories import concatenate_batches, write_flat
from tests.recording.episodes import assert_episodes_equal, keep_newest_steps, make_counter_episode, record_episodes
from tfh5rl import DataError, EnvSpec, Field, ReplayBuffer
from tfh5rl.native import ring_writer


def test_windows_are_consecutive_across_wraparound_and_reopening(tmp_path):
    def get_action_pairs(data):
        return concatenate_batches(tfh5rl.numpy.windows(data, 2, edge="drop", shuffle=False))["actions"].tolist()

    with ReplayBuffer(tmp_path / "ring.h5", 5) as buffer:
        record_episodes(buffer, make_counter_episode(0, 3), make_counter_episode(1, 3))
        assert (
            get_action_pairs(buffer)
            == get_action_pairs(tfh5rl.open(buffer.path))
            == [[1, 2], [1000, 1001], [1001, 1002]]
        )
    with ReplayBuffer(tmp_path / "ring.h5", 5) as buffer:
        assert get_action_pairs(buffer) == [[1, 2], [1000, 1001], [1001, 1002]]
        record_episodes(buffer, make_counter_episode(2, 2))
        assert get_action_pairs(buffer) == [[1000, 1001], [1001, 1002], [2000, 2001]]


@pytest.mark.parametrize("mapped_bytes", [0, 1 << 20])
@pytest.mark.parametrize(("capacity", "max_steps", "width"), [(1, 3, 1), (7, 20, 1), (60, 1, 900), (100, 9, 900)])
def test_buffer_retains_exactly_newest_steps(tmp_path, monkeypatch, capacity, max_steps, width, mapped_bytes):
    monkeypatch.setattr(ring_writer, "_MAX_MAPPED_BYTES", mapped_bytes)
    rng, episodes = np.random.default_rng(capacity), []
    for _ in range(6):
        with ReplayBuffer(tmp_path / "ring.h5", capacity) as buffer:
            for _ in range(20):
                episodes.append(
                    make_counter_episode(len(episodes), rng.integers(max_steps) + 1, bool(rng.integers(2)), width)
                )
                record_episodes(buffer, episodes[-1]) if rng.integers(2) else buffer.add_episode(**episodes[-1])
                actions = np.concatenate([episode["actions"] for episode in episodes])[-capacity:]
                assert len(buffer) == len(actions)
                assert buffer[:]["actions"].tolist() == actions.tolist()
                assert (buffer[:]["next/observations"] == actions[:, None] + 1).all()
        assert_episodes_equal(tfh5rl.open(tmp_path), keep_newest_steps(episodes, capacity))


def test_indexing():
    with ReplayBuffer(None, 4) as buffer:
        record_episodes(buffer, make_counter_episode(0, 2, True), make_counter_episode(1, 2))
        record_episodes(buffer, make_counter_episode(2, 1), end=False)
        assert len(buffer) == 4
        assert buffer[:]["done"].tolist() == [True, False, True, False]
        assert buffer[:]["terminated"].tolist() == [True, False, False, False]
        assert (buffer[-1]["actions"], buffer[[0, 2]]["actions"].tolist()) == (2000, [1, 1001])
        assert buffer[9:]["observations"].shape == (0, 1)
        assert [step["actions"] for step in buffer] == [1, 1000, 1001, 2000]
        assert buffer.spec["observations"] == Field((1,), "float64")
    assert not os.path.exists(os.path.dirname(buffer.path))


def test_lanes_share_capacity_across_growth_and_reopening(tmp_path):
    with ReplayBuffer(tmp_path / "ring.h5", 61, lanes=2) as buffer:
        buffer.reset(np.zeros(900), lane=1, attrs={"long": True})
        for number in range(50):
            record_episodes(buffer, make_counter_episode(number, 1, width=900))
            buffer.step(number, np.zeros(900), 0, False, False, lane=1)
        with pytest.raises(ValueError, match="no lane 2"):
            buffer.reset(np.zeros(900), lane=2)
    with ReplayBuffer(tmp_path / "ring.h5", 61) as buffer:
        buffer.use_lanes(2)
        assert buffer[:]["actions"].tolist() == [*range(19_000, 50_000, 1000), *range(20, 50)]
        with pytest.raises(DataError, match="has 2 lanes"):
            buffer.use_lanes(3)
    assert tfh5rl.open(tmp_path)[-1].attrs == {"long": True}


def test_each_observation_is_stored_once(tmp_path):
    with ReplayBuffer(tmp_path / "ring.h5", 500) as buffer:
        record_episodes(buffer, *(make_counter_episode(number, 50, width=1000) for number in range(25)))
    assert (tmp_path / "ring.h5").stat().st_size < 1.25 * 500 * 8000
    assert [path.name for path in tmp_path.iterdir()] == ["ring.h5"]


def test_ring_larger_than_memory_opens(tmp_path):
    for number in range(2):
        with ReplayBuffer(tmp_path / "ring.h5", 10_000_000) as buffer:
            record_episodes(buffer, make_counter_episode(number, 2, width=2000))
            assert len(concatenate_batches(tfh5rl.numpy.transitions(buffer))["actions"]) == 2 * number + 2
    assert tfh5rl.open(tmp_path).lengths.tolist() == [2, 2]
    (tmp_path / "ring.h5").unlink()


def test_snapshot_never_returns_overwritten_rows(tmp_path):
    with ReplayBuffer(tmp_path / "ring.h5", 40) as buffer:
        record_episodes(buffer, *(make_counter_episode(number, 10, width=900) for number in range(7)))
        data, error_counts = tfh5rl.open(tmp_path), []
        for number in range(7, 13):
            record_episodes(buffer, make_counter_episode(number, 10, width=900))
            error_counts.append(0)
            for index in range(4):
                try:
                    assert_episodes_equal(data[index : index + 1], [make_counter_episode(3 + index, 10, width=900)])
                except DataError as error:
                    error_counts[-1] += "overwritten" in str(error)
    assert (error_counts[0], error_counts[-1]) == (1, 4)


def test_second_writer_is_rejected(tmp_path):
    (tmp_path / "link.h5").symlink_to(tmp_path / "ring.h5")
    with ReplayBuffer(tmp_path / "ring.h5", 5):
        with pytest.raises(DataError, match="Another ReplayBuffer"):
            ReplayBuffer(tmp_path / "link.h5", 5)
        code = "import sys, tfh5rl; tfh5rl.ReplayBuffer(sys.argv[1], 5)"
        other = subprocess.run([sys.executable, "-c", code, tmp_path / "ring.h5"], capture_output=True, text=True)
        assert "Another ReplayBuffer" in other.stderr
    ReplayBuffer(tmp_path / "ring.h5", 5).close()


def test_incompatible_files_are_not_modified(tmp_path):
    write_flat(tmp_path / "foreign.h5", observations=np.zeros(3))
    (tmp_path / "notes.txt").write_text("Keep this.")
    with tfh5rl.Recorder(tmp_path) as recorder, ReplayBuffer(tmp_path / "ring.h5", 9) as buffer:
        record_episodes(recorder, make_counter_episode(0, 1))
        record_episodes(buffer, make_counter_episode(0, 1))
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in contents:
        with pytest.raises(DataError, match=r"left as it is|not an HDF5 file|capacity of 9"):
            ReplayBuffer(path, 5)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_info_keys_come_from_spec_and_first_step():
    with ReplayBuffer(None, 100, EnvSpec(extras={"infos/late": Field((), "float32")})) as buffer:
        buffer.reset(0)
        buffer.step(0, 1, 0, False, False, {"lives": 3})
        with pytest.warns(UserWarning, match="'infos/other' is not recorded"):
            buffer.step(0, 2, 0, True, False, {"late": 0.5, "other": 1})
        (episode,) = tfh5rl.open(buffer.path)
        assert (episode["infos/lives"].tolist(), episode["infos/late"].tolist()) == ([0, 3, 0], [0, 0, 0.5])
        assert episode["present/infos/lives"].tolist() == [False, True, False]


@pytest.mark.parametrize("arguments", [{"capacity": 0}, {"capacity": 1 << 40}, {"capacity": 2, "lanes": 3}])
def test_invalid_sizes_are_rejected(arguments):
    with pytest.raises(ValueError, match="must be at"):
        ReplayBuffer(None, **arguments)


def test_origin_step_counts_overwritten_steps(tmp_path):
    with tfh5rl.ReplayBuffer(tmp_path / "ring.h5", 20) as buffer:
        record_episodes(buffer, make_counter_episode(0, 100))
        (batch,) = tfh5rl.numpy.transitions(buffer, keys=["actions", "origin/step"], batch_size=20, shuffle=False)
    assert batch["origin/step"].tolist() == batch["actions"].tolist() == list(range(80, 100))
    assert tfh5rl.open(tmp_path / "ring.h5")[0]["origin/step"].tolist() == list(range(80, 100))


def test_add_episode_fills_every_lane():
    with tfh5rl.ReplayBuffer(None, 1000, lanes=4) as buffer:
        for number in range(8):
            buffer.add_episode(**make_counter_episode(number, 100))
        assert sorted(buffer[:]["actions"]) == [1000 * number + t for number in range(8) for t in range(100)]


def test_add_episode_leaves_open_episodes_open():
    with tfh5rl.ReplayBuffer(None, 100, lanes=2) as buffer:
        record_episodes(buffer, make_counter_episode(0, 2), end=False)
        buffer.add_episode(**make_counter_episode(1, 3))
        buffer.step(2, [3.0], 0.0, False, False)
        assert buffer[:]["actions"].tolist() == [0, 1, 2, 1000, 1001, 1002]
        buffer.reset([0.0], lane=1)
        with pytest.raises(DataError, match="Pass lane="):
            buffer.add_episode(**make_counter_episode(2, 3))
