"""A save that would lose anything never replaces its source."""

import io
import shutil

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.export.test_saving import get_first_values, make_counter_data, write_robomimic
from tests.factories import make_counter_episodes, write_minari
from tfh5rl import DataError


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_save_rejected(data, target, directory, message, layout="tfh5rl"):
    expected = read_files(directory)
    with pytest.raises(DataError, match=message):
        tfh5rl.save(data, target, layout, overwrite=True)
    assert read_files(directory) == expected


def add_ragged_column(file):
    ragged = file.create_dataset("episode_0/contacts", (3,), h5py.vlen_dtype("f4"))
    for index in range(3):
        ragged[index] = np.ones(index + 1)


@pytest.fixture
def path(tmp_path):
    return write_minari(tmp_path / "a.h5", make_counter_episodes([3, 3]))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (add_ragged_column, "episode_0/contacts"),
        (lambda file: file.update({"calibration/camera": np.eye(4)}), "calibration/camera"),
        (lambda file: file["episode_1/actions"].attrs.update(unit="rad"), "/episode_1/actions@unit"),
        (lambda file: file.create_group("notes").attrs.update(operator="Kim"), "/notes@operator"),
        (lambda file: file.attrs.update(phase=1j), "converted to text: 'phase'"),
        (lambda file: file["episode_0"].attrs.update(key=np.void(b"\xff\x01")), "converted to text: 'key'"),
        (lambda file: file.update({"episode_0/x": np.ones((3, 1)), "episode_1/x": np.ones((3, 2))}), "left out: 'x'"),
    ],
)
def test_source_with_unsaved_content_is_not_replaced(path, tmp_path, modify, message):
    with h5py.File(path, "a") as file:
        modify(file)
    assert_save_rejected(tfh5rl.clean(tfh5rl.open(path)), path, tmp_path, message)


def test_unserved_dataset_warns_for_other_target(path, tmp_path):
    with h5py.File(path, "a") as file:
        add_ragged_column(file)
    with pytest.warns(UserWarning, match="not served .* 'episode_0/contacts'"):
        tfh5rl.save(tfh5rl.open(path), tmp_path / "b.h5")
    assert get_first_values(tmp_path / "b.h5") == [0, 1]


def test_source_is_recognized_through_link_stream_and_directory(path, tmp_path):
    with h5py.File(path, "a") as file:
        add_ragged_column(file)
    (tmp_path / "link.h5").symlink_to(path)
    assert_save_rejected(tfh5rl.open(tmp_path / "link.h5"), path, tmp_path, "contacts")
    assert_save_rejected(tfh5rl.open(path), tmp_path, tmp_path, "contacts")
    with open(path, "r+b") as stream:
        assert_save_rejected(tfh5rl.open(stream), path, tmp_path, "contacts")
        assert_save_rejected(tfh5rl.open(path), stream, tmp_path, "contacts")
    stream = io.BytesIO(path.read_bytes())
    assert_save_rejected(tfh5rl.open(stream), stream, tmp_path, "contacts")


def test_source_with_skipped_episodes_is_not_replaced(path, tmp_path):
    with h5py.File(path, "a") as file:
        del file["episode_1/rewards"]
        file["episode_1/rewards"] = np.ones(9)
    with pytest.warns(UserWarning, match="Left out 1"):
        data = tfh5rl.open(path, on_error="skip")
    assert_save_rejected(data, path, tmp_path, "skipped .* 'episode_1'")


def test_source_is_not_replaced_by_lossy_layout(path, tmp_path):
    assert_save_rejected(tfh5rl.open(path), path, tmp_path, "Final observations", "d3rlpy")
    other = write_robomimic(tmp_path / "b.h5", [[0, 1], [0, 1]])
    assert_save_rejected(tfh5rl.open(other)[:1], other, tmp_path, "Splits are not kept", "minari")


def test_source_with_user_block_is_not_replaced(tmp_path):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([3]), {"userblock_size": 512})
    assert_save_rejected(tfh5rl.open(path), path, tmp_path, "user blocks")


def test_second_file_attributes_are_kept_unless_episode_overrides_them(path, tmp_path):
    with h5py.File(shutil.copy(path, tmp_path / "b.h5"), "a") as file:
        file.attrs["task"] = "push"
    with h5py.File(shutil.copy(path, tmp_path / "c.h5"), "a") as file:
        file.attrs["task"] = "lift"
        for episode in file.values():
            episode.attrs["task"] = "grasp"
    assert_save_rejected(tfh5rl.open(tmp_path), tmp_path, tmp_path, "/@task")
    (tmp_path / "c.h5").unlink()
    tfh5rl.save(tfh5rl.open(tmp_path), tmp_path, overwrite=True)
    assert [episode.attrs.get("task") for episode in tfh5rl.open(tmp_path)] == [None, None, "push", "push"]


def test_requested_drops_do_not_prevent_replacement(tmp_path):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([5, 1, 5]))
    tfh5rl.save(tfh5rl.clean(tfh5rl.open(path)[1:], drop_first=2), path, overwrite=True)
    assert [episode["actions"].tolist() for episode in tfh5rl.open(path)] == [[2002, 2003, 2004]]


@pytest.mark.parametrize("name", ["b.h5", ".hidden.h5", "nested/b.h5"])
def test_directory_with_unopened_rollouts_is_not_replaced(path, tmp_path, name):
    tfh5rl.save(make_counter_data([2]), tmp_path / name)
    assert_save_rejected(tfh5rl.open(path), tmp_path, tmp_path, f"not opened as sources: .*{name}")


def test_file_added_during_save_is_not_deleted(tmp_path):
    tfh5rl.save(make_counter_data([2, 2]), tmp_path / "run")

    def add_file(episode):
        if episode.name == "1":
            write_minari(tmp_path / "run/z.h5", make_counter_episodes([3]))
        return episode["rewards"]

    with pytest.raises(DataError, match=r"z\.h5"):
        tfh5rl.save(tfh5rl.open(tmp_path / "run").assign("x", add_file), tmp_path / "run", overwrite=True)
    assert get_first_values(tmp_path / "run") == [0, 1, 0]


@pytest.mark.parametrize("kind", ["recorder", "replay buffer"])
def test_live_writer_and_later_episodes_prevent_replacement(tmp_path, kind):
    path = tmp_path / ("run" if kind == "recorder" else "ring.h5")
    episode = np.zeros((3, 2)), np.zeros(2), np.ones(2)
    with tfh5rl.Recorder(path) if kind == "recorder" else tfh5rl.ReplayBuffer(path, 100) as writer:
        writer.add_episode(*episode)
        writer.flush()
        stale = tfh5rl.open(path)
        assert_save_rejected(stale, path, tmp_path, "is writing")
        assert_save_rejected(make_counter_data([2]), path, tmp_path, "is writing")
        writer.add_episode(*episode)
    assert_save_rejected(stale, path, tmp_path, "after they were opened")
    tfh5rl.save(tfh5rl.open(path), path, overwrite=True)
    assert tfh5rl.open(path).lengths.tolist() == [2, 2]


def test_previous_target_in_temporary_directory_is_not_deleted(path, tmp_path):
    tfh5rl.save(make_counter_data([2]), tmp_path / ".run.0123abcd.part/old")
    assert_save_rejected(tfh5rl.open(path), tmp_path, tmp_path, r"\.part/old")
