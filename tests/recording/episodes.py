"""Recording test episodes, and comparing them with what is read back."""

import numpy as np

from tests.factories import assert_batches_equal

KEYS = ["observations", "actions", "rewards"]


def make_counter_episode(number, steps, terminated=False, width=1):
    """Return an episode whose observation at step t is `1000 * number + t`."""
    rows = 1000 * number + np.arange(steps + 1)
    return {
        "observations": np.repeat(rows[:, None], width, axis=1).astype(np.float64),
        "actions": rows[:-1],
        "rewards": rows[:-1] / 2,
        "terminated": terminated,
    }


def iter_record_calls(sink, episode, lane=0, end=True):
    """Record `episode`, and yield after each call to `sink`."""
    steps = len(episode["actions"])
    yield sink.reset(episode["observations"][0], lane=lane)
    for t in range(steps):
        is_last = end and t == steps - 1
        flags = is_last and episode["terminated"], is_last and not episode["terminated"]
        yield sink.step(episode["actions"][t], episode["observations"][t + 1], episode["rewards"][t], *flags, lane=lane)


def record_episodes(sink, *episodes, lane=0, end=True):
    for episode in episodes:
        list(iter_record_calls(sink, episode, lane, end))


def keep_newest_steps(episodes, capacity):
    """Return the suffix of `episodes` that a ring of `capacity` steps retains."""
    newest = []
    for episode in reversed(episodes):
        if capacity > 0:
            dropped_count = max(0, len(episode["actions"]) - capacity)
            newest.insert(0, episode | {key: episode[key][dropped_count:] for key in KEYS})
            capacity -= len(episode["actions"])
    return newest


def assert_episodes_equal(data, episodes):
    assert data.terminated.tolist() == [episode["terminated"] for episode in episodes]
    for actual, expected in zip(data, episodes, strict=True):
        assert_batches_equal({key: actual[key] for key in KEYS}, {key: expected[key] for key in KEYS})
