"""Kills, interruptions and full disks."""

import contextlib
import errno
import fcntl
import itertools
import os
import pathlib
import shutil
import signal
import stat
import sys

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import run_python
from tests.recording.episodes import (
    assert_episodes_equal,
    iter_record_calls,
    keep_newest_steps,
    make_counter_episode,
    record_episodes,
)
from tfh5rl import DataError
from tfh5rl.native import files
from tfh5rl.utils.atomic import sync_path

KINDS = pytest.mark.parametrize("kind", ["recorder", "buffer"])
CAPACITY, WIDTH = 120, 700


def create_sink(kind, directory):
    if kind == "recorder":
        return tfh5rl.Recorder(directory, max_bytes="512KiB")
    return tfh5rl.ReplayBuffer(pathlib.Path(directory, "ring.hdf5"), CAPACITY)


def make_planned_episode(number):
    """Return episode `number`. Runs of one-step episodes make a ring grow."""
    return make_counter_episode(number, 1 if number // 40 % 2 else number * 7 % 60 + 1, True, WIDTH)


def assert_valid_after_failure(kind, directory, first, finished):
    """Assert that the episodes from `first` up to `finished` are complete, followed by at most a valid prefix."""
    for path in pathlib.Path(directory).glob("*.hdf5"):
        with h5py.File(path) as file:
            assert file["observations"][-1].shape == (WIDTH,)
    try:
        data = tfh5rl.open(directory)
    except DataError as error:
        if finished > first or "holds no" not in str(error):
            raise
        return
    number, step = divmod(int(data[-1]["actions"][-1]), 1000)
    full_episode = make_planned_episode(number)
    assert number in (finished - 1, finished)
    assert number == finished or step + 1 == len(full_episode["actions"])
    expected = [
        *map(make_planned_episode, range(first, number)),
        make_counter_episode(number, step + 1, step + 1 == len(full_episode["actions"]), WIDTH),
    ]
    assert_episodes_equal(data, expected if kind == "recorder" else keep_newest_steps(expected, CAPACITY))


def kill_at_random_times(kind, parent, kill_count):
    """Kill recording children and verify their files. It forks, so it runs in a subprocess."""
    import mmap
    import time

    rng, progress = np.random.default_rng(0), np.ndarray(1, np.int64, mmap.mmap(-1, 8))
    for trial in range(kill_count):
        directory, first = os.path.join(parent, str(trial)), int(rng.integers(80))
        os.mkdir(directory)
        progress[0] = -1
        if not (child := os.fork()):
            sink = create_sink(kind, directory)
            for number in itertools.count(first):
                progress[0] = number
                record_episodes(sink, make_planned_episode(number))
        while progress[0] < first + trial % 3 * 20:
            assert not os.waitpid(child, os.WNOHANG)[0]
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, 0.01))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert_valid_after_failure(kind, directory, first, int(progress[0]))
        with create_sink(kind, directory) as sink:
            record_episodes(sink, make_counter_episode(999, 3, True, WIDTH))
        data = tfh5rl.open(directory)
        assert_episodes_equal(data[-1:], [make_counter_episode(999, 3, True, WIDTH)])
        for episode in data[-2:-1]:
            number, step = divmod(int(episode["actions"][-1]), 1000)
            assert episode.terminated == (step + 1 == len(make_planned_episode(number)["actions"]))


