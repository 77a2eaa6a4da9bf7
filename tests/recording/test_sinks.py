"""The behaviour that `Recorder` and `ReplayBuffer` share."""

import itertools
import pickle

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import run_python
from tests.recording.episodes import assert_episodes_equal, iter_record_calls, make_counter_episode, record_episodes
from tfh5rl import DataError, EnvSpec, Field

F32 = np.float32


@pytest.fixture(params=["recorder", "buffer"])
def create_sink(request, tmp_path):
    if request.param == "recorder":
        return lambda **options: tfh5rl.Recorder(tmp_path, **options)
    return lambda **options: tfh5rl.ReplayBuffer(tmp_path / "ring.hdf5", 10_000, **options)


def test_round_trip_preserves_final_observation_and_termination(create_sink, tmp_path):
    episodes = [
        make_counter_episode(0, 3, True),
        make_counter_episode(1, 1),
        make_counter_episode(2, 5000),
        make_counter_episode(3, 1, True),
    ]
    with create_sink(attrs={"task": "count", "gains": np.ones(2)}) as sink:
        record_episodes(sink, *episodes)
    data = tfh5rl.open(tmp_path)
    assert_episodes_equal(data, episodes)
    assert (data.layout, data.attrs) == ("tfh5rl", {"task": "count", "gains": [1, 1]})
    assert data.spec.names == ["observations", "actions", "rewards"]


def test_reset_and_close_store_open_episode_as_not_terminated(create_sink, tmp_path):
    with create_sink() as sink:
        record_episodes(
            sink,
            make_counter_episode(0, 2, True),
            make_counter_episode(9, 0),
            make_counter_episode(1, 3, True),
            end=False,
        )
        sink.end_episode()
        record_episodes(sink, make_counter_episode(2, 1, True), end=False)
    assert_episodes_equal(
        tfh5rl.open(tmp_path), [make_counter_episode(0, 2), make_counter_episode(1, 3), make_counter_episode(2, 1)]
    )


def test_flush_stores_open_episode_without_ending_it(create_sink, tmp_path):
    with create_sink() as sink:
        for t, _ in enumerate(iter_record_calls(sink, make_counter_episode(0, 4, True))):
            sink.flush()
            if t:
                assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(0, t, t == 4)])


def test_reopening_appends_and_enforces_row_specs(create_sink, tmp_path):
    for number in range(3):
        with create_sink() as sink:
            if number:
                with pytest.raises(DataError, match="needs the shape"):
                    sink.reset(np.zeros(2))
            record_episodes(sink, make_counter_episode(number, 2))
    assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(number, 2) for number in range(3)])
    with pytest.raises(DataError, match="spec differs"):
        create_sink(spec=EnvSpec({"observations": Field((3,))}, "actions"))
    create_sink().close()


def test_lanes_record_concurrently(create_sink, tmp_path):
    episodes = [make_counter_episode(0, 7, True), make_counter_episode(1, 8), make_counter_episode(2, 9, True)]
    with create_sink() as sink:
        sink.use_lanes(3)
        for index, _ in enumerate(
            itertools.zip_longest(*(iter_record_calls(sink, e, lane) for lane, e in enumerate(episodes)))
        ):
            if index % 3 == 0:
                sink.flush()
    assert_episodes_equal(tfh5rl.open(tmp_path), episodes)


def test_nested_values_keep_dtypes_and_are_copied(create_sink, tmp_path):
    frame = np.zeros((4, 4, 3), np.uint8)
    with create_sink() as sink:
        sink.reset({"eye": frame, "arm": (F32(0), True), "order": "stay"}, attrs={"epoch": 3})
        frame += 200
        sink.step({"grip": np.int8(-3)}, {"order": "gö", "eye": frame[::-1], "arm": (F32(0.1), False)}, 1, True, False)
        frame += 1
    (episode,) = tfh5rl.open(tmp_path)
    assert episode["observations/eye"][:, 0, 0, 0].tolist() == [0, 200]
    assert episode["observations/order"].tolist() == [b"stay", "gö".encode()]
    np.testing.assert_array_equal(episode["observations/arm/0"], F32([0, 0.1]), strict=True)
    np.testing.assert_array_equal(episode["observations/arm/1"], [True, False], strict=True)
    np.testing.assert_array_equal(episode["actions/grip"], np.int8([-3]), strict=True)
    assert episode.attrs == {"epoch": 3}


def test_spec_sets_names_dtypes_and_limits(create_sink, tmp_path):
    observations = {"pos": Field((2,), F32, low=[-1, -np.inf], high=np.ones(2)), "clock": Field((), "int16")}
    with create_sink(spec=EnvSpec(observations, {"push": Field((2,), F32)}, {"gain": Field((), F32)})) as sink:
        sink.reset({"pos": [0.1, 0.2], "clock": 0})
        sink.step((0.5, 0.3), {"pos": np.zeros(2), "clock": 1.0}, 0.1, False, True)
    data = tfh5rl.open(tmp_path)
    assert data.spec.names == ["pos", "clock", "push", "gain"]
    assert data.spec["pos"] == observations["pos"]
    np.testing.assert_array_equal(data[0]["push"], F32([[0.5, 0.3]]), strict=True)
    np.testing.assert_array_equal(data[0]["gain"], F32([0.1]), strict=True)


