"""Files of every format version open in every later release.

`formats/<version>.zip` has the output of `write_samples` in the release that introduced that version. Never edit one.
For a new version, raise `VERSION` and run `python -m tests.native.test_format`.
"""

import json
import secrets
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.recording.episodes import (
    KEYS,
    assert_episodes_equal,
    iter_record_calls,
    keep_newest_steps,
    make_counter_episode,
    record_episodes,
)
from tfh5rl import EnvSpec, Field
from tfh5rl.native.bulk_writer import EpisodeToWrite, write_episodes
from tfh5rl.native.format import VERSION

ARCHIVES = Path(__file__).with_name("formats")
SPEC = EnvSpec({"observations": Field((1,), "float64", low=0, high=np.inf)}, "actions", "rewards")
EPISODES = [make_counter_episode(0, 3, True), make_counter_episode(1, 4), make_counter_episode(2, 2, True)]
CAPACITY = 7


@mock.patch.object(secrets, "randbits", mock.Mock(return_value=12345))
def write_samples(directory):
    with tfh5rl.Recorder(directory / "log", SPEC, {"task": "count"}, max_bytes="32KiB") as recorder:
        record_episodes(recorder, EPISODES[0])
        for _ in iter_record_calls(recorder, EPISODES[1]):
            recorder.flush()
        recorder.reset([2000], attrs={"epoch": 3})
        recorder.step(2000, [2001], 1000, False, False)
        recorder.flush()
        recorder.step(2001, [2002], 1000.5, True, False, {"lives": 2})  # A new key begins a new file.
    with tfh5rl.ReplayBuffer(directory / "ring.hdf5", CAPACITY, SPEC, attrs={"task": "count"}) as buffer:
        record_episodes(buffer, *EPISODES, *EPISODES[:2])
        buffer.add_episode(**EPISODES[2], attrs={"epoch": 3})
    saved = [EpisodeToWrite({key: episode[key] for key in KEYS}, episode["terminated"]) for episode in EPISODES]
    saved[2] = EpisodeToWrite({**saved[2].columns, "a//b": np.ones(2)}, True, [0], "last", {"epoch": 3})
    write_episodes(directory / "saved.hdf5", saved, [3, 4, 2], SPEC, {"task": "count"}, {"valid": [1]}, "gzip")


def read_datasets(directory):
    """Read every dataset of every file with h5py, and remove the random ID of a recorder's run."""
    files = []
    for path in sorted(directory.rglob("*.hdf5")):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            files.append({name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)})
        metadata = files[-1]["tfh5rl/description"] = json.loads(files[-1]["tfh5rl/description"].tobytes())
        metadata["details"].pop("run", None)
    return files


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_opens_and_accepts_appends(tmp_path, version):
    shutil.unpack_archive(ARCHIVES / f"{version}.zip", tmp_path)
    log, ring, saved = (tfh5rl.open(tmp_path / name) for name in ("log", "ring.hdf5", "saved.hdf5"))
    for data, episodes in ((log, EPISODES), (ring, keep_newest_steps(EPISODES, CAPACITY)), (saved, EPISODES)):
        assert_episodes_equal(data, episodes)
        assert (data.attrs, data[2].attrs, data.spec.names) == ({"task": "count"}, {"epoch": 3}, KEYS)
        assert data.spec["observations"] == SPEC["observations"]
    assert (log[2]["infos/lives"].tolist(), log[2]["present/infos/lives"].tolist()) == ([0, 0, 2], [False, False, True])
    assert (saved[2].name, saved[2].goals.tolist(), saved[2]["a//b"].tolist()) == ("last", [0], [1, 1])
    assert saved.subset("valid").lengths.tolist() == [4]

    with tfh5rl.Recorder(tmp_path / "log") as recorder, tfh5rl.ReplayBuffer(tmp_path / "ring.hdf5", CAPACITY) as buffer:
        for writer in (recorder, buffer):
            record_episodes(writer, make_counter_episode(3, 2))
    assert_episodes_equal(tfh5rl.open(tmp_path / "log"), [*EPISODES, make_counter_episode(3, 2)])
    assert_episodes_equal(
        tfh5rl.open(tmp_path / "ring.hdf5"), keep_newest_steps([*EPISODES, make_counter_episode(3, 2)], CAPACITY)
    )


def test_written_files_match_archive_of_current_version(tmp_path):
    shutil.unpack_archive(ARCHIVES / f"{VERSION}.zip", tmp_path / "expected")
    write_samples(tmp_path / "actual")
    for actual, expected in zip(read_datasets(tmp_path / "actual"), read_datasets(tmp_path / "expected"), strict=True):
        assert actual.pop("tfh5rl/description") == expected.pop("tfh5rl/description")
        assert actual.keys() == expected.keys()
        for name in actual:
            row_count = min(len(actual[name]), len(expected[name]))  # The number of preallocated rows may differ.
            np.testing.assert_array_equal(actual[name][:row_count], expected[name][:row_count], name, strict=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as samples:
        write_samples(Path(samples))
        if not (ARCHIVES / f"{VERSION}.zip").exists():
            shutil.make_archive(str(ARCHIVES / str(VERSION)), "zip", samples)
