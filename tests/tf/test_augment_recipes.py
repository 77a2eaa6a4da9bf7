"""The recipes of docs/augmentation.md, run from that page."""

import re
from pathlib import Path

import keras
import numpy as np

import tfh5rl
from tfh5rl import augment


def run_recipe(marker):
    page = (Path(__file__).parents[2] / "docs/augmentation.md").read_text()
    blocks, namespace = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    exec(blocks[0] + next(block for block in blocks if marker in block), namespace)
    return namespace


def test_land_recipe_weights_only_padding_after_collision():
    recipe = run_recipe("unmask_collisions")
    dataset = tfh5rl.dynamics(recipe["runs"], 8, outputs="collision", shuffle=False, batch_size=40)
    dataset = dataset.map(augment.redraw_actions(recipe["runs"].spec, seed=0)).map(recipe["unmask_collisions"])
    inputs, targets, weights = next(tfh5rl.for_fit(dataset, ["actions"], "collision").as_numpy_iterator())
    steps = np.arange(20)[:, None] + np.arange(8)
    np.testing.assert_array_equal(inputs["actions"].any(axis=-1), np.tile(steps >= 20, (2, 1)))
    np.testing.assert_array_equal(targets[..., 0], np.concatenate([steps >= 19, steps < 0]))
    np.testing.assert_array_equal(weights > 0, np.concatenate([steps >= 0, steps < 20]))


def test_land_recipe_learns_from_redrawn_actions():
    # Recorded actions are zero, so only the redrawn steps give the kernel a gradient.
    dataset = run_recipe("unmask_collisions")["dataset"]
    inputs = tfh5rl.keras_inputs(dataset)
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Model({"actions": inputs["actions"]}, layer(keras.ops.abs(inputs["actions"])))
    model.compile(keras.optimizers.SGD(1.0), keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(dataset.map(lambda x, *rest: ({"actions": x["actions"]}, *rest)), epochs=60, verbose=0, shuffle=False)
    recorded, redrawn = keras.ops.sigmoid(layer(np.float32([[[0, 0], [0.5, 0.5]]]))).numpy().ravel()
    assert recorded < 0.3
    assert redrawn > 0.7


def test_saving_recipe_keeps_map_aligned_with_random_crop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames, offsets = run_recipe("augmented.h5")["frames"], set()
    with tfh5rl.open("augmented.h5") as saved:
        crops, maps = saved[0]["observations"], saved[0]["map"]
    np.testing.assert_array_equal(maps[..., 0], crops.mean(axis=-1) > 127.5)
    for frame, crop in zip(frames, crops, strict=True):
        (offset,) = [(y, x) for y, x in np.ndindex(9, 9) if np.array_equal(frame[y : y + 40, x : x + 56], crop)]
        offsets.add(offset)
    assert len(offsets) > 10
