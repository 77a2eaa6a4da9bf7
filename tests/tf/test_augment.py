import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfh5rl
from tests.factories import assert_batches_equal, concatenate_batches, make_random_episodes
from tfh5rl import DataError, EnvSpec, Field, augment
from tfh5rl.tf.augment import textures as textures_module

IMAGE = "observations/image"
RANDOM_FACTORIES = {
    "random_crop": lambda seed: augment.random_crop(IMAGE, 8, 7, seed=seed),
    "random_shift": lambda seed: augment.random_shift(IMAGE, 2, seed=seed),
    "color_jitter": lambda seed: augment.color_jitter(IMAGE, seed=seed),
    "replace_background": lambda seed: augment.replace_background(IMAGE, None, 0.7, smooth=1, repaint=True, seed=seed),
    "empty_frames": lambda seed: augment.empty_frames(IMAGE, "actions", 0.5, seed=seed),
}
ALL_FACTORIES = RANDOM_FACTORIES | {
    "crop": lambda _: augment.crop(IMAGE, 8, 7),
    "resize": lambda _: augment.resize(IMAGE, 6, 15),
    "grayscale": lambda _: augment.grayscale(IMAGE),
    "scale": lambda _: augment.scale(IMAGE),
    "binary_map": lambda _: augment.binary_map(IMAGE, IMAGE, smooth=1),
}


