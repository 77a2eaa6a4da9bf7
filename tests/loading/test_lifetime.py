"""Iterators that are dropped, garbage-collected or inherited by a forked child."""

import threading

import numpy as np

import tfh5rl
from tests.factories import make_counter_episodes, run_python


def test_collecting_iterators_in_reference_cycles_does_not_deadlock(gzip_path):
    code = """
        import gc, sys, tfh5rl
        gc.set_threshold(10)
        windows = tfh5rl.numpy.windows(tfh5rl.open(sys.argv[1], memory="1.5MB"), 4, repeat=True, batch_size=4)
        for count in range(1, 301):
            cycle = [iter(windows)]
            cycle.append(cycle)
            next(cycle[0])
        print(count)
        """
    assert run_python(code, gzip_path) == "300\n"


def test_dropping_iterator_does_not_wait_for_workers():
    is_blocked, is_released, timeouts = threading.Event(), threading.Event(), []

    def compute_key(episode):
        if episode.name == "3":
            is_blocked.set()
            timeouts.append(not is_released.wait(timeout=20))
        return np.zeros(len(episode))

    data = tfh5rl.from_episodes(make_counter_episodes([5] * 4), memory=0).assign("slow", compute_key)
    batches = iter(tfh5rl.numpy.episodes(data, keys="slow", batch_size=2, shuffle=False))
    next(batches)
    assert is_blocked.wait(timeout=20)
    del batches
    assert not timeouts
    is_released.set()


def test_inherited_iterator_raises_in_forked_child(plain_path):
    code = """
        import os, sys, warnings, tfh5rl
        warnings.simplefilter("ignore", DeprecationWarning)
        windows = tfh5rl.numpy.windows(tfh5rl.open(sys.argv[1]), 4, repeat=True)
        batches = iter(windows)
        next(batches)
        if not os.fork():
            try:
                next(batches)
            except RuntimeError as error:
                print("before a fork" in str(error), len(next(iter(windows))["actions"]), flush=True)
            sys.exit()
        print(os.wait()[1], len(next(batches)["actions"]))
        """
    assert run_python(code, plain_path) == "True 32\n0 32\n"
