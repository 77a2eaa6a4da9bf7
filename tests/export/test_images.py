"""`save(images=)` and `save(shuffle="steps")` in our own layout."""

import h5py
import numpy as np
import pytest
import simplejpeg

import tfh5rl
from tests.videos import make_frames
from tfh5rl import DataError, EnvSpec, Field

CAMERA = "observations/images/top"


def write_aloha(directory, lengths=(6, 9)):
    directory.mkdir()
    for number, length in enumerate(lengths):
        frames = [simplejpeg.encode_jpeg(frame, colorspace="BGR") for frame in make_frames(length, number)]
        with h5py.File(directory / f"episode_{number}.hdf5", "w") as file:
            file.attrs["compress"] = True
            file["action"] = file["observations/qpos"] = (100 * number + np.arange(length, dtype="f4"))[:, None] * [
                1,
                1,
            ]
            file[CAMERA] = [np.frombuffer(frame.ljust(9000, b"\0"), np.uint8) for frame in frames]
    return tfh5rl.open(directory)


def read_stored_frames(path, key=CAMERA):
    with h5py.File(path) as file:
        return [row.tobytes() for row in file[key] if row.size]


def assert_same_rows(actual, expected, keys):
    assert len(actual) == len(expected)
    for first, second in zip(actual, expected, strict=True):
        for key in keys:
            np.testing.assert_array_equal(first[key], second[key], strict=True)


@pytest.mark.parametrize("options", [{}, {"drop_first": 1, "drop_last": 2}, {"subsample": 2}])
@pytest.mark.parametrize("images", [None, "jpeg"])
def test_unchanged_frames_are_copied_with_their_channel_order(tmp_path, options, images):
    data = tfh5rl.clean(write_aloha(tmp_path / "aloha"), **options)
    tfh5rl.save(data, tmp_path / "out.hdf5", images=images)
    assert_same_rows(tfh5rl.open(tmp_path / "out.hdf5"), data, [CAMERA, "action"])
    source = {frame.rstrip(b"\0") for path in (tmp_path / "aloha").iterdir() for frame in read_stored_frames(path)}
    assert set() < set(read_stored_frames(tmp_path / "out.hdf5")) <= source
    tfh5rl.save(tfh5rl.open(tmp_path / "out.hdf5"), tmp_path / "again.hdf5")
    assert_same_rows(tfh5rl.open(tmp_path / "again.hdf5"), data, [CAMERA])


@pytest.mark.parametrize("field", [Field(shape=(32, 48, 3)), Field(reverse_channels=True), Field(dtype="float32")])
def test_changed_frames_are_stored_losslessly(tmp_path, field):
    write_aloha(tmp_path / "aloha")
    data = tfh5rl.open(tmp_path / "aloha", spec=EnvSpec({CAMERA: field}, "action"))
    tfh5rl.save(data, tmp_path / "out.hdf5")
    assert_same_rows(tfh5rl.open(tmp_path / "out.hdf5"), data, [CAMERA])


def test_raw_and_png_are_lossless_and_jpeg_spares_labels(tmp_path):
    frames = make_frames(5)
    observations = {"rgb": frames, "grey": frames[..., 0], "mask": frames[..., 1] // 128 * 7, "same": 0 * frames + 99}
    data = tfh5rl.from_episodes([{"observations": observations, "actions": np.zeros(4)}] * 2)
    keys = data.spec.observation_names
    for images in "raw", "png", "jpeg":
        tfh5rl.save(data, tmp_path / f"{images}.hdf5", images=images)
        saved = tfh5rl.open(tmp_path / f"{images}.hdf5")
        assert_same_rows(saved, data, ["observations/mask"] if images == "jpeg" else keys)
    assert 0 < np.abs(saved[1]["observations/rgb"] - frames.astype(int)).mean() < 3
    assert 0 < np.abs(saved[1]["observations/grey"] - frames[..., 0].astype(int)).mean() < 1
    assert read_stored_frames(tmp_path / "png.hdf5", "observations/rgb")[0].startswith(b"\x89PNG")


def test_form_that_cannot_be_held_is_an_error(tmp_path):
    data = tfh5rl.from_episodes([{"observations": make_frames(3).astype("f4"), "actions": np.zeros(2)}])
    with pytest.raises(DataError, match="images='jpeg' cannot hold the shape or dtype of 'observations'"):
        tfh5rl.save(data, tmp_path / "out.hdf5", images="jpeg")
    for layout, images in ("tfh5rl", "video"), ("robomimic", "png"), ("lerobot", "raw"):
        with pytest.raises(ValueError, match=f"cannot hold images='{images}'"):
            tfh5rl.save(data, tmp_path / "out", layout, images=images, fps=10 if layout == "lerobot" else None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("max_bytes", [None, 100_000])
def test_shuffled_steps_stay_whole_and_are_marked(tmp_path, is_chunked, max_bytes):
    data = write_aloha(tmp_path / "aloha")
    if is_chunked:
        tfh5rl.save(data, tmp_path / "chunked.hdf5", compression="gzip")
        data = tfh5rl.open(tmp_path / "chunked.hdf5")
    with pytest.warns(UserWarning, match="Shuffled steps have no final observations"):
        tfh5rl.save(data, tmp_path / "out", shuffle="steps", seed=0, max_bytes=max_bytes)
    saved = tfh5rl.open(tmp_path / "out")
    order = np.argsort(np.concatenate([episode["action"][:, 0] for episode in saved]))
    assert (np.diff(order) < 0).sum() > 3
    for key in CAMERA, "action", "observations/qpos":
        actual, expected = (np.concatenate([episode[key] for episode in view]) for view in (saved, data))
        np.testing.assert_array_equal(actual[order], expected)
    assert read_stored_frames(next((tmp_path / "out").iterdir()))[0].startswith(b"\xff\xd8")
    with pytest.raises(DataError, match="shuffle='steps'"):
        tfh5rl.numpy.windows(saved, 2)
    assert not list(tmp_path.glob(".*"))


def test_shuffled_steps_never_replace_their_source_or_lose_their_mark(tmp_path):
    data = write_aloha(tmp_path / "aloha")
    with pytest.raises(DataError, match="would lose"):
        tfh5rl.save(data, tmp_path / "aloha", shuffle="steps", overwrite=True)
    with pytest.raises(ValueError, match="'steps' with the layout 'tfh5rl'"):
        tfh5rl.save(data, tmp_path / "out", "robomimic", shuffle="steps")
