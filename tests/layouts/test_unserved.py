"""Every dataset of a file is a key, an attribute, an index table of its layout, or listed in `unserved`."""

import json

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import tfh5rl
from tests.factories import make_counter_episodes
from tests.trees import make_variable_length, make_vectors, open_with_skip, write_tree
from tfh5rl.cli import main
from tfh5rl.rollouts import opening

RAGGED = "its rows are variable-length sequences or references"
OTHER_LENGTH = "its length does not match the episode's step count"
NO_EPISODE = "not part of a served episode"


def make_episode(**extras):
    return {
        "observations": make_vectors(0, 1, 2, 3),
        "actions": make_vectors(4, 5, 6),
        "terminations": [0, 0, 1],
    } | extras


def write_with_unserved(path):
    episode = make_episode(contacts=make_variable_length([b"a", b"bc", b""]), imu=np.arange(30.0), empty=np.empty(0))
    return write_tree(path, {"episode_0": episode, "episode_1": episode, "calibration": {"matrix": np.eye(3)}})


def list_unserved(data):
    return {dataset.path: (dataset.reason, dataset.count) for dataset in data.unserved}


def test_unserved_datasets_are_merged_across_episodes_and_files(tmp_path):
    first_path = write_with_unserved(tmp_path / "a.h5")
    write_with_unserved(tmp_path / "b.h5")
    data = tfh5rl.open(tmp_path)
    assert list_unserved(data) == {
        "episode_0/contacts": (RAGGED, 4),
        "episode_0/imu": (OTHER_LENGTH, 4),
        "calibration/matrix": (NO_EPISODE, 2),
    }
    assert {dataset.file for dataset in data.unserved} == {str(first_path)}


def test_views_keep_unserved_datasets(path):
    data = tfh5rl.open(write_with_unserved(path))
    for view in data[:1], tfh5rl.clean(data, drop_last=1), tfh5rl.mix([data[:1], data[1:]]):
        assert view.unserved == data.unserved != []


def test_index_cache_keeps_unserved_datasets_and_dataset_attributes(path, monkeypatch):
    write_tree(path, {"episode_0": make_episode(imu=np.arange(30.0), instruction="lift")})
    monkeypatch.setattr(tfh5rl.io.files.LocalFile, "get_version", lambda file: "1")
    expected = tfh5rl.open(path).unserved
    monkeypatch.delattr(opening, "scan_files")
    data = tfh5rl.open(path)
    assert (data.unserved, data.unserved[0].path) == (expected, "episode_0/imu")
    assert data[0].attrs == {"instruction": "lift"}


def test_flat_file_lists_references_metadata_and_other_lengths(path):
    tree = {"observations": make_vectors(0, 1, 2, 3), "actions": make_vectors(0, 1, 2, 3), "rewards": np.ones(4)}
    write_tree(path, tree | {"terminals": [0, 1, 0, 1], "metadata": {"weights": np.ones(4)}, "returns": [2.0, 2.0]})
    with h5py.File(path, "a") as file:
        file.create_dataset("references", data=[file.ref] * 4, dtype=h5py.ref_dtype)
    assert list_unserved(tfh5rl.open(path)) == {
        "metadata/weights": ("the layout does not use it", 1),
        "references": (RAGGED, 1),
        "returns": (OTHER_LENGTH, 1),
    }


def test_broken_links_and_cycles_outside_episodes_are_listed(path):
    links = {"broken": h5py.SoftLink("/missing"), "cycle": {"inner": h5py.SoftLink("/cycle")}}
    data = tfh5rl.open(write_tree(path, {"episode_0": make_episode()} | links))
    assert sorted(list_unserved(data)) == ["broken", "cycle"]
    assert all(dataset.reason.startswith("it cannot be opened") for dataset in data.unserved)


def test_datasets_of_skipped_episode_are_listed(path):
    data = open_with_skip(
        write_tree(path, {"episode_0": make_episode(), "episode_1": make_episode(observations=make_vectors(0))})
    )
    assert sorted(list_unserved(data)) == ["episode_1/actions", "episode_1/observations", "episode_1/terminations"]


