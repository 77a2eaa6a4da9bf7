import itertools
import os
import pathlib
import tracemalloc

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import concatenate_batches, run_python
from tests.recording.episodes import assert_episodes_equal, iter_record_calls, make_counter_episode, record_episodes
from tfh5rl import DataError


def record_infos(recorder, *infos):
    recorder.reset(0, infos[0])
    for info in infos[1:]:
        recorder.step(0, 0, 0, False, False, info)
    recorder.end_episode()


def test_presence_mask_distinguishes_missing_info_from_zero(tmp_path):
    with tfh5rl.Recorder(tmp_path) as recorder:
        record_infos(recorder, {}, {}, {"x": 0, "none": None}, {"x": 2, "episode": {"r": 3}})
    (episode,) = tfh5rl.open(tmp_path)
    np.testing.assert_array_equal(episode["infos/x"], [0, 0, 0, 2], strict=True)
    assert episode["present/infos/x"].tolist() == [False, False, True, True]
    assert episode["infos/episode/r"][episode["present/infos/episode/r"]].tolist() == [3]


def test_episodes_share_infos_in_promoted_dtype(tmp_path):
    with tfh5rl.Recorder(tmp_path) as other, tfh5rl.Recorder(tmp_path) as recorder:
        record_infos(recorder, {}, {})
        recorder.reset(0, {"x": 1, "note": "a"})
        recorder.step(0, 0, 0, False, False, {"x": 2})
        recorder.flush()
        recorder.step(0, 0, 0, True, False, {"x": 0.5, "note": "b" * 300})
        record_infos(other, {}, {"y": np.ones(2, np.uint8)})
    data = tfh5rl.open(tmp_path)
    assert [e["infos/x"].tolist() for e in data] == [[0, 0], [1, 2, 0.5], [0, 0]]
    assert data[1]["infos/note"].tolist() == [b"a", b"", b"b" * 300]
    batch = concatenate_batches(tfh5rl.numpy.windows(data, 1, ["infos/x", "present/infos/x", "infos/y"], shuffle=False))
    assert batch["present/infos/x"].ravel().tolist() == [False, True, True, False]


def test_infos_with_unusual_names_or_values(tmp_path):
    with tfh5rl.Recorder(tmp_path) as recorder, pytest.warns(UserWarning, match="'infos/env' is not") as caught:
        record_infos(recorder, {"a": 1, "": 2, "env": object()}, {"a": {"b": 3}, "env": object(), ".": 1 << 63})
    (episode,) = tfh5rl.open(tmp_path)
    infos = {key: episode[key].tolist() for key in episode if key.startswith("infos")}
    assert infos == {"infos/a": [1, 0], "infos/": [2, 0], "infos/a/b": [0, 3], "infos/.": [0, 1 << 63]}
    assert len(caught) == 1


def test_episodes_span_rotated_files(tmp_path):
    episodes = [make_counter_episode(lane, 150 + 50 * lane, lane == 1, width=100) for lane in range(3)]
    with tfh5rl.Recorder(tmp_path, max_bytes="64KiB") as recorder:
        recorder.use_lanes(3)
        calls = [iter_record_calls(recorder, episode, lane) for lane, episode in enumerate(episodes)]
        list(itertools.zip_longest(*calls))
    files = sorted(tmp_path.iterdir())
    assert len(files) > 5
    assert max(file.stat().st_size for file in files) <= 64 << 10
    assert_episodes_equal(tfh5rl.open(tmp_path), episodes)
    # With a file missing, the steps on each side of the gap form separate episodes.
    for episode in tfh5rl.open(files[:2] + files[4:]):
        assert (np.diff(episode["observations"][:, 0]) == 1).all()


def test_many_short_episodes_keep_attrs(tmp_path):
    with tfh5rl.Recorder(tmp_path) as recorder:
        for number in range(3000):
            attrs = {"n": number, "text": "x" * (50_000 if number == 700 else 1)} if number % 7 == 0 else None
            recorder.add_episode(**make_counter_episode(number, 1), attrs=attrs)
    data = tfh5rl.open(tmp_path)
    assert [episode.attrs.get("n") for episode in data] == [None if n % 7 else n for n in range(3000)]
    assert len(list(tmp_path.iterdir())) < 8


def test_recorders_share_directory(tmp_path):
    with tfh5rl.Recorder(tmp_path) as first, tfh5rl.Recorder(tmp_path) as second:
        for number in range(4):
            record_episodes((first, second)[number % 2], make_counter_episode(number, 2))
    assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(number, 2) for number in (0, 2, 1, 3)])


