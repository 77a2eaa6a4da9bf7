import keras
import numpy as np
import pytest
import tensorflow as tf

import tfh5rl
from tests.factories import make_counter_episodes, make_random_episodes
from tests.tf.test_fit import make_zero_model
from tfh5rl import augment
from tfh5rl.loading import epoch_masks


def make_counter_data(lengths, **options):
    return tfh5rl.from_episodes(make_counter_episodes(lengths, **options))


def collect_weights(dataset):
    return np.concatenate([weights for _, _, weights in dataset.as_numpy_iterator()])


def evaluate_squared_targets(dataset, **options):
    """Return the loss and the weighted metric of a model that predicts 0."""
    model = make_zero_model(dataset)
    model.compile(loss="mse", weighted_metrics=["mse"])
    return model.evaluate(dataset, verbose=0, **options)


def add_delta(batch):
    return batch | {"delta": batch["actions"] + 1}


@pytest.mark.parametrize("batch_size", [1, 4, 32])
@pytest.mark.parametrize("options", [{}, {"shuffle": False, "drop_remainder": True}, {"worker": (1, 2)}])
def test_evaluate_returns_masked_mean_at_any_batch_size(batch_size, options):
    data = make_counter_data([3, 40, 1, 9, 18])
    options = {"batch_size": batch_size, "seed": 0, **options}
    batches = tfh5rl.numpy.windows(data, 8, **options)
    expected = np.mean(np.concatenate([batch["actions"][batch["mask"]] + 1.0 for batch in batches]) ** 2)
    dataset = tfh5rl.for_fit(tfh5rl.windows(data, 8, **options).map(add_delta), "observations", "delta")
    assert evaluate_squared_targets(dataset) == pytest.approx([expected] * 2, rel=1e-5)


def test_weighted_metric_is_exact_for_mask_added_by_map():
    dataset = tfh5rl.windows(make_counter_data([5]), 2, batch_size=2, shuffle=False)
    dataset = dataset.map(lambda batch: batch | {"valid": batch["mask"] & (batch["actions"] > 1)})
    dataset = tfh5rl.for_fit(dataset, "observations", "actions", masks={"actions": "valid"})
    assert evaluate_squared_targets(dataset)[1] == pytest.approx((4 + 9 + 16) / 3)


def test_concatenated_datasets_share_one_scale():
    first, second = (tfh5rl.windows(make_counter_data([length]), 4) for length in (1, 9))
    weights = collect_weights(tfh5rl.for_fit(first.concatenate(second), "observations", "actions"))
    np.testing.assert_allclose(np.unique(weights), [0, 40 / 31], rtol=1e-6)


def test_large_epoch_is_scaled_by_random_sample(monkeypatch):
    monkeypatch.setattr(epoch_masks, "MAX_MEASURED_WINDOWS", 500)
    dataset = tfh5rl.windows(make_counter_data([1000, *[1] * 1000]), 4, shuffle=False, batch_size=500)
    assert collect_weights(tfh5rl.for_fit(dataset, "observations", "actions")).mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(("is_filled_first", "expected"), [(True, [0, 4 / 3]), (False, [0, 1])])
def test_buffer_is_scaled_by_its_contents(is_filled_first, expected):
    episode = {"observations": np.zeros((3, 1)), "actions": np.zeros((2, 1)), "rewards": np.zeros(2)}
    buffer = tfh5rl.ReplayBuffer(None, 100, spec=tfh5rl.from_episodes([episode]).spec)
    if is_filled_first:
        buffer.add_episode(**episode)
    dataset = tfh5rl.for_fit(tfh5rl.windows(buffer, 2), "observations", "actions")
    buffer.add_episode(**episode)
    np.testing.assert_allclose(np.unique(collect_weights(dataset)), expected)


