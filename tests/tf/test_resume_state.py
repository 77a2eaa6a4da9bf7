"""The state that `Resume` restores in addition to the weights, the optimizer and the position."""

import shutil
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, ReduceLROnPlateau

import tfh5rl
from tfh5rl import augment

RELEASED_DIRECTORY = Path(__file__).parents[1] / "compatibility/0.1.0/resume"
MONITOR = {"monitor": "score", "mode": "max"}


def build_dataset(**options):
    images = (np.arange(41 * 48) * 37 % 251).astype(np.uint8).reshape(41, 4, 4, 3)
    actions = np.linspace(-1, 1, 40, dtype=np.float32)[:, None]
    data = tfh5rl.from_episodes([{"observations": images, "actions": actions, "rewards": np.zeros(40, np.float32)}])
    return tfh5rl.windows(data, 1, batch_size=4, seed=0, **options)


def train_model(
    directory, epochs, callbacks=(), scores=None, layers=(), transform=None, validation=None, optimizer=None, index=0
):
    """Train a new model with `Resume` at `index` in `callbacks`, and log `scores[epoch]` as "score"."""
    dataset = build_dataset(repeat=True)
    batches = tfh5rl.for_fit(transform(dataset) if transform else dataset, "observations", "actions").prefetch(3)
    hidden = [keras.layers.Rescaling(1 / 255), keras.layers.Reshape((1, -1)), *layers]
    model = keras.Sequential([tfh5rl.keras_inputs(batches), *hidden, keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(optimizer or keras.optimizers.SGD(0.01, momentum=0.5), "mse")
    callbacks = [*callbacks[:index], tfh5rl.Resume(directory, dataset), *callbacks[index:]]
    if scores:
        callbacks.insert(0, LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])))
    validation = validation and tfh5rl.for_fit(validation, "observations", "actions")
    options = {"steps_per_epoch": 3, "shuffle": False, "verbose": 0, "validation_data": validation}
    model.fit(batches, epochs=epochs, callbacks=callbacks, **options)
    return model


def assert_same_weights(model, expected):
    np.testing.assert_equal(model.get_weights(), expected.get_weights())


def assert_resume_is_exact(tmp_path, make_options, restart_epoch=2, epochs=4):
    """Compare a restarted run with an uninterrupted run, and return both models."""
    expected = train_model(tmp_path / "reference", epochs, **make_options())

    def interrupt_training(epoch, logs):
        if epoch == restart_epoch:
            raise KeyboardInterrupt

    options = make_options()
    options["callbacks"] = [*options.get("callbacks", ()), LambdaCallback(on_epoch_begin=interrupt_training)]
    with pytest.raises(KeyboardInterrupt):
        train_model(tmp_path / "run", epochs, **options)
    model = train_model(tmp_path / "run", epochs, **make_options())
    assert_same_weights(model, expected)
    return model, expected


@pytest.mark.parametrize("index", [0, 1])
def test_best_checkpoint_survives_restart(tmp_path, index):
    path, scores = tmp_path / "best.keras", [9, 1, 2, 3, np.float32(10)]

    def train_until(epochs):
        checkpoint = ModelCheckpoint(path, save_best_only=True, **MONITOR)
        return train_model(tmp_path / "run", epochs, [checkpoint], scores, index=index)

    train_until(2)
    expected = path.read_bytes()
    assert train_until(4).history.epoch == [2, 3]
    assert path.read_bytes() == expected
    assert_same_weights(train_until(5), keras.saving.load_model(path))


def test_callback_state_follows_monitor_after_reordering(tmp_path):
    def make_callbacks():
        return [EarlyStopping(patience=9, **MONITOR), EarlyStopping("score", patience=9, mode="min")]

    train_model(tmp_path, 2, make_callbacks(), [9, 1, 5])
    callbacks = make_callbacks()[::-1]
    train_model(tmp_path, 3, callbacks, [9, 1, 5])
    assert [(callback.best, callback.wait) for callback in callbacks] == [(1, 1), (9, 2)]


def test_early_stopping_continues_and_stays_stopped(tmp_path):
    def make_options(patience=3):
        callback = EarlyStopping(patience=patience, restore_best_weights=True, **MONITOR)
        return {"callbacks": [callback], "scores": [1, 9, 2, 3, 4, 5, 6, 7]}

    model, expected = assert_resume_is_exact(tmp_path, make_options, restart_epoch=3, epochs=8)
    assert model.history.epoch == [3, 4]
    model = train_model(tmp_path / "run", 8, **make_options())
    assert model.history.epoch == []
    assert_same_weights(model, expected)
    history = model.fit(np.zeros((1, 1, 4, 4, 3)), np.zeros((1, 1, 1)), epochs=2, verbose=0)
    assert history.epoch == [0, 1]
    assert train_model(tmp_path / "run", 8, **make_options(patience=5)).history.epoch == [5, 6]