def test_custom_layout_lists_unused_datasets(path):
    class CustomLayout:
        name = "custom"

        def recognise(self, root):
            return True

        def read(self, root, builder):
            builder.set_roles("x")
            builder.add("0", int(root["size"][()]), {"x": root["rows/x"].flip()})
            builder.mark_used("size")

    write_tree(path, {"size": 2, "rows": {"x": make_vectors(0, 1), "y": make_vectors(2, 3)}})
    assert list_unserved(tfh5rl.open(path, layout=CustomLayout())) == {"rows/y": (NO_EPISODE, 1)}


FLAT = {"observations": make_vectors(0, 1, 2), "actions": make_vectors(3, 4, 5)}
DEMO = {"obs": {"x": make_vectors(0, 1)}, "next_obs": {"x": make_vectors(1, 2)}, "actions": make_vectors(3, 4)}
D3RLPY = {"columns": [b"observations", b"actions", b"terminated"], "num_episodes": 1, "version": "2.1"}


@pytest.mark.parametrize(
    "tree",
    [
        FLAT | {"episode_ends": [2, 3]},
        FLAT | {"episode_terminals": [0, 1, 1], "version": "1.0", "discrete_action": False},
        D3RLPY | {"observations_0": make_vectors(0, 1), "actions_0": make_vectors(2, 3), "terminated_0": True},
        {"data": {"demo_0": DEMO}, "mask": {"train": [b"demo_0"]}},
        {"ep_len": [2, 2], "ep_offset": [0, 2], "pixels": make_vectors(0, 1, 2, 3)},
    ],
)
def test_index_tables_splits_and_next_observations_are_not_listed(path, tree):
    assert tfh5rl.open(write_tree(path, tree)).unserved == []


def test_saved_file_lists_only_added_datasets(path):
    tfh5rl.save(tfh5rl.from_episodes(make_counter_episodes([2, 3])), path)
    assert tfh5rl.open(path).unserved == []
    with h5py.File(path, "a") as file:
        file["labels"] = [1, 2]
    assert list_unserved(tfh5rl.open(path)) == {"labels": (NO_EPISODE, 1)}


def test_small_datasets_become_attributes_and_survive_save(path, tmp_path):
    def make_labelled_episode(instruction, seed):
        small_datasets = {
            "instruction": instruction,
            "meta": {"seed": seed},
            "phrases": [b"a", b"b"],
            "id": 7,
            "@id": 8,
        }
        return make_episode(**small_datasets)

    episodes = {"episode_0": make_labelled_episode("öffne", 1), "episode_1": make_labelled_episode("close", 2)}
    data = tfh5rl.open(write_tree(path, episodes))
    tfh5rl.save(data, tmp_path / "saved.h5")
    for rollouts in data, tfh5rl.open(tmp_path / "saved.h5"):
        assert rollouts.unserved == []
        assert [(episode.attrs["instruction"], episode.attrs["meta/seed"]) for episode in rollouts] == [
            ("öffne", 1),
            ("close", 2),
        ]
        attrs = rollouts[0].attrs
        assert (list(attrs["phrases"]), attrs["id"], attrs["datasets/id"]) == (["a", "b"], 8, 7)


def test_inspect_lists_unserved_datasets(path):
    write_with_unserved(path)
    lines = CliRunner().invoke(main, ["inspect", str(path)]).output.splitlines()
    assert f"episode_0/imu 2 {OTHER_LENGTH}" in [" ".join(line.split()) for line in lines]
    unserved = json.loads(CliRunner().invoke(main, ["inspect", "--json", str(path)]).output)["unserved"]
    assert {"file": str(path), "path": "episode_0/imu", "reason": OTHER_LENGTH, "count": 2} in unserved


def test_only_ragged_field_of_compound_dataset_is_unserved(path):
    rows = np.zeros(3, [("force", "f4"), ("points", h5py.vlen_dtype(np.float32))])
    rows["force"], rows["points"] = [1, 2, 3], [np.ones(size, np.float32) for size in (1, 2, 3)]
    goal = np.array((4.0, 5), [("x", "f4"), ("id", "i4")])
    data = tfh5rl.open(write_tree(path, {"episode_0": make_episode(contact=rows, goal=goal)}))
    assert (data[0]["contact/force"].tolist(), data[0].attrs) == ([1, 2, 3], {"goal/x": 4, "goal/id": 5})
    assert list_unserved(data) == {"episode_0/contact/points": (RAGGED, 1)}