def test_mapped_target_with_differing_masks_requires_masks():
    dataset = tfh5rl.windows(make_counter_data([3]), 3, offsets={"actions": range(-1, 2)}, shuffle=False).map(add_delta)
    with pytest.raises(tfh5rl.DataError, match=r"masks=\{'delta': 'mask/actions'\}"):
        tfh5rl.for_fit(dataset, "observations", "delta")
    weights = collect_weights(tfh5rl.for_fit(dataset, "observations", "delta", masks={"delta": "mask/actions"}))
    np.testing.assert_allclose(weights, np.array([[0, 1, 1], [1, 1, 1], [1, 1, 0]]) * 9 / 7, rtol=1e-6)
    weights = collect_weights(tfh5rl.for_fit(dataset, "observations", "delta", {"delta": ["mask", "mask/actions"]}))
    assert (weights > 0).tolist() == [[0, 1, 1], [1, 1, 0], [1, 0, 0]]
    weights = collect_weights(tfh5rl.for_fit(dataset, "observations", "delta", {"delta": None}))
    assert weights.tolist() == [[1, 1, 1]] * 3


def test_mapped_target_ignores_masks_of_other_shapes():
    dataset = tfh5rl.windows(make_counter_data([2]), 3, offsets={"observations": [-1, 0]}, shuffle=False)
    weights = collect_weights(tfh5rl.for_fit(dataset.map(add_delta), "observations", "delta"))
    assert weights.tolist() == [[2, 2, 0], [2, 0, 0]]


@pytest.mark.parametrize(
    "build",
    [
        lambda data: tfh5rl.dynamics(data, 2).map(lambda x, y: (x, y | {"delta": y["observations"] * 2})),
        lambda data: tfh5rl.transitions(data).map(lambda batch: batch | {"delta": batch["next/observations"] * 2}),
    ],
)
def test_mapped_target_requires_masks_only_without_final_observations(build):
    dataset = tfh5rl.for_fit(build(make_counter_data([3], terminated=True)), "observations", "delta")
    assert collect_weights(dataset).mean() == pytest.approx(1)
    with pytest.raises(tfh5rl.DataError, match="masks="):
        tfh5rl.for_fit(build(make_counter_data([3], final=False, terminated=True)), "observations", "delta")


def test_missing_next_observation_has_zero_weight():
    dataset = tfh5rl.transitions(make_counter_data([3], final=False, terminated=True), shuffle=False)
    _, _, weights = next(tfh5rl.for_fit(dataset, "observations", ["next/observations", "rewards"]).as_numpy_iterator())
    assert (weights["next.observations"].tolist(), weights["rewards"].tolist()) == ([1.5, 1.5, 0], [1, 1, 1])


def test_group_names_expand_in_x_y_and_masks():
    dataset = tfh5rl.dynamics(tfh5rl.from_episodes(make_random_episodes(np.random.default_rng(0))), 3)
    masks = {"observations/state": "mask", "observations": None}
    x, y, weights = tfh5rl.for_fit(dataset, "observations", "observations", masks).element_spec
    assert list(x) == list(y) == ["observations.image", "observations.state"]
    assert (x["observations.state"].shape[1:], y["observations.state"].shape[1:]) == ((3,), (3, 3))
    assert (weights["observations.image"].shape[1:], weights["observations.state"].shape[1:]) == ((3, 1, 1), (3,))


@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        ({"rewards": "mask"}, tfh5rl.DataError, "masks names 'rewards', but the targets are"),
        ({"actions": "masks"}, tfh5rl.DataError, "Did you mean 'mask'"),
        ({"actions": "mask/observations"}, tfh5rl.DataError, "does not fit the target 'actions'"),
        ({"actions": False}, TypeError, "a list of keys or None"),
        ("mask", TypeError, "masks must be a dict"),
    ],
)
def test_invalid_masks_raise(masks, error, message):
    dataset = tfh5rl.windows(make_counter_data([3]), 3, offsets={"observations": [-1, 0]})
    with pytest.raises(error, match=message):
        tfh5rl.for_fit(dataset, "observations", "actions", masks)