@pytest.mark.parametrize(
    ("action", "observation", "reward", "key"),
    [
        (1, np.zeros(3, F32), 0, "observations"),
        (1, np.zeros((1, 2), F32), 0, "observations"),
        (1, np.array([0.1, 0]), 0, "observations"),
        (1, {"other": np.zeros(2, F32)}, 0, "observations"),
        (1, [[0], [0, 0]], 0, "observations"),
        (200, np.zeros(2, F32), 0, "actions"),
        (np.uint8(200), np.zeros(2, F32), 0, "actions"),
        (0.5, np.zeros(2, F32), 0, "actions"),
        (np.nan, np.zeros(2, F32), 0, "actions"),
        (1 << 80, np.zeros(2, F32), 0, "actions"),
        ("left", np.zeros(2, F32), 0, "actions"),
        (1, np.zeros(2, F32), [0, 0], "rewards"),
        (1, np.zeros(2, F32), None, "rewards"),
        (1, np.zeros(2, F32), 1j, "rewards"),
        (1, np.zeros(2, F32), (1 << 53) + 1, "rewards"),
    ],
)
def test_invalid_step_is_rejected_and_recording_continues(create_sink, tmp_path, action, observation, reward, key):
    with create_sink() as sink:
        sink.reset(F32([0, 0]))
        sink.step(np.int8(1), F32([1, 1]), 1, False, False)
        with pytest.raises(DataError, match=f"key '{key}'"):
            sink.step(action, observation, reward, True, False)
        sink.step(2, [2, np.nan], 0.1, False, True)
    (episode,) = tfh5rl.open(tmp_path)
    assert (episode["actions"].tolist(), episode["rewards"].tolist(), episode.terminated) == ([1, 2], [1, 0.1], False)


def test_declared_float_dtype_rounds_without_overflow(create_sink):
    with create_sink(spec=EnvSpec({"observations": Field((), "float16")}, "actions")) as sink:
        sink.reset(0.1)
        with pytest.raises(DataError, match="cannot hold"):
            sink.reset(1e6)


def test_add_episode(create_sink, tmp_path):
    episodes = [make_counter_episode(0, 5000, True), make_counter_episode(1, 1)]
    with create_sink() as sink:
        with pytest.raises(DataError, match=r"5 rows, but 3 rewards need 4"):
            sink.add_episode(np.zeros((5, 7)), np.zeros(3), np.zeros(3))
        for episode in [*episodes, make_counter_episode(2, 0)]:
            sink.add_episode(**episode)
    assert_episodes_equal(tfh5rl.open(tmp_path), episodes)


def test_extend_splits_episodes_at_flags_and_discontinuities(create_sink, tmp_path):
    with create_sink() as sink:
        sink.extend([0, 1, 2, 10], [0, 1, 2, 3], [1, 2, 3, 11], np.ones(4), [0, 1, 0, 0], False)
        sink.extend([11], [4], [12], [1], [False], [False])
        sink.step(5, 13, 1, False, False)
        sink.extend([13, 14], [6, 7], [14, 15], [1, 1], [0, 0], [1, 0])
        with pytest.raises(DataError, match="has 2 rows"):
            sink.extend([15], [0], [16, 17], [1], [0], [0])
        sink.extend([20], [8], [21], [1], [0], [0])
    data = tfh5rl.open(tmp_path)
    assert [e["observations"].tolist() for e in data] == [[0, 1, 2], [2, 3], [10, 11, 12, 13, 14], [14, 15], [20, 21]]
    assert np.concatenate([e["actions"] for e in data]).tolist() == list(range(9))
    assert data.terminated.tolist() == [True, False, False, False, False]


def test_misuse_raises(create_sink):
    with create_sink() as sink:
        with pytest.raises(DataError, match=r"reset\(\) first"):
            sink.step(0, 0, 0, False, False)
        with pytest.raises(TypeError, match="JSON"):
            sink.reset(0, attrs={"policy": object()})
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(sink)
    with pytest.raises(DataError, match="closed"):
        sink.reset(0)


def test_live_files_are_small_contiguous_hdf5(create_sink, tmp_path):
    with create_sink() as sink:
        record_episodes(sink, make_counter_episode(0, 3))
        (path,) = tmp_path.glob("*.hdf5")
        with h5py.File(path) as file:
            assert file["observations"][:4, 0].tolist() == [0, 1, 2, 3]
            assert file["observations"].chunks is None
            snapshot = tfh5rl.open(tmp_path)
            record_episodes(sink, make_counter_episode(1, 3))
    assert_episodes_equal(pickle.loads(pickle.dumps(snapshot)), [make_counter_episode(0, 3)])
    assert path.stat().st_size < 600_000


def test_newer_version_and_damaged_index_are_rejected(create_sink, tmp_path):
    with create_sink() as sink:
        record_episodes(sink, make_counter_episode(0, 3))
    (path,) = tmp_path.glob("*.hdf5")
    original = path.read_bytes()
    path.write_bytes(original.replace(b'"version":2', b'"version":3'))
    for attempt in (lambda: tfh5rl.open(tmp_path), create_sink):
        with pytest.raises(DataError, match=r"format version 3.*Upgrade"):
            attempt()
    path.write_bytes(original.replace(b'"keys":', b'"kexs":'))
    for attempt in (lambda: tfh5rl.open(tmp_path), create_sink):
        with pytest.raises(DataError, match="damaged"):
            attempt()


def test_open_episode_is_stored_once_at_exit_after_fork(tmp_path):
    code = """
        import os, sys, tfh5rl
        sinks = tfh5rl.Recorder(sys.argv[1]), tfh5rl.ReplayBuffer(sys.argv[1] + "/ring.hdf5", 9)
        for sink in sinks:
            sink.reset(0)
            sink.step(0, 1, 0, False, False)
        if not os.fork():
            assert sinks[1].closed
            sinks[0].add_episode([5, 6, 7], [0, 0], [0, 0])
            sys.exit()
        assert os.wait()[1] == 0
        assert not {"tensorflow", "gymnasium"} & set(sys.modules)
    """
    run_python(code, tmp_path)
    assert [e["observations"].tolist() for e in tfh5rl.open(tmp_path)] == [[5, 6, 7], [0, 1], [0, 1]]
