"""Ctrl-C at any moment of a writer's calls."""

import contextlib
import itertools
import os
import pathlib
import random
import signal
import sys

import numpy as np
import pytest

import tfh5rl
from tests.factories import run_python
from tests.interrupts import interrupt_at_event, is_lock_free
from tests.recording.envs import AUTORESET_MODES, CounterEnv, make_counter_envs
from tests.recording.episodes import make_counter_episode, record_episodes

KINDS = pytest.mark.parametrize("kind", ["recorder", "buffer"])
LENGTH = 3


def create_sink(kind, directory, capacity=100_000):
    if kind == "recorder":
        return tfh5rl.Recorder(directory)
    return tfh5rl.ReplayBuffer(os.path.join(directory, "ring.hdf5"), capacity)


def record_episode(sink, number, method):
    episode = make_counter_episode(number, LENGTH, True)
    observations, is_last = episode["observations"], np.arange(LENGTH) == LENGTH - 1
    rows = observations[:-1], episode["actions"], observations[1:], episode["rewards"], is_last, np.zeros(LENGTH, bool)
    if method == "step":
        record_episodes(sink, episode)
    elif method == "add_episode":
        sink.add_episode(**episode)
    elif method == "extend":
        sink.extend(*(column[:1] for column in rows))
        sink.extend(*(column[1:] for column in rows))
    elif method == "step_batch":
        for t in range(LENGTH):
            sink.step_batch(*(column[t : t + 1] for column in rows))
    else:
        sink.reset(observations[0])
        sink.step(episode["actions"][0], observations[1], episode["rewards"][0], False, False)
        sink.flush()
        sink.extend(*(column[1:] for column in rows))


def assert_prefixes(directory, completed_numbers):
    """Assert that each episode is stored at most once, as a valid prefix, and is terminated only if complete."""
    lengths = {}
    for episode in tfh5rl.open(directory):
        number = int(episode["actions"][0]) // 1000
        expected = make_counter_episode(number, len(episode))
        assert number not in lengths
        for key in ("observations", "actions", "rewards"):
            assert episode[key].tolist() == expected[key].tolist()
        assert episode.terminated == (len(episode) == LENGTH)
        lengths[number] = len(episode)
    assert [lengths.get(number) for number in completed_numbers] == [LENGTH] * len(completed_numbers)


METHODS = ["step", "add_episode", "extend", "step_batch", "flush"]


@KINDS
@pytest.mark.parametrize("method", METHODS)
def test_interrupt_at_every_call_leaves_usable_writer(kind, method, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", id)
    completed_numbers = [0]
    with create_sink(kind, tmp_path) as sink:
        record_episode(sink, 0, "step")
        for index in itertools.count():
            with interrupt_at_event(index) as interrupts:
                record_episode(sink, 2 * index + 1, method)
            assert is_lock_free(sink._lock)
            record_episode(sink, 2 * index + 2, "step")
            completed_numbers.append(2 * index + 2)
            if not interrupts:
                break
    assert index > 50
    assert_prefixes(tmp_path, completed_numbers)


@KINDS
def test_second_close_completes_interrupted_close(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", id)
    for index in itertools.count():
        sink = create_sink(kind, tmp_path / str(index), 100)
        record_episode(sink, 0, "step")
        record_episodes(sink, make_counter_episode(1, 2), end=False)
        with interrupt_at_event(index) as interrupts:
            sink.close()
        sink.close()
        create_sink(kind, tmp_path / str(index), 100).close()
        assert tfh5rl.open(tmp_path / str(index)).lengths.tolist() == [LENGTH, 2]
        if not interrupts:
            break
    assert index > 20


@pytest.mark.parametrize("mode", [None, *AUTORESET_MODES[:2]])
def test_interrupted_env_records_only_valid_steps(mode, tmp_path):
    env = tfh5rl.RecordEpisodes(make_counter_envs(2, mode, length=10**5) if mode else CounterEnv(10**5), tmp_path)
    action = [1, 1] if mode else 1
    env.reset(seed=0)
    for index in itertools.count():
        env.step(action)
        env.step(action)
        with interrupt_at_event(index) as interrupts:
            env.step(action)
        if not interrupts:
            break
    env.close()
    data = tfh5rl.open(tmp_path)
    assert data.lengths.sum() > index > 10
    assert {tuple(change) for episode in data for change in np.diff(episode["observations"], axis=0)} == {(0, 0, 1)}


def interrupt_by_timer(kind, directory, sink_count, interrupt_count, max_delay):
    """Record under timed interrupts. It sets signal handlers, so it runs in a subprocess."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that arrives in a finalizer or a weakref callback.
    rng, os.fsync = random.Random(0), id
    for sink_index in range(sink_count):
        path, numbers, completed_numbers = os.path.join(directory, str(sink_index)), itertools.count(1), [0]
        with create_sink(kind, path) as sink:
            for _ in range(interrupt_count):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, max_delay))
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        record_episode(sink, number := next(numbers), METHODS[number % len(METHODS)])
                        completed_numbers.append(number)
                    for _ in range(1000):  # The handler may be about to run.
                        os.sched_yield()
                assert is_lock_free(sink._lock)
            record_episode(sink, 0, "step")
        assert_prefixes(path, completed_numbers)


@KINDS
@pytest.mark.parametrize("options", [(1, 1000, 3e-4), (40, 2, 4e-3)], ids=["steady state", "file creation"])
def test_timed_interrupts_leave_usable_writer(kind, options, tmp_path):
    code = f"""
        import sys
        sys.path.insert(0, sys.argv[1])
        from tests.recording.test_interrupts import interrupt_by_timer
        interrupt_by_timer(*sys.argv[2:], *{options})
    """
    run_python(code, pathlib.Path(__file__).parents[2], kind, tmp_path)
