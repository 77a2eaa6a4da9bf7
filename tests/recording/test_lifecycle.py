"""Timed stores, SIGTERM, and writers that are garbage collected."""

import errno
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import h5py
import pytest

import tfh5rl
from tests.factories import run_python
from tests.recording.episodes import assert_episodes_equal, make_counter_episode, record_episodes
from tests.recording.test_interrupts import KINDS, create_sink
from tfh5rl import DataError
from tfh5rl.recording import lifecycle


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(lifecycle, "_STORE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(lifecycle, "_POLL_SECONDS", 0.001)


def count_steps(directory):
    try:
        return tfh5rl.open(directory).lengths.sum()
    except DataError:
        return 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sigterm_preserves_stalled_steps_in_parent_and_child(tmp_path):
    code = """
        import os, signal, sys, tfh5rl
        sinks = [tfh5rl.Recorder(sys.argv[1]), tfh5rl.ReplayBuffer(sys.argv[1] + "/ring.hdf5", 100_000)]
        sinks[0].reset(0)
        if is_child := not os.fork():
            del sinks[1]
        for sink in sinks:
            sink.reset(0)
            for t in range(100):
                sink.step(0, t + 1, 0, False, False)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        signal.pause()
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code), tmp_path], process_group=0) as process:
        try:
            wait_until(lambda: count_steps(tmp_path) == 300)
        finally:
            os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM
    assert [episode["observations"].tolist() for episode in tfh5rl.open(tmp_path)] == [list(range(101))] * 3


@KINDS
def test_failed_timed_store_raises_at_next_step_without_loss(kind, tmp_path, monkeypatch, short_timeout):
    def fail_write(*_):
        failed.set()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    failed, episode = threading.Event(), make_counter_episode(0, 3)
    with create_sink(kind, tmp_path) as sink:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", fail_write)
            with sink._lock:
                record_episodes(sink, make_counter_episode(0, 2), end=False)
            assert failed.wait(30)
            with pytest.raises(DataError, match="No space left"):
                sink.step(2, episode["observations"][3], 1, False, False)
        wait_until(lambda: count_steps(tmp_path) == 3)
    assert_episodes_equal(tfh5rl.open(tmp_path), [episode])


def test_timed_stores_do_not_race_with_new_infos_or_endings(tmp_path, short_timeout):
    with tfh5rl.Recorder(tmp_path) as recorder:
        for _ in range(5):
            recorder.reset(0)
            for t in range(1, 41):
                recorder.step(0, t, 0, t == 40, False, {f"key{t // 8}": t if t % 2 else float(t)})
                time.sleep(0.0003)
    data = tfh5rl.open(tmp_path)
    assert data.terminated.tolist() == [True] * 5
    for episode in data:
        assert sum(episode[f"infos/key{index}"] for index in range(6)).tolist() == list(range(41))


def test_only_overdue_lanes_store_segment(tmp_path, monkeypatch):
    now = 1.0
    monkeypatch.setattr(lifecycle, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(lifecycle, "time", type("Clock", (), {"monotonic": lambda: now, "sleep": time.sleep}))
    with tfh5rl.Recorder(tmp_path) as recorder:
        record_episodes(recorder, make_counter_episode(0, 5), lane=0, end=False)
        wait_until(lambda: recorder._queue.open_episodes[0].waiting_since)
        now += 0.5
        record_episodes(recorder, make_counter_episode(1, 5), lane=1, end=False)
        now += 0.2
        wait_until(lambda: count_steps(tmp_path) == 5)
        recorder.step(1005, [1006.0], 502.5, True, False, lane=1)
    (path,) = tmp_path.glob("*.hdf5")
    with h5py.File(path) as file:
        assert file["tfh5rl/state"][0] == 2


@KINDS
def test_unreachable_writer_in_reference_cycle_stores_steps(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "_CLOSE_TIMEOUT_SECONDS", 30)
    episodes = [make_counter_episode(number, 2) for number in range(8)]
    for generation, (stored, waiting) in enumerate(zip(episodes[::2], episodes[1::2], strict=True)):
        sink = create_sink(kind, tmp_path)
        sink.cycle = sink if generation else None
        gc.collect(max(0, generation - 1))  # The order of finalizers depends on the objects' generations.
        record_episodes(sink, stored)
        record_episodes(sink, waiting, end=False)
        del sink
        gc.collect()
    assert_episodes_equal(tfh5rl.open(tmp_path), episodes)


def test_collection_does_not_block_on_lock_and_exit_completes_close(tmp_path):
    code = """
        import gc, io, sys, threading, h5py, tfh5rl

        class BlockingFile(io.BytesIO):
            def write(self, data):
                inside_h5py.set()
                with user_lock:
                    return super().write(data)

        inside_h5py, user_lock = threading.Event(), threading.Lock()
        recorder = tfh5rl.Recorder(sys.argv[1])
        recorder.cycle = recorder
        with user_lock:
            threading.Thread(target=lambda: h5py.File(BlockingFile(), "w").close()).start()
            inside_h5py.wait()
            recorder.reset(0)
            recorder.step(0, 1, 0, False, False)
            del recorder
            gc.collect()
    """
    run_python(code, tmp_path)
    assert [episode["observations"].tolist() for episode in tfh5rl.open(tmp_path)] == [[0, 1]]


def test_timed_store_does_not_deadlock_with_h5py_callback(tmp_path):
    code = """
        import faulthandler, io, sys, time, h5py, tfh5rl
        faulthandler.dump_traceback_later(60, exit=True)

        def record_slowly(*_):
            recorder.reset(0)
            recorder.step(0, 1, 0, False, False)
            while not recorder._queue._is_store_overdue:  # The timer thread tries to create the first file.
                time.sleep(0.01)
            recorder.step(0, 2, 0, True, False)

        with h5py.File(io.BytesIO(), "w") as source, tfh5rl.Recorder(sys.argv[1]) as recorder:
            source["episode"] = 0
            source.visititems(record_slowly)
    """
    run_python(code, tmp_path)
    assert tfh5rl.open(tmp_path)[0]["observations"].tolist() == [0, 1, 2]


@KINDS
def test_close_reports_failed_release_once(kind, tmp_path, monkeypatch):
    def fail_release():
        release()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    sink = create_sink(kind, tmp_path)
    release = sink._queue.writer.close
    monkeypatch.setattr(sink._queue.writer, "close", fail_release)
    with pytest.raises(DataError, match="Input/output error"):
        sink.close()
    sink.close()
