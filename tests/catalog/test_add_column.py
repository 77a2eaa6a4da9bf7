"""A layout provides a key through its own `Column`."""

import pickle

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import concatenate_batches
from tfh5rl.columns.memory import MemoryColumn
from tfh5rl.rollouts import index_cache


class ColumnLayout:
    """Adds each group as an episode. Where a group has a `values` attribute, that is its `observations` column."""

    name = "column"

    def recognise(self, root):
        return True

    def read(self, root, builder):
        builder.set_roles("observations", "actions")
        groups = [root[name] for name in root]
        for group in groups:
            builder.add(group.path, len(group["actions"]), group.arrays())
        builder.add_column("observations", MemoryColumn([group.attrs.get("values") for group in groups]))
        if root.attrs.get("is_damaged"):
            raise tfh5rl.DataError("The sidecar file is damaged.")


def write_file(path, *observations, hdf5_episodes=(), is_damaged=False):
    """Write an episode of two steps for each of `observations`."""
    with h5py.File(path, "w") as file:
        file.attrs["is_damaged"] = is_damaged
        for index, values in enumerate(observations):
            group = file.create_group(str(index))
            group["actions"] = [0, 1]
            if index in hdf5_episodes:
                group["observations"] = values
            else:
                group.attrs["values"] = values
    return path


def read_observations(data):
    return [episode["observations"].tolist() for episode in data]


@pytest.fixture
def mixed_data(tmp_path):
    write_file(tmp_path / "a.h5", [0, 1, 2], [3, 4])
    write_file(tmp_path / "b.h5", [5, 6, 7], hdf5_episodes=[0])
    write_file(tmp_path / "c.h5", [8, 9], [10, 11, 12], hdf5_episodes=[0])
    return tfh5rl.open(tmp_path, layout=ColumnLayout())


def test_added_columns_mix_with_hdf5_segments(mixed_data):
    assert read_observations(mixed_data) == [[0, 1, 2], [3, 4], [5, 6, 7], [8, 9], [10, 11, 12]]
    assert mixed_data.spec.observation_names == ["observations"]
    column = mixed_data._get_column("observations")
    assert [column.describe_storage(episode) for episode in (1, 2)] == ["in memory", "contiguous"]


def test_shuffled_windows_read_from_every_source(mixed_data):
    batch = concatenate_batches(tfh5rl.numpy.windows(mixed_data, 1, ["observations"], seed=0))
    assert sorted(batch["observations"].ravel().tolist()) == [0, 1, 3, 4, 5, 6, 8, 9, 10, 11]


def test_added_column_is_picklable(mixed_data):
    assert read_observations(pickle.loads(pickle.dumps(mixed_data[[4, 2]]))) == [[10, 11, 12], [5, 6, 7]]


def test_dtypes_are_promoted_across_columns(tmp_path):
    write_file(tmp_path / "a.h5", [1, 2])
    write_file(tmp_path / "b.h5", [0.5, 1.5])
    data = tfh5rl.open(tmp_path, layout=ColumnLayout())
    assert (read_observations(data), data[0]["observations"].dtype) == ([[1, 2], [0.5, 1.5]], np.float64)


@pytest.mark.parametrize("row_count", [1, 4])
def test_wrong_row_count_raises_or_skips_episode(tmp_path, row_count):
    path = write_file(tmp_path / "a.h5", [0, 1], np.arange(row_count), [2, 3])
    with pytest.raises(tfh5rl.DataError, match=f"has {row_count} rows") as caught:
        tfh5rl.open(path, layout=ColumnLayout())
    assert (caught.value.file, caught.value.episode, caught.value.key) == (str(path), "1", "observations")
    with pytest.warns(UserWarning, match=f"has {row_count} rows"):
        assert read_observations(tfh5rl.open(path, layout=ColumnLayout(), on_error="skip")) == [[0, 1], [2, 3]]


def test_skipped_file_does_not_shift_later_columns(tmp_path):
    for index in range(3):
        write_file(tmp_path / f"{index}.h5", [index, 9], is_damaged=index == 1)
    with pytest.warns(UserWarning, match="sidecar"):
        assert read_observations(tfh5rl.open(tmp_path, layout=ColumnLayout(), on_error="skip")) == [[0, 9], [2, 9]]


@pytest.mark.parametrize(("episode_count", "message"), [(2, "2 lengths.*for 1 episodes"), (1, "'actions' twice")])
def test_invalid_add_column_call_raises(tmp_path, episode_count, message):
    class InvalidLayout(ColumnLayout):
        def read(self, root, builder):
            super().read(root, builder)
            builder.add_column("actions", MemoryColumn([np.zeros(2)] * episode_count))

    with pytest.raises(ValueError, match=message):
        tfh5rl.open(write_file(tmp_path / "a.h5", [0, 1]), layout=InvalidLayout())


def test_catalog_with_added_column_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_is_built_in", lambda layout: True)
    monkeypatch.setattr("tfh5rl.io.files.LocalFile.get_version", lambda file: "1")
    assert read_observations(tfh5rl.open(write_file(tmp_path / "a.h5", [0, 1]), layout=ColumnLayout())) == [[0, 1]]
    assert not list(index_cache.get_cache_directory().glob("*"))