def make_images(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def augment_images(augmentation, images, key=IMAGE):
    return augmentation({IMAGE: images, "actions": np.ones(len(images))})[key].numpy()


@pytest.fixture(scope="module")
def static_data():
    """Episodes with one constant frame, so augmented frames differ only if their draws differ."""
    episodes = make_random_episodes(np.random.default_rng(0), image=(12, 10, 3))
    return tfh5rl.from_episodes(
        [episode | {IMAGE: episode[IMAGE] * 0 + make_images(12, 10, 3)} for episode in episodes]
    )


@pytest.fixture
def textures(tmp_path):
    (tmp_path / "more").mkdir()
    Image.new("RGB", (30, 40), (10, 20, 30)).save(tmp_path / "a.png")
    Image.new("L", (5, 5), 200).save(tmp_path / "more" / "b.JPG", "JPEG")
    (tmp_path / "notes.txt").write_text("not an image")
    return tmp_path


@pytest.mark.parametrize("name", RANDOM_FACTORIES)
def test_window_frames_share_one_draw_in_every_builder(static_data, name):
    options = {"batch_size": 16, "seed": 0}
    transitions = concatenate_batches(
        tfh5rl.transitions(static_data, history=2, **options).map(RANDOM_FACTORIES[name](0))
    )
    inputs, outputs = concatenate_batches(tfh5rl.dynamics(static_data, 3, **options).map(RANDOM_FACTORIES[name](0)))
    episode_batch = next(iter(tfh5rl.episodes(static_data, **options).map(RANDOM_FACTORIES[name](0))))
    for frames in (
        np.concatenate([transitions[IMAGE], transitions[f"next/{IMAGE}"]], axis=1),
        np.concatenate([inputs[IMAGE][:, None], outputs[IMAGE]], axis=1),
        episode_batch[IMAGE].numpy(),
    ):
        assert (frames == frames[:, :1]).all()
        assert (frames != frames[:1]).any()


def test_static_shapes_and_cardinality_are_preserved(static_data):
    chain = [make(0) for name, make in ALL_FACTORIES.items() if name != "crop"]
    for drop_remainder, size in (True, 4), (False, None):
        dataset = tfh5rl.windows(
            static_data, 2, batch_size=4 + (not drop_remainder) * 93, drop_remainder=drop_remainder
        )
        augmented = augment.apply(dataset, *chain)
        assert augmented.element_spec[IMAGE].shape.as_list() == [size, 2, 6, 15, 1]
        assert len(augmented) == len(dataset) == len(list(augmented))


@pytest.mark.parametrize("map_function", [lambda dataset, function: dataset.map(function), augment.apply])
def test_draws_repeat_by_seed_and_differ_by_batch_and_epoch(map_function):
    def read_two_epochs(seed):
        batches = tf.data.Dataset.from_tensors({IMAGE: make_images(4, 6, 6, 3)}).repeat(5)
        dataset = map_function(batches, augment.color_jitter(IMAGE, seed=seed))
        return [batch[IMAGE].numpy().tobytes() for _ in range(2) for batch in dataset]

    assert read_two_epochs(1) == read_two_epochs(1)
    assert len({*read_two_epochs(1), *read_two_epochs(2), *read_two_epochs(None), *read_two_epochs(None)}) == 40


def test_draws_are_unique_across_closed_iterators_and_threads():
    batches = tf.data.Dataset.from_tensors({IMAGE: make_images(4, 6, 6, 3)}).repeat()
    dataset = batches.map(augment.color_jitter(IMAGE, seed=0), num_parallel_calls=4)
    assert len({batch[IMAGE].numpy().tobytes() for _ in range(3) for batch in dataset.take(50)}) == 150


def test_keys_share_draws_only_within_one_augmentation():
    batch = dict.fromkeys("ab", make_images(16, 8, 8, 3))
    separate = augment.random_shift("b", seed=0)(augment.random_shift("a", seed=0)(batch))
    joint = augment.random_shift(["a", "b"], seed=0)(batch)
    assert np.any(separate["a"] != separate["b"])
    assert np.all(joint["a"] == joint["b"])


@pytest.mark.parametrize("name", ALL_FACTORIES)
def test_channel_first_matches_channel_last(name, textures):
    make = {
        "replace_background": lambda seed: augment.replace_background(IMAGE, textures, 0.7, repaint=True, seed=seed),
        "empty_frames": lambda seed: augment.empty_frames(IMAGE, "actions", 0.5, textures, seed=seed),
    }.get(name, ALL_FACTORIES[name])
    images = (make_images(6, 2, 12, 10, 3) / 255).astype(np.float32)
    first = augment_images(make(0), np.moveaxis(images, -1, 2))
    np.testing.assert_allclose(np.moveaxis(first, 2, -1), augment_images(make(0), images), atol=1e-5)


@pytest.mark.parametrize("name", ALL_FACTORIES)
def test_grey_frames_need_no_channel_axis(name):
    images = make_images(6, 12, 10)
    assert_batches_equal(
        {IMAGE: augment_images(ALL_FACTORIES[name](0), images)},
        {IMAGE: augment_images(ALL_FACTORIES[name](0), images[..., None])[..., 0]},
    )


def test_random_shift_covers_every_crop_of_padded_frame():
    image = make_images(7, 6, 3)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], "edge")
    shifted = augment_images(augment.random_shift(IMAGE, 2, seed=0), np.stack([image] * 400))
    assert {frame.tobytes() for frame in shifted} == {
        padded[y : y + 7, x : x + 6].tobytes() for y, x in np.ndindex(5, 5)
    }


@pytest.mark.parametrize("max_left", [0, 3, 70])
def test_random_crop_covers_every_offset(max_left):
    image = make_images(6, 5 + max_left, 3)
    cropped = augment_images(augment.random_crop(IMAGE, 5, 5, seed=0), np.stack([image] * 20 * (max_left + 1)))
    expected = {image[y : y + 5, x : x + 5].tobytes() for y, x in np.ndindex(2, max_left + 1)}
    assert {frame.tobytes() for frame in cropped} == expected


