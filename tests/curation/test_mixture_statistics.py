import numpy as np
import pytest

import tfh5rl
from tests.curation.test_statistics import assert_summary_matches


def make_data(*episodes):
    return tfh5rl.from_episodes([{"observations": rows} for rows in episodes])


def test_parts_count_by_their_shares():
    zeros, ones = make_data(*np.zeros((200, 5))), make_data(*np.ones((10, 5)))
    mixed = tfh5rl.mix([zeros, ones], [1, 1])
    for data, mean in (
        (mixed, 0.5),
        (mixed.split(0.95)[0], 0.5),
        (mixed[200:], 1),
        (tfh5rl.mix([zeros, ones], [1, 0]), 0),
    ):
        summary = tfh5rl.stats(data)["observations"]
        assert (summary.mean, summary.std) == pytest.approx((mean, np.sqrt(mean * (1 - mean))))
        assert summary.max == summary.q99 == np.ceil(mean)


@pytest.mark.parametrize(("shape", "dtype", "axis"), [((2,), float, 0), ((6, 5, 3), np.uint8, (0, 1, 2))])
@pytest.mark.parametrize(("weights", "repeat_counts"), [([1, 1], [1, 10]), ([200, 1], [20, 1])])
def test_weighted_statistics_equal_those_of_repeated_rows(shape, dtype, axis, weights, repeat_counts):
    rng = np.random.default_rng(0)
    parts = [rng.normal(mean, 15, (count, *shape)).astype(dtype) for mean, count in ((100, 3000), (170, 300))]
    stats = tfh5rl.stats(tfh5rl.mix(map(make_data, parts), weights), "observations")
    expected = np.concatenate([np.repeat(rows, count, 0) for rows, count in zip(parts, repeat_counts, strict=True)])
    assert_summary_matches(stats["observations"], expected, axis)


@pytest.mark.parametrize("is_batched", [False, True])
def test_padded_entries_are_excluded(is_batched):
    narrow = {"observations/state": np.full((5, 1), 2.0), "actions": np.ones((4, 1))}
    wide = {"observations/state": np.full((5, 2), 4.0), "observations/image": np.full((5, 6, 6, 3), 9, np.uint8)}
    mixed = tfh5rl.mix([tfh5rl.from_episodes([e]) for e in (narrow, narrow | wide)], pad=True)
    source = tfh5rl.numpy.windows(mixed, 2, shuffle=False) if is_batched else mixed
    stats = tfh5rl.stats(source, ["observations", "present"])
    assert stats["observations/state"].mean.tolist() == [3, 4]
    assert stats["observations/state"].q01.tolist() == [2, 4]
    assert stats["observations/image"].min.tolist() == [9, 9, 9]
    batch = next(iter(tfh5rl.numpy.windows(mixed, 2)))
    for keys in None, ["observations", "present/observations/state"]:
        assert stats.normalize(batch, keys=keys)["present/observations/state"] is batch["present/observations/state"]


def test_stored_presence_masks_exclude_steps():
    episode = {"observations": np.zeros(4), "cost": [5.0, 0, 7, 0], "present/cost": [True, False, True, False]}
    data = tfh5rl.from_episodes([episode, episode | {"present/cost": [False] * 4}])
    for source in data, tfh5rl.numpy.windows(data, 1, ["cost", "present/cost"]):
        assert_summary_matches(tfh5rl.stats(source, "cost")["cost"], [5, 7])
    assert tfh5rl.stats(data[1:], "cost")["cost"].count == 0
    with pytest.raises(tfh5rl.DataError, match="without 'present/cost'"):
        tfh5rl.stats(tfh5rl.numpy.windows(data, 1, "cost"), "cost")
