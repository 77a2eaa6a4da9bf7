import json
import types

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces

import tfh5rl
from tests.trees import (
    assert_open_raises,
    encode_image,
    get_first_values,
    make_solid_frame,
    make_variable_length,
    make_vectors,
    open_with_skip,
    pad_frames,
    write_tree,
)

OBSERVATION_SPACE = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 40, 3), np.uint8),
    grey=spaces.Box(0, 255, (32, 32), np.uint8),
    mission=spaces.Text(8),
    pair=spaces.Tuple([spaces.Discrete(5, start=2), spaces.Box(-3, 3, (2,))]),
    seed=0,
)
ACTION_SPACE = spaces.Dict(grip=spaces.Discrete(2), move=spaces.Box(-2, 1, (3,)), seed=0)


def sample_space(space, row_count):
    if isinstance(space, spaces.Dict):
        return {key: sample_space(subspace, row_count) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample_space(subspace, row_count) for subspace in space)
    return [space.sample() for _ in range(row_count)]


def make_episode_buffer(step_count, terminated):
    is_last = np.arange(step_count) == step_count - 1
    return minari.data_collector.EpisodeBuffer(
        observations=sample_space(OBSERVATION_SPACE, step_count + 1),
        actions=sample_space(ACTION_SPACE, step_count),
        rewards=list(np.arange(step_count) / 2),
        terminations=list(is_last & terminated),
        truncations=list(is_last > terminated),
        infos={"left": np.arange(step_count + 1)[::-1]},
    )


@pytest.mark.filterwarnings("ignore")
def test_matches_dataset_written_by_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        make_episode_buffer(1, True),
        make_episode_buffer(2, True),
        make_episode_buffer(5, True),
        make_episode_buffer(3, False),
    ]
    dataset = minari.create_dataset_from_buffers(
        "toy/random-v0", buffers, observation_space=OBSERVATION_SPACE, action_space=ACTION_SPACE
    )
    data = tfh5rl.open(tmp_path / "toy" / "random-v0")
    assert (data.layout, data.terminated.tolist()) == ("minari", [True, True, True, False])
    for episode, expected in zip(data, dataset.iterate_episodes(), strict=True):
        for key in ("camera", "grey"):
            np.testing.assert_array_equal(episode[f"observations/{key}"], expected.observations[key], strict=True)
        np.testing.assert_array_equal(episode["observations/pair/_index_1"], expected.observations["pair"][1])
        np.testing.assert_array_equal(episode["actions/move"], expected.actions["move"])
        np.testing.assert_array_equal(episode["infos/left"], expected.infos["left"])
        assert [text.decode() for text in episode["observations/mission"]] == expected.observations["mission"]
        assert episode["rewards"].tolist() == expected.rewards.tolist()
    assert (data.spec["observations/pair/_index_0"].low, data.spec["observations/pair/_index_0"].high) == (2, 6)
    assert data.spec.normalize({"actions/move": np.array([-2.0, 1, -0.5])})["actions/move"].tolist() == [-1, 1, 0]
    assert data.attrs["dataset_id"] == "toy/random-v0"


def make_episode_tree(index, step_count=2, **overrides):
    tree = {
        "observations": make_vectors(*(100 * index + np.arange(step_count + 1))),
        "actions": np.zeros((step_count, 2), np.float32),
    }
    return (
        tree
        | {"rewards": np.ones((step_count, 1)), "terminations": np.arange(step_count)[:, None] == 1, "infos": {}}
        | overrides
    )


def make_box_json(high):
    return json.dumps({"type": "Box", "dtype": "float32", "shape": [2], "low": [0, -np.inf], "high": [high, np.inf]})


def test_episodes_are_sorted_numerically(open_tree):
    data = open_tree(
        "minari", {f"episode_{i}": make_episode_tree(i, i % 3 + 1) for i in (10, 2, 1)} | {"episode_0": {}}
    )
    assert [(episode.name, len(episode), episode.terminated) for episode in data] == [
        ("episode_1", 2, True),
        ("episode_2", 3, False),
        ("episode_10", 2, True),
    ]


def test_release_0_4_reads_spaces_from_attributes(open_tree):
    data = open_tree("minari", {"episode_0": make_episode_tree(0), "@action_space": make_box_json(3)})
    assert data.spec["actions"].high.tolist() == [3, np.inf]


