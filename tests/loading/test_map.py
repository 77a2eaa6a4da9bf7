"""`Batches.map`."""

import pickle
import random
import threading

import numpy as np
import pytest

import tfh5rl
from tests.demos import read_anchors
from tests.factories import concatenate_batches, make_counter_episodes


def test_map_runs_once_per_batch_in_order_on_loader_threads(reopen):
    thread_names = []

    def add_one(batch):
        thread_names.append(threading.current_thread().name)
        return {"actions": batch["actions"] + 1}

    mapped = tfh5rl.numpy.windows(reopen(), 4, seed=0, batch_size=8).map(add_one).map(lambda b: b | {"extra": 1})
    expected = read_anchors(tfh5rl.numpy.windows(reopen(), 4, seed=0, batch_size=8))
    assert read_anchors(mapped) == [anchor + 1 for anchor in expected]
    assert len(thread_names) == len(mapped)
    assert all(name.startswith("tfh5rl-gather") for name in thread_names)


def test_map_unpacks_pairs_and_leaves_original_unchanged():
    batches = tfh5rl.numpy.dynamics(tfh5rl.from_episodes(make_counter_episodes([3])), 1, shuffle=False)
    mapped = batches.map(lambda inputs, outputs: (outputs["observations"][:, 0], inputs["observations"]))
    assert next(iter(mapped.map(np.subtract))).tolist() == [[1], [1], [1]]
    assert next(iter(batches))[0]["actions"].tolist() == [[0], [1], [2]]


def test_mapped_batches_are_picklable_and_resumable(plain_path, tmp_path):
    batches = tfh5rl.numpy.windows(tfh5rl.open(plain_path), 2, seed=0, repeat=True).map(lambda b: b["actions"][0, 0])
    iterator = iter(pickle.loads(pickle.dumps(batches)))
    expected = [next(iterator) for _ in range(6)]
    tfh5rl.Position(tmp_path / "position.json", batches).save(5)
    assert next(iter(batches)) == expected[5]


def test_exception_in_function_reaches_consumer():
    batches = tfh5rl.numpy.windows(tfh5rl.from_episodes(make_counter_episodes([3])), 1).map(lambda b: b["missing"])
    with pytest.raises(KeyError, match="missing"):
        list(batches)
    with pytest.raises(TypeError, match="function of a batch"):
        batches.map("actions")


def test_default_seed_follows_python_random_seed():
    data = tfh5rl.from_episodes(make_counter_episodes([50]))

    def read_two_orders():
        random.seed(0)
        return [concatenate_batches(tfh5rl.numpy.windows(data, 1))["actions"].tolist() for _ in range(2)]

    state = random.getstate()
    first, second = read_two_orders(), read_two_orders()
    random.setstate(state)
    assert first == second
    assert first[0] != first[1]
