import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfh5rl
from tests.factories import make_counter_episodes, make_random_episodes, run_python


def make_zero_model(dataset):
    """Return a model that predicts 0 for every target, so that a squared error is the target's square."""
    inputs = tfh5rl.keras_inputs(dataset)
    flat = [keras.ops.cast(keras.layers.Flatten()(tensor), "float32") for tensor in tf.nest.flatten(inputs)]
    features = keras.ops.concatenate(flat, -1)

    def make_head(target):
        shape = tuple(target.shape[1:])
        return keras.layers.Reshape(shape)(
            keras.layers.Dense(int(np.prod(shape)), kernel_initializer="zeros")(features)
        )

    model = keras.Model(inputs, tf.nest.map_structure(make_head, dataset.element_spec[1]))
    model.compile(keras.optimizers.SGD(0.0), tf.nest.map_structure(lambda _: "mse", dataset.element_spec[1]))
    return model


def evaluate_zero_model(dataset):
    return make_zero_model(dataset).evaluate(dataset, verbose=0, return_dict=True)


def make_episode(observations, **columns):
    steps = len(tf.nest.flatten(observations)[0]) - 1
    return {"observations": observations, "actions": np.zeros((steps, 1), np.float32), **columns}


def test_padding_does_not_reduce_loss():
    data = tfh5rl.from_episodes([make_episode(np.array([[0.0], [1.0]]))])
    assert evaluate_zero_model(tfh5rl.for_fit(tfh5rl.dynamics(data, 4)))["loss"] == pytest.approx(1.0)


def test_losses_match_their_keys():
    data = tfh5rl.from_episodes([make_episode({"z": np.ones((3, 1)), "a": np.full((3, 1), 100.0)})])
    logs = evaluate_zero_model(tfh5rl.for_fit(tfh5rl.dynamics(data, 2), y=["observations/z", "observations/a"]))
    assert logs["observations.z_loss"] == pytest.approx(1)
    assert logs["observations.a_loss"] == pytest.approx(10_000)


@pytest.mark.parametrize("key", ["rewards", "observations/state", "observations/image"])
def test_loss_averages_unpadded_steps_when_batch_size_equals_horizon(key):
    data = tfh5rl.from_episodes(make_random_episodes(np.random.default_rng(0), longest=5))
    options = {"outputs": [key], "batch_size": 4, "indices": [0, 3, 4, 6]}
    _, outputs = next(iter(tfh5rl.numpy.dynamics(data, 4, **options)))
    assert not outputs["mask"].all()
    loss = evaluate_zero_model(tfh5rl.for_fit(tfh5rl.dynamics(data, 4, **options), y=key))["loss"]
    assert loss == pytest.approx(np.mean(outputs[key][outputs["mask"]].astype(float) ** 2), rel=1e-5)


def test_missing_final_observation_has_zero_weight_but_reward_does_not():
    data = tfh5rl.from_episodes(make_counter_episodes([3], final=False, terminated=True))
    dataset = tfh5rl.dynamics(data, 3, outputs=["observations", "rewards"], indices=[0])
    _, _, weights = next(iter(tfh5rl.for_fit(dataset)))
    np.testing.assert_allclose(weights["observations"], [[1.5, 1.5, 0]])
    np.testing.assert_allclose(weights["rewards"], [[1, 1, 1]])


def test_fully_masked_batch_has_finite_loss():
    data = tfh5rl.from_episodes(make_counter_episodes([3], final=False, terminated=True))
    assert evaluate_zero_model(tfh5rl.for_fit(tfh5rl.dynamics(data, 2, indices=[2])))["loss"] == 0


