"""`tfh5rl.open`."""

import gc
import multiprocessing
import pickle
import zlib

import h5py
import pytest

import tfh5rl
from tests.factories import make_counter_episodes, run_python, write_minari
from tests.trees import assert_open_raises, get_first_values, make_vectors, read_full_epoch, write_tree


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "more").mkdir()
    for name, steps in {"run_10.hdf5": 10, "run_2.H5": 2, "more/run_1.h5": 1, ".hidden.h5": 5}.items():
        write_minari(tmp_path / name, make_counter_episodes([steps]))
    (tmp_path / "notes.txt").write_text("no data")
    return tmp_path


def test_open_accepts_directory_glob_url_and_stream(directory):
    def get_lengths(source):
        return tfh5rl.open(source).lengths.tolist()

    assert get_lengths(directory) == get_lengths(str(directory / "*")) == [1, 2, 10]
    assert get_lengths(f"{directory}/run_*") == [2, 10]
    assert get_lengths([directory / "run_10.hdf5", f"file://{directory}/more"]) == [10, 1]
    with (directory / "run_2.H5").open("rb") as stream:
        assert get_lengths([stream, directory / "more"]) == [2, 1]


def test_open_rejects_invalid_arguments(directory):
    for error, match, options in [
        (ValueError, "on_error", {"on_error": "ignore"}),
        (ValueError, "memory", {"memory": "lots"}),
        (TypeError, "EnvSpec", {"spec": ["obs"]}),
        (TypeError, "source", {"source": 3}),
        (tfh5rl.DataError, "no episodes", {"source": []}),
    ]:
        with pytest.raises(error, match=match):
            tfh5rl.open(**{"source": directory} | options)
    with (directory / "notes.txt").open() as text:
        assert_open_raises(text, "mode 'rb'")


def test_origin_keys_number_episodes_across_files(directory):
    batch = read_full_epoch(
        tfh5rl.numpy.windows, tfh5rl.open(directory)[[1, 0]], 1, keys=["origin/episode", "origin/step"]
    )
    assert (batch["origin/episode"].ravel().tolist(), batch["origin/step"].ravel().tolist()) == ([1, 1, 0], [0, 1, 0])


def test_close_invalidates_views(directory):
    with tfh5rl.open(directory) as data:
        view = data[1:]
        assert view[0].attrs == {"id": 0}
    with pytest.raises(tfh5rl.DataError, match="closed"):
        view[0]["actions"]
    h5py.File(directory / "run_2.H5", "a").close()


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "r", "locking": False}, {"mode": "r+"}], ids=str)
def test_open_reads_file_already_open_in_h5py(tmp_path, options):
    path = write_tree(
        tmp_path / "a.h5", {"obs": make_vectors(1, 2), "act": [1, 2], "task": ["a", "b"], "@robot": "arm"}
    )
    with h5py.File(path, **options) as h5py_file:
        with tfh5rl.open(path) as data:
            assert (get_first_values(data, "obs"), data[0]["task"].tolist(), data.attrs) == (
                [[1, 2]],
                [b"a", b"b"],
                {"robot": "arm"},
            )
        assert h5py_file["act"][1] == 2


def read_episodes(data):
    return [(episode["observations"].tolist(), episode["twice"].tolist(), episode.attrs) for episode in data]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_pickled_copy_and_forked_child_read_same_rows(tmp_path):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([3, 4, 5]), compression="gzip")
    data = tfh5rl.open(path)[1:].assign("twice", lambda episode: 2 * episode["actions"])
    expected = read_episodes(data)
    assert read_episodes(pickle.loads(pickle.dumps(data))) == expected
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(read_episodes(data)))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert results.get() == expected


def test_unrequested_key_is_not_read(tmp_path):
    with h5py.File(write_tree(tmp_path / "a.h5", {"observations": make_vectors(1, 2), "actions": [1, 2]}), "a") as file:
        file["rewards"], file["terminals"] = [1.0, 1], [0, 0]
        corrupt = file.create_dataset("infos/video", (2, 99), "f4", chunks=(2, 99), compression="gzip")
        corrupt.id.write_direct_chunk((0, 0), zlib.compress(b"too short"))
    data = tfh5rl.open(tmp_path)
    assert read_full_epoch(tfh5rl.numpy.windows, data, 1)["actions"].tolist() == [[1], [2]]
    with pytest.raises(tfh5rl.DataError, match="infos/video"):
        data[0]["infos/video"]


def test_open_and_read_import_no_framework(directory):
    code = """
        import sys, tfh5rl
        next(iter(tfh5rl.numpy.windows(tfh5rl.open(sys.argv[1]), 2)))
        print({"tensorflow", "keras", "gymnasium"} & set(sys.modules))
    """
    assert run_python(code, directory).strip() == "set()"


def test_garbage_collected_rollouts_release_file(tmp_path):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([3]))
    assert "absent" not in tfh5rl.open(path)[0].attrs
    gc.collect()
    with h5py.File(path, "w") as file:
        assert not len(file)
