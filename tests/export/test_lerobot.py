"""Saving as a LeRobot dataset."""

import json

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import tfh5rl
from tests.export.test_images import CAMERA as ALOHA_CAMERA
from tests.export.test_images import assert_same_rows, write_aloha
from tests.videos import CAMERA, make_frames, write_lerobot
from tfh5rl import DataError
from tfh5rl.cli import main
from tfh5rl.export import lerobot_files, lerobot_statistics

pytestmark = pytest.mark.filterwarnings("ignore:Saving as")


def make_data():
    rng, episodes = np.random.default_rng(0), []
    for number, length in enumerate((5, 8, 3)):
        observations = {"state": rng.random((length + 1, 3), "f4"), "top": make_frames(length + 1, number)}
        observations["grid"] = rng.random((length + 1, 2, 3), "f4")
        episode = {"observations": observations, "actions": rng.random((length, 2), "f4"), "terminated": number == 1}
        episodes.append(episode | {"rewards": rng.random(length, "f4"), "task": f"task {number % 2}"})
    return tfh5rl.from_episodes(episodes)


NAMES = {"observation.state": "observations/state", "observation.grid": "observations/grid", "action": "actions"}
NAMES |= {"next.reward": "rewards", CAMERA: "observations/top"}


@pytest.mark.parametrize(("images", "tolerance"), [(None, 8), ("jpeg", 3), ("png", 0), ("keep", 0)])
def test_values_tasks_and_statistics_survive(tmp_path, monkeypatch, images, tolerance):
    monkeypatch.setattr(lerobot_files, "_EPISODES_PER_FILE", 2)
    tfh5rl.save(data := make_data(), tmp_path / "out", "lerobot", fps=10, images=images)
    saved = tfh5rl.open(tmp_path / "out")
    assert [episode.task for episode in saved] == ["task 0", "task 1", "task 0"]
    assert saved.terminated.tolist() == [False, True, False]
    for actual, expected, length in zip(saved, data, data.lengths, strict=True):
        for name, key in NAMES.items():
            error = np.abs(actual[name] - expected[key][:length].astype(float))
            assert error.reshape(length, -1).mean(1).max() <= (tolerance if name == CAMERA else 0)
    statistics = json.loads((tmp_path / "out/meta/stats.json").read_text())
    actions = np.concatenate([episode["actions"] for episode in data]).astype(float)
    expected = {"mean": actions.mean(0), "std": actions.std(0), "min": actions.min(0), "count": [16]}
    for name, values in (expected | {"q99": np.quantile(actions, 0.99, axis=0)}).items():
        np.testing.assert_allclose(statistics["action"][name], values)
    pixels = np.concatenate([episode[CAMERA] for episode in saved])
    np.testing.assert_allclose(np.ravel(statistics[CAMERA]["mean"]), pixels.mean((0, 1, 2)) / 255, atol=0.02)


def test_quantiles_come_from_a_bounded_uniform_sample(monkeypatch):
    monkeypatch.setattr(lerobot_statistics, "_MAX_SAMPLE_VALUES", 4000)
    statistics = lerobot_statistics.FeatureStatistics()
    for rows in np.arange(100_000).reshape(100, -1):
        statistics.add_episode(rows, len(rows))
    assert statistics.to_dict()["q50"] == pytest.approx([50_000], abs=3000)
    assert sum(map(len, statistics._sample)) <= 4000


@pytest.mark.parametrize("file_mib", [0, 200])
def test_videos_of_whole_episodes_are_copied(tmp_path, monkeypatch, file_mib):
    monkeypatch.setattr(lerobot_files, "VIDEO_FILE_MIB", file_mib)
    monkeypatch.setattr(lerobot_files, "DATA_FILE_MIB", file_mib)
    write_lerobot(tmp_path / "h264", lengths=(10, 5, 15))  # With B-frames, and a keyframe every 5 frames.
    tfh5rl.save(make_data(), tmp_path / "av1", "lerobot", fps=10)
    for name in "h264", "av1":
        data = tfh5rl.open(tmp_path / name)[[2, 0]]
        tfh5rl.save(data, tmp_path / f"{name}_copy", "lerobot")
        assert_same_rows(saved := tfh5rl.open(tmp_path / f"{name}_copy"), data, [CAMERA, "action"])
        assert saved.attrs["features"][CAMERA]["info"]["video.codec"] == name


