"""`EnvSpec` and `Field`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import tfh5rl
from tests.trees import (
    assert_open_raises,
    encode_image,
    make_variable_length,
    make_vectors,
    read_full_epoch,
    write_tree,
)
from tfh5rl import EnvSpec, Field

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 12, 16, 3), np.uint8)
RESIZED_IMAGES = np.array([Image.fromarray(image).resize((8, 6), Image.Resampling.BILINEAR) for image in IMAGES])


@pytest.fixture
def path(tmp_path):
    images = {
        "last": IMAGES,
        "first": np.moveaxis(IMAGES, -1, 1),
        "png": make_variable_length([encode_image(image, "PNG") for image in IMAGES]),
    }
    return write_tree(tmp_path / "a.h5", {"images": images, "speed": [0.5, 1, 300], "commands": {"turn": [-2.0, 0, 2]}})


def test_spec_is_inferred(path):
    spec = tfh5rl.open(path).spec
    assert (
        spec.observation_names
        == spec.output_observation_names
        == ["images/first", "images/last", "images/png", "speed"]
    )
    assert (spec.action_names, spec.reward_name) == (["commands/turn"], None)
    assert spec["images/first"] == Field((3, 12, 16), "uint8", 0, 255, channel_axis=0)
    assert spec["speed"] == Field((), "float64")


def test_field_renames_and_casts(path):
    spec = EnvSpec({"v": Field((1,), "float32", source="speed")}, ["commands/turn"], outputs=["v"])
    data = tfh5rl.open(path, spec=spec)
    inputs, outputs = read_full_epoch(tfh5rl.numpy.dynamics, data, 1)
    assert (list(inputs), data.spec["commands/turn"].dtype) == (["v", "commands/turn"], np.float64)
    np.testing.assert_array_equal(outputs["v"], np.array([[[1]], [[300]]], np.float32), strict=True)
    assert {"speed", "images/last"} <= set(data.spec.extra_names)


@pytest.mark.parametrize("source", ["images/last", "images/first", "images/png"])
@pytest.mark.parametrize("axis", [-1, 0])
def test_field_resizes_and_transposes_image(path, source, axis):
    expected = np.moveaxis(RESIZED_IMAGES, -1, 1) if axis == 0 else RESIZED_IMAGES
    field = Field(expected.shape[1:], "float32", source=source, channel_axis=axis)
    data = tfh5rl.open(path, spec=EnvSpec({"image": field}))
    np.testing.assert_array_equal(data[0]["image"], expected.astype(np.float32), strict=True)
    assert (data.spec["image"].low, data.spec["image"].high) == (0, 255)


def test_field_unifies_row_specs_across_files(tmp_path):
    write_tree(tmp_path / "a.h5", {"obs": IMAGES, "act": np.float32([1, 2, 3])})
    write_tree(tmp_path / "b.h5", {"obs": RESIZED_IMAGES, "act": [[1], [2], [3]]})
    data = tfh5rl.open(tmp_path, spec=EnvSpec({"obs": Field((6, 8, 3))}, {"act": Field((), "float32")}))
    batch = read_full_epoch(tfh5rl.numpy.windows, data, 1)
    np.testing.assert_array_equal(batch["obs"][:, 0], np.concatenate([RESIZED_IMAGES, RESIZED_IMAGES]))
    assert batch["act"].ravel().tolist() == [1, 2, 3] * 2


def test_impossible_conversion_raises_data_error(path):
    assert_open_raises(path, "Did you mean 'speed'", spec=EnvSpec("sped"))
    assert_open_raises(path, "Only images can be resized", spec=EnvSpec({"speed": Field((4,))}))
    assert_open_raises(path, "cannot become", spec=EnvSpec({"images/last": Field((6, 8, 2))}))
    with pytest.raises(tfh5rl.DataError, match=r"key 'speed': uint8 cannot hold the value 0\.5"):
        tfh5rl.open(path, spec=EnvSpec({"speed": Field(dtype="uint8")}))[0]["speed"]


def test_stored_key_with_reserved_name_can_be_renamed(tmp_path):
    path = write_tree(tmp_path / "a.h5", {"obs": make_vectors(1, 2), "act": [1, 2], "mask": [7, 8]})
    with pytest.raises(tfh5rl.DataError, match="Field"):
        tfh5rl.numpy.windows(tfh5rl.open(path), 1, keys="mask")
    data = tfh5rl.open(path, spec=EnvSpec("obs", "act", extras={"own": Field(source="mask")}))
    assert read_full_epoch(tfh5rl.numpy.windows, data, 1, keys="own")["own"].tolist() == [[7], [8]]


def test_normalize_scales_by_limits_without_clipping():
    spec = EnvSpec({"x": Field(low=[0, -4], high=[10, 4]), "free": Field(low=-np.inf, high=np.inf)}, reward="r")
    batch = {"x": np.array([[0.0, 8]]), "next/x": np.array([[5.0, -4]]), "r": np.array([9.0]), "mask": np.array([True])}
    scaled = spec.normalize(batch)
    assert [rows.tolist() for rows in scaled.values()] == [[[-1, 2]], [[0, -1]], [9], [True]]
    np.testing.assert_allclose(spec.denormalize(scaled)["x"], batch["x"])
    with pytest.raises(tfh5rl.DataError, match=r"key 'free'.*stats"):
        spec.normalize({"free": np.zeros(2)})


def test_from_env_converts_spaces():
    env = gym.Env()
    env.observation_space = spaces.Dict(
        pos=spaces.Box(-1, 2, (3,)), pair=spaces.Tuple([spaces.Text(4), spaces.MultiBinary(2)])
    )
    env.action_space = spaces.Discrete(3, start=-1)
    spec = EnvSpec.from_env(env)
    assert spec.names == ["observations/pos", "observations/pair/0", "observations/pair/1", "actions", "rewards"]
    assert (spec["actions"], spec["observations/pos"].high.tolist()) == (Field((), "int64", -1, 1), [2, 2, 2])
    assert EnvSpec.from_env(gym.make_vec("CartPole-v1", 2, "sync")) == EnvSpec.from_env(gym.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda: EnvSpec("a", "a"), ValueError, "two roles"),
        (lambda: EnvSpec(reward=["a", "b"]), ValueError, "one reward"),
        (lambda: EnvSpec({"a": (3,)}), TypeError, "Field"),
        (lambda: Field((-1, 3)), ValueError, "negative"),
        (lambda: Field(channel_axis=1), ValueError, "channel_axis"),
    ],
)
def test_invalid_spec_arguments_raise(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


@pytest.mark.parametrize(("source", "axis"), [("last", 0), ("first", -1), ("last", -1), ("first", 0)])
def test_channel_axis_alone_transposes_image(tmp_path, source, axis):
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 6, 3), np.uint8)
    path = write_tree(tmp_path / "a.h5", {"images": {"last": images, "first": np.moveaxis(images, -1, 1)}})
    data = tfh5rl.open(path, spec=EnvSpec({"image": Field(source=f"images/{source}", channel_axis=axis)}))
    np.testing.assert_array_equal(data[0]["image"], np.moveaxis(images, -1, 1) if axis == 0 else images)


def test_extras_only_spec_keeps_inferred_roles(tmp_path):
    path = write_tree(
        tmp_path / "a.h5", {"obs": np.ones((3, 2)), "act": [1, 2, 3], "rew": [0.0, 1, 2], "done": [0, 0, 1]}
    )
    data = tfh5rl.open(path, spec=EnvSpec(extras={"stored_done": Field(source="done")}))
    assert data.spec.names == ["obs", "act", "rew"]
    assert data[0]["stored_done"].tolist() == [0, 0, 1]


def test_normalize_accepts_packed_and_unpacked_pair():
    spec = EnvSpec({"x": Field(low=0, high=4)})
    assert spec.normalize({"x": 0}, {"x": 4}) == spec.normalize(({"x": 0}, {"x": 4})) == ({"x": -1}, {"x": 1})
    assert spec.denormalize({"x": 0}, {"x": 1}) == ({"x": 2}, {"x": 4})


@pytest.mark.parametrize(
    ("name", "value"), [("source", ["a", 1]), ("source", ""), ("low", "0"), ("shape", (2.5,)), ("shape", (None, 3))]
)
def test_field_type_error_names_argument(name, value):
    with pytest.raises(TypeError, match=f"A Field's {name} must be"):
        tfh5rl.Field(**{name: value})
