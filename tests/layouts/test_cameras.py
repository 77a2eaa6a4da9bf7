"""MP4 videos inside a dataset (LaND, RoboNet) and beside the file (DROID, AgiBot World)."""

import pickle
import re
import shutil

import fsspec
import h5py
import numpy as np
import pytest

import tfh5rl
from tests.io.servers import restrict_to_loopback, run_web_server
from tests.trees import assert_open_raises, encode_image, make_solid_frame, make_vectors, open_with_skip, write_tree
from tests.videos import decode_video, encode_video, make_frames
from tfh5rl import cli
from tfh5rl.io.files import LocalFile
from tfh5rl.rollouts import opening

ROW_COUNT = 12
VIDEOS = [encode_video(make_frames(ROW_COUNT, seed)) for seed in range(2)]
VECTORS = make_vectors(*range(ROW_COUNT))
KEYS = {
    "land": ["images/front", "images/rear"],
    "robonet": ["env/cam0_video", "env/cam1_video"],
    "droid": ["observation/image/111", "observation/image/222"],
    "agibot": ["videos/head_color", "videos/hand_left_color"],
}
ACTIONS = {"land": "commands/turn", "robonet": "policy/actions", "droid": "action/gripper", "agibot": "action/joint"}


def write_episode(directory, layout, number, videos=VIDEOS, serials=("111", "222"), **dataset_options):
    """Write an episode without the `videos` that are `None`, and return the path of the file that has each video."""
    arrays = [np.frombuffer(video or b"", np.uint8) for video in videos]
    path, video_paths = directory / f"{number}.hdf5", []
    if layout == "land":
        tree = dict(zip(KEYS[layout], arrays, strict=True)) | {"commands/turn": VECTORS}
    elif layout == "robonet":
        tree = {f"{key}/frames": array for key, array in zip(KEYS[layout], arrays, strict=True)}
        tree |= {"env/state": VECTORS, "policy/actions": VECTORS[1:], "metadata": {"@robot": "sawyer"}}
    elif layout == "droid":
        path = directory / f"run{number}/trajectory.h5"
        video_paths = [path.parent / f"recordings/MP4/{serial}.mp4" for serial in serials]
        tree = {f"observation/camera_type/{serial}": np.zeros(ROW_COUNT) for serial in serials}
        tree |= {"observation/robot_state/joints": VECTORS, "action/gripper": VECTORS}
    else:
        path = directory / f"proprio_stats/327/{number}/proprio_stats.h5"
        video_paths = [directory / f"observations/327/{number}/{key}.mp4" for key in KEYS[layout]]
        tree = {"timestamp": np.arange(ROW_COUNT), "state/joint/position": VECTORS, "state/end/wrench": np.zeros(0)}
        tree |= {"action/joint/position": VECTORS, "action/joint/index": [2, 3], "action/end/position": np.zeros(0)}
    for video_path, video in zip(video_paths, videos, strict=False):
        if video is not None:
            video_path.parent.mkdir(parents=True, exist_ok=True)
            video_path.write_bytes(video)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tree(path, tree, **dataset_options)
    return video_paths or [path, path]


def assert_cameras_match(data, layout):
    assert data.layout == layout
    assert set(KEYS[layout]) <= set(data.spec.observation_names)
    for key, video in zip(KEYS[layout], VIDEOS, strict=True):
        np.testing.assert_array_equal(data[-1][key], decode_video(video))


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("layout", KEYS)
def test_rows_equal_sequential_decoding(tmp_path, layout, options):
    write_episode(tmp_path, layout, 0, VIDEOS[::-1], **options)
    write_episode(tmp_path, layout, 1, **options)
    data = tfh5rl.open(tmp_path)
    assert_cameras_match(pickle.loads(pickle.dumps(data)), layout)
    np.testing.assert_array_equal(data[0][KEYS[layout][0]], decode_video(VIDEOS[1]))
    assert data.lengths.tolist() == [ROW_COUNT - (layout in ("land", "robonet"))] * 2
    assert sum(len(batch[KEYS[layout][0]]) for batch in tfh5rl.numpy.windows(data, 1)) == data.lengths.sum()


