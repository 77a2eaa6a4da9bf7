"""A snapshot returns the rows that it listed, or raises an error. Damaged counters are rejected."""

import contextlib
import shutil

import h5py
import pytest

import tfh5rl
from tests.recording.episodes import assert_episodes_equal, make_counter_episode, record_episodes
from tfh5rl import DataError

KINDS = pytest.mark.parametrize("kind", ["log", "ring"])


def open_writer(kind, directory):
    return tfh5rl.Recorder(directory) if kind == "log" else tfh5rl.ReplayBuffer(directory / "ring.hdf5", 100)


def find_file(directory):
    (path,) = directory.glob("*.hdf5")
    return path


def record_unfinished(kind, directory, *episodes):
    """Record `episodes`, and return the path of a file in the state that SIGKILL leaves."""
    with open_writer(kind, directory.with_suffix(".live")) as writer:
        record_episodes(writer, *episodes)
        shutil.copytree(directory.with_suffix(".live"), directory)
    return find_file(directory)


def assert_changed(snapshot):
    with pytest.raises(DataError, match="has changed"):
        snapshot[-1]["actions"]


@KINDS
def test_snapshot_detects_overwrite_by_other_recording(kind, tmp_path):
    path = record_unfinished(kind, tmp_path / "a", make_counter_episode(0, 5))
    snapshot = tfh5rl.open(path)
    shutil.copy(record_unfinished(kind, tmp_path / "b", make_counter_episode(1, 5)), path)
    assert_changed(snapshot)


@KINDS
def test_snapshot_never_reads_recreated_file(kind, tmp_path):
    path = record_unfinished(kind, tmp_path / "a", make_counter_episode(0, 5))
    snapshot = tfh5rl.open(path)
    path.unlink()
    record_unfinished(kind, tmp_path / "b", make_counter_episode(1, 5)).rename(path)
    with contextlib.suppress(DataError):
        assert_episodes_equal(snapshot, [make_counter_episode(0, 5)])


@KINDS
def test_snapshot_detects_overwrite_by_older_copy(kind, tmp_path):
    with open_writer(kind, tmp_path / "a") as writer:
        record_episodes(writer, make_counter_episode(0, 5))
        older_copy = shutil.copy(path := find_file(tmp_path / "a"), tmp_path / "older")
        record_episodes(writer, make_counter_episode(1, 5))
        snapshot = tfh5rl.open(path)
    shutil.copy(older_copy, path)
    assert_changed(snapshot)


@pytest.mark.parametrize("is_copied_while_open", [False, True])
def test_ring_snapshot_detects_overwrite_by_diverged_copy(is_copied_while_open, tmp_path):
    with open_writer("ring", tmp_path / "a") as writer:
        record_episodes(writer, make_counter_episode(0, 5))
        if is_copied_while_open:
            shutil.copytree(tmp_path / "a", tmp_path / "b")
            record_episodes(writer, make_counter_episode(1, 5))
    if not is_copied_while_open:
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        with open_writer("ring", tmp_path / "a") as writer:
            record_episodes(writer, make_counter_episode(1, 5))
    with open_writer("ring", tmp_path / "b") as writer:
        record_episodes(writer, make_counter_episode(2, 5), make_counter_episode(3, 5))
    snapshot = tfh5rl.open(tmp_path / "a")
    shutil.copy(find_file(tmp_path / "b"), find_file(tmp_path / "a"))
    assert_changed(snapshot)


def test_ring_snapshot_stays_valid_after_later_writers(tmp_path):
    snapshot = tfh5rl.open(record_unfinished("ring", tmp_path / "a", make_counter_episode(0, 5)))
    for number in range(1, 4):
        with open_writer("ring", tmp_path / "a") as writer:
            record_episodes(writer, make_counter_episode(number, 5))
    assert_episodes_equal(snapshot, [make_counter_episode(0, 5)])


@pytest.mark.parametrize("value", [2**40, 2**63 - 1, -7])
@pytest.mark.parametrize(
    ("kind", "dataset", "index"),
    [("ring", "lanes", (0, column)) for column in range(4)]
    + [("ring", "episodes", (1, 0)), ("log", "state", 0), ("log", "state", 3)]
    + [("log", "pieces", (1, column)) for column in (2, 3, 7)],
)
def test_damaged_counter_is_rejected(kind, dataset, index, value, tmp_path):
    with open_writer(kind, tmp_path) as writer:
        record_episodes(writer, make_counter_episode(0, 5), make_counter_episode(1, 5))
    with h5py.File(find_file(tmp_path), "r+") as file:
        file["tfh5rl"][dataset][index] = value
    with pytest.raises(DataError, match="index is damaged"):
        tfh5rl.open(tmp_path)
    if kind == "ring":
        with pytest.raises(DataError, match="index is damaged"):
            open_writer(kind, tmp_path)
