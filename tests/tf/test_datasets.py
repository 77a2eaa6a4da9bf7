"""The guarantees of the builders' `tf.data.Dataset`s."""

import gc
import itertools
import os
import platform
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tfh5rl
from tests.factories import (
    assert_batches_equal,
    concatenate_batches,
    make_counter_episodes,
    make_random_episodes,
    run_python,
    write_minari,
)
from tfh5rl.loading.pipeline import get_pipeline


@pytest.fixture
def data():
    return tfh5rl.from_episodes(make_counter_episodes([4, 6]))


@pytest.mark.parametrize(
    ("options", "batch", "cardinality"),
    [
        ({}, None, 3),
        ({"drop_remainder": True}, 4, 2),
        ({"batch_size": 5}, 5, 2),
        ({"batch_size": -1}, 10, 1),
        ({"repeat": True}, 4, tf.data.INFINITE_CARDINALITY),
    ],
)
def test_shapes_are_static_and_cardinality_is_known(data, options, batch, cardinality):
    dataset = tfh5rl.windows(data, 3, **{"batch_size": 4} | options)
    assert dataset.element_spec["observations"] == tf.TensorSpec((batch, 3, 1), tf.float32)
    assert dataset.element_spec["mask"] == tf.TensorSpec((batch, 3), tf.bool)
    assert dataset.cardinality() == cardinality


def test_episodes_have_dynamic_time_axis(data):
    assert tfh5rl.episodes(data, batch_size=2).element_spec["observations"].shape.as_list() == [2, None, 1]


def test_unused_iterator_does_not_advance_epoch(data):
    dataset = tfh5rl.windows(data, 2, seed=0)
    unused_iterator = iter(dataset)
    assert_batches_equal(concatenate_batches(dataset), concatenate_batches(tfh5rl.numpy.windows(data, 2, seed=0)))
    del unused_iterator


def test_text_becomes_string_tensors():
    data = tfh5rl.from_episodes([{"observations": ["left", "rückwärts"], "actions": [0, 1]}])
    batch = concatenate_batches(tfh5rl.windows(data, 2, shuffle=False))
    assert batch["observations"].tolist() == [[b"left", "rückwärts".encode()], ["rückwärts".encode()] * 2]


@pytest.mark.parametrize("memory", ["1GiB", "3MB"])
@pytest.mark.parametrize("compression", [None, "lzf"])
@pytest.mark.parametrize(
    ("builder", "arguments"),
    [
        ("windows", {"horizon": 6, "offsets": {"observations/image": [-2, 0, 1, 2, 5]}}),
        ("dynamics", {"horizon": 4}),
        ("transitions", {"n_step": 2, "history": 3}),
        ("episodes", {}),
    ],
)
def test_retained_batches_of_large_rows_match_numpy(tmp_path, builder, arguments, compression, memory):
    episodes = make_random_episodes(np.random.default_rng(0), 20, 30, image=(64, 64, 3))
    data = tfh5rl.open(write_minari(tmp_path / "a.h5", episodes, compression=compression), memory=memory)
    options = {"seed": 0, "batch_size": 8 if builder == "episodes" else 48} | arguments
    retained = list(getattr(tfh5rl, builder)(data, **options))
    for actual, expected in zip(retained, getattr(tfh5rl.numpy, builder)(data, **options), strict=True):
        assert_batches_equal(concatenate_batches([actual]), expected)


def test_retained_large_batches_of_small_rows_match_numpy():
    data = tfh5rl.from_episodes(make_counter_episodes([900] * 100))
    retained = list(itertools.islice(tfh5rl.windows(data, 32, batch_size=4096, seed=0, repeat=True), 120))[::7]
    expected = itertools.islice(tfh5rl.numpy.windows(data, 32, batch_size=4096, seed=0, repeat=True), 0, 120, 7)
    assert_batches_equal(concatenate_batches(retained), concatenate_batches(expected))


def test_read_error_names_file_and_cause(tmp_path):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([4, 6]))
    dataset = tfh5rl.windows(tfh5rl.open(path), 2)
    os.truncate(path, 100)
    with pytest.raises(tf.errors.OpError, match=r"a\.h5.*has changed since it was opened"):
        next(iter(dataset))


def test_deleting_iterator_and_dataset_releases_threads_and_pipeline(tmp_path):
    def count_threads():
        return len(os.listdir("/proc/self/task"))

    def read_first_batch(dataset):
        next(iter(dataset))

    data = tfh5rl.open(write_minari(tmp_path / "a.h5", make_counter_episodes([40, 60]), compression="gzip"))
    dataset = tfh5rl.windows(data, 2, repeat=True)
    read_first_batch(dataset)
    initial_thread_count = count_threads()
    for _ in range(10):
        read_first_batch(dataset)
    assert count_threads() <= initial_thread_count + 2
    pipeline_ref, deadline = weakref.ref(get_pipeline(dataset)), time.monotonic() + 20
    del dataset
    while pipeline_ref() and time.monotonic() < deadline:
        gc.collect()
    assert pipeline_ref() is None


def test_process_with_active_iterators_exits_and_reuses_heap(tmp_path):
    page_faults = run_python(
        """
        import resource, sys, time, numpy, tfh5rl
        data = tfh5rl.open(sys.argv[1], memory=10_000)
        slow = data.assign("slow", lambda episode: time.sleep(0.002) or episode["actions"])
        batches = iter(tfh5rl.windows(data, 4, repeat=True))
        prefetching = iter(tfh5rl.windows(slow, 4, "slow", batch_size=1, repeat=True).prefetch(10**6))
        numpy_batches = iter(tfh5rl.numpy.windows(data, 4, repeat=True))
        next(batches)
        numpy.ones(1 << 20, "u1")
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(100):
            numpy.ones(1 << 20, "u1")
        print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
        next(numpy_batches), next(prefetching)
        """,
        write_minari(tmp_path / "a.h5", make_random_episodes(np.random.default_rng(0), 30, 40), compression="gzip"),
    )
    assert int(page_faults) < 5000 or platform.libc_ver()[0] != "glibc"  # New mappings would cause 25,600.


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Requires glibc's allocator.")
def test_thread_reuses_pages_of_batches_larger_than_one_heap():
    page_faults = run_python(
        """
        import resource, threading, numpy, tfh5rl
        next(iter(tfh5rl.windows(tfh5rl.from_episodes([{"actions": numpy.zeros(5)}]), 2)))

        def allocate_and_free():
            for _ in range(3):
                before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
                [numpy.ones(2 << 20, "u1") for _ in range(50)]
            print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

        threading.Thread(target=allocate_and_free).start()
        """
    )
    assert int(page_faults) < 2000  # New mappings would cause 25,600.