def test_sidecar_change_invalidates_index_cache(path, monkeypatch):
    monkeypatch.setattr("tfh5rl.io.files.LocalFile.get_version", lambda file: "1")
    write_tree(path, {"episode_0": make_episode_tree(0)})
    assert tfh5rl.open(path).spec["actions"].high is None
    for high in (1, 2):
        path.with_name("metadata.json").write_text(json.dumps({"action_space": make_box_json(high)}))
        assert tfh5rl.open(path).spec["actions"].high[0] == high
    monkeypatch.delattr("tfh5rl.rollouts.opening.scan_files")
    assert tfh5rl.open(path).spec["actions"].high[0] == 2


@pytest.mark.parametrize(
    "text", ['{"action_sp', "[1]", "[" * 100_000, '{"action_space": "{\\"type\\": \\"Dict\\"}"}'], ids=range(4)
)
def test_corrupt_sidecar_is_ignored(open_tree, path, text):
    path.with_name("metadata.json").write_text(text)
    assert open_tree("minari", {"episode_0": make_episode_tree(0)}).lengths.tolist() == [2]


def test_key_may_mix_image_storage_formats(open_tree):
    frames = [encode_image(make_solid_frame((level, 0, 0)), "PNG") for level in (10, 20, 30)]
    tree = {
        "episode_0": make_episode_tree(0, observations=make_variable_length(frames)),
        "episode_1": make_episode_tree(1, observations=pad_frames(frames)),
    }
    assert get_first_values(open_tree("minari", tree), "observations") == [[10, 20, 30]] * 2


def test_reads_appended_episodes_through_external_links(tmp_path):
    write_tree(tmp_path / "additional_data_0.hdf5", {"episode_0": make_episode_tree(1)})
    links = {"episode_0": make_episode_tree(0), "episode_1": h5py.ExternalLink("additional_data_0.hdf5", "/episode_0")}
    write_tree(tmp_path / "main_data.hdf5", links)
    with tfh5rl.open(tmp_path) as data:
        assert get_first_values(data, "observations") == [[0, 1, 2], [100, 101, 102]]
    (tmp_path / "additional_data_0.hdf5").unlink()
    assert assert_open_raises(tmp_path, "link .* is broken").episode == "episode_1"
    assert len(open_with_skip(tmp_path)) == 1


def test_observation_count_mismatch_raises(path):
    error = assert_open_raises(
        write_tree(path, {"episode_0": make_episode_tree(0, 3, observations=np.zeros((5, 2)))}), "5 rows"
    )
    assert (error.file, error.episode, error.key) == (str(path), "episode_0", "observations")


def write_space_dataset(path, space, stored_dtype=None):
    space.seed(0)
    tree = make_episode_tree(0, observations=np.array(sample_space(space, 3), stored_dtype))
    write_tree(path, {"episode_0": tree, "@observation_space": minari.serialization.serialize_space(space)})


@pytest.mark.parametrize(
    ("space", "stored_dtype", "expected"),
    [
        (spaces.Box(0, 255, (128,), np.uint8), None, "continuous"),
        (spaces.Box(-5, 5, (), np.int64), None, "continuous"),
        (spaces.Box(0, 255, (12, 16, 3), np.uint8), None, "image"),
        (spaces.Box(0, 9, (32, 32), np.int32), None, "label"),
        (spaces.Box(0, 1, (3,), bool), None, "discrete"),
        (spaces.Discrete(4), None, "discrete"),
        (spaces.Discrete(4), np.float32, "discrete"),
        (spaces.MultiDiscrete([3, 4]), None, "discrete"),
        (spaces.MultiBinary(3), None, "discrete"),
    ],
    ids=str,
)
def test_space_determines_kind(path, space, stored_dtype, expected):
    write_space_dataset(path, space, stored_dtype)
    assert tfh5rl.open(path).spec["observations"].kind == expected
    env = types.SimpleNamespace(observation_space=space, action_space=space)
    assert tfh5rl.EnvSpec.from_env(env)["observations"].kind == expected


def test_integer_box_is_normalized(path):
    write_space_dataset(path, spaces.Box(0, 10, (3,), np.int64))
    normalized = tfh5rl.open(path).spec.normalize({"observations": np.array([0, 5, 10])})
    assert normalized["observations"].tolist() == [-1, 0, 1]


def test_conflicting_spaces_give_same_kind_in_either_order(tmp_path):
    paths = [tmp_path / "box.h5", tmp_path / "discrete.h5"]
    write_space_dataset(paths[0], spaces.Box(0, 3, (), np.int64))
    write_space_dataset(paths[1], spaces.Discrete(4))
    assert [tfh5rl.open(order).spec["observations"].kind for order in (paths, paths[::-1])] == ["discrete"] * 2
