"""Value ranges, independent shifts and groups."""

import numpy as np
import pytest
import tensorflow as tf

import tfh5rl
from tests.factories import concatenate_batches
from tfh5rl import DataError, EnvSpec, Field, augment

IMAGES = np.random.default_rng(0).integers(0, 256, (16, 8, 10, 3), np.uint8)
RANGE_FACTORIES = {
    "color_jitter": lambda key, **options: augment.color_jitter(key, seed=0, **options),
    "replace_background": lambda key, **options: augment.replace_background(key, repaint=True, seed=0, **options),
    "empty_frames": lambda key, **options: augment.empty_frames(key, "actions", 0.5, seed=0, **options),
    "binary_map": lambda key, **options: augment.binary_map(key, key, **options),
    "scale": augment.scale,
}


@pytest.mark.parametrize("name", RANGE_FACTORIES)
@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 255, "float32"), (-1, 1, "float32"), (0, 255, "int32")])
def test_value_range_matches_uint8_result_and_is_required(name, low, high, dtype):
    make_augmentation, step = RANGE_FACTORIES[name], (high - low) / 255
    batch = {"image": (low + IMAGES * step).astype(dtype), "actions": np.ones(16)}
    expected = make_augmentation("image")(batch | {"image": IMAGES})["image"].numpy()
    actual = make_augmentation("image", value_range=(low, high))(batch)["image"].numpy()
    if name in ("binary_map", "scale"):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    else:
        np.testing.assert_allclose((actual - low) / step, expected, atol=0.501)
    with pytest.raises(DataError, match=r"'image'.*value_range"):
        make_augmentation("image")(batch)


@pytest.mark.parametrize("make_augmentation", [augment.color_jitter, augment.scale])
def test_field_cast_to_float_raises_in_dataset(make_augmentation):
    spec = EnvSpec({"image": Field(dtype="float32")}, "actions")
    data = tfh5rl.from_episodes([{"image": IMAGES, "actions": np.zeros(15)}], spec)
    with pytest.raises(tf.errors.InvalidArgumentError, match="value_range"):
        next(iter(tfh5rl.windows(data, 2).map(make_augmentation("image"))))


def test_bicubic_overshoot_is_accepted():
    batch = augment.resize("image", 32, 40, "bicubic")({"image": np.float32(IMAGES > 127)})
    assert np.max(batch["image"]) > 1.05
    assert np.max(augment.color_jitter("image", seed=0)(batch)["image"]) == 1


@pytest.mark.parametrize("value_range", [(1, 1), (0, np.inf), 255, (0, 1, 2)])
def test_invalid_value_range_raises(value_range):
    for make_augmentation in RANGE_FACTORIES.values():
        with pytest.raises(ValueError, match="value_range must be two finite numbers"):
            make_augmentation("image", value_range=value_range)


def test_conflicting_value_range_raises():
    with pytest.raises(ValueError, match="value_range or low and high"):
        augment.scale("image", high=3, value_range=(0, 255))
    with pytest.raises(DataError, match="uint8, which cannot hold value_range"):
        augment.color_jitter("image", value_range=(-1, 1))({"image": IMAGES})


@pytest.mark.parametrize(("make_augmentation", "sizes"), [(augment.random_shift, [2]), (augment.random_crop, [4, 6])])
def test_independent_next_draws_second_offset(make_augmentation, sizes):
    history = np.broadcast_to(IMAGES[0], (500, 2, 8, 10, 3))
    augmentation = make_augmentation("image", *sizes, seed=0, independent_next=True)
    batch = augmentation({"image": history, "next/image": history})
    inputs, outputs = augmentation({"image": history}, {"image": history})
    for current, following in (batch["image"], batch["next/image"]), (inputs["image"], outputs["image"]):
        assert np.all(following[:, 0] == following[:, 1])
        assert np.all(current == following, axis=(1, 2, 3, 4)).mean() == pytest.approx(1 / 25, abs=0.03)


@pytest.mark.parametrize("name", RANGE_FACTORIES)
def test_group_covers_cameras_of_different_sizes(name):
    cameras = {"images/front": IMAGES, "images/wrist": IMAGES[:, :6, :6]}
    batch = cameras | {f"next/{key}": images for key, images in cameras.items()} | {"actions": np.ones(16)}
    result = RANGE_FACTORIES[name]("images")(batch | {"images_raw": IMAGES})
    assert result.keys() == {*batch, "images_raw"}
    np.testing.assert_array_equal(result["images_raw"], IMAGES)
    for key, images in cameras.items():
        assert np.any(result[key].numpy() != images)
        np.testing.assert_array_equal(result[key], result[f"next/{key}"])


def test_group_with_vectors_raises_and_action_group_is_redrawn():
    observations = {"images": {"front": IMAGES}, "state": np.zeros((16, 7))}
    episode = {"observations": observations, "actions": {"turn": np.full(15, 9.0)}}
    data = tfh5rl.from_episodes([episode], EnvSpec("observations", {"actions/turn": Field(low=0, high=1)}))
    dataset = tfh5rl.windows(data, 6, shuffle=False)
    with pytest.raises(DataError, match=r"'observations/state'.*may not be an image"):
        dataset.map(augment.random_shift("observations"))
    dataset = dataset.map(augment.crop("observations/images", 4, 6))
    batch = concatenate_batches(dataset.map(augment.redraw_actions(data.spec, "actions", seed=0)))
    np.testing.assert_array_equal(batch["observations/images/front"][:, 0], IMAGES[:15, 2:6, 2:8])
    np.testing.assert_array_equal(batch["actions/turn"] == 9, batch["mask"])
