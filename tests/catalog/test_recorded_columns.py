"""Columns of native files: ring snapshots, and infos whose dtype widens."""

import pickle

import fsspec
import numpy as np
import pytest

import tfh5rl
from tests.recording.episodes import assert_episodes_equal, keep_newest_steps, make_counter_episode, record_episodes
from tfh5rl.rollouts import scanning

EPISODES = [make_counter_episode(number, 7) for number in range(40)]


@pytest.mark.parametrize("is_remote", [False, True])
def test_wrapped_ring_is_readable_after_every_episode(tmp_path, is_remote):
    path = tmp_path / "ring.h5"
    with tfh5rl.ReplayBuffer(path, 30) as buffer:
        for count, episode in enumerate(EPISODES[:25], 1):
            record_episodes(buffer, episode)
            buffer.flush()
            source = path
            if is_remote:
                source = f"memory://{tmp_path.name}/{count}.h5"
                fsspec.filesystem("memory").pipe(source, path.read_bytes())
            with tfh5rl.open(source) as data:
                assert_episodes_equal(data, keep_newest_steps(EPISODES[:count], 30))
                assert data[0]["origin/step"].tolist() == (data[0]["actions"] % 1000).tolist()


def test_pickled_snapshot_refuses_only_overwritten_episodes(tmp_path):
    with tfh5rl.ReplayBuffer(tmp_path / "ring.h5", 28) as buffer:
        record_episodes(buffer, *EPISODES[:30])
        snapshot = pickle.loads(pickle.dumps(tfh5rl.open(tmp_path / "ring.h5")))

        def record_and_read_oldest():
            for episode in EPISODES:
                record_episodes(buffer, episode)
                assert_episodes_equal(snapshot[:1], EPISODES[26:27])

        with pytest.raises(tfh5rl.DataError, match="overwritten") as caught:
            record_and_read_oldest()
        assert caught.value.episode == snapshot[0].name
        assert_episodes_equal(snapshot[1:], EPISODES[27:30])


def test_infos_widened_within_episode_are_exact_and_cached(tmp_path, monkeypatch):
    with tfh5rl.Recorder(tmp_path / "run") as recorder:
        recorder.reset([0.0])
        for step, info in enumerate([{}, {"score": 1}, {"score": 2.5}]):
            recorder.step(0, [0.0], 0.0, step == 2, False, info)
            recorder.flush()
    assert len(list((tmp_path / "run").glob("*.hdf5"))) == 3
    monkeypatch.setattr("tfh5rl.io.files.LocalFile.get_version", lambda file: "1")
    for _ in range(2):
        scores = tfh5rl.open(tmp_path / "run")[0]["infos/score"]
        np.testing.assert_array_equal(scores, [0, 0, 1, 2.5], strict=True)
        monkeypatch.setattr(scanning, "build_catalog", lambda *_: pytest.fail("The files were scanned again."))
