import keras
import numpy as np

from tfh5rl import augment


def test_resize_antialiases_by_default_and_nearest_keeps_labels():
    images = np.zeros((1, 32, 32, 3), np.uint8)
    images[:, :, ::4] = 200
    assert np.all(augment.resize("image", 8, 8)({"image": images})["image"].numpy()[:, :, 1:-1] == 50)
    labels = np.random.default_rng(0).choice(np.uint8([0, 200]), images.shape)
    assert set(np.unique(augment.resize("image", 8, 8, "nearest")({"image": labels})["image"])) == {0, 200}


def test_unseeded_draws_follow_the_global_seed():
    images = np.random.default_rng(0).integers(0, 255, (16, 8, 8, 3), np.uint8)

    def shift_images(seed):
        keras.utils.set_random_seed(seed)
        return augment.random_shift("image")({"image": images})["image"].numpy()

    assert np.array_equal(shift_images(1), shift_images(1))
    assert not np.array_equal(shift_images(1), shift_images(2))