def test_output_structures_names_and_shapes():
    data = tfh5rl.from_episodes(make_random_episodes(np.random.default_rng(0)))
    dataset = tfh5rl.for_fit(tfh5rl.dynamics(data, 3, outputs=["observations/image", "rewards"], batch_size=4))
    x, y, weights = dataset.element_spec
    assert sorted(x) == ["actions", "observations.image", "observations.state"]
    assert {key: spec.shape[1:] for key, spec in y.items()} == {"observations.image": (3, 6, 5, 3), "rewards": (3, 1)}
    assert {key: spec.shape[1:] for key, spec in weights.items()} == {"observations.image": (3, 1, 1), "rewards": (3,)}
    assert len(dataset) == -(-data.lengths.sum() // 4)
    inputs = tfh5rl.keras_inputs(dataset)
    image = inputs["observations.image"]
    assert (list(inputs), image.name, image.shape, image.dtype) == (
        list(x),
        "observations.image",
        (None, 6, 5, 3),
        "uint8",
    )


@pytest.mark.parametrize(
    ("build", "y_shape", "weight_shape"),
    [
        (lambda data: tfh5rl.windows(data, 3), (3, 1), (3,)),
        (lambda data: tfh5rl.windows(data, 3, offsets={"actions": 0}), (1,), ()),
        (lambda data: tfh5rl.windows(data, 3, offsets={"actions": [0, 1]}), (2, 1), (2,)),
        (tfh5rl.transitions, (1,), ()),
        (tfh5rl.episodes, (None, 1), (None,)),
    ],
)
def test_single_name_returns_bare_tensor_for_every_builder(build, y_shape, weight_shape):
    dataset = tfh5rl.for_fit(build(tfh5rl.from_episodes(make_counter_episodes([2, 5]))), x="observations", y="actions")
    x, y, weights = dataset.element_spec
    assert (tuple(y.shape[1:]), tuple(weights.shape[1:])) == (y_shape, weight_shape)
    assert tfh5rl.keras_inputs(dataset).shape[1:] == tuple(x.shape[1:])
    assert float(tf.reduce_mean(next(iter(dataset))[2])) == pytest.approx(1)


def test_shared_key_resolves_to_input_for_x_and_output_for_y():
    dataset = tfh5rl.dynamics(tfh5rl.from_episodes(make_counter_episodes([5])), 2, indices=[1])
    x, y, _ = next(iter(tfh5rl.for_fit(dataset, x="observations", y="observations")))
    assert (x.numpy().tolist(), y.numpy().tolist()) == ([[1]], [[[2], [3]]])


def test_dynamics_actions_are_masked_as_target():
    dataset = tfh5rl.dynamics(tfh5rl.from_episodes(make_counter_episodes([3])), 4, indices=[1])
    _, y, weights = next(iter(tfh5rl.for_fit(dataset, x="observations", y="actions")))
    assert (y.shape, weights.numpy().tolist()) == ((1, 4, 1), [[2, 2, 0, 0]])


def test_scalar_target_works_with_sparse_cross_entropy():
    steps = {"observations": np.zeros((2, 1)), "actions": np.array([2])}
    dataset = tfh5rl.for_fit(tfh5rl.windows(tfh5rl.from_episodes([steps]), 4), x="observations", y="actions")
    model = keras.Sequential([tfh5rl.keras_inputs(dataset), keras.layers.Dense(3, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy")
    assert model.evaluate(dataset, verbose=0) == pytest.approx(np.log(3))


def test_predictions_align_with_unshuffled_windows():
    data = tfh5rl.from_episodes(make_counter_episodes([3, 2]))
    dataset = tfh5rl.for_fit(tfh5rl.transitions(data, shuffle=False, batch_size=2), x="observations", y="rewards")
    model = keras.Sequential([tfh5rl.keras_inputs(dataset), keras.layers.Identity()])
    assert model.predict(dataset, verbose=0).ravel().tolist() == [0, 1, 2, 1000, 1001]


def test_invalid_arguments_raise_descriptive_errors():
    data = tfh5rl.from_episodes([make_episode({"a/b": np.ones((3, 1)), "a.b": np.ones((3, 1))})])
    windows = tfh5rl.windows(data, 2)
    with pytest.raises(tfh5rl.DataError, match=r"both have the Keras name 'observations\.a\.b'"):
        tfh5rl.for_fit(tfh5rl.dynamics(data, 2))
    with pytest.raises(tfh5rl.DataError, match="Did you mean 'actions'"):
        tfh5rl.for_fit(windows, x="mask", y="action")
    with pytest.raises(ValueError, match="which keys are x and which are y"):
        tfh5rl.for_fit(windows)
    with pytest.raises(ValueError, match="at least one key"):
        tfh5rl.for_fit(windows, x=[], y="actions")
    with pytest.raises(ValueError, match="for_fit first"):
        tfh5rl.keras_inputs(windows)
    with pytest.raises(TypeError, match="a builder's dataset"):
        tfh5rl.for_fit(tfh5rl.for_fit(windows, x="mask", y="actions"))
    with pytest.raises(TypeError, match=r"tfh5rl\.numpy"):
        tfh5rl.for_fit(tfh5rl.numpy.dynamics(data, 2))


class BatchRecordingModel(keras.Model):
    """A model that records its training batches."""

    def __init__(self):
        super().__init__()
        self.batches = collections.deque()
        self.compile(run_eagerly=True)

    def call(self, x):
        return x

    def train_step(self, batch):
        self.batches.append(batch[0].numpy().ravel().tolist())
        return {}


def test_fit_epochs_are_complete_reshuffled_and_reproducible():
    def collect_training_batches():
        dataset = tfh5rl.windows(tfh5rl.from_episodes(make_counter_episodes([10])), 1, batch_size=4, seed=1)
        model = BatchRecordingModel()
        model.fit(tfh5rl.for_fit(dataset, x="observations", y="actions"), epochs=3, shuffle=False, verbose=0)
        return list(model.batches)

    batches = collect_training_batches()
    orders = {tuple(np.concatenate(batches[offset : offset + 3])) for offset in (0, 3, 6)}
    assert [len(batch) for batch in batches] == [4, 4, 2] * 3
    assert [sorted(order) for order in orders] == [list(range(10))] * 3
    assert collect_training_batches() == batches


def test_fit_with_validation_data_emits_no_warnings():
    output = run_python("""
        import os, sys, warnings
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"
        import numpy as np, tfh5rl
        from tests.factories import make_random_episodes
        from tests.tf.test_fit import make_zero_model

        train, valid = tfh5rl.from_episodes(make_random_episodes(np.random.default_rng(0))).split(0.7)
        model = make_zero_model(tfh5rl.for_fit(tfh5rl.dynamics(train, 3)))
        os.dup2(1, 2)  # After the first model, to exclude TensorFlow's startup messages.
        warnings.simplefilter("error")
        valid = tfh5rl.for_fit(tfh5rl.dynamics(valid, 3, batch_size=4, shuffle=False))
        for steps in None, 3:
            dataset = tfh5rl.for_fit(tfh5rl.dynamics(train, 3, batch_size=4, repeat=bool(steps)))
            logs = model.fit(dataset, validation_data=valid, epochs=3, steps_per_epoch=steps, shuffle=False, verbose=0)
            print(len(logs.history["val_loss"]))
    """)
    assert output == "3\n3\n"