def test_crop_grayscale_resize_and_scale_match_reference_values():
    images = make_images(2, 3, 8, 10, 3)
    np.testing.assert_array_equal(
        augment_images(augment.crop(IMAGE, 4, 6), images), images[:, :, 2:6, 2:8], strict=True
    )
    np.testing.assert_array_equal(
        augment_images(augment.crop(IMAGE, 4, 6, top=4, left=0), images), images[:, :, 4:, :6]
    )
    grey = augment_images(augment.grayscale(IMAGE), images)
    small = augment_images(augment.resize(IMAGE, 4, 5, antialias=False), images)
    assert grey.dtype == small.dtype == np.uint8
    np.testing.assert_allclose(grey[..., 0], images @ [0.299, 0.587, 0.114], atol=0.501)
    np.testing.assert_allclose(small, images.reshape(2, 3, 4, 2, 5, 2, 3).mean(axis=(3, 5)), atol=0.5)
    np.testing.assert_allclose(augment_images(augment.scale(IMAGE), images), images / 255, rtol=1e-6)
    assert augment_images(augment.scale(IMAGE), np.uint8([0, 255])).tolist() == [0, 1]
    assert augment_images(augment.scale(IMAGE, -1, 1), np.array([-1.0, 0, 1])).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("method", ["bicubic", "nearest"])
@pytest.mark.parametrize("white", [np.uint8(255), np.True_])
def test_resize_does_not_overflow_at_edges(method, white):
    edge = np.zeros((1, 8, 8), white.dtype)
    edge[:, :, 4:] = white
    row = augment_images(augment.resize(IMAGE, 8, 32, method), edge)[0, 0]
    assert (row[0], row[-1], row.dtype) == (0, white, white.dtype)
    assert (np.diff(row.astype(int)) >= 0).all()


def test_color_jitter_parameters_are_independent():
    def apply_jitter(**amounts):
        zero_amounts = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
        return augment_images(augment.color_jitter(IMAGE, seed=0, **zero_amounts | amounts), images)[:, 0, 0]

    colour, luma = np.float32([0.6, 0.4, 0.3]), [0.299, 0.587, 0.114]
    images = np.tile(colour, (300, 5, 5, 1))
    grey = colour @ luma
    for factors in (
        apply_jitter(brightness=0.3) / colour,
        (apply_jitter(contrast=0.3) - 0.5) / (colour - 0.5),
        (apply_jitter(saturation=0.3) - grey) / (colour - grey),
    ):
        assert np.ptp(factors, axis=1).max() < 1e-3
        np.testing.assert_allclose([factors.min(), factors.max()], [0.7, 1.3], atol=0.02)
    np.testing.assert_allclose(apply_jitter(hue=0.5) @ luma, grey, atol=1e-5)
    assert set(apply_jitter(hue=0.5).argmax(axis=1)) == {0, 1, 2}


def test_color_jitter_saturates_on_overflow():
    bright = augment_images(augment.color_jitter(IMAGE, 0.5, 0, seed=0), np.full((50, 5, 5, 3), 250, np.uint8))
    assert bright.min() >= 125
    assert bright.max() == 255


@pytest.mark.parametrize("invert", [False, True])
def test_binary_map_thresholds_channel_mean(invert):
    images = make_images(3, 8, 8, 3)
    batch = augment.binary_map(IMAGE, invert=invert)({IMAGE: images, f"next/{IMAGE}": 255 - images})
    expected = (images.mean(axis=-1, keepdims=True) > 127.5) != invert
    np.testing.assert_array_equal(batch["map"], expected.astype(np.float32), strict=True)
    np.testing.assert_array_equal(batch["next/map"], ~expected)


def test_smoothing_is_gaussian_and_preserves_flat_map():
    images = np.zeros((2, 31, 29), np.float32)
    images[0, 15, 14] = images[1] = 1
    point, flat = augment_images(augment.binary_map(IMAGE, smooth=2), images, "map")
    np.testing.assert_allclose([point[15, 16], point[13, 14]] / point[15, 14], np.exp(-0.5), rtol=1e-5)
    np.testing.assert_allclose([point.sum(), flat.min(), flat.max()], 1, rtol=1e-5)