@pytest.fixture
def padded_mixture():
    """Two steps with 2-wide actions of 2 and a cost of 3, then two steps with 1-wide actions of 4 and no cost."""
    wide = {"observations": np.zeros((3, 1)), "actions": np.full((2, 2), 2.0), "cost": np.full(2, 3.0)}
    narrow = {"observations": np.zeros((3, 1)), "actions": np.full((2, 1), 4.0)}
    return tfh5rl.mix([tfh5rl.from_episodes([wide]), tfh5rl.from_episodes([narrow])], pad=True)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(("key", "expected"), [("cost", 9), ("actions", (4 + 4 + 16 + 0) / 4)])
@pytest.mark.parametrize("build", [lambda data, **options: tfh5rl.windows(data, 2, **options), tfh5rl.transitions])
def test_padded_mixture_targets_have_zero_weight(padded_mixture, build, key, expected, batch_size):
    dataset = build(padded_mixture, keys=["observations", key], batch_size=batch_size, shuffle=False)
    assert evaluate_squared_targets(tfh5rl.for_fit(dataset, "observations", key)) == pytest.approx([expected] * 2)


def test_component_weights_when_width_equals_horizon(padded_mixture):
    dataset = tfh5rl.windows(padded_mixture, 2, indices=[1, 2])
    _, y, weights = next(
        iter(tfh5rl.for_fit(dataset, "observations", "actions", {"actions": ["mask", "present/actions"]}))
    )
    assert (y.shape, weights.numpy().tolist()) == ((2, 2, 2, 1), [[[2, 2], [0, 0]], [[2, 0], [2, 0]]])
    _, y, weights = tfh5rl.for_fit(dataset, "observations", "actions").element_spec
    assert (y.shape[1:], weights.shape[1:]) == ((2, 2), (2,))
    with pytest.raises(tfh5rl.DataError, match="present/actions"):
        tfh5rl.for_fit(dataset.map(add_delta), "observations", "delta")


@pytest.mark.parametrize("masks", [{"actions": ["mask", "present/actions"]}, {"actions": "present/actions"}])
def test_component_weights_of_episodes(padded_mixture, masks):
    dataset = tfh5rl.for_fit(tfh5rl.episodes(padded_mixture, shuffle=False), "observations", "actions", masks)
    np.testing.assert_allclose(collect_weights(dataset), np.array([[[1, 1]] * 2, [[1, 0]] * 2]) * 4 / 3)


def test_presence_masks_are_not_default_targets(padded_mixture):
    dataset = tfh5rl.for_fit(tfh5rl.dynamics(padded_mixture, 2, outputs="cost", shuffle=False))
    _, y, weights = next(dataset.as_numpy_iterator())
    assert (list(y), (weights["cost"] > 0).tolist()) == (["cost"], [[1, 1], [1, 0], [0, 0], [0, 0]])


def test_per_step_presence_mask_weights_its_key():
    episode = make_counter_episodes([3])[0] | {"cost": np.ones(3), "present/cost": np.array([True, False, True])}
    dataset = tfh5rl.windows(tfh5rl.from_episodes([episode]), 2, ["actions", "cost", "present/cost"], shuffle=False)
    assert collect_weights(tfh5rl.for_fit(dataset, "actions", "cost")).tolist() == [[2, 0], [0, 2], [2, 0]]


@pytest.mark.parametrize("build", [lambda data, **options: tfh5rl.windows(data, 3, **options), tfh5rl.episodes])
def test_per_episode_and_text_keys_have_no_time_axis(build):
    data = make_counter_data([1, 3]).assign("goal", lambda episode: np.ones(3), per="episode")
    data = data.assign("instruction", lambda episode: f"go {len(episode)}", per="episode")
    dataset = tfh5rl.for_fit(build(data, keys=["actions", "goal", "instruction"], shuffle=False), "instruction", "goal")
    x, y, weights = next(dataset.as_numpy_iterator())
    assert (x[[0, -1]].tolist(), y.shape[1:], weights.tolist()) == ([b"go 1", b"go 3"], (3,), [1] * len(x))
    inputs = tfh5rl.keras_inputs(dataset)
    model = keras.Model(inputs, keras.layers.Embedding(2, 3, "zeros")(keras.layers.Hashing(2)(inputs)))
    model.compile(loss="mse")
    assert model.evaluate(dataset, verbose=0) == pytest.approx(1)


