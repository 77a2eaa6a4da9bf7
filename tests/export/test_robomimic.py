"""Saving in robomimic's layout."""

import json

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.export.test_lerobot import make_data
from tfh5rl.export import episode_reader, robomimic

pytestmark = pytest.mark.filterwarnings("ignore:Saving as")


@pytest.mark.parametrize("block_bytes", [40_000, 8 << 20])
def test_episodes_and_splits_survive(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(episode_reader, "_BATCH_BYTES", block_bytes)
    monkeypatch.setattr(robomimic, "_COPY_BYTES", block_bytes)
    tfh5rl.save(data := make_data(), tmp_path / "first.hdf5", "robomimic")
    with h5py.File(tmp_path / "first.hdf5", "a") as file:
        assert (file["data"].attrs["total"], file["data/demo_1"].attrs["num_samples"]) == (16, 8)
        file["mask/valid"], file["data"].attrs["env_args"] = [b"demo_0"], json.dumps({"env_name": "Lift"})
    tfh5rl.save(tfh5rl.open(tmp_path / "first.hdf5")[::-1], tmp_path / "second.hdf5", "robomimic")
    saved = tfh5rl.open(tmp_path / "second.hdf5")
    assert saved.attrs["env_args"] == '{"env_name": "Lift"}'
    assert [episode.name for episode in saved.subset("valid")] == ["demo_2"]
    for actual, expected in zip(saved[::-1], data, strict=True):
        assert (actual.terminated, actual.task) == (expected.terminated, expected.task)
        for key in data.spec.names:
            np.testing.assert_array_equal(actual[key.replace("observations", "obs")], expected[key], strict=True)


@pytest.mark.filterwarnings("ignore")
def test_robomimic_reads_the_file(tmp_path):
    dataset_class = pytest.importorskip("robomimic.utils.dataset").SequenceDataset
    modalities = {"obs": {"low_dim": ["state"], "rgb": ["top"]}}
    pytest.importorskip("robomimic.utils.obs_utils").initialize_obs_utils_with_obs_specs(modalities)
    tfh5rl.save(data := make_data(), tmp_path / "out.hdf5", "robomimic")
    dataset = dataset_class(str(tmp_path / "out.hdf5"), ["state", "top"], ["actions", "rewards", "dones"], seq_length=2)
    assert len(dataset) == 16
    item = dataset[11]  # The last two steps of the terminated episode.
    assert item["dones"].tolist() == [0, 1]
    np.testing.assert_array_equal(item["actions"], data[1]["actions"][6:])
    np.testing.assert_array_equal(item["obs"]["state"], data[1]["observations/state"][6:8])
    np.testing.assert_array_equal(item["next_obs"]["top"], data[1]["observations/top"][7:])