def test_reader_opens_directory_during_concurrent_recording(tmp_path):
    code = """
        import multiprocessing, sys
        sys.path.insert(0, sys.argv[1])
        import tfh5rl
        from tests.recording.episodes import assert_episodes_equal, record_episodes
        from tests.recording.episodes import make_counter_episode as make_episode

        def record(numbers):
            with tfh5rl.Recorder(sys.argv[2], max_bytes="128KiB") as recorder:
                record_episodes(recorder, *(make_episode(number, 40, True, width=50) for number in numbers))

        record([0])
        fork = multiprocessing.get_context("fork")
        writers = [fork.Process(target=record, args=[range(first, 121, 3)]) for first in (1, 2, 3)]
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers):
            data = tfh5rl.open(sys.argv[2])
            expected = [make_episode(e["actions"][0] // 1000, len(e), len(e) == 40, width=50) for e in data]
            assert_episodes_equal(data, expected)
    """
    run_python(code, pathlib.Path(__file__).parents[2], tmp_path)
    data = tfh5rl.open(tmp_path)
    sorted_data = data[np.argsort([episode["actions"][0] for episode in data])]
    assert_episodes_equal(sorted_data, [make_counter_episode(number, 40, True, width=50) for number in range(121)])


def test_files_of_large_frames_are_filled(tmp_path):
    with tfh5rl.Recorder(tmp_path, max_bytes="24MiB") as recorder:
        record_episodes(recorder, make_counter_episode(0, 250, width=40_000))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.4 * 250 * 320_000
    assert max(file.stat().st_size for file in tmp_path.iterdir()) <= 24 << 20
    assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(0, 250, width=40_000)])


@pytest.mark.parametrize("kind", ["recorder", "buffer"])
def test_endless_episode_uses_bounded_memory(tmp_path, kind):
    observation = np.zeros(1000)
    with tfh5rl.Recorder(tmp_path) if kind == "recorder" else tfh5rl.ReplayBuffer(tmp_path / "r.h5", 5000) as sink:
        sink.reset(observation)
        tracemalloc.start()
        for _ in range(5000):
            sink.step(0, observation, 0.0, False, False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 5000 * observation.nbytes / 8
    assert tfh5rl.open(tmp_path).lengths.tolist() == [5000]


def test_modified_finished_file_raises(tmp_path):
    with tfh5rl.Recorder(tmp_path) as recorder:
        record_episodes(recorder, make_counter_episode(0, 2))
    data = tfh5rl.open(tmp_path)
    with next(tmp_path.iterdir()).open("ab") as file:
        file.write(b"more")
    with pytest.raises(DataError, match="has changed"):
        data[0]["actions"]


def test_uncreatable_directory_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Check the path"):
        tfh5rl.Recorder(tmp_path / "file")


def test_info_shape_change_is_skipped_unless_declared(tmp_path):
    with tfh5rl.Recorder(tmp_path / "free") as recorder, pytest.warns(UserWarning, match="infos/a"):
        record_infos(recorder, {"a": 1}, {"a": [1, 2]}, {"a": 3})
    assert tfh5rl.open(tmp_path / "free")[0]["present/infos/a"].tolist() == [True, False, True]
    spec = tfh5rl.EnvSpec(extras={"infos/a": tfh5rl.Field((), int)})
    with tfh5rl.Recorder(tmp_path / "named", spec) as recorder, pytest.raises(DataError, match="infos/a"):
        record_infos(recorder, {"a": 1}, {"a": [1, 2]})


def test_narrower_info_dtype_does_not_rotate_file(tmp_path):
    with tfh5rl.Recorder(tmp_path) as recorder:
        for _ in range(10):
            record_infos(recorder, {"prob": 1, "task": "lift"}, {"prob": 0.5, "task": "lift"})
    assert len(list(tmp_path.iterdir())) == 1
    assert tfh5rl.open(tmp_path)[9]["infos/prob"].tolist() == [1, 0.5]


def test_segment_table_is_sized_for_short_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", id)
    episode = make_counter_episode(0, 1500, width=100)
    with tfh5rl.Recorder(tmp_path, max_bytes="256KiB") as recorder:
        for _ in iter_record_calls(recorder, episode):
            recorder.flush()  # One segment per step, as with the timed stores of a slow env.
    _, *full_paths, _ = sorted(tmp_path.iterdir())
    assert 3 <= len(full_paths) <= 6
    for path in full_paths:
        assert path.stat().st_size <= 256 << 10
        with h5py.File(path) as file:
            assert file["tfh5rl/state"][0] >= len(file["observations"]) - 2
    assert_episodes_equal(tfh5rl.open(tmp_path), [episode])
