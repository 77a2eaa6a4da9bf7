"""What an epoch holds, and in what order."""

import itertools

import numpy as np
import pytest

import tfh5rl
from tests.demos import list_all_steps, read_anchors
from tests.factories import make_counter_episodes
from tfh5rl.loading import batches, builders
from tfh5rl.sampling.epoch_samplers import SECTION_SIZE
from tfh5rl.utils import threads


def build_ten_windows(**options):
    return tfh5rl.numpy.windows(tfh5rl.from_episodes(make_counter_episodes([10])), 2, **{"batch_size": 4} | options)


def test_each_epoch_is_new_seeded_permutation(reopen):
    def read_two_passes():
        windows = tfh5rl.numpy.windows(reopen(), 4, seed=3)
        return read_anchors(windows), read_anchors(windows)

    first, second = read_two_passes()
    assert sorted(first) == sorted(second) == list_all_steps(reopen())
    assert first != second
    assert read_two_passes() == (first, second)


def test_unseeded_datasets_differ(reopen):
    data = reopen()
    assert read_anchors(tfh5rl.numpy.windows(data, 4)) != read_anchors(tfh5rl.numpy.windows(data, 4))


def test_order_is_independent_of_cores_cache_and_interface(reopen, monkeypatch):
    data = reopen()
    expected = read_anchors(tfh5rl.numpy.windows(data, 4, seed=0))
    assert read_anchors(tfh5rl.windows(data, 4, seed=0)) == expected
    for count in 1, 7:
        for module in batches, threads:
            monkeypatch.setattr(module, "count_cores", lambda count=count: count)
        assert read_anchors(tfh5rl.numpy.windows(reopen(), 4, seed=0)) == expected


def test_cache_eviction_by_other_dataset_does_not_change_batches(reopen):
    def build_datasets(data):
        return [tfh5rl.numpy.windows(part, 4, seed=0) for part in (data[:60], data[60:])]

    alone = [read_anchors(itertools.islice(windows, 50)) for windows in build_datasets(reopen())]
    together = list(itertools.islice(zip(*build_datasets(reopen()), strict=False), 50))
    assert [read_anchors(part) for part in zip(*together, strict=True)] == alone


def test_unused_iterator_does_not_advance_epoch():
    windows = build_ten_windows(seed=0)
    iter(windows)
    assert read_anchors(windows) == read_anchors(build_ten_windows(seed=0))


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({}, [4, 4, 2]), ({"drop_remainder": True}, [4, 4]), ({"batch_size": -1}, [10]), ({"batch_size": 64}, [10])],
)
def test_batch_sizes(options, sizes):
    windows = build_ten_windows(**options)
    assert [len(batch["mask"]) for batch in windows] == sizes
    assert len(windows) == len(sizes)


def test_repeat_chains_epochs_in_full_batches():
    drawn = list(itertools.islice(build_ten_windows(repeat=True, seed=0), 10))
    assert {len(batch["mask"]) for batch in drawn} == {4}
    epochs = np.reshape(read_anchors(drawn), (4, 10))
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) == 4
    with pytest.raises(TypeError, match="no length"):
        len(build_ten_windows(repeat=True))


def test_indices_select_windows_in_order(reopen):
    data, indices = reopen(), [400, 3, 3, 0, 2000]
    windows = tfh5rl.numpy.windows(data, 4, indices=indices, batch_size=2)
    assert read_anchors(windows) == read_anchors(windows) == [list_all_steps(data)[index] for index in indices]


def test_retained_batches_are_not_overwritten(reopen):
    windows = tfh5rl.numpy.windows(reopen(), 8, batch_size=64, seed=0, repeat=True)
    kept = [(batch["obs/image"][5:], batch["obs/image"][5:].copy()) for batch in itertools.islice(windows, 0, 400, 37)]
    for view, copy in kept:
        np.testing.assert_array_equal(view, copy)


def test_mutating_batch_does_not_affect_later_batches(reopen):
    data = reopen()
    windows = tfh5rl.numpy.windows(data, 2, shuffle=False)
    for batch in windows:
        for values in batch.values():
            values[...] = 0
    assert read_anchors(windows) == list_all_steps(data)


@pytest.mark.parametrize("total", [SECTION_SIZE + 1, 200_003, 1 << 18])
def test_feistel_shuffle_is_uncorrelated_permutation(total):
    sampler = builders.windows(tfh5rl.from_episodes(make_counter_episodes([total])), 1).sampler
    numbers = np.concatenate([section.numbers for section in sampler.iter_sections((0,), 0)])
    np.testing.assert_array_equal(np.sort(numbers), np.arange(total))
    pairs = np.histogram2d(numbers[:-1], numbers[1:], 16)[0]
    assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 400  # Chi-squared, with 225 degrees of freedom.
    rest = np.concatenate([section.numbers for section in sampler.iter_sections((0,), 60_000)])
    np.testing.assert_array_equal(rest, numbers[60_000:])
