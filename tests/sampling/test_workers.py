import itertools
import multiprocessing
import pickle

import numpy as np
import pytest

import tfh5rl
from tests.demos import EPISODE_COUNT, list_all_steps, read_anchors


@pytest.mark.parametrize("count", [2, 7])
def test_worker_partitions_are_disjoint_equal_and_stable(reopen, count):
    parts = []
    for index in range(count):
        windows = tfh5rl.numpy.windows(reopen(), 4, worker=(index, count))
        parts.append(sorted(read_anchors(windows)))
        assert sorted(read_anchors(windows)) == parts[-1]
    together, all_steps = list(itertools.chain(*parts)), list_all_steps(reopen())
    assert len({len(part) for part in parts}) == 1
    assert len(set(together)) == len(together) > len(all_steps) - count
    assert set(together) <= set(all_steps)


def test_workers_do_not_duplicate_reads(reopen, read_counters):
    def count_bytes_read(worker):
        data = reopen()
        read_counters()
        read_anchors(tfh5rl.numpy.windows(data, 4, worker=worker, seed=0))
        return read_counters()["bytes"]

    assert count_bytes_read((0, 2)) + count_bytes_read((1, 2)) <= 1.1 * count_bytes_read(None)


def test_worker_caches_only_its_partition(gzip_path):
    def measure_cache_size(worker):
        data = tfh5rl.open(gzip_path)
        read_anchors(tfh5rl.numpy.windows(data, 4, worker=worker))
        return data._session.cache.size_bytes

    assert measure_cache_size((1, 4)) < 0.3 * measure_cache_size(None)


def test_indices_are_partitioned_across_workers(plain_path):
    data = tfh5rl.open(plain_path)
    parts = [
        read_anchors(tfh5rl.numpy.windows(data, 1, indices=[9, 8, 7, 6, 5], worker=(index, 2))) for index in range(2)
    ]
    assert parts == [[9, 8], [7, 6]]


@pytest.mark.parametrize("weighted", [slice(0, 12), slice(100, None), slice(7, 8)])
def test_workers_jointly_follow_weights(reopen, weighted):
    """Even where all the weight, or most of it, lies in a few neighbouring episodes."""
    data, weights = reopen(), np.full(EPISODE_COUNT, 0.02)
    weights[weighted] = 1
    drawn = [
        read_anchors(tfh5rl.numpy.windows(data, 4, weights=weights, worker=(index, 3), seed=0)) for index in range(3)
    ]
    share = np.isin(np.concatenate(drawn) // 1000, np.arange(EPISODE_COUNT)[weighted]).mean()
    episode_weights = weights * data.lengths
    assert share == pytest.approx(episode_weights[weighted].sum() / episode_weights.sum(), abs=0.03)
    assert len({len(part) for part in drawn}) == 1
    assert not any(set(one) & set(other) for one, other in itertools.combinations(drawn, 2))


def read_first_epoch(data):
    return read_anchors(tfh5rl.numpy.windows(data, 4, seed=0))


def test_rollouts_and_batches_are_picklable_after_reading(reopen):
    data = reopen().filter(lambda episode: len(episode) > 35)
    expected = read_first_epoch(data)
    assert read_first_epoch(pickle.loads(pickle.dumps(data))) == expected
    assert read_anchors(pickle.loads(pickle.dumps(tfh5rl.numpy.windows(data, 4, seed=0)))) == expected


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_child_forked_mid_epoch_reads_same_rows(reopen):
    data, context = reopen(), multiprocessing.get_context("fork")
    active_iterator = iter(tfh5rl.numpy.windows(data, 4, repeat=True))
    next(active_iterator)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(read_first_epoch(data)), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert receiver.recv() == read_first_epoch(reopen())
    child.join()