@KINDS
def test_sigkill_at_random_times(kind, tmp_path):
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from tests.recording.test_failures import kill_at_random_times
        kill_at_random_times(*sys.argv[2:], kill_count=15)
    """
    run_python(code, pathlib.Path(__file__).parents[2], kind, tmp_path)


@KINDS
def test_files_are_valid_after_every_partial_write(kind, tmp_path, monkeypatch):
    def write_half_and_verify(descriptor, data, offset):
        data = bytes(data)
        byte_count = write(descriptor, data[: len(data) // 2 + 4096], offset)
        assert_valid_after_failure(kind, tmp_path, 38, number)
        return byte_count

    write = os.pwrite
    with create_sink(kind, tmp_path) as sink:
        for number in range(38, 58):
            with monkeypatch.context() as patch:
                if number in (40, 53, 56):
                    patch.setattr(os, "pwrite", write_half_and_verify)
                record_episodes(sink, make_planned_episode(number))
    assert len(tfh5rl.open(tmp_path)) == 20


@KINDS
@pytest.mark.parametrize("free_bytes", [0, 3000, 100_000, 700_000])
def test_full_disk_preserves_data_and_recording_resumes(kind, free_bytes, tmp_path, monkeypatch):
    def write_until_full(descriptor, data, offset):
        nonlocal free_bytes
        if not free_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        byte_count = write(descriptor, bytes(data)[:free_bytes], offset)
        free_bytes -= byte_count
        return byte_count

    def fill_disk():
        for number in itertools.count():
            started_episodes.append(make_planned_episode(number))
            record_episodes(sink, started_episodes[-1])

    write, sink, started_episodes = os.pwrite, create_sink(kind, tmp_path), []
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_until_full)
        for attempt in (fill_disk, sink.close):
            with pytest.raises(DataError, match=r"No space left on device.*intact"):
                attempt()
    assert_valid_after_failure(kind, tmp_path, 0, len(started_episodes) - 1)
    record_episodes(sink, make_counter_episode(999, 3, True, WIDTH))
    sink.close()
    data = tfh5rl.open(tmp_path)
    assert_episodes_equal(data[-1:], [make_counter_episode(999, 3, True, WIDTH)])
    assert data[-2]["actions"][-1] // 1000 == len(started_episodes) - 1
    assert not list(tmp_path.glob(".*"))


@KINDS
@pytest.mark.parametrize("write_index", range(5))
def test_interrupted_write_stores_episode_once(kind, write_index, tmp_path, monkeypatch):
    def write_and_interrupt(*arguments):
        byte_count = write(*arguments)
        if next(count) == write_index:
            raise KeyboardInterrupt
        return byte_count

    write, count = os.pwrite, itertools.count()
    with create_sink(kind, tmp_path) as sink:
        record_episodes(sink, make_counter_episode(0, 3, True))
        monkeypatch.setattr(os, "pwrite", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            record_episodes(sink, make_counter_episode(1, 3, True))
    assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(0, 3, True), make_counter_episode(1, 3, True)])


@KINDS
def test_flush_and_close_sync_every_dirty_file(kind, tmp_path, monkeypatch):
    def track_inodes(call, callback):
        return lambda descriptor, *rest: (callback(os.fstat(descriptor).st_ino), call(descriptor, *rest))[1]

    dirty = {tmp_path.stat().st_ino}
    monkeypatch.setattr(os, "pwrite", track_inodes(os.pwrite, dirty.add))
    monkeypatch.setattr(os, "fsync", track_inodes(os.fsync, dirty.discard))
    with create_sink(kind, tmp_path) as sink:
        for t, _ in enumerate(iter_record_calls(sink, make_counter_episode(0, 300, width=WIDTH))):
            if t % 150 == 149:
                assert dirty
                sink.flush()
                assert not dirty
        record_episodes(sink, make_counter_episode(1, 200, width=WIDTH))
        assert dirty
    assert not dirty


@KINDS
@pytest.mark.parametrize("max_write_bytes", [10_000, None])
def test_vectored_writes_of_large_rows_match_checksums(kind, max_write_bytes, tmp_path, monkeypatch):
    def write_prefix(descriptor, rows, offset):
        return os.pwrite(descriptor, b"".join(rows)[:max_write_bytes], offset)

    if max_write_bytes:
        monkeypatch.setattr(os, "pwritev", write_prefix)
    monkeypatch.setattr(os, "fsync", id)
    episodes = [make_counter_episode(number, number * 7 % 60 + 1, True, 1100) for number in range(20)]
    with create_sink(kind, tmp_path / "run") as sink:
        record_episodes(sink, *episodes)
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")  # A reader verifies the checksums of a copy.
    assert_episodes_equal(tfh5rl.open(copy), episodes if kind == "recorder" else keep_newest_steps(episodes, CAPACITY))


def test_temporary_buffer_is_never_synced(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("fsync was called"))
    with tfh5rl.ReplayBuffer(None, 10) as buffer:
        record_episodes(buffer, make_counter_episode(0, 3))
        buffer.flush()
        assert len(buffer) == 3


def test_sync_uses_fullfsync_on_macos(tmp_path, monkeypatch):
    commands = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
        sync_path(tmp_path)
    assert commands == [51]


@KINDS
@pytest.mark.parametrize("failure", ["unreadable parent", "no directory fsync"])
def test_flush_succeeds_without_directory_sync(kind, failure, tmp_path, monkeypatch):
    def open_except_parent(path, *arguments):  # What mode 0711 does to any user but root.
        if os.fspath(path) == str(tmp_path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real_open(path, *arguments)

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    real_open = os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, *(("open", open_except_parent) if "parent" in failure else ("fsync", sync_only_files)))
        with create_sink(kind, tmp_path / "run") as sink:
            record_episodes(sink, make_counter_episode(0, 3))
            sink.flush()
    assert_episodes_equal(tfh5rl.open(tmp_path / "run"), [make_counter_episode(0, 3)])


def test_missing_flock_fails_buffer_but_not_recorder(tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with pytest.raises(DataError, match="does not support flock"):
        create_sink("buffer", tmp_path)
    assert os.listdir(tmp_path) == []
    with create_sink("recorder", tmp_path) as recorder:
        record_episodes(recorder, make_counter_episode(0, 3))
    assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(0, 3)])


@KINDS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_signal_in_hdf5_callback_raises_keyboard_interrupt(kind, number, tmp_path, monkeypatch):
    def interrupt_and_write(self, data):
        signal.raise_signal(number)
        return write(self, data)

    write, handler = files._WriteCaptureStream.write, signal.signal(number, signal.default_int_handler)
    with create_sink(kind, tmp_path) as sink:
        with monkeypatch.context() as patch:
            patch.setattr(files._WriteCaptureStream, "write", interrupt_and_write)
            with pytest.raises(KeyboardInterrupt):
                record_episodes(sink, make_counter_episode(0, 3, True))
        assert signal.signal(number, handler) is signal.default_int_handler
    assert_episodes_equal(tfh5rl.open(tmp_path), [make_counter_episode(0, 3, True)])


def test_file_creation_inside_h5py_callback_does_not_deadlock(tmp_path):
    code = """
        import faulthandler, io, sys, h5py, tfh5rl
        faulthandler.dump_traceback_later(60, exit=True)
        with h5py.File(io.BytesIO(), "w") as source, tfh5rl.Recorder(sys.argv[1]) as recorder:
            source["episode"] = [4, 5]
            source.visititems(lambda _, observations: recorder.add_episode(observations[()], [0], [0]))
    """
    run_python(code, tmp_path)
    assert tfh5rl.open(tmp_path)[0]["observations"].tolist() == [4, 5]


def interrupt_store(sink, opcode_index, monkeypatch):
    """Make the next `store` raise at this bytecode of the writer's modules. The returned list shows if it did."""
    counter, interruptions, store = itertools.count(), [], sink._queue.writer.store
    file_names = {"log_writer.py", "segments.py", "ring_writer.py", "generation_writer.py", "files.py"}

    def trace(frame, event, _):
        path, name = pathlib.Path(frame.f_code.co_filename), frame.f_code.co_name
        is_writer = path.parent.name == "native" and path.name in file_names
        if not is_writer or name in ("close", "create_temporary"):
            return None
        frame.f_trace_opcodes = "_WriteCaptureStream" not in frame.f_code.co_qualname
        if event == "opcode" and next(counter) == opcode_index:
            interruptions.append(name)
            raise KeyboardInterrupt
        return trace

    def traced_store(*arguments):
        monkeypatch.setattr(sink._queue.writer, "store", store)
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            store(*arguments)
        finally:
            sys.settrace(previous)

    monkeypatch.setattr(sink._queue.writer, "store", traced_store)
    return interruptions


