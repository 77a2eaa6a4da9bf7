import keras
import numpy as np
import pytest
import tensorflow as tf

import tfh5rl
from tests.factories import concatenate_batches, make_random_episodes


@pytest.fixture
def data():
    return tfh5rl.from_episodes(make_random_episodes(np.random.default_rng(0)))


def test_tensor_normalization_matches_numpy(data):
    stats, dataset = tfh5rl.stats(data), tfh5rl.dynamics(data, 3, shuffle=False)
    actual = concatenate_batches(dataset.map(lambda *batch: stats.normalize(batch, method="quantile")))
    for part, expected in zip(actual, stats.normalize(concatenate_batches(dataset), method="quantile"), strict=True):
        for key in expected:
            np.testing.assert_allclose(part[key], expected[key], atol=1e-6, strict=True)


def test_normalize_works_in_dataset_map(data):
    stats = tfh5rl.stats(data, ["actions", "rewards"])
    inputs, outputs = concatenate_batches(tfh5rl.dynamics(data, 1, outputs=["rewards"]).map(stats.normalize))
    np.testing.assert_allclose([inputs["actions"].std(), outputs["rewards"].std()], 1, rtol=1e-5)
    np.testing.assert_allclose(
        concatenate_batches(tfh5rl.transitions(data).map(stats.normalize))["actions"].std(), 1, rtol=1e-5
    )


@pytest.mark.parametrize("method", ["std", "range", "quantile"])
def test_layer_round_trips_through_saved_model(data, tmp_path, method):
    stats, state = tfh5rl.stats(data), data[0]["observations/state"]
    inputs = {"observations.state": keras.Input((3,), name="observations.state")}
    scaled = tfh5rl.Normalize(stats, method=method)(inputs)["observations.state"]
    restored = tfh5rl.Normalize(stats, "observations/state", method, invert=True)(scaled)
    keras.Model(inputs, [scaled, restored]).save(tmp_path / "model.keras")
    actual = keras.saving.load_model(tmp_path / "model.keras")({"observations.state": state})
    expected = stats.normalize({"observations/state": state}, method=method)["observations/state"]
    np.testing.assert_allclose(actual, [expected, state], atol=1e-6)


def test_mixed_precision_does_not_round_raw_values():
    rows = np.float32([100_000, 100_002])
    layer = tfh5rl.Normalize(tfh5rl.stats(tfh5rl.from_episodes([{"observations": rows}])), dtype="mixed_float16")
    assert layer(tf.constant(rows)).numpy().tolist() == [-1, 1]


def test_layer_rejects_unmatched_inputs(data):
    layer = tfh5rl.Normalize(tfh5rl.stats(data))
    with pytest.raises(ValueError, match="Say which key"):
        layer(tf.zeros((1, 2)))
    with pytest.raises(ValueError, match="given only 'other'"):
        layer({"other": tf.zeros((1, 2))})


@pytest.mark.parametrize("rows", [1e9 + 0.25 * np.arange(5), 10**9 + np.arange(5)], ids=["float64", "int64"])
def test_values_with_a_large_offset_stay_distinct(rows):
    data = tfh5rl.from_episodes([{"observations": rows[:, None], "actions": np.zeros(5)}])
    stats, expected = tfh5rl.stats(data, "observations", "range"), [-1, -0.5, 0, 0.5, 1]
    dataset, layer = tfh5rl.windows(data, 1, shuffle=False), tfh5rl.Normalize(stats)
    assert concatenate_batches(dataset.map(stats.normalize))["observations"].ravel().tolist() == expected
    assert layer(rows[:, None]).numpy().ravel().tolist() == expected
    dataset = tfh5rl.for_fit(dataset, "observations", "actions")
    inputs = tfh5rl.keras_inputs(dataset)
    assert keras.Model(inputs, layer(inputs)).predict(dataset, verbose=0).ravel().tolist() == expected


def test_layer_rejects_an_input_that_was_rounded_to_float32():
    rows = 1e9 + 0.25 * np.arange(5)[:, None]
    layer = tfh5rl.Normalize(tfh5rl.stats(tfh5rl.from_episodes([{"observations": rows}])))
    with pytest.raises(ValueError, match="'observations' reaches Normalize as float32"):
        layer(keras.Input((1,)))
    assert tfh5rl.Normalize.from_config(layer.get_config())(keras.Input((1,))).shape == (None, 1)


def test_policy_centres_float64_observations_before_the_cast():
    rows = 1e9 + 0.25 * np.arange(5)[:, None]
    data = tfh5rl.from_episodes([{"observations": rows, "actions": np.zeros((5, 1))}])
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    policy = tfh5rl.Policy(model, data.spec, tfh5rl.stats(data, "observations", "range"))
    policy.reset()
    assert [policy(row).item() for row in rows] == [-1, -0.5, 0, 0.5, 1]
