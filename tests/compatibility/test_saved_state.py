"""Positions, statistics and Keras models that release 0.1.0 saved, in `0.1.0/`. Never regenerate those files."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfh5rl

SAVED_DIRECTORY = Path(__file__).with_name("0.1.0")
POSITION_CASES = {
    "shuffled": ("windows", "1GiB", {"horizon": 4, "offsets": {"obs/image": [-1, 0]}}),
    "sharded": ("windows", "1.5MB", {"horizon": 4, "edge": "drop", "shift": 2}),
    "weighted": ("dynamics", "1GiB", {"horizon": 3, "weights": np.arange(120)}),
    "sharded_weighted": ("windows", "1.5MB", {"horizon": 4, "weights": np.arange(120), "worker": (1, 2)}),
    "transitions": ("transitions", "1.5MB", {"n_step": 3, "history": 2}),
    "episodes": ("episodes", "1GiB", {"worker": (0, 3)}),
}


def build_batches(path, case):
    builder, memory, arguments = POSITION_CASES[case]
    data = tfh5rl.open(path, memory=memory)
    return getattr(tfh5rl.numpy, builder)(data, repeat=True, seed=5, batch_size=8, **arguments)


def read_first_actions(batches):
    parts = [batch[0] if isinstance(batch, tuple) else batch for batch in itertools.islice(batches, 2)]
    return [int(np.ravel(actions)[0]) for part in parts for actions in part["actions"]]


@pytest.mark.parametrize("case", POSITION_CASES)
def test_saved_position_continues_with_same_batches(case, gzip_path, tmp_path):
    path = shutil.copy(SAVED_DIRECTORY / f"position_{case}.json", tmp_path)
    batches = build_batches(gzip_path, case)
    position = tfh5rl.Position(path, batches)
    assert position.batch == 1000
    assert read_first_actions(batches) == position.notes["next_actions"]


def test_saved_statistics_scale_as_before():
    batch = {"observations": np.array([[3.0]], np.float32), "actions": np.array([3]), "rewards": np.array([3.0])}
    normalized = tfh5rl.Stats.load(SAVED_DIRECTORY / "stats.json").normalize(batch)
    expected = json.loads((SAVED_DIRECTORY / "normalized.json").read_text())
    assert {key: values.item() for key, values in normalized.items()} == pytest.approx(expected)


def test_saved_keras_model_with_normalize_loads():
    import keras

    from tfh5rl import Normalize

    model = keras.saving.load_model(SAVED_DIRECTORY / "model.keras")
    expected = json.loads((SAVED_DIRECTORY / "normalized.json").read_text())
    assert isinstance(model.layers[0], Normalize)
    assert float(model(np.array([[3.0]], np.float32))[0, 0]) == pytest.approx(expected["observations"])
