"""Compares with LeRobot's own reader, on a dataset from its own writer."""

import numpy as np
import pytest

import tfh5rl
from tests.videos import make_frames


@pytest.mark.filterwarnings("ignore")
def test_values_equal_those_of_lerobot(tmp_path):
    dataset_class = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset
    features = {
        "action": {"dtype": "float32", "shape": (2,)},
        "observation.grid": {"dtype": "float32", "shape": (2, 3)},
    }
    for dtype in "video", "image":
        features[f"observation.{dtype}"] = {"dtype": dtype, "shape": (64, 96, 3)}
        features[f"observation.depth_{dtype}"] = {"dtype": dtype, "shape": (64, 96, 1), "info": {"is_depth_map": True}}
    for feature in features.values():
        feature["names"] = ["height", "width", "channels"] if len(feature["shape"]) == 3 else None
    writer, rng = dataset_class.create("local/a", 10, features, root=tmp_path / "a"), np.random.default_rng(0)
    for number in range(2):
        for step, pixels in enumerate(make_frames(5, number)):
            row = {"action": rng.random(2, "f4"), "observation.grid": rng.random((2, 3), "f4")}
            for dtype in "video", "image":
                row |= {f"observation.{dtype}": pixels, f"observation.depth_{dtype}": pixels[..., :1] / np.float32(50)}
            writer.add_frame(row | {"task": f"task {number * step // 3}"})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    reader = dataset_class("local/a", root=tmp_path / "a", video_backend="pyav", return_uint8=True)
    data = tfh5rl.open(tmp_path / "a")
    for index in range(10):
        item, episode = reader[index], data[index // 5]
        assert episode["step_task"][index % 5].decode() == item["task"]
        for key in features:
            expected = item[key].numpy()
            expected = np.moveaxis(expected, 0, -1) if expected.ndim == 3 else expected
            if key == "observation.image" and expected.dtype != np.uint8:
                expected = np.rint(expected * 255)
            np.testing.assert_allclose(episode[key][index % 5], expected, atol=int("depth" in key), err_msg=key)
