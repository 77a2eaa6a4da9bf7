"""Live writers are detected, and detect the loss of their files."""

import multiprocessing
import os
import shutil
import signal

import numpy as np
import pytest

from tfh5rl import DataError, Recorder, ReplayBuffer
from tfh5rl.native.file_lock import exclude_writers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def add_episode(writer, start=0, step_count=3):
    writer.add_episode(start + np.arange(step_count + 1.0), np.zeros(step_count), np.ones(step_count))


def has_writer(path):
    try:
        with exclude_writers(path):
            return False
    except DataError as error:
        return "Close the writer" in str(error)


def test_shared_directory_lock_lasts_until_last_recorder_closes(tmp_path):
    directory = tmp_path / "a" / "run"
    with Recorder(directory) as first:
        assert has_writer(directory)
        with Recorder(directory) as second:
            add_episode(first), add_episode(second)
        (directory / "export.h5").touch()
        (tmp_path / "link").symlink_to(directory)
        assert all(map(has_writer, [tmp_path, directory, tmp_path / "link", *directory.glob("*.hdf5")]))
        assert not has_writer(directory / "export.h5")
    assert not any(map(has_writer, [tmp_path, directory, *directory.iterdir()]))
    assert len(os.listdir(directory)) == 3


def test_buffer_is_detected_before_first_step(tmp_path):
    path = tmp_path / "a" / "ring.h5"
    with ReplayBuffer(path, 10) as buffer:
        assert all(map(has_writer, [tmp_path, path.parent, path]))
        add_episode(buffer)
        assert has_writer(path)
        assert not has_writer(path.parent / "other.h5")
    assert not has_writer(path)
    assert not has_writer(tmp_path / "missing" / "ring.h5")
    assert os.listdir(path.parent) == ["ring.h5"]
    assert os.listdir(tmp_path) == ["a"]


def test_excluded_path_rejects_writers(tmp_path):
    with ReplayBuffer(tmp_path / "ring.h5", 10) as buffer:
        add_episode(buffer)
    with exclude_writers(tmp_path), pytest.raises(DataError, match="A save is replacing"):
        Recorder(tmp_path)
    with exclude_writers(tmp_path / "ring.h5"), pytest.raises(DataError, match="or a save, is writing"):
        ReplayBuffer(tmp_path / "ring.h5", 10)


def test_locks_end_with_process_despite_live_child(tmp_path):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def record():
        with Recorder(tmp_path / "run"), ReplayBuffer(tmp_path / "ring.h5", 10):
            if not os.fork():
                sender.send(os.getpid())
            signal.pause()

    process = context.Process(target=record)
    process.start()
    child_id = receiver.recv()
    try:
        assert has_writer(tmp_path / "run")
        assert has_writer(tmp_path / "ring.h5")
        process.kill()
        process.join()
        assert not has_writer(tmp_path)
        assert not has_writer(tmp_path / "ring.h5")
    finally:
        process.kill()
        os.kill(child_id, signal.SIGKILL)


def open_writer(kind, directory):
    return Recorder(directory) if kind == "recorder" else ReplayBuffer(directory / "ring.hdf5", 100)


@pytest.mark.parametrize("kind", ["recorder", "buffer"])
@pytest.mark.parametrize("change", ["delete", "move directory", "rename over", "truncate", "copy older over"])
def test_writer_raises_after_file_is_replaced(kind, change, tmp_path):
    writer = open_writer(kind, tmp_path / "run")
    add_episode(writer)
    (path,) = (tmp_path / "run").glob("*.hdf5")
    older = shutil.copy(path, tmp_path / "older")
    add_episode(writer)
    {
        "delete": path.unlink,
        "move directory": lambda: path.parent.rename(tmp_path / "moved"),
        "rename over": lambda: os.replace(older, path),
        "truncate": lambda: os.truncate(path, 0),
        "copy older over": lambda: shutil.copy(older, path),
    }[change]()
    for call in (lambda: add_episode(writer), writer.flush, writer.close):
        with pytest.raises(DataError, match="deleted, moved or replaced"):
            call()
    assert writer.closed
