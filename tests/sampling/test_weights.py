import numpy as np
import pytest

import tfh5rl
from tests.demos import EPISODE_COUNT, list_all_steps, read_anchors
from tests.factories import make_counter_episodes


def test_episode_weight_applies_to_each_window():
    data = tfh5rl.from_episodes(make_counter_episodes([900, 300, 900]))
    windows = tfh5rl.numpy.windows(data, 2, weights=[1, 9, 0], seed=0)
    drawn = np.array([read_anchors(windows) for _ in range(5)])
    assert drawn.shape == (5, 2100)
    assert np.bincount(drawn.ravel() // 1000) / drawn.size == pytest.approx([0.25, 0.75], abs=0.02)
    assert len(np.unique(drawn[drawn >= 1000])) == 300


def test_step_weight_applies_to_window_at_that_anchor():
    data = tfh5rl.from_episodes(make_counter_episodes([6, 6]))
    weights = [0, 5, 1, 0, 0, 7] + [0, 0, 0, 0, 3, 0]  # noqa: RUF005
    windows = tfh5rl.numpy.windows(data, 2, edge="drop", shift=2, weights=weights, seed=0, repeat=True, batch_size=4000)
    values, counts = np.unique(read_anchors([next(iter(windows))]), return_counts=True)
    assert values.tolist() == [2, 1004]
    assert counts / 4000 == pytest.approx([0.25, 0.75], abs=0.03)


def test_weights_apply_with_every_gatherer(reopen):
    data = reopen()
    weights = np.select([np.array(list_all_steps(data)) % 1000 == step for step in (3, 25)], [1, 3])
    drawn = np.array(read_anchors(tfh5rl.numpy.windows(data, 4, weights=weights, seed=0)))
    assert len(drawn) == len(weights)
    assert set(drawn % 1000) == {3, 25}
    assert (drawn % 1000 == 25).mean() == pytest.approx(0.75, abs=0.03)
    assert len(set(drawn // 1000)) == EPISODE_COUNT


def test_weights_follow_view_order():
    view = tfh5rl.from_episodes(make_counter_episodes([3, 4, 5]))[[2, 0]]
    assert {anchor // 1000 for anchor in read_anchors(tfh5rl.numpy.windows(view, 1, weights=[1, 0]))} == {2}