def test_episodes_are_padded_to_few_lengths_like_the_builder_pads():
    data = make_counter_data(range(1, 71))
    dataset = tfh5rl.episodes(data, batch_size=1, shuffle=False)
    batches = list(tfh5rl.for_fit(dataset, ["actions", "rewards", "mask", "done"], "actions").as_numpy_iterator())
    assert {y.shape[1] for _, y, _ in batches} == {16, 32, 64, 70}
    x, y, weights = batches[2]
    expected = next(iter(tfh5rl.numpy.windows(data[2:3], 16, indices=[0])))
    np.testing.assert_equal(x, {key: expected[key] for key in x})
    np.testing.assert_equal((y[..., 0], weights > 0), (expected["actions"], expected["mask"]))


@pytest.mark.parametrize(("batch_size", "masks"), [(1, None), (3, None), (1, {"actions": None})])
def test_evaluate_on_episodes_under_xla_excludes_padding(batch_size, masks):
    data = make_counter_data([2, 19, 5, 40])
    dataset = tfh5rl.for_fit(tfh5rl.episodes(data, batch_size=batch_size, seed=0), "observations", "actions", masks)
    model = keras.Sequential([tfh5rl.keras_inputs(dataset), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(loss="mse", weighted_metrics=["mse"], jit_compile=True)
    squares = [episode["actions"] ** 2.0 for episode in data]
    expected = np.mean([values.mean() for values in squares] if masks else np.concatenate(squares))
    assert model.evaluate(dataset, verbose=0) == pytest.approx([expected] * 2, rel=1e-5)


def test_redrawn_steps_after_collision_are_trained_on():
    steps = {"observations": np.zeros((3, 1)), "actions": np.zeros((2, 1))}
    episodes = [steps | {"collision": np.array([False, hit]), "terminated": hit} for hit in (True, False)]
    spec = tfh5rl.EnvSpec("observations", {"actions": tfh5rl.Field(low=1, high=2)})
    dataset = tfh5rl.dynamics(tfh5rl.from_episodes(episodes), 3, outputs="collision", indices=[1, 3])
    dataset = dataset.map(augment.redraw_actions(spec, seed=0))
    x, y, weights = next(tfh5rl.for_fit(dataset, masks={"collision": None}).as_numpy_iterator())
    assert (x["actions"][:, 1:] >= 1).all()
    assert (y["collision"][0].tolist(), weights["collision"].tolist()) == ([[True]] * 3, [[1, 1, 1]] * 2)
    dataset = dataset.map(lambda x, y: (x, y | {"mask/collision": y["mask"] | y["terminated"]}))
    _, _, weights = next(tfh5rl.for_fit(dataset).as_numpy_iterator())
    assert (weights["collision"] > 0).tolist() == [[1, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    "build",
    [
        lambda data: tfh5rl.windows(data, 2),
        lambda data: tfh5rl.dynamics(data, 2),
        tfh5rl.transitions,
        tfh5rl.episodes,
    ],
)
def test_unseeded_builders_follow_the_global_seed(build):
    data = make_counter_data([2] * 20)

    def collect_orders(seed):
        keras.utils.set_random_seed(seed)
        datasets = [tfh5rl.for_fit(build(data), "observations", "actions") for _ in range(2)]
        return [tf.concat([y for _, y, _ in dataset], 0).numpy().tolist() for dataset in datasets]

    orders = collect_orders(0)
    assert orders[0] != orders[1]
    assert collect_orders(0) == orders
    assert collect_orders(1) != orders
