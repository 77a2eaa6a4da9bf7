"""Sampling a buffer while it is filled."""

import functools
import itertools
import os
import threading
import time

import numpy as np
import pytest

import tfh5rl
from tests import oracle
from tests.factories import assert_batches_equal, concatenate_batches
from tests.recording.episodes import KEYS, iter_record_calls, keep_newest_steps, make_counter_episode, record_episodes
from tfh5rl import DataError, EnvSpec, Field, ReplayBuffer

BUILDERS = {
    "windows": {"horizon": 3, "stride": 2},
    "windows dropped": {"horizon": 5, "edge": "drop", "shift": 3},
    "windows offset": {"horizon": 2, "offsets": {"observations": [0, 4]}},
    "dynamics": {"horizon": 3},
    "transitions": {"n_step": 3},
    "episodes": {},
}


@pytest.fixture(params=["numpy", "tf"])
def builders(request):
    return tfh5rl.numpy if request.param == "numpy" else tfh5rl


def read_batches(batches, count):
    return concatenate_batches(itertools.islice(batches, count))


def get_distinct_windows(batch):
    """Return the bytes of each distinct window of `batch`."""
    parts = batch if isinstance(batch, tuple) else (batch,)
    arrays = [part[key] for part in parts for key in sorted(part)]
    return {b"".join(row.tobytes() for row in rows) for rows in zip(*arrays, strict=True)}


def make_random_episodes(count, max_steps=8):
    rng = np.random.default_rng(count)
    return [make_counter_episode(number, rng.integers(max_steps) + 1, bool(rng.integers(2))) for number in range(count)]


def test_epoch_covers_current_contents(builders):
    episodes = make_random_episodes(30)
    with ReplayBuffer(None, 50) as buffer:
        record_episodes(buffer, *episodes[:3])
        batches = builders.transitions(buffer, 2, history=2, shuffle=False, batch_size=8)
        for count in (3, 30):
            record_episodes(buffer, *episodes[3:count])
            assert_batches_equal(
                concatenate_batches(batches),
                oracle.transitions(keep_newest_steps(episodes[:count], 50), KEYS, 2, history=2),
            )
        assert_batches_equal(
            concatenate_batches(builders.dynamics(buffer, 3, shuffle=False, batch_size=-1)),
            oracle.dynamics(keep_newest_steps(episodes, 50), 3, ["observations"]),
        )


def test_epochs_are_reshuffled_reproducibly():
    with ReplayBuffer(None, 50) as buffer:
        record_episodes(buffer, *make_random_episodes(30))
        batches, same_seed_batches = (tfh5rl.numpy.transitions(buffer, seed=1) for _ in range(2))
        orders = [concatenate_batches(item)["actions"].tolist() for item in (batches, batches, same_seed_batches)]
        assert orders[0] == orders[2] != orders[1]
        assert sorted(orders[1]) == buffer[:]["actions"].tolist()
        assert len(concatenate_batches(tfh5rl.numpy.transitions(buffer, drop_remainder=True))["actions"]) == 32


def test_epoch_skips_overwritten_steps(builders):
    with ReplayBuffer(None, 20_000) as buffer:
        for number in range(40):
            buffer.add_episode(**make_counter_episode(number, 500))
        batches = iter(builders.transitions(buffer, batch_size=4, history=2, seed=0))
        yielded = [next(batches)]
        for number in range(40, 70):
            buffer.add_episode(**make_counter_episode(number, 505))
        yielded += batches
        stored_actions = buffer[:]["actions"]
    batch = concatenate_batches(yielded)
    assert {len(item["actions"]) for item in yielded[:-1]} == {4}
    assert (batch["next/observations"][:, :, 0] == batch["actions"][:, None] + [0, 1]).all()
    assert len(set(batch["actions"])) == len(batch["actions"]) < 15_000
    assert set(stored_actions[1:][stored_actions[1:] < 40_000]) <= set(batch["actions"])
    assert batch["actions"].max() < 40_000


@pytest.mark.parametrize("count", [5, 150])
@pytest.mark.parametrize("case", BUILDERS)
def test_live_sampling_covers_exactly_final_windows(case, count):
    def build_windows(episodes):
        return get_distinct_windows(concatenate_batches(build(tfh5rl.from_episodes(episodes), batch_size=size)))

    build, size = functools.partial(getattr(tfh5rl.numpy, case.split()[0]), **BUILDERS[case]), 4
    episodes = (
        [make_counter_episode(n, 6, n % 2 == 0) for n in range(count)]
        if case == "episodes"
        else make_random_episodes(count)
    )
    with ReplayBuffer(None, 5000, lanes=2) as buffer:
        for number, episode in enumerate(episodes):
            record_episodes(buffer, episode, lane=number % 2)
        record_episodes(buffer, make_counter_episode(count, 6), end=False)
        final_windows = (
            build_windows([*episodes, make_counter_episode(count, 7)])
            if case != "episodes"
            else build_windows(episodes)
        )
        if case != "episodes":  # Keep the windows that no continuation of the episode changes.
            continuation = make_counter_episode(count, 30)
            for key, row in (("observations", 7), ("actions", 6), ("rewards", 6)):
                continuation[key][row:] = -1
            final_windows &= build_windows([*episodes, continuation])
        assert (
            get_distinct_windows(
                read_batches(build(buffer, repeat=True, seed=0, batch_size=size), 3 * len(final_windows) + 50)
            )
            == final_windows
        )


