import json

import numpy as np
import pytest

from tests.factories import make_counter_episodes, write_minari
from tests.trees import write_tree


def test_inspect_prints_counts_and_keys(run_cli, tmp_path):
    episodes = make_counter_episodes([1, 2]) + make_counter_episodes([1500], terminated=True)
    episodes[2]["\x1b[2J\nfake"] = np.zeros(1500, np.uint8)
    write_minari(tmp_path / "data.h5", episodes, compression="gzip")
    lines = [" ".join(line.split()) for line in run_cli("inspect", "data.h5").splitlines()]
    assert lines[:5] == [
        "layout minari",
        "episodes 3",
        "steps 1,503",
        "lengths 1 to 1,500, median 2",
        "endings 1 terminated, 2 not",
    ]
    assert "observations observation (1,) float32 chunked, gzip with final row" in lines
    assert r"\x1b[2J\nfake extra () uint8 chunked, gzip in 1 of 3 episodes" in lines


def test_json_reports_specified_roles(run_cli, path, episodes):
    summary = json.loads(run_cli("inspect", path, "--json", "--observation", "infos/clock", "--action", "actions"))
    assert summary["steps"] == sum(len(episode["actions"]) for episode in episodes)
    roles = {name: key["role"] for name, key in summary["keys"].items() if key["role"] != "extra"}
    assert roles == {"infos/clock": "observation", "actions": "action"}


@pytest.mark.parametrize(
    ("observation", "action", "loss"),
    [
        (np.zeros(3), np.zeros((2, 2), np.float32), "mse"),
        (np.zeros((8, 8, 3), np.uint8), np.int64(2), "sparse_categorical_crossentropy"),
        (np.int64(1), np.int64(-1), "mse"),
    ],
)
def test_snippet_trains_with_special_characters_in_path_and_keys(run_cli, tmp_path, observation, action, loss):
    name = "it's \"{x}\"\\ [1]\n');open('run','w')#.h5"
    steps = {"observations/a'b": np.stack([observation] * 4), "actions": np.stack([action] * 3), "rewards": np.ones(3)}
    write_minari(tmp_path / name, [steps | {"terminated": True}])
    output, namespace = run_cli("inspect", name, "--layout", "minari"), {}
    exec(output[output.index("import keras") :], namespace)
    assert namespace["model"].loss == loss
    assert np.isfinite(namespace["model"].history.history["loss"]).all()
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_snippet_reads_batch_without_actions(run_cli, path):
    namespace = {}
    exec(json.loads(run_cli("inspect", path, "--json", "--observation", "observations/state"))["python"], namespace)
    assert namespace["batch"]["observations/state"].shape[1:] == (1, 3)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_storage_options_are_redacted(run_cli, path, flags):
    output = run_cli("inspect", path, "--storage-option", "secret=hunter2", "--storage-option", "anon=false", *flags)
    assert "hunter2" not in output
    assert "storage_options={'secret': '...', 'anon': False}" in output


def test_reports_missing_roles_without_guessing(run_cli, tmp_path):
    write_tree(tmp_path / "drives.h5", {"demo_0": {"label": [1.0, 2.0], "lidar": [3.0, 4.0]}})
    output = run_cli("inspect", "drives.h5")
    assert "No key has the observation role" in output
    assert "No key has the action role" in output
    assert "keys=['label', 'lidar']" in output
