"""What is read, decoded and held, within the budget and beyond it."""

import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import tfh5rl
from tests.demos import FRAME_BYTES, read_anchors
from tfh5rl.loading import builders


def count_chunks(data):
    return int((-(-data.lengths // 10)).sum())


def test_column_within_budget_is_decoded_once(gzip_path, read_counters):
    data = tfh5rl.open(gzip_path)
    windows = tfh5rl.numpy.windows(data, 8, seed=0)
    read_counters()
    read_anchors(windows)
    assert read_counters()["chunks"] == count_chunks(data)
    read_anchors(windows)
    read_anchors(tfh5rl.numpy.windows(data, 3))
    assert not read_counters()


def test_sharded_column_is_decoded_once_per_epoch_and_shuffled(gzip_path, read_counters):
    data = tfh5rl.open(gzip_path, memory="1.5MB")
    assert data.lengths.sum() * FRAME_BYTES > 2.5 * data._session.cache.budget
    read_counters()
    episode_counts, cache_sizes = [], []
    for batch in tfh5rl.numpy.windows(data, 8, seed=0, drop_remainder=True):
        episode_counts.append(len({anchor // 1000 for anchor in read_anchors([batch])}))
        cache_sizes.append(data._session.cache.size_bytes)
    assert read_counters()["chunks"] <= 1.3 * count_chunks(data)
    assert np.mean(episode_counts) >= 22
    assert 0 < max(cache_sizes) <= 1_500_000


def test_unselected_key_is_not_read(gzip_path, read_counters):
    data = tfh5rl.open(gzip_path)
    read_counters()
    read_anchors(tfh5rl.numpy.windows(data, 8, keys="actions"))
    assert read_counters() == {"bytes": 8 * data.lengths.sum()}


def test_scalar_offset_reads_one_row_per_window(plain_path, read_counters):
    data = tfh5rl.open(plain_path, memory="100kB")
    windows = tfh5rl.numpy.windows(data, 100, keys="actions", offsets={"obs/image": 0})
    read_counters()
    assert all(batch["obs/image"].ndim == 4 for batch in windows)
    assert read_counters()["bytes"] == (FRAME_BYTES + 8) * data.lengths.sum()


@pytest.mark.parametrize("builders", ["numpy", "tf.data"])
def test_memory_is_constant_across_epochs(reopen, builders):
    build = tfh5rl.numpy.windows if builders == "numpy" else tfh5rl.windows
    windows = build(reopen(), 2, shift=8, batch_size=256, seed=0)

    def measure_memory_after(epochs):
        for _ in range(epochs):
            assert sum(1 for _ in windows) == len(windows)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after(2)
    tracemalloc.start()
    try:
        early, late = measure_memory_after(2), measure_memory_after(6)
    finally:
        tracemalloc.stop()
    assert late - early < 2_000_000  # An epoch's batches take 1.1 MB, and its decoded rows 4 MB.


def test_dropping_iterator_stops_threads(reopen):
    before = set(threading.enumerate())
    batches = iter(tfh5rl.numpy.windows(reopen(), 8, repeat=True))
    next(batches)
    workers = set(threading.enumerate()) - before
    assert workers
    del batches
    for worker in workers:
        worker.join(timeout=20)
    assert not set(threading.enumerate()) - before


def test_out_of_order_tasks_decode_no_extra_chunks(gzip_path, read_counters):
    def count_decoded_chunks(order):
        tasks = builders.windows(tfh5rl.open(gzip_path, memory="1.5MB"), 4, seed=0).iter_tasks(1)
        read_counters()
        while some := list(itertools.islice(tasks, 4)):
            for task in order(some):
                task()
        return read_counters()["chunks"]

    assert count_decoded_chunks(reversed) == count_decoded_chunks(iter)