@pytest.mark.parametrize(("outputs", "shape"), [(IMAGE, [3, 12, 10, 1]), ("rewards", [12, 10, 1])])
def test_binary_map_is_masked_output_of_dynamics(static_data, outputs, shape):
    dataset = tfh5rl.dynamics(static_data, 3, outputs=outputs).map(augment.binary_map(IMAGE))
    inputs, targets = next(iter(dataset))
    assert "map" not in inputs
    assert targets["map"].shape[1:] == shape
    assert np.all(targets["mask/map"] == targets.get(f"mask/{IMAGE}", True))


@pytest.mark.parametrize("invert", [False, True])
def test_noise_replaces_only_background_of_selected_windows(invert):
    images = np.zeros((400, 8, 8, 3), np.uint8)
    images[:, :4] = 255
    result = augment_images(augment.replace_background(IMAGE, probability=0.25, invert=invert, seed=0), images)
    foreground, background = (slice(4, 8), slice(4))[:: 1 if invert else -1]
    selected = (result != images).any(axis=(1, 2, 3))
    assert (result[:, foreground] == images[:, foreground]).all()
    assert selected.mean() == pytest.approx(0.25, abs=0.06)
    assert len(np.unique(result[selected, background])) == 256
    assert result[selected, background].mean() == pytest.approx(127.5, abs=3)


def test_textures_load_from_directory_and_repaint_draws_grey_gradients(textures):
    images = np.zeros((40, 8, 8, 3), np.uint8)
    images[:, :, :4] = 255
    result = augment_images(augment.replace_background(IMAGE, textures, repaint=True, seed=0), images)
    assert np.unique(result[:, :, 4:].reshape(-1, 3), axis=0).tolist() == [[10, 20, 30], [200, 200, 200]]
    assert (result[:, :, :4] == result[:, :, :1, :1]).all()
    assert np.abs(np.diff(result[:, :, 0, 0].astype(int), n=2)).max() <= 2
    assert len(np.unique(result[:, 0, 0, 0])) > 20
    soft = augment_images(augment.replace_background(IMAGE, textures, smooth=1, seed=0), images)[:, 0, :, 0].astype(int)
    assert (np.diff(soft[:, 1:5]) < 0).all()
    assert set(soft[:, 4:].ravel()) == {10, 200}


def test_empty_frames_have_zero_targets(textures):
    images = np.full((200, 2, 8, 8, 3), 255, np.uint8)
    batch = augment.empty_frames(IMAGE, "map", 0.3, textures, seed=0)(augment.binary_map(IMAGE)({IMAGE: images}))
    empty = np.any(batch[IMAGE] != 255, axis=(1, 2, 3, 4))
    assert empty.mean() == pytest.approx(0.3, abs=0.1)
    assert np.all(batch[IMAGE].numpy()[empty] <= 200)
    assert np.all(batch["map"] == (~empty)[:, None, None, None, None].astype(np.float32))


def test_invalid_textures_raise_with_path(textures, monkeypatch):
    with pytest.raises(DataError, match=r"missing.*not a directory"):
        augment.replace_background(IMAGE, textures / "missing")
    (textures / "truncated.png").write_bytes((textures / "a.png").read_bytes()[:60])
    with pytest.raises(DataError, match=r"truncated.png.*cannot be decoded"):
        augment_images(augment.replace_background(IMAGE, textures), make_images(1, 8, 8, 3))
    monkeypatch.setattr(textures_module, "MAX_TEXTURE_BYTES", 500)
    with pytest.raises(DataError, match=r"3 textures.*exceed the limit"):
        augment_images(augment.replace_background(IMAGE, textures), make_images(1, 8, 8, 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda data: tfh5rl.windows(data, 30, shuffle=False),
        lambda data: tfh5rl.windows(data, 2, offsets={"actions/move": range(30), "actions/gear": range(30)}, seed=0),
        lambda data: tfh5rl.dynamics(data, 30, seed=0),
    ],
)
def test_redraw_actions_fills_only_padding_within_limits(build):
    actions = {"actions/move": Field(low=[-1, 10], high=[1, 20]), "actions/gear": Field(low=-1, high=2)}
    episode = {"observations": np.zeros(21), "actions": {"move": np.full((20, 2), 99.0), "gear": np.full(20, 99)}}
    data = tfh5rl.from_episodes([episode], EnvSpec("observations", actions))
    batch = concatenate_batches(build(data).map(augment.redraw_actions(data.spec, seed=0)))
    batch = batch[0] | batch[1] if isinstance(batch, tuple) else batch
    mask = batch.get("mask/actions/move", batch["mask"])
    assert (batch["actions/move"][mask] == 99).all()
    assert (batch["actions/gear"][mask] == 99).all()
    assert set(batch["actions/gear"][~mask]) == {-1, 0, 1, 2}
    samples = batch["actions/move"][~mask]
    np.testing.assert_allclose([samples.min(axis=0), samples.max(axis=0)], [[-1, 10], [1, 20]], atol=0.2)


