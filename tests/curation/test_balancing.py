import numpy as np
import pytest

import tfh5rl
from tests.factories import concatenate_batches, make_counter_episodes
from tfh5rl import DataError


def make_action_data(*episodes, **options):
    return tfh5rl.from_episodes(
        [{"observations": np.zeros(len(rows)), "actions": rows} for rows in episodes], **options
    )


def compute_shares(weights, classes):
    return np.bincount(classes, weights) / weights.sum()


@pytest.mark.parametrize("memory", [0, "1MB"])
@pytest.mark.parametrize("values", [[-3, 0, 70], ["a", "b", "c"], [[0, 1], [1, 0], [1, 1]], [-1, 0.05, 1]])
def test_classes_and_bins_get_equal_shares(values, memory):
    classes = [[0, 0, 0, 0, 1], [2, 0], [0, 1, 0]]
    view = make_action_data(*(np.array(values)[indices] for indices in classes), memory=memory)[[2, 0, 1, 2]]
    weights = tfh5rl.balance(view, "actions")
    np.testing.assert_allclose(compute_shares(weights, [*classes[2], *classes[0], *classes[1], *classes[2]]), 1 / 3)
    assert weights.mean() == pytest.approx(1)


def test_bins_accepts_count_or_edges():
    data = make_action_data([-5, -0.5, -0.4, 0.1, 1.0])
    np.testing.assert_allclose(tfh5rl.balance(data, "actions", bins=2), [2.5, *[0.625] * 4])
    np.testing.assert_allclose(compute_shares(tfh5rl.balance(data, "actions", bins=[-1, 0, 1]), [0, 0, 0, 1, 1]), 0.5)


def test_components_are_balanced_separately_ignoring_constant_ones():
    data = make_action_data([[0.0, 1, 7], [0, 0, 7], [0, 0, 7], [1, 0, 7]])
    np.testing.assert_allclose(tfh5rl.balance(data, "actions"), [4 / 3, 2 / 3, 2 / 3, 4 / 3])
    assert tfh5rl.balance(make_action_data([0.5, 0.5]), "actions").tolist() == [1, 1]


def test_function_returns_label_or_per_step_rows():
    data = tfh5rl.from_episodes(make_counter_episodes([1, 3, 4]))
    weights = tfh5rl.balance(data, lambda episode: "short" if len(episode) < 2 else "long")
    np.testing.assert_allclose(weights * data.lengths, [4, 12 / 7, 16 / 7])
    weights = tfh5rl.balance(data, lambda episode: episode["origin/step"] == 0)
    np.testing.assert_allclose(compute_shares(weights, [1, 1, 0, 0, 1, 0, 0, 0]), 0.5)


@pytest.mark.parametrize("key", ["observations/hit", "hit"])
def test_horizon_balances_steps_before_events(key):
    episodes = make_counter_episodes([400] * 20)
    for index, episode in enumerate(episodes):
        rows = 400 + (key != "hit")
        episode |= {"observations/x": episode.pop("observations"), key: np.arange(rows) == rows - 1 + index % 2}
    data = tfh5rl.from_episodes(episodes)
    weights = tfh5rl.balance(data, key, horizon=8)
    has_event = concatenate_batches(tfh5rl.numpy.dynamics(data, 8, outputs=[key], shuffle=False))[1][key].any(axis=1)
    assert has_event.sum() == 80
    np.testing.assert_array_equal(weights > 1, has_event)
    sampled = concatenate_batches(tfh5rl.numpy.dynamics(data, 8, outputs=[key], weights=weights, seed=0))[1][key]
    assert sampled.any(axis=1).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"by": "action"}, DataError, "Did you mean"),
        ({"by": "actions"}, DataError, "episode '0', key 'actions': Step 1 is not a finite number"),
        ({"by": 3}, TypeError, "key or a function"),
        ({"by": lambda episode: np.nan}, DataError, "no bin"),
        ({"by": len, "horizon": 2}, ValueError, "row per step"),
        ({"by": "observations", "bins": [1, 0]}, ValueError, "ascending"),
        ({"by": "observations", "bins": 10**9}, ValueError, "at most"),
        ({"by": "observations", "bins": 2, "horizon": 2}, ValueError, "no bins"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        tfh5rl.balance(make_action_data([0, np.nan]), **arguments)