@pytest.mark.parametrize("has_index_pages", [True, False])
@pytest.mark.parametrize("layout", KEYS)
def test_reads_videos_over_http(tmp_path, monkeypatch, layout, has_index_pages):
    restrict_to_loopback(monkeypatch)
    write_episode(tmp_path, layout, 0)
    with run_web_server(tmp_path) as server:
        server.get_error_status = lambda request: 403 if request.path.endswith("/") and not has_index_pages else None
        url = f"{server.url}/{next(tmp_path.rglob('*.h*5')).relative_to(tmp_path)}"
        assert_cameras_match(tfh5rl.open(url), layout)


@pytest.mark.parametrize("layout", KEYS)
def test_reads_videos_from_object_store(tmp_path, layout):
    write_episode(tmp_path, layout, 0)
    file_system = fsspec.filesystem("memory")
    file_system.put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert_cameras_match(tfh5rl.open(f"memory://{tmp_path.name}"), layout)
    file_system.rm(f"/{tmp_path.name}", recursive=True)


INVALID_VIDEOS = {
    "truncated": VIDEOS[0][: len(VIDEOS[0]) // 2],
    "no_mp4": bytes(range(256)),
    "damaged": VIDEOS[0][:900] + bytes(600) + VIDEOS[0][1500:],
    "too_short": encode_video(make_frames(ROW_COUNT - 1)),
    "too_long": encode_video(make_frames(ROW_COUNT + 1)),
}


@pytest.mark.parametrize("fault", INVALID_VIDEOS)
@pytest.mark.parametrize("layout", KEYS)
def test_invalid_video_raises_only_if_requested(tmp_path, layout, fault):
    invalid_path, _ = write_episode(tmp_path, layout, 0, [INVALID_VIDEOS[fault], VIDEOS[1]])
    write_episode(tmp_path, layout, 1)
    data, (invalid_key, valid_key) = tfh5rl.open(tmp_path), KEYS[layout]
    np.testing.assert_array_equal(data[0][valid_key], decode_video(VIDEOS[1]))
    with pytest.raises(tfh5rl.DataError) as raised:
        list(tfh5rl.numpy.windows(data, 1))
    assert (raised.value.file, raised.value.key) == (str(invalid_path), invalid_key)
    assert len(open_with_skip(tmp_path)) == 1


@pytest.mark.parametrize("layout", ["droid", "agibot"])
def test_missing_video_is_no_key_and_raises_if_requested(tmp_path, layout, capsys):
    missing_path, _ = write_episode(tmp_path, layout, 0, [None, VIDEOS[1]])
    data, key = tfh5rl.open(tmp_path), KEYS[layout][0]
    assert [key in data.spec for key in KEYS[layout]] == [False, True]
    cli.main(["inspect", str(tmp_path)], standalone_mode=False)
    assert re.search(f"{key} +1 +its MP4 video is missing", capsys.readouterr().out)
    spec = tfh5rl.EnvSpec(key, ACTIONS[layout])
    error = assert_open_raises(tmp_path, "video is missing", spec=spec)
    assert (error.file, error.key) == (str(missing_path), key)
    write_episode(tmp_path, layout, 1)
    assert len(open_with_skip(tmp_path, spec=spec)) == 1


@pytest.mark.parametrize("layout", ["droid", "agibot"])
def test_camera_outside_spec_is_not_opened(tmp_path, monkeypatch, layout):
    restrict_to_loopback(monkeypatch)
    paths = write_episode(tmp_path, layout, 0)
    with run_web_server(tmp_path) as server:
        data = tfh5rl.open(f"{server.url}/", spec=tfh5rl.EnvSpec(KEYS[layout][0], ACTIONS[layout]))
        list(tfh5rl.numpy.windows(data, 1))
        assert {path.rpartition("/")[2] for path in server.requests if path.endswith(".mp4")} == {paths[0].name}


@pytest.mark.parametrize("layout", ["droid", "agibot"])
def test_index_cache_follows_added_and_removed_videos(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(LocalFile, "get_version", lambda file: str(file.stamp))
    paths = write_episode(tmp_path, layout, 0, [None, None])
    assert KEYS[layout][0] not in tfh5rl.open(tmp_path).spec
    with monkeypatch.context() as patch:
        patch.delattr(opening, "scan_files")
        tfh5rl.open(tmp_path)
    paths[0].parent.mkdir(parents=True)
    for video in VIDEOS:
        paths[0].write_bytes(video)
        np.testing.assert_array_equal(tfh5rl.open(tmp_path)[0][KEYS[layout][0]], decode_video(video))
    shutil.rmtree(paths[0].parent)
    assert KEYS[layout][0] not in tfh5rl.open(tmp_path).spec


def test_videos_keep_their_own_size_and_field_resizes_them(tmp_path):
    write_episode(tmp_path, "land", 0)
    write_episode(tmp_path, "land", 1, [encode_video(make_frames(ROW_COUNT)[:, :32, :48])] * 2)
    assert [episode["images/front"].shape[1:] for episode in tfh5rl.open(tmp_path)] == [(64, 96, 3), (32, 48, 3)]
    data = tfh5rl.open(tmp_path, spec=tfh5rl.EnvSpec({"images/front": tfh5rl.Field((8, 12, 3))}, "commands"))
    assert [episode["images/front"].shape[1:] for episode in data] == [(8, 12, 3)] * 2


def test_droid_stereo_videos_and_cameras_of_one_rig_are_extras(tmp_path):
    write_episode(tmp_path, "droid", 0)[0].with_name("111-stereo.mp4").write_bytes(VIDEOS[1])
    assert "observation/image/111-stereo" in tfh5rl.open(tmp_path).spec.extra_names
    write_episode(tmp_path, "droid", 1, serials=("111", "333"))
    data = tfh5rl.open(tmp_path)
    assert set(data.spec.observation_names) == {"observation/robot_state/joints", "observation/image/111"}
    np.testing.assert_array_equal(data[1]["observation/image/333"], decode_video(VIDEOS[1]))


def test_agibot_index_and_sparse_signals_are_no_actions(tmp_path):
    write_episode(tmp_path, "agibot", 648642)
    with h5py.File(next(tmp_path.rglob("*.h5")), "a") as file:
        file["action/joint/velocity"] = VECTORS[:2]
    data = tfh5rl.open(tmp_path)
    assert (data[0].name, data.spec.action_names) == ("648642", ["action/joint/position"])
    assert {dataset.path for dataset in data.unserved} == {"action/joint/index", "action/joint/velocity"}


@pytest.mark.parametrize(("image_format", "jpeg_red", "video_red"), [("RGB", 2, 0), ("BGR", 0, 2)])
def test_robonet_follows_image_format(path, image_format, jpeg_red, video_red):
    frames = np.stack([make_solid_frame((100 + 10 * row, 0, 0)) for row in range(ROW_COUNT)])
    tree = {f"env/cam0_video/frame{t}": np.frombuffer(encode_image(f), "u1")[:, None] for t, f in enumerate(frames)}
    tree |= {"env/cam1_video/frames": np.frombuffer(encode_video(frames), np.uint8), "metadata": {"@robot": "sawyer"}}
    with h5py.File(write_tree(path, tree | {"env/state": VECTORS, "policy/actions": VECTORS[1:]}), "a") as file:
        for key in "cam0_video/frame0", "cam1_video/frames":
            file["env"][key].attrs["image_format"] = image_format
    episode = tfh5rl.open(path)[0]
    np.testing.assert_allclose(episode["env/cam0_video"][..., jpeg_red], frames[..., 0], atol=6)
    np.testing.assert_allclose(episode["env/cam1_video"][..., video_red], frames[..., 0], atol=6)
    assert episode.attrs["robot"] == "sawyer"
