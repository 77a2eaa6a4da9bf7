"""The DQN ring and Tianshou's buffers."""

import pickle

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, write_tree


def make_transitions(lengths):
    """Return (state, next state, is last) for each step. State t of episode e is 100 e + t + 1."""
    return [
        (100 * episode + t + 1, 100 * episode + t + 2, t == steps - 1)
        for episode, steps in enumerate(lengths)
        for t in range(steps)
    ]


def make_ring_arrays(steps, capacity):
    rows = np.zeros((capacity, 3))
    for count, step in enumerate(steps):
        rows[count % capacity] = step
    return make_vectors(*rows[:, 0]), make_vectors(*rows[:, 1]), rows[:, 2] > 0


def write_dqn(path, steps, capacity, flag="terminates"):
    states, next_states, ends = (values[: len(steps)] for values in make_ring_arrays(steps, capacity))
    tree = {"states": states, "next_states": next_states, "actions": states[:, 0].astype(int), flag: ends}
    with h5py.File(path, "w") as file:
        for key, rows in (tree | {"rewards": states[:, :1]}).items():
            file.create_dataset(key, data=rows, maxshape=(capacity, *rows.shape[1:]))
    return path


def get_expected_episodes(steps):
    episodes = [[]]
    for state, next_state, is_last in steps:
        episodes[-1] = [*episodes[-1][:-1], state, next_state]
        episodes += [[]] * is_last
    return [episode for episode in episodes if episode]


@pytest.mark.parametrize("written_count", range(1, 19))
def test_dqn_ring_recovers_episodes_at_any_write_position(path, written_count):
    steps = make_transitions([3, 5, 1, 9])[:written_count]
    data = tfh5rl.open(write_dqn(path, steps, 7))
    assert data.layout == "dqn"
    assert sorted(get_first_values(data, "states")) == get_expected_episodes(steps[-7:])
    assert (
        get_first_values(data, "actions")
        == get_first_values(data, "rewards")
        == [states[:-1] for states in get_first_values(data, "states")]
    )
    assert data.terminated.sum() == sum(is_last for _, _, is_last in steps[-7:])


def test_dqn_ring_accepts_dones_key(path):
    data = tfh5rl.open(write_dqn(path, make_transitions([2, 3])[:4], 10, "dones"))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 2], [True, False])


def test_partially_filled_ring_does_not_wrap(path):
    data = tfh5rl.open(write_dqn(path, [(1, 2, True), (5, 1, False)], 10))
    assert get_first_values(data, "states") == [[1, 2], [5, 1]]


def make_meta_tree(states, next_states, ends):
    flags = {"done": ends, "terminated": ends & (states[:, 0] < 100), "truncated": ends & (states[:, 0] > 100)}
    return {"obs": states, "obs_next": next_states, "act": states[:, 0], "rew": states[:, 0], "info": {}} | flags


def make_tianshou_tree(steps, capacity, cursor_attr="@_insertion_idx"):
    attrs = {"@maxsize": capacity, "@_size": min(len(steps), capacity), cursor_attr: len(steps) % capacity}
    return attrs | {
        "_meta": make_meta_tree(*make_ring_arrays(steps, capacity)),
        "last_index": [(len(steps) - 1) % capacity],
    }


@pytest.mark.parametrize("cursor_attr", ["@_insertion_idx", "@_index"])
@pytest.mark.parametrize("written_count", [2, 7, 8, 10, 14, 16])
def test_tianshou_returns_valid_rows_oldest_first(open_tree, written_count, cursor_attr):
    steps = make_transitions([3, 5, 1, 9])[:written_count]
    data = open_tree("tianshou", make_tianshou_tree(steps, 7, cursor_attr))
    assert get_first_values(data, "obs") == get_expected_episodes(steps[-7:])
    assert data.terminated.tolist() == [states[-1] == 4 for states in get_first_values(data, "obs")]


def test_tianshou_without_next_keys_splits_at_write_position(open_tree):
    tree = make_tianshou_tree(make_transitions([20])[:9], 7)
    del tree["_meta"]["obs_next"]
    assert get_first_values(open_tree("tianshou", tree), "obs") == [[3, 4, 5, 6, 7, 8, 9]]


def test_tianshou_reads_vectorized_buffer_as_rings(open_tree):
    lanes = [make_transitions([4, 9])[:7], [], make_transitions([0, 0, 2, 9])[:3]]
    columns = [np.concatenate(parts) for parts in zip(*(make_ring_arrays(steps, 5) for steps in lanes), strict=True)]
    tables = {"_offset": [0, 5, 10], "_lengths": [5, 0, 3], "last_index": [1, 5, 12]}
    data = open_tree("tianshou", {"@maxsize": 15, "@_size": 0, "_meta": make_meta_tree(*columns)} | tables)
    assert get_first_values(data, "obs") == [[3, 4, 5], [101, 102, 103, 104], [201, 202, 203], [301, 302]]


def test_tianshou_reads_legacy_time_limit_info(open_tree):
    tree = make_tianshou_tree(make_transitions([2, 2]), 4)
    tree["_meta"]["info"] = {"TimeLimit.truncated": tree["_meta"].pop("truncated")}
    del tree["_meta"]["terminated"]
    assert open_tree("tianshou", tree).terminated.tolist() == [True, False]


def test_tianshou_size_beyond_capacity_raises(path):
    assert_open_raises(
        write_tree(path, make_tianshou_tree(make_transitions([3]), 7) | {"@_size": 8}), "do not fit its 7 rows"
    )


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("key", ["info/thing", "obs"])
def test_pickle_is_never_loaded_or_served(path, tmp_path, key):
    payload = np.frombuffer(pickle.dumps(FileCreatingPayload(tmp_path / "unpickled")), np.int8)
    with h5py.File(write_tree(path, make_tianshou_tree(make_transitions([len(payload)]), len(payload))), "a") as file:
        file["_meta"].pop(key, None)
        file["_meta"].create_dataset(key, data=payload).attrs["__data_type__"] = "pickled_ndarray"
    if key == "obs":
        assert assert_open_raises(path, "pickle").key == "obs"
    else:
        assert key not in tfh5rl.open(path).spec
    assert not (tmp_path / "unpickled").exists()