def test_best_weights_keep_bfloat16_dtype(tmp_path):
    def make_options():
        layer = keras.layers.Dense(2, kernel_initializer="ones", dtype="bfloat16")
        callback = EarlyStopping(patience=9, restore_best_weights=True, **MONITOR)
        return {"callbacks": [callback], "scores": [9, 1, 2, 3], "layers": [layer]}

    assert_resume_is_exact(tmp_path, make_options)


@pytest.mark.parametrize("restart_epoch", [2, 3])
def test_learning_rate_reduction_continues(tmp_path, restart_epoch):
    def make_options():
        return {"callbacks": [ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2, **MONITOR)], "scores": [1] * 7}

    model, _ = assert_resume_is_exact(tmp_path, make_options, restart_epoch, epochs=7)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.0025)


def test_swapped_ema_weights_are_swapped_back(tmp_path):
    def make_options():
        optimizer = keras.optimizers.SGD(0.01, use_ema=True, ema_momentum=0.5)
        return {"callbacks": [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)], "optimizer": optimizer}

    assert_resume_is_exact(tmp_path, make_options)


def test_layer_and_global_seed_generators_continue(tmp_path):
    def make_options():
        keras.utils.clear_session()
        keras.utils.set_random_seed(0)
        add_noise = keras.layers.Lambda(lambda x: x + keras.random.normal((48,), stddev=0.1), lambda shape: shape)
        keras.random.normal(())  # Creates the global generator outside a graph.
        return {"layers": [keras.layers.Dropout(0.5, seed=1), keras.layers.GaussianNoise(0.1), add_noise]}

    assert_resume_is_exact(tmp_path, make_options)


def map_once(dataset):
    return dataset.map(augment.random_shift("observations", pad=1, seed=0))


def map_twice_in_function(dataset):
    jitter = augment.color_jitter("observations", seed=0)
    return dataset.map(tf.function(lambda batch: jitter(jitter(batch)), autograph=False))


def apply_in_parallel(dataset):
    return augment.apply(dataset, augment.color_jitter("observations", seed=0))


@pytest.mark.parametrize("transform", [map_once, map_twice_in_function, apply_in_parallel])
def test_augmentations_continue(tmp_path, transform):
    def make_options():
        return {"transform": transform, "validation": transform(build_dataset(shuffle=False).take(2))}

    model, expected = assert_resume_is_exact(tmp_path, make_options)
    assert model.history.history["val_loss"] == expected.history.history["val_loss"][2:]


def test_shuffled_validation_order_continues(tmp_path):
    model, expected = assert_resume_is_exact(tmp_path, lambda: {"validation": build_dataset(shuffle=True).take(1)})
    assert model.history.history["val_loss"] == expected.history.history["val_loss"][2:]


def test_rollout_metrics_persist_between_evaluations(tmp_path):
    def train_until(epochs, action):
        env = gymnasium.make("CartPole-v1")
        callback = tfh5rl.RolloutCallback(env, None, policy=lambda _: action, episodes=1, every=3)
        return train_model(tmp_path, epochs, [callback]).history.history["rollout/return"]

    assert train_until(1, action=0) == [11]
    assert train_until(3, action=1) == [11, 8]


def test_missing_corrupt_and_pickled_state_raise(tmp_path):
    train_model(tmp_path, 1)
    (path,) = tmp_path.glob("backup-*/training_state.npz")
    truncated = path.read_bytes()[:100]
    for corrupt in (path.unlink, lambda: path.write_bytes(truncated), lambda: np.savez(path, state=np.array({}))):
        corrupt()
        with pytest.raises(tfh5rl.DataError, match="training state is missing or corrupt"):
            train_model(tmp_path, 2)


def test_released_backup_resumes_and_keeps_best_checkpoint(tmp_path):
    """Release 0.1.0 wrote the fixture with `train_model(directory, 2)`."""
    directory, path = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "run"), tmp_path / "best.keras"
    path.write_bytes(b"best model")
    with pytest.warns(UserWarning, match="before-resume-best.keras"):
        model = train_model(directory, 4, [ModelCheckpoint(path, save_best_only=True, **MONITOR)], [9, 1, 2, 3])
    assert model.history.epoch == [2, 3]
    assert (tmp_path / "before-resume-best.keras").read_bytes() == b"best model"
    expected = train_model(tmp_path / "reference", 4)
    np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], atol=1e-6)
