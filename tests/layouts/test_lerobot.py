import json
import pickle

import numpy as np
import pytest

import tfh5rl
from tests.factories import run_python
from tests.io.servers import restrict_to_loopback, run_web_server
from tests.videos import CAMERA, write_lerobot


def assert_episodes_equal(data, expected):
    for episode, rows in zip(data, expected, strict=True):
        for key, values in rows.items():
            np.testing.assert_array_equal(episode[key], values, strict=True)


@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
def test_values_roles_tasks_and_splits(tmp_path, version):
    expected = write_lerobot(tmp_path, version)
    data = pickle.loads(pickle.dumps(tfh5rl.open(tmp_path)))
    assert_episodes_equal(data, expected)
    assert (data.layout, data.spec.reward_name, data.terminated.tolist()) == ("lerobot", "next.reward", [0, 1, 0])
    assert [episode.task for episode in data] == ["task 0", "task 1", "task 0"]
    assert data.subset("test").lengths.tolist() == [9]


@pytest.mark.parametrize("memory", [0, 400_000, "1GiB"])
def test_windows_at_every_budget(tmp_path, memory):
    expected, window_count = write_lerobot(tmp_path), 0
    for batch in tfh5rl.numpy.windows(tfh5rl.open(tmp_path, memory=memory), 1, batch_size=4, seed=0):
        for (step, code), frame in zip(batch["action"][:, 0].astype(int), batch[CAMERA][:, 0], strict=True):
            np.testing.assert_array_equal(frame, expected[code // 100][CAMERA][step])
            window_count += 1
    assert window_count == 28


def test_directory_of_datasets_local_and_remote(tmp_path, monkeypatch):
    restrict_to_loopback(monkeypatch)
    expected = write_lerobot(tmp_path / "a") + write_lerobot(tmp_path / "b", "v2.1", (4, 5, 6))
    assert_episodes_equal(tfh5rl.open(tmp_path), expected)
    with run_web_server(tmp_path) as server:
        assert_episodes_equal(tfh5rl.open(f"http://127.0.0.1:{server.server_port}/"), expected)


def test_missing_video_matters_only_when_read(tmp_path):
    expected = write_lerobot(tmp_path, "v2.1")
    (tmp_path / f"videos/{CAMERA}/episode_000001.mp4").unlink()
    data = tfh5rl.open(tmp_path)
    np.testing.assert_array_equal(data[1]["action"], expected[1]["action"])
    with pytest.raises(tfh5rl.DataError, match=f"episode_000001.mp4.*{CAMERA}.*missing"):
        data[1][CAMERA]
    with pytest.warns(UserWarning, match="missing"):
        assert_episodes_equal(tfh5rl.open(tmp_path, on_error="skip"), expected[::2])


@pytest.mark.parametrize("prefix", ["../b", "{root}/b"])
def test_paths_stay_inside_the_dataset(tmp_path, prefix):
    write_lerobot(tmp_path / "a"), write_lerobot(tmp_path / "b")
    info = json.loads((path := tmp_path / "a/meta/info.json").read_text())
    path.write_text(json.dumps(info | {"data_path": f"{prefix.format(root=tmp_path)}/{info['data_path']}"}))
    with pytest.raises(tfh5rl.DataError, match="inside the dataset"):
        tfh5rl.open(tmp_path / "a")


def test_many_videos_under_a_descriptor_limit_and_after_a_fork(tmp_path):
    expected = write_lerobot(tmp_path, "v2.1", [2] * 70)
    code = f"""
        import os, resource, sys, tfh5rl
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        data = tfh5rl.open(sys.argv[1], memory=0)
        data[0][{CAMERA!r}]
        if os.fork():
            os.wait()
        else:
            print(sum(int(episode[{CAMERA!r}].sum()) for episode in data))
        """
    assert int(run_python(code, tmp_path)) == sum(int(rows[CAMERA].sum()) for rows in expected)