def test_live_sampling_is_uniform_and_reproducible():
    with ReplayBuffer(None, 500) as buffer:
        record_episodes(buffer, *make_random_episodes(200))
        build_batches = functools.partial(tfh5rl.numpy.transitions, buffer, repeat=True, seed=3, batch_size=8)
        actions = read_batches(build_batches(), 6000)["actions"]
        assert read_batches(build_batches(), 20)["actions"].tolist() == actions[:160].tolist()
        assert read_batches(build_batches(worker=(1, 2)), 20)["actions"].tolist() != actions[:160].tolist()
    counts = np.unique(actions, return_counts=True)[1]
    assert len(counts) == 500
    assert 0.8 < counts.var() / counts.mean() < 1.2


def test_history_never_pads_overwritten_steps():
    with ReplayBuffer(None, 6) as buffer:
        record_episodes(buffer, make_counter_episode(0, 10))
        batch = read_batches(tfh5rl.numpy.transitions(buffer, history=3, repeat=True, seed=0), 5)
    assert np.unique(batch["observations"][..., 0], axis=0).tolist() == [[t - 2, t - 1, t] for t in range(6, 10)]


@pytest.mark.parametrize("cores", [2, 64])
def test_new_step_is_sampled_within_50_batches(builders, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    spec = EnvSpec({"observations": Field((1,), "float64")}, {"actions": Field((), "int64")})
    with ReplayBuffer(None, 4, spec) as buffer:
        batches = builders.transitions(buffer, repeat=True, batch_size=64, seed=0)
        steps = iter_record_calls(buffer, make_counter_episode(0, 10))
        next(steps), next(steps)
        batches = iter(batches)
        next(batches)
        for action in range(1, 9):  # Each iteration ends at a different offset in a task.
            time.sleep(0.05)  # Every queue fills with batches that lack the step.
            next(steps)
            batch = read_batches(batches, 49)
            assert action in batch["actions"]
            assert not batch["done"].any()
        del batches


def test_windows_are_consistent_during_concurrent_writes(builders):
    stop = threading.Event()

    def write_episodes():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            record_episodes(buffer, make_counter_episode(number, number % 30 + 1, True, width=200))

    with ReplayBuffer(None, 64) as buffer:
        record_episodes(buffer, make_counter_episode(0, 9, True, width=200))
        writer = threading.Thread(target=write_episodes)
        writer.start()
        try:
            batch = read_batches(builders.transitions(buffer, n_step=2, gamma=1, repeat=True, batch_size=8), 300)
        finally:
            stop.set()
            writer.join()
    number, step = np.divmod(batch["actions"], 1000)
    remaining_steps = np.where(number, number % 30 + 1, 9) - step
    assert (batch["observations"] == batch["actions"][:, None]).all()
    assert (batch["next/observations"] == (batch["actions"] + np.minimum(remaining_steps, 2))[:, None]).all()
    assert (batch["terminated"] == (remaining_steps <= 2)).all()
    assert (batch["done"] == (remaining_steps <= 2)).all()


def test_invalid_sampling_requests_raise():
    with ReplayBuffer(None, 10) as buffer:
        with pytest.raises(DataError, match="keys are not known"):
            tfh5rl.numpy.transitions(buffer)
        record_episodes(buffer, make_counter_episode(0, 2), end=False)
        with pytest.raises(DataError, match="no whole window yet"):
            next(iter(tfh5rl.numpy.windows(buffer, 3, repeat=True)))
        for options in ({"weights": np.ones(1)}, {"shuffle": False}, {"batch_size": -1}):
            with pytest.raises(ValueError, match=f"Leave out {next(iter(options))}"):
                tfh5rl.numpy.transitions(buffer, repeat=True, **options)
        batches = tfh5rl.numpy.transitions(buffer, keys=["actions", "origin/step"], repeat=True)
        batch = read_batches(batches, 1)
        assert (batch["origin/step"] == batch["actions"]).all()
    with pytest.raises(DataError, match="closed"):
        next(iter(batches))
