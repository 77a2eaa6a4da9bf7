import json
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest

import tfh5rl
from tests.factories import make_random_episodes, write_minari

EPOCHS, STEPS = 4, 7


def train_model(path, directory, callbacks=(), epochs=EPOCHS, seed=0, steps_per_execution=1):
    """Train, and return the final weights, which depend on every batch and on the batch order."""
    dataset = tfh5rl.windows(tfh5rl.open(path, memory=30_000), 2, batch_size=8, repeat=True, seed=seed)
    batches = tfh5rl.for_fit(dataset, x="observations/image", y="actions")
    inputs = tfh5rl.keras_inputs(batches)
    pixels = keras.layers.Reshape((2, -1))(keras.layers.Rescaling(1 / 255)(inputs))
    model = keras.Model(inputs, keras.layers.Dense(2, kernel_initializer="zeros")(pixels))
    model.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=steps_per_execution)
    callbacks = [tfh5rl.Resume(directory, dataset), *callbacks]
    model.fit(batches, epochs=epochs, steps_per_epoch=STEPS, shuffle=False, verbose=0, callbacks=callbacks)
    return model.get_weights()[0]


def train_until_killed(path, directory):
    steps = iter(range(1000))

    def kill_in_third_epoch(batch, logs):
        if next(steps) == 2 * STEPS + 3:
            signal.raise_signal(signal.SIGKILL)

    train_model(path, directory, [keras.callbacks.LambdaCallback(on_train_batch_end=kill_in_third_epoch)])


@pytest.fixture
def path(tmp_path):
    return write_minari(tmp_path / "a.h5", make_random_episodes(np.random.default_rng(0), 40, 40), compression="gzip")


def test_resumed_fit_matches_uninterrupted_fit(path, tmp_path):
    code = f"import sys, {__name__} as module; module.train_until_killed(*sys.argv[1:])"
    killed = subprocess.run([sys.executable, "-c", code, path, tmp_path / "run"], capture_output=True, timeout=200)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert json.loads((tmp_path / "run/position.json").read_text())["batch"] == 2 * STEPS
    np.testing.assert_array_equal(train_model(path, tmp_path / "run"), train_model(path, tmp_path / "reference"))
    assert len(list((tmp_path / "run").glob("backup-*"))) == 1


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_finished_fit_can_be_extended(path, tmp_path, steps_per_execution):
    def train_in_directory(directory, epochs):
        return train_model(path, tmp_path / directory, epochs=epochs, steps_per_execution=steps_per_execution)

    halfway = train_in_directory("run", 2)
    expected = train_in_directory("reference", 4)
    assert (halfway != expected).any()
    np.testing.assert_array_equal(train_in_directory("run", 4), expected)


def test_mismatched_run_and_missing_weights_raise(path, tmp_path):
    train_model(path, tmp_path / "run", epochs=1)
    with pytest.raises(tfh5rl.DataError, match="seed=0"):
        train_model(path, tmp_path / "run", seed=1)
    next((tmp_path / "run").glob("backup-*/*.h5")).unlink()
    with pytest.raises(tfh5rl.DataError, match="weights that go with this position are missing"):
        train_model(path, tmp_path / "run")


def test_position_on_large_frames_is_shared_by_tf_and_numpy(tmp_path):
    data = tfh5rl.from_episodes(make_random_episodes(np.random.default_rng(0), image=(84, 84, 3)))
    tfh5rl.Position(tmp_path / "position.json", tfh5rl.windows(data, 4, repeat=True, seed=0)).save(7)
    assert tfh5rl.Position(tmp_path / "position.json", tfh5rl.numpy.windows(data, 4, repeat=True, seed=0)).batch == 7