def test_redraw_actions_leaves_transitions_unchanged(static_data):
    dataset = tfh5rl.transitions(static_data, shuffle=False)
    assert_batches_equal(
        concatenate_batches(dataset.map(augment.redraw_actions(static_data.spec))), concatenate_batches(dataset)
    )


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda _: augment.random_shift("observations/imag"), DataError, "Did you mean 'observations/image'"),
        (lambda _: augment.random_shift("rewards"), DataError, "not a batch of images"),
        (lambda _: augment.random_crop(IMAGE, 13, 5), DataError, "12x10 frames.*smaller crop than 13x5"),
        (lambda _: augment.crop(IMAGE, 5, 5, top=8), ValueError, "top must be at most 7"),
        (lambda _: augment.grayscale(IMAGE, channel_axis=0), DataError, "12 channels"),
        (lambda _: augment.grayscale(IMAGE, channel_axis=1), ValueError, "channel_axis is 0"),
        (lambda _: augment.color_jitter(IMAGE, hue=0.6), ValueError, "hue lies between 0 and 0.5"),
        (lambda _: augment.scale(IMAGE, 3, 3), ValueError, "low must be less"),
        (lambda spec: augment.redraw_actions(spec), DataError, "'actions'.*no finite limits"),
    ],
)
def test_invalid_arguments_raise_at_map_time(static_data, make, error, message):
    with pytest.raises(error, match=message):
        tfh5rl.windows(static_data, 2).map(make(static_data.spec))


def test_augmenting_after_for_fit_raises(static_data):
    with pytest.raises(TypeError, match="before for_fit"):
        tfh5rl.for_fit(tfh5rl.windows(static_data, 2), IMAGE, "actions").map(augment.scale(IMAGE))


def test_augmentation_from_strategy_scope_can_be_distributed(static_data):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        dataset = tfh5rl.windows(static_data, 1, batch_size=4).map(augment.random_shift(IMAGE, seed=0))
    assert len(list(strategy.experimental_distribute_dataset(dataset))) == len(dataset)


def test_time_axis_of_grey_frames_is_not_inferred_as_channels():
    frames = np.random.default_rng(0).integers(0, 256, (6, 12, 16), np.uint8)
    data = tfh5rl.from_episodes([{"observations": frames, "actions": np.zeros(5)}])
    windows = tfh5rl.windows(data, 3, shuffle=False)
    assert_batches_equal(
        concatenate_batches(windows.map(augment.grayscale("observations"))), concatenate_batches(windows)
    )
    stacks = tfh5rl.transitions(data, history=3, shuffle=False)
    for make_augmentation in (augment.grayscale, augment.color_jitter, augment.binary_map):
        with pytest.raises(DataError, match="history of grey frames"):
            stacks.map(make_augmentation("observations"))
    assert_batches_equal(
        concatenate_batches(stacks.map(augment.grayscale("observations", "none"))), concatenate_batches(stacks)
    )
