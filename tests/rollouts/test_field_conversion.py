"""Conversions that a `Field` requests, and `convert_rows`."""

import json

import numpy as np
import pytest
from PIL import Image

import tfh5rl
from tfh5rl import EnvSpec, Field
from tfh5rl.columns.converted import convert_rows

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)
LABELS = (IMAGES[..., 0] > 99).astype(np.uint8) * 7
GREY = np.array([Image.fromarray(image).convert("L") for image in IMAGES])
EPISODE = {"rgb": IMAGES, "labels": LABELS, "x": np.ones((3, 2)), "actions": np.array([0, 1])}


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (Field(source=["x", "actions"]), [[1, 1, 0], [1, 1, 1]]),
        (Field((12, 16, 1), source="rgb"), GREY[..., None]),
        (Field(source="rgb", reverse_channels=True), IMAGES[..., ::-1]),
        (Field((6, 8), source="labels"), LABELS[:, 1::2, 1::2]),
        (Field((6, 8), source="labels", kind="label"), LABELS[:, 1::2, 1::2]),
    ],
)
def test_column_and_convert_rows_agree(field, expected):
    data = tfh5rl.from_episodes([EPISODE], EnvSpec({"key": field}, "actions"))
    spec = EnvSpec.from_dict(json.loads(json.dumps(data.spec.to_dict(), allow_nan=False)))
    assert spec == data.spec
    np.testing.assert_array_equal(data[0]["key"], expected)
    rows = convert_rows([EPISODE[name][:2] for name in spec.list_sources("key")], spec["key"])
    np.testing.assert_array_equal(rows, data[0]["key"], strict=True)


def test_normalize_preserves_discrete_keys_and_rejects_unknown_keys():
    spec = EnvSpec(actions={"actions": Field(low=0, high=1, kind="discrete")})
    assert spec.normalize({"actions": 0}) == {"actions": 0}
    with pytest.raises(tfh5rl.DataError, match="None of the batch's keys"):
        spec.normalize({"action": 0})


def test_float_dtype_casts_extras():
    data = tfh5rl.from_episodes([EPISODE], EnvSpec("rgb", "actions"), float_dtype="float32")
    assert (data[0]["x"].dtype, data[0]["actions"].dtype) == (np.float32, np.int64)


def test_group_field_applies_to_each_key():
    episode = {"cameras": {"left": IMAGES, "right": IMAGES}, "actions": [0, 1]}
    data = tfh5rl.from_episodes([episode], EnvSpec({"grey": Field((12, 16), source="cameras")}, "actions"))
    assert data.spec.observation_names == data.spec.output_observation_names == ["grey/left", "grey/right"]
    np.testing.assert_array_equal(data[0]["grey/right"], GREY)


def test_kind_survives_save(tmp_path):
    data = tfh5rl.from_episodes([EPISODE], EnvSpec({"labels": Field(kind="label")}, "actions"))
    tfh5rl.save(data, tmp_path / "a.h5")
    assert tfh5rl.open(tmp_path / "a.h5").spec["labels"].kind == "label"


def resize_frames(frames, **attributes):
    spec = EnvSpec({"frames": Field((6, 8), **attributes)}, "actions")
    data = tfh5rl.from_episodes([{"frames": frames, "actions": np.zeros(len(frames))}], spec)
    return data[0]["frames"], data.spec["frames"].kind


@pytest.mark.parametrize(
    ("classes", "dtype"), [([0, 255], np.uint8), ([0, 65535], np.uint16), ([0, 7, 255], np.uint8), ([0, 7], np.uint8)]
)
@pytest.mark.parametrize("empty_steps", [slice(0), slice(4, 17)])
def test_resize_does_not_blend_mask(classes, dtype, empty_steps):
    masks = np.random.default_rng(0).choice(np.array(classes, dtype), (20, 12, 16))
    masks[empty_steps] = 0
    resized, kind = resize_frames(masks)
    assert kind == "label"
    np.testing.assert_array_equal(resized, masks[:, 1::2, 1::2], strict=True)


