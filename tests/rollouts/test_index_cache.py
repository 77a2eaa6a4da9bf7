import concurrent.futures
import os
import pathlib
import shutil
import time

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import (
    assert_batches_equal,
    concatenate_batches,
    make_counter_episodes,
    make_random_episodes,
    run_python,
    write_minari,
)
from tfh5rl import layouts
from tfh5rl.catalog.serialization import SerializationError, deserialize, serialize
from tfh5rl.io import files
from tfh5rl.io.files import LocalFile
from tfh5rl.layouts import minari
from tfh5rl.rollouts import index_cache, opening


@pytest.fixture
def scans(monkeypatch):
    """A list that gains one element per scan."""
    calls, scan = [], opening.scan_files
    monkeypatch.setattr(opening, "scan_files", lambda *arguments: calls.append(None) or scan(*arguments))
    return calls


@pytest.fixture(autouse=True)
def cache_small_files(monkeypatch):
    monkeypatch.setattr(files, "_MIN_BYTES_FOR_MTIME_WAIT", 0)


@pytest.fixture
def path(tmp_path):
    path = write_minari(tmp_path / "a.hdf5", make_counter_episodes([2, 3]))
    if path.stat().st_ctime_ns % 10_000_000 == 0:
        pytest.skip("The timestamp resolution of this file system is too coarse for new files to be cached.")
    return path


def list_entries():
    return sorted(index_cache.get_cache_directory().glob("*"))


def read_lengths(source, **arguments):
    with tfh5rl.open(source, **arguments) as data:
        return data.lengths.tolist()


def test_second_open_returns_equal_data_without_scan(tmp_path, scans):
    for index, options in enumerate([{}, {"compression": "gzip", "fillvalue": 7}]):
        write_minari(tmp_path / f"{index}.hdf5", make_random_episodes(np.random.default_rng(index)), **options)
    first, second = tfh5rl.open(tmp_path), tfh5rl.open(tmp_path)
    assert len(scans) == 1
    assert (second.spec, second.layout, second.attrs) == (first.spec, first.layout, first.attrs)
    for a, b in zip(first, second, strict=True):
        assert (a.name, a.file, a.terminated, a.attrs, a.keys()) == (b.name, b.file, b.terminated, b.attrs, b.keys())
    assert_batches_equal(
        *(concatenate_batches(tfh5rl.numpy.windows(data, 3, list(data.spec), seed=0)) for data in (first, second))
    )
    assert sorted(os.listdir(tmp_path)) == ["0.hdf5", "1.hdf5"]
    assert len(list_entries()) == 1


def test_index_cache_false_disables_cache(path, scans):
    assert read_lengths(path, index_cache=False) == [2, 3]
    assert not list_entries()
    assert read_lengths(path) == read_lengths(path, index_cache=False)
    assert len(scans) == 3


def test_rewrite_with_same_inode_size_and_mtime_invalidates_entry(path, tmp_path):
    assert read_lengths(path) == [2, 3]
    before, other = path.stat(), write_minari(tmp_path / "b", make_counter_episodes([3, 2]))
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.get_file_stamp(path.stat()) == files.get_file_stamp(before)
    assert read_lengths(path) == [3, 2]


def test_file_is_not_cached_within_timestamp_resolution_of_last_write(path, monkeypatch):
    monkeypatch.setattr(files, "_MIN_BYTES_FOR_MTIME_WAIT", 1 << 30)
    monkeypatch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns + 1000)
    read_lengths(path)
    assert not list_entries()


def test_added_and_removed_files_invalidate_entry(path):
    assert read_lengths(path.parent) == [2, 3]
    write_minari(path.parent / "b.hdf5", make_counter_episodes([4]))
    assert read_lengths(path.parent) == [2, 3, 4]
    path.unlink()
    assert read_lengths(path.parent) == [4]


def test_relative_paths_and_symlinks_do_not_share_entries(tmp_path, monkeypatch):
    for steps in (2, 3):
        (tmp_path / str(steps)).mkdir()
        write_minari(tmp_path / f"{steps}/a.hdf5", make_counter_episodes([steps]))
    for steps in (2, 3, 2, 3):
        monkeypatch.chdir(tmp_path / str(steps))
        (tmp_path / "link").unlink(missing_ok=True)
        (tmp_path / "link").symlink_to(f"{steps}/a.hdf5")
        assert read_lengths("a.hdf5") == read_lengths(tmp_path / "link") == [steps]
        assert tfh5rl.open("a.hdf5")[0].file == "a.hdf5"


def test_modified_external_link_target_is_rescanned(path, tmp_path):
    with h5py.File(tmp_path / "index.hdf5", "w") as file:
        file["episode_0"] = h5py.ExternalLink("a.hdf5", "episode_0")
    assert read_lengths(tmp_path / "index.hdf5") == [2]
    write_minari(path, make_counter_episodes([5]))
    assert read_lengths(tmp_path / "index.hdf5") == [5]


def test_created_modified_or_deleted_sidecar_invalidates_entry(path, monkeypatch, scans):
    def read(root, builder, read=minari.read):
        builder.set_attrs(attrs={"text": (root.file.sibling("sidecar.txt") or b"none").decode()})
        read(root, builder)

    monkeypatch.setattr(minari, "read", read)
    for text in ("none", "one", "two", "none"):
        path.with_name("sidecar.txt").write_text(text)
        if text == "none":
            path.with_name("sidecar.txt").unlink()
        assert tfh5rl.open(path).attrs["text"] == tfh5rl.open(path).attrs["text"] == text
    assert len(scans) == 4