def test_keep_stores_cut_videos_losslessly(tmp_path):
    write_lerobot(tmp_path / "source")
    data = tfh5rl.clean(tfh5rl.open(tmp_path / "source"), drop_first=1)
    tfh5rl.save(data, tmp_path / "out", "lerobot", images="keep")
    assert_same_rows(tfh5rl.open(tmp_path / "out"), data, [CAMERA])


def test_convert_writes_aloha_in_rgb(tmp_path):
    data = write_aloha(tmp_path / "aloha")
    arguments = ["convert", str(tmp_path / "aloha"), "-o", str(tmp_path / "out"), "--to", "lerobot"]
    assert "--fps" in CliRunner().invoke(main, arguments).output
    for extra in [], ["--overwrite"]:
        result = CliRunner().invoke(main, [*arguments, "--fps", "50", *extra])
        assert result.exit_code == 0, result.output
    saved = tfh5rl.open(tmp_path / "out")
    assert saved.attrs["fps"] == 50
    np.testing.assert_array_equal(saved[1]["observation.state"], data[1]["observations/qpos"])
    assert np.abs(saved[1][CAMERA] - data[1][ALOHA_CAMERA].astype(int)).mean() < 6


def test_lossy_save_never_replaces_its_source(tmp_path):
    tfh5rl.save(make_data(), tmp_path / "out", "lerobot", fps=10)
    with pytest.raises(DataError, match="would lose"):
        tfh5rl.save(tfh5rl.open(tmp_path / "out"), tmp_path / "out", "d3rlpy", overwrite=True)


def test_odd_frame_size_names_the_remedy(tmp_path):
    data = tfh5rl.from_episodes([{"observations": make_frames(3)[:, :63], "actions": np.zeros(2)}])
    with pytest.raises(DataError, match=r"even height and width.*63x96.*images='png'"):
        tfh5rl.save(data, tmp_path / "out", "lerobot", fps=10, images="video")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["video", "png", "h264"])
def test_lerobot_reads_the_dataset(tmp_path, source):
    dataset_class = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset
    if source == "h264":
        write_lerobot(tmp_path / "source", lengths=(10, 5, 15))
        tfh5rl.save(tfh5rl.open(tmp_path / "source")[[2, 0]], tmp_path / "out", "lerobot")
    else:
        tfh5rl.save(make_data(), tmp_path / "out", "lerobot", fps=10, images=source)
    reader, saved = (
        dataset_class("local/out", root=tmp_path / "out", video_backend="pyav"),
        tfh5rl.open(tmp_path / "out"),
    )
    assert len(reader) == saved.lengths.sum()
    assert reader.meta.stats[CAMERA]["mean"].shape == (3, 1, 1)
    for index in range(len(reader)):
        item = reader[index]
        episode, step = saved[int(item["episode_index"])], int(item["frame_index"])
        assert item["task"] == episode.task
        np.testing.assert_array_equal(np.rint(255 * item[CAMERA].permute(1, 2, 0).numpy()), episode[CAMERA][step])
        for name in NAMES.keys() & set(episode) - {CAMERA}:
            np.testing.assert_array_equal(item[name].numpy(), episode[name][step])


@pytest.mark.parametrize(
    ("name", "attrs", "message"),
    [("demo_1", {"operator": "left"}, "'operator'"), ("retry", {}, "names become numbers")],
)
def test_metadata_of_a_later_episode_protects_the_source(tmp_path, name, attrs, message):
    (tmp_path / "source").mkdir()
    with h5py.File(tmp_path / "source/demos.hdf5", "w") as file:
        for episode_name in "demo_0", name:
            file[f"{episode_name}/observations"] = file[f"{episode_name}/actions"] = np.ones((3, 2))
        file[name].attrs.update(attrs)
    with pytest.raises(DataError, match=f"would lose.*{message}"):
        tfh5rl.save(tfh5rl.open(tmp_path / "source"), tmp_path / "source", "lerobot", fps=10, overwrite=True)
    assert len(tfh5rl.open(tmp_path / "source/demos.hdf5")) == 2
