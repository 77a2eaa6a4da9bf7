"""After a power cut, each sector has its content from some time since its file's last fsync."""

import collections
import os
import shutil

import numpy as np
import pytest

import tfh5rl
from tests.recording.episodes import (
    assert_episodes_equal,
    iter_record_calls,
    keep_newest_steps,
    make_counter_episode,
    record_episodes,
)
from tfh5rl import DataError
from tfh5rl.native.checksums import RawDatasets

KINDS = pytest.mark.parametrize("kind", ["log", "ring"])
SECTOR_BYTES, CAPACITY, WIDTH = 512, 200, 24


def open_writer(kind, directory):
    if kind == "log":
        return tfh5rl.Recorder(directory, max_bytes="96KiB")
    return tfh5rl.ReplayBuffer(directory / "ring.hdf5", CAPACITY)


def create_episode(number):
    return make_counter_episode(number, (1, 3, 9, 40, 2, 17, 230)[number % 7], number % 3 > 0, WIDTH)


class SimulatedDisk:
    """Captures, by inode, the successive contents of each sector that has been written since the last fsync."""

    def __init__(self, monkeypatch):
        self.versions, self._pwrite, self.on_sync = collections.defaultdict(dict), os.pwrite, lambda: None
        monkeypatch.setattr(os, "pwrite", self.write)
        monkeypatch.setattr(os, "fsync", self.sync)

    def write(self, descriptor, data, offset):
        versions = self.versions[os.fstat(descriptor).st_ino]
        for start in range(offset - offset % SECTOR_BYTES, offset + memoryview(data).nbytes, SECTOR_BYTES):
            versions.setdefault(start, []).append(os.pread(descriptor, SECTOR_BYTES, start))
        return self._pwrite(descriptor, data, offset)

    def sync(self, descriptor):
        self.on_sync()
        self.versions.pop(os.fstat(descriptor).st_ino, None)

    def cut_power(self, source, target, rng):
        target.mkdir()
        loss_rate = rng.choice([0.003, 0.03, 0.3, 0.9])
        for path in source.glob("*.hdf5"):
            content = bytearray(path.read_bytes())
            for start, versions in self.versions[path.stat().st_ino].items():
                if rng.random() < loss_rate:
                    old_content = versions[rng.integers(len(versions))]
                    content[start : start + len(old_content)] = old_content
            (target / path.name).write_bytes(content)


def read_verified_actions(directory):
    """Return the stored actions, after comparing every row, flag and attribute with the recorded ones."""
    try:
        data = tfh5rl.open(directory)
    except DataError as error:
        if "holds no" not in str(error):
            raise
        return set()
    actions = []
    for episode in data:
        number, first_step = divmod(int(episode["actions"][0]), 1000)
        expected, stop = create_episode(number), first_step + len(episode["actions"])
        np.testing.assert_array_equal(episode["observations"], expected["observations"][first_step : stop + 1])
        for key in ("actions", "rewards"):
            np.testing.assert_array_equal(episode[key], expected[key][first_step:stop])
        assert episode.terminated == (expected["terminated"] and stop == len(expected["actions"]))
        assert episode.attrs == {"number": number}
        actions += episode["actions"].tolist()
    assert actions == sorted(set(actions))
    return set(actions)


@pytest.mark.parametrize(("kind", "seed"), [("log", 0), ("ring", 0), ("ring", 1), ("ring", 2)])
def test_power_cut_yields_no_wrong_step_and_loses_no_flushed_step(kind, seed, tmp_path, monkeypatch):
    """Each round appends to the files that the previous round's last power cut has left."""

    def cut_power():
        disk.cut_power(directory, target := tmp_path / f"cut{len(cuts)}", rng)
        retained = set(recorded if kind == "log" else recorded[-CAPACITY:])
        cuts.append((target, recovered := read_verified_actions(target)))
        assert flushed & retained <= recovered <= set(recorded)

    rng, disk, directory = np.random.default_rng(seed), SimulatedDisk(monkeypatch), tmp_path / "run"
    recorded, cuts = [], []
    for first_number in range(0, 30, 10):
        flushed = set(recorded)
        with open_writer(kind, directory) as writer:
            for number in range(first_number, first_number + 10):
                episode = create_episode(number)
                writer.reset(episode["observations"][0], attrs={"number": number})
                for t, action in enumerate(episode["actions"].tolist()):
                    is_last = t + 1 == len(episode["actions"])
                    flags = is_last and episode["terminated"], is_last
                    recorded.append(action)
                    with writer._lock:  # Keeps the background thread from writing during a simulated cut.
                        writer.step(action, episode["observations"][t + 1], episode["rewards"][t], *flags)
                        if rng.random() < 0.01:
                            disk.on_sync = cut_power
                            writer.flush()
                            disk.on_sync, flushed = lambda: None, set(recorded)
                        if is_last or rng.random() < 0.02:
                            cut_power()
        assert read_verified_actions(directory) == set(recorded if kind == "log" else recorded[-CAPACITY:])
        directory, recorded = cuts[-1][0], sorted(cuts[-1][1])


@KINDS
def test_copy_of_unfinished_file_keeps_every_step(kind, tmp_path):
    episodes = [create_episode(number) for number in range(13)]
    with open_writer(kind, tmp_path / "run") as writer:
        for count, episode in enumerate(episodes, 1):
            record_episodes(writer, episode)
            copy = shutil.copytree(tmp_path / "run", tmp_path / str(count))
            assert_episodes_equal(
                tfh5rl.open(copy), episodes[:count] if kind == "log" else keep_newest_steps(episodes[:count], CAPACITY)
            )


def test_copy_of_ring_keeps_every_lane(tmp_path):
    with tfh5rl.ReplayBuffer(tmp_path / "ring.h5", 150, lanes=3) as buffer:
        episodes = [make_counter_episode(lane, 130) for lane in range(3)]
        list(zip(*(iter_record_calls(buffer, episode, lane) for lane, episode in enumerate(episodes)), strict=True))
        copy = shutil.copy(tmp_path / "ring.h5", tmp_path / "copy.h5")
    assert_episodes_equal(tfh5rl.open(copy), [keep_newest_steps([episode], 50)[0] for episode in episodes])


@KINDS
def test_closed_file_and_live_ring_open_without_verifying_rows(kind, tmp_path, monkeypatch):
    episodes = [create_episode(number) for number in range(4)]
    with open_writer(kind, tmp_path) as writer:
        record_episodes(writer, *episodes)
        monkeypatch.setattr(RawDatasets, "from_root", lambda _: pytest.fail("Rows were verified."))
        if kind == "ring":
            assert_episodes_equal(tfh5rl.open(tmp_path), episodes)
    assert_episodes_equal(tfh5rl.open(tmp_path), episodes)


@KINDS
def test_checksums_cover_keys_of_every_dtype(kind, tmp_path):
    observation = {"text": "abc", "flag": True, "empty": np.zeros(0), "strided": np.ones((2, 6), ">f4")[:, ::2]}
    with open_writer(kind, tmp_path / "run") as writer:
        writer.reset(observation, {"lives": 3})
        for t in range(30):
            writer.step(t, observation, 1.0, t == 29, False, {"lives": 2} if t % 2 else None)
        writer.extend(*[{key: np.stack([value] * 2) for key, value in observation.items()}, [7, 8]] * 2, False, True)
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert tfh5rl.open(copy).lengths.tolist() == [30, 1, 1]