@KINDS
def test_interrupt_at_each_store_bytecode_stores_steps_once(kind, tmp_path, monkeypatch):
    """Each episode is interrupted at the next bytecode, and then continues, so that the retried segment is longer."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    sink = tfh5rl.Recorder(tmp_path / "a") if kind == "recorder" else tfh5rl.ReplayBuffer(tmp_path / "a/a.h5", 30_000)
    episodes = []
    with sink:
        for opcode_index in itertools.count():
            episodes.append(make_counter_episode(opcode_index, 4, True))
            for step, _ in enumerate(iter_record_calls(sink, episodes[-1])):
                if step == 1 and opcode_index % 2:
                    sink.flush()
                if step == 2:
                    interruptions = interrupt_store(sink, opcode_index, monkeypatch)
                    with contextlib.suppress(KeyboardInterrupt):
                        sink.flush()
            if not interruptions:
                break
        shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert len(episodes) > 300
    for name in ("a", "copy"):
        assert_episodes_equal(tfh5rl.open(tmp_path / name), episodes)


@KINDS
def test_interrupted_file_rotation_leaves_usable_writer(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    # The fourth episode exceeds the first file.
    episodes = [make_counter_episode(number, 1, True, 9000) for number in range(4)]
    for opcode_index in itertools.count(0, 97):
        directory = tmp_path / str(opcode_index)
        is_log = kind == "recorder"
        with (
            tfh5rl.Recorder(directory, max_bytes=500_000)
            if is_log
            else tfh5rl.ReplayBuffer(directory / "a.h5", 8) as sink
        ):
            record_episodes(sink, *episodes[:3])
            old_inodes = {path.stat().st_ino for path in directory.glob("*.h*5")}
            interruptions = interrupt_store(sink, opcode_index, monkeypatch)
            with contextlib.suppress(KeyboardInterrupt):
                record_episodes(sink, episodes[3])
        assert {path.stat().st_ino for path in directory.glob("*.h*5")} - old_inodes
        assert_episodes_equal(tfh5rl.open(directory), episodes)
        shutil.rmtree(directory)
        if not interruptions:
            break