@pytest.mark.parametrize(("frames", "declared_kind"), [(GREY, None), (LABELS // 7 * 255, "image")])
def test_resize_antialiases_grey_image(frames, declared_kind):
    resized, kind = resize_frames(frames, kind=declared_kind)
    assert kind == "image"
    expected = [Image.fromarray(frame).resize((8, 6), Image.Resampling.BILINEAR) for frame in frames]
    np.testing.assert_array_equal(resized, expected)


@pytest.mark.parametrize(
    ("shape", "limit_shape"),
    [((6, 8, 3), (3,)), ((6, 8, 4), (4,)), ((6, 8, 3), (6, 8, 3)), ((3, 6, 8), (3, 1, 1)), ((3, 6, 8), (8,))],
)
def test_stored_limits_follow_reverse_channels(tmp_path, shape, limit_shape):
    high = 1.0 + np.arange(np.prod(limit_shape)).reshape(limit_shape)
    episode = {"rgb": np.stack([np.broadcast_to(-2 * high, shape), np.broadcast_to(high, shape)]), "actions": [0, 1]}
    stored = tfh5rl.from_episodes([episode], EnvSpec({"rgb": Field(low=-2 * high, high=high)}, "actions"))
    tfh5rl.save(stored, tmp_path / "a.h5")
    data = tfh5rl.open(tmp_path / "a.h5", spec=EnvSpec({"rgb": Field(reverse_channels=True)}, "actions"))
    normalized = data.spec.normalize({"rgb": data[0]["rgb"]})["rgb"]
    np.testing.assert_allclose(normalized, [np.full(shape, -1), np.ones(shape)], atol=1e-6)


def test_requested_limits_are_not_reversed():
    spec = EnvSpec({"rgb": Field(low=0, high=[1, 2, 3], reverse_channels=True)}, "actions")
    assert tfh5rl.from_episodes([EPISODE], spec).spec["rgb"].high == [1, 2, 3]


@pytest.mark.parametrize(
    ("key", "kind"), [("x", "image"), ("actions", "label"), ("x", "text"), ("note", "continuous"), ("note", "discrete")]
)
def test_contradictory_kind_raises(key, kind):
    with pytest.raises(tfh5rl.DataError, match=f"cannot have kind='{kind}'") as error:
        tfh5rl.from_episodes([EPISODE | {"note": ["a", "b"]}], EnvSpec({key: Field(kind=kind)}))
    assert error.value.key == key


def test_unknown_kind_raises():
    with pytest.raises(ValueError, match=r"kind must be one of .*'label'.*not 'mask'"):
        Field(kind="mask")


@pytest.mark.parametrize("source", [[], ["x", 3], ["x", ""], [["x"]], {"x"}])
def test_malformed_list_source_raises(source):
    with pytest.raises(TypeError, match="source must be a stored key's name or a list of them"):
        Field(source=source)


@pytest.mark.parametrize(
    ("name", "message"), [("rgb", "but 'rgb' is uint8"), ("note", "but 'note' is"), ("action", "no such key")]
)
def test_list_source_rejects_key_that_cannot_be_concatenated(name, message):
    with pytest.raises(tfh5rl.DataError, match=message):
        tfh5rl.from_episodes([EPISODE | {"note": ["a", "b"]}], EnvSpec({"state": Field(source=["x", name])}))


@pytest.mark.parametrize("float_dtype", ["int32", bool, "complex64", "flaot32", 32])
def test_invalid_float_dtype_raises(float_dtype):
    with pytest.raises(ValueError, match=f"float_dtype must be a float dtype .* not {float_dtype!r}"):
        tfh5rl.from_episodes([EPISODE], EnvSpec("rgb", "actions"), float_dtype=float_dtype)


def save_and_open(data, path):
    tfh5rl.save(data, path)
    return tfh5rl.open(path)


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(save_and_open, id="save"),
        pytest.param(lambda data, path: tfh5rl.mix([data[:1], data[1:]]), id="mix"),
        pytest.param(lambda data, path: tfh5rl.clean(data, subsample=2), id="clean"),
    ],
)
def test_kind_and_per_episode_are_preserved(tmp_path, operation):
    episodes = [{"labels": LABELS.repeat(2, axis=0), "actions": np.arange(4) + offset} for offset in (10, 20)]
    spec = EnvSpec({"labels": Field(kind="label")}, {"actions": Field(kind="continuous")})
    data = tfh5rl.from_episodes(episodes, spec).assign("task", lambda episode: episode["actions"][0], per="episode")
    result = operation(data, tmp_path / "a.h5")
    assert (result.spec["labels"].kind, result.spec["actions"].kind) == ("label", "continuous")
    assert (result.spec["task"].per_episode, result.spec["actions"].per_episode) == (True, False)
    [batch] = tfh5rl.numpy.episodes(result, keys=["actions", "task"], shuffle=False)
    assert batch["task"].tolist() == [10, 20]


@pytest.mark.parametrize(
    ("key", "field", "expected"),
    [
        ("actions", Field((), "int64", 0, 1), 0),
        ("actions", Field(dtype="int64", low=0, high=1), 0),
        ("actions", Field((), "int64", 0, 1, kind="continuous"), -1),
        ("rgb", Field((12, 16, 3), "uint8", 0, 255), -1),
        ("rgb", Field(dtype="uint8", low=0, high=255), -1),
    ],
)
def test_spec_normalizes_as_data_opened_with_it(key, field, expected):
    spec = EnvSpec({key: field})
    assert spec.normalize({key: 0}) == tfh5rl.from_episodes([EPISODE], spec).spec.normalize({key: 0}) == {key: expected}
