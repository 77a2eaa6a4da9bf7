import io
import os
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import (
    assert_batches_equal,
    make_counter_episodes,
    make_random_episodes,
    run_python,
    write_flat,
    write_minari,
)
from tfh5rl import DataError, EnvSpec, Field

LAYOUTS = ["tfh5rl", "minari", "d3rlpy"]


def make_counter_data(lengths, final=False):
    """Return episodes that save without loss: with `final=False` for d3rlpy, and `final=True` for Minari."""
    return tfh5rl.from_episodes(make_counter_episodes(lengths, final))


def get_first_values(source):
    with tfh5rl.open(source) as data:
        return [int(episode["actions"].flat[0]) // 1000 for episode in data]


def read_columns(episode):
    return {key: episode[key] for key in episode if not key.startswith("origin/")}


def write_robomimic(path, dones, **attrs):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(attrs)
        for index, flags in enumerate(dones):
            demo = file.create_group(f"data/demo_{index}")
            demo.update({"actions": np.ones((len(flags), 2)), "obs/x": np.ones((len(flags), 3)), "dones": flags})
            demo.update({"rewards": np.zeros(len(flags)), "states": np.ones((len(flags), 1 + index))})
        file["mask/valid"] = np.array([b"demo_1"])
    return path


@pytest.mark.parametrize("compression", [None, "gzip", "lzf", "zstd"])
def test_native_layout_preserves_all_data(tmp_path, compression):
    source = tfh5rl.open(write_minari(tmp_path / "a.h5", make_random_episodes(np.random.default_rng(0))))[[4, 0, 4, 2]]
    tfh5rl.save(source, tmp_path / "b.h5", compression=compression)
    saved = tfh5rl.open(tmp_path / "b.h5")
    assert (saved.layout, saved.spec.names) == ("tfh5rl", source.spec.names)
    for actual, expected in zip(saved, source, strict=True):
        assert_batches_equal(read_columns(actual), read_columns(expected))
        assert (actual.name, actual.terminated, actual.attrs) == (expected.name, expected.terminated, expected.attrs)
    assert (compression or "contiguous") in saved._get_column("actions").describe_storage(0)


def test_large_and_small_episodes_do_not_overwrite_each_other(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [{"observations": rng.random((steps, 1000))} for steps in (3, 200, 2, 2, 700, 130, 132, 5, 1500, 1)]
    tfh5rl.save(tfh5rl.from_episodes(episodes), tmp_path / "a.h5")
    for actual, expected in zip(tfh5rl.open(tmp_path / "a.h5"), episodes, strict=True):
        assert_batches_equal(read_columns(actual), expected)


def test_spec_is_applied_and_limits_are_saved(tmp_path):
    spec = EnvSpec({"x": Field(dtype="float64", source="observations")}, {"actions": Field(low=0, high=9)})
    tfh5rl.save(tfh5rl.from_episodes(make_counter_episodes([3]), spec), tmp_path / "out")
    saved = tfh5rl.open(tmp_path / "out")
    assert (saved.spec.names, sorted(read_columns(saved[0]))) == (["x", "actions"], ["actions", "rewards", "x"])
    assert (saved.spec["x"].dtype, saved.spec["actions"].high) == (np.float64, 9)


def test_merge_preserves_splits_success_and_file_attributes(tmp_path):
    lift = write_robomimic(tmp_path / "a.h5", [[0, 1, 1], [0, 0]], task="lift", robot="arm")
    push = write_robomimic(tmp_path / "b.h5", [[0, 0], [1, 1]], task="push", robot="arm")
    with pytest.warns(UserWarning, match="shape differs between episodes are left out: 'states'"):
        tfh5rl.save(tfh5rl.open([lift, push])[::-1], tmp_path / "out.h5")
    saved = tfh5rl.open(tmp_path / "out.h5")
    assert saved.attrs == {"task": "lift", "robot": "arm"}
    assert [episode.attrs.get("task") for episode in saved] == ["push", "push", "lift", "lift"]
    assert [episode.success for episode in saved] == [True, False, False, True]
    assert [episode.name for episode in saved.subset("valid")] == ["demo_1", "demo_1"]


def test_episodes_may_differ_in_dtype_and_extras_but_not_shape(tmp_path):
    first, second = make_counter_episodes([2, 2])
    second |= {"actions": np.array([0.5, 1.5]), "words": ["up", "down"]}
    tfh5rl.save(tfh5rl.from_episodes([first, second]), tmp_path / "a.h5")
    saved = tfh5rl.open(tmp_path / "a.h5")
    assert [episode["actions"].tolist() for episode in saved] == [[0, 1], [0.5, 1.5]]
    assert ("words" in saved[0], saved[1]["words"].tolist()) == (False, [b"up", b"down"])
    with pytest.raises(DataError, match="episode '1', key 'actions'"):
        tfh5rl.save(tfh5rl.from_episodes([first, second | {"actions": np.zeros((2, 3))}]), tmp_path / "b.h5")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attributes_are_preserved(tmp_path, layout):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([3], final=layout != "d3rlpy"))
    with h5py.File(path, "a") as file:
        file.attrs.update(robot="arm", gains=[1.5, 2], phase=1j)
        file["episode_0"].attrs.update(seed=7, note="é" * 100_000)
    tfh5rl.save(tfh5rl.open(path), tmp_path / "out", layout)
    saved = tfh5rl.open(tmp_path / "out")
    assert (saved.attrs["robot"], list(saved.attrs["gains"]), saved.attrs["phase"]) == ("arm", [1.5, 2], "1j")
    assert (saved[0].attrs["seed"], saved[0].attrs["note"]) == (7, "é" * 100_000)


def test_shuffle_permutes_whole_episodes_by_seed(tmp_path):
    data = make_counter_data([4] * 20)
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        tfh5rl.save(data, tmp_path / name, shuffle=True, seed=seed)
    a, b, c = (get_first_values(tmp_path / name) for name in "abc")
    assert list(range(20)) == sorted(a) != a == b != c
    assert all((np.diff(episode["actions"]) == 1).all() for episode in tfh5rl.open(tmp_path / "a"))


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_file_sizes_approach_but_do_not_exceed_max_bytes(tmp_path, layout, compression):
    data = make_counter_data([300] * 60, final=layout != "d3rlpy")
    tfh5rl.save(data, tmp_path / "out", layout, max_bytes="60kB", compression=compression)
    sizes = [file.stat().st_size for file in (tmp_path / "out").rglob("*.hdf5")]
    assert len(sizes) > 1
    assert 35_000 < max(sizes) <= 60_000
    assert get_first_values(tmp_path / "out") == list(range(60))


def test_oversized_episode_gets_separate_file(tmp_path):
    with pytest.warns(UserWarning, match="1 episodes may be larger"):
        tfh5rl.save(make_counter_data([2, 2, 9000, 2]), tmp_path / "out", max_bytes=50_000)
    assert [get_first_values(file) for file in sorted((tmp_path / "out").iterdir())] == [[0, 1], [2], [3]]


@pytest.mark.filterwarnings("ignore:Saving as")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_episode_larger_than_memory_is_streamed(tmp_path, layout):
    rows = np.broadcast_to(np.arange(1500, dtype=np.float32)[:, None], (1500, 16384))
    ends = np.arange(1500) == 1499
    path = write_flat(tmp_path / "a.h5", observations=rows, actions=ends, rewards=1.0 * ends, terminals=ends)
    data, save = tfh5rl.open(path, memory="1MB"), tfh5rl.save
    tracemalloc.start()
    save(data, tmp_path / "out", layout)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    np.testing.assert_array_equal(tfh5rl.open(tmp_path / "out")[0]["observations"][:1500, ::4095], rows[:, ::4095])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("max_bytes", [None, "30kB"])
def test_overwrite_is_opt_in_and_atomic(tmp_path, layout, max_bytes):
    target = tmp_path / "out.h5"
    tfh5rl.save(make_counter_data([300] * 8, final=layout != "d3rlpy"), target, layout, max_bytes=max_bytes)
    source = tfh5rl.open(target)
    with pytest.raises(DataError, match="overwrite=True"):
        tfh5rl.save(source[:1], target, layout)
    failing = source.assign("rewards", lambda episode: np.ones(300) * (1 // (7000 - int(episode["actions"].flat[0]))))
    with pytest.raises(ZeroDivisionError):
        tfh5rl.save(failing, target, layout, max_bytes=max_bytes, overwrite=True)
    assert (os.listdir(tmp_path), get_first_values(target)) == (["out.h5"], list(range(8)))
    tfh5rl.save(source[::-2], target, layout, max_bytes=None if max_bytes else "30kB", overwrite=True)
    assert (os.listdir(tmp_path), get_first_values(target)) == (["out.h5"], [7, 5, 3, 1])


@pytest.mark.parametrize(("steps", "size_limit"), [(30_000, 100_000), (3, 3000)], ids=["rows", "metadata"])
def test_full_disk_raises_data_error_and_leaves_no_files(tmp_path, steps, size_limit):
    script = """
        import resource, signal, sys, tfh5rl, numpy as np
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        steps, size_limit = map(int, sys.argv[2:])
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
        rows = np.zeros(steps)
        for layout in "tfh5rl", "minari", "d3rlpy":
            episode = {"observations": np.zeros(steps + (layout != "d3rlpy")), "actions": rows, "rewards": rows}
            try:
                tfh5rl.save(tfh5rl.from_episodes([episode] * 3), sys.argv[1], layout)
            except tfh5rl.DataError as error:
                print(error.file, error.problem[:14])
    """
    output = run_python(script, tmp_path / "out", steps, size_limit)
    assert output.splitlines() == [f"{tmp_path / 'out'} Writing failed"] * 3
    assert not os.listdir(tmp_path)


def test_killed_save_preserves_source_and_leaves_no_visible_files(tmp_path):
    tfh5rl.save(make_counter_data([300] * 8), tmp_path / "out")
    script = """if True:
        import os, sys, tfh5rl
        crash = lambda episode: os._exit(9) if episode.name == "7" else episode["rewards"]
        tfh5rl.save(tfh5rl.open(sys.argv[1]).assign("x", crash), sys.argv[1], max_bytes="30kB", overwrite=True)
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == 9
    assert get_first_values(tmp_path) == list(range(8))


@pytest.mark.parametrize("name", ["notes.txt", ".env", "metadata.json", "model.weights.h5"])
def test_directory_with_unrelated_files_is_not_replaced(tmp_path, name):
    tfh5rl.save(make_counter_data([2]), tmp_path)
    write_flat(tmp_path / name, kernel=np.ones((3, 4)), bias=np.ones(4))
    with pytest.raises(DataError, match=f"would delete '{name}'"):
        tfh5rl.save(make_counter_data([2]), tmp_path, overwrite=True)


def test_symlink_is_followed_and_parent_directories_are_created(tmp_path):
    (tmp_path / "link.h5").symlink_to(tmp_path / "far/away/real.h5")
    tfh5rl.save(make_counter_data([2]), tmp_path / "link.h5")
    assert (tmp_path / "link.h5").is_symlink()
    assert get_first_values(tmp_path / "far/away/real.h5") == [0]


@pytest.mark.parametrize("layout", ["tfh5rl", "d3rlpy"])
def test_save_writes_to_open_file(tmp_path, layout):
    with open(tmp_path / "a.h5", "wb") as stream:
        tfh5rl.save(make_counter_data([3, 4]), stream, layout)
        assert get_first_values(tmp_path / "a.h5") == [0, 1]
    stream = io.BytesIO((tmp_path / "a.h5").read_bytes())
    with pytest.raises(DataError, match="not empty"):
        tfh5rl.save(make_counter_data([3]), stream, layout)
    tfh5rl.save(tfh5rl.open(stream)[1:], stream, layout, overwrite=True)
    assert get_first_values(stream) == [1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layout": "minary"}, ValueError, "Did you mean 'minari'"),
        ({"layout": "d3rlpy", "compression": "zstd"}, ValueError, "'gzip', 'lzf'"),
        ({"max_bytes": 0}, ValueError, "at least 1"),
        ({"max_bytes": "large"}, ValueError, "max_bytes"),
        ({"shuffle": True, "seed": -1}, ValueError, "seed"),
        ({"target": "memory://out.h5"}, ValueError, "this machine"),
        ({"target": 3}, TypeError, "path or an open"),
        ({"target": io.StringIO()}, DataError, "binary"),
        ({"target": io.BytesIO(), "layout": "minari"}, DataError, "need a directory"),
    ],
)
def test_invalid_arguments_raise(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        tfh5rl.save(make_counter_data([2], final=True), **{"target": tmp_path / "out"} | arguments)
    assert not os.listdir(tmp_path)


def test_goals_and_shuffle_evidence_are_preserved_or_reported(tmp_path):
    is_goal = np.array([0, 1, 1, 1, 0, 0], np.float32)
    arrays = {"observations": np.ones((6, 2)), "actions": np.ones((6, 2)), "timeouts": np.arange(6) == 5}
    data = tfh5rl.open(write_flat(tmp_path / "a.h5", rewards=is_goal, terminals=is_goal, **arrays))
    with pytest.warns(UserWarning, match="Goals are not kept"):
        tfh5rl.save(data, tmp_path / "b.h5", "d3rlpy")
    data._catalog.shuffled[0] = "the odometer jumps"
    tfh5rl.save(data, tmp_path / "c.h5")
    saved = tfh5rl.open(tmp_path / "c.h5")
    assert saved[0].goals.tolist() == [1, 2, 3]
    with pytest.raises(DataError, match="the odometer jumps"):
        tfh5rl.numpy.windows(saved, 2)
    with pytest.raises(DataError, match="as consecutive steps"):
        tfh5rl.save(saved, tmp_path / "d", "minari")


def test_mixture_is_saved_without_shares(tmp_path):
    with pytest.warns(UserWarning, match="shares are not kept"):
        tfh5rl.save(tfh5rl.mix([make_counter_data([2]), make_counter_data([1, 1])]), tmp_path / "out")
    assert [episode["origin/dataset"].tolist() for episode in tfh5rl.open(tmp_path / "out")] == [[0, 0], [1], [1]]