@pytest.mark.parametrize("is_registered", [False, True])
def test_user_layout_is_never_cached(path, monkeypatch, is_registered):
    class SingleEpisodeLayout:
        name, episode = "minari", "episode_0"

        def recognise(self, root):
            return True

        def read(self, root, builder):
            builder.add(self.episode, len(root[self.episode]["actions"]), root[self.episode].arrays())

    assert read_lengths(path) == read_lengths(path, layout="minari") == [2, 3]
    if is_registered:
        monkeypatch.setattr(layouts, "LAYOUTS", [SingleEpisodeLayout()])
    assert read_lengths(path, layout=None if is_registered else SingleEpisodeLayout()) == [2]
    SingleEpisodeLayout.episode = "episode_1"
    assert read_lengths(path, layout=None if is_registered else SingleEpisodeLayout()) == [3]


def test_spec_and_layout_are_part_of_cache_key(path, scans):
    def make_spec(high):
        field = tfh5rl.Field(dtype="float64", low=np.zeros(1), high=np.array([high]), source="observations")
        return tfh5rl.EnvSpec(observations={"x": field})

    for _ in range(2):
        assert [tfh5rl.open(path, spec=make_spec(high)).spec["x"].high for high in (1, 2)] == [1, 2]
        assert "x" not in tfh5rl.open(path).spec
    assert len(scans) == 3
    with pytest.raises(tfh5rl.DataError):
        tfh5rl.open(path, layout="d4rl")


def test_errors_are_reported_on_every_open(path):
    with h5py.File(path, "a") as file:
        del file["episode_0/rewards"]
        file["episode_0/rewards"] = np.zeros(9)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Left out 1"):
            assert read_lengths(path, on_error="skip") == [3]
        with pytest.raises(tfh5rl.DataError, match="rewards"):
            tfh5rl.open(path)


def test_active_recording_is_not_cached(tmp_path):
    with tfh5rl.Recorder(tmp_path / "runs") as recorder:
        for count in (1, 2):
            recorder.add_episode(np.zeros((4, 2)), np.zeros(3), np.zeros(3))
            recorder.flush()
            assert read_lengths(tmp_path / "runs") == [3] * count
        assert not list_entries()
    assert read_lengths(tmp_path / "runs") == read_lengths(tmp_path / "runs") == [3, 3]


def test_edited_source_code_invalidates_entry(path, tmp_path):
    copy = shutil.copytree(pathlib.Path(tfh5rl.__file__).parent, tmp_path / "code/tfh5rl")
    script = "import sys; sys.path.insert(0, sys.argv[1]); import tfh5rl; print(tfh5rl.open(sys.argv[2]).lengths)"
    assert read_lengths(path) == [2, 3]
    with (copy / "catalog/builder.py").open("a") as code:
        code.write(
            "_add = Listing.add\nListing.add = lambda self, name, *a, **k: '0' in name or _add(self, name, *a, **k)"
        )
    assert run_python(script, copy.parent, path) == "[3]\n"


def test_damaged_entries_are_replaced(path, scans):
    read_lengths(path)
    (entry,) = list_entries()
    intact = entry.read_bytes()
    flipped = [
        intact[:offset] + bytes([intact[offset] ^ 1]) + intact[offset + 1 :]
        for offset in [*range(130, 156), *range(0, len(intact), 97)]
    ]
    for count, damaged in enumerate([b"", intact[:140], intact[:-1], intact + b"\0", bytes(len(intact)), *flipped], 2):
        entry.write_bytes(damaged)
        assert read_lengths(path) == [2, 3]
        assert len(scans) == count
        assert entry.read_bytes() == intact


def test_unwritable_cache_directory_is_ignored(path, monkeypatch):
    monkeypatch.setenv(
        "XDG_CACHE_HOME", str(path)
    )  # A regular file, so that creating the directory fails even for root.
    assert read_lengths(path) == read_lengths(path) == [2, 3]


def test_concurrent_writers_leave_only_complete_entries(path, monkeypatch):
    monkeypatch.setattr(index_cache, "MAX_ENTRIES", 1)

    def open_copies(index):
        return read_lengths([path] * (1 + index % 3))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(open_copies, range(60))) == [[2, 3] * (1 + index % 3) for index in range(60)]
    assert all(entry.suffix == ".index" for entry in list_entries())


def test_least_recently_used_entries_are_evicted(path, monkeypatch, scans):
    monkeypatch.setattr(index_cache, "MAX_ENTRIES", 3)
    for copies in (1, 2, 3, 1, 4, 1):
        read_lengths([path] * copies)
        for entry in list_entries():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert (len(list_entries()), len(scans)) == (3, 4)
    limit = 2 * max(entry.stat().st_size for entry in list_entries())
    monkeypatch.setattr(index_cache, "MAX_BYTES", limit)
    for copies in (2, 50):
        read_lengths([path] * copies)
        assert 0 < sum(entry.stat().st_size for entry in list_entries()) <= limit


def test_serialization_round_trips_values_and_rejects_objects(path):
    value = {1: (None, b"\0", "\udc80", np.dtype(">f2"), float("inf")), "a": [np.float32(2), np.array(["x", "yz"])]}
    value["b"] = [np.empty((0, 2), int), np.empty(0, "S3"), np.arange(6).reshape(2, 3).T, np.array(1.5)]
    assert repr(deserialize(np.frombuffer(b"".join(serialize(value)), np.uint8))) == repr(value)
    for other in (np.array([None]), LocalFile(str(path)), len, {1}, np.dtype("i4,f4")):
        with pytest.raises(SerializationError):
            serialize([other])
