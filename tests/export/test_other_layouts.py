"""Minari's and d3rlpy's own loaders read what `save` writes."""

import warnings
from collections import OrderedDict

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.serialization import serialize_space

import tfh5rl
from tests.factories import assert_batches_equal, make_counter_episodes, make_random_episodes, write_minari
from tfh5rl import DataError, EnvSpec, Field


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@pytest.mark.parametrize("options", [{}, {"max_bytes": "150kB"}, {"compression": "gzip"}])
def test_minari_loads_every_value(minari_root, options):
    episodes = make_random_episodes(np.random.default_rng(0), image=(40, 40, 3))
    tfh5rl.save(tfh5rl.from_episodes(episodes), minari_root / "lab/arm-v2", "minari", **options)
    dataset = minari.load_dataset("lab/arm-v2")
    assert list(minari.list_local_datasets()) == ["lab/arm-v2"]
    assert (dataset.spec.version, dataset.total_steps) == (2, sum(len(episode["actions"]) for episode in episodes))
    assert dataset.observation_space["image"] == spaces.Box(0, 255, (40, 40, 3), np.uint8)
    for actual, expected in zip(dataset, episodes, strict=True):
        columns = {
            f"{role}/{key}": rows for role in ("observations", "infos") for key, rows in getattr(actual, role).items()
        }
        assert_batches_equal(
            columns | {"actions": actual.actions, "rewards": actual.rewards, "terminated": actual.terminations[-1]},
            expected,
        )
        assert (actual.terminations ^ actual.truncations).tolist() == [False] * (len(actual) - 1) + [True]


def test_minari_space_is_inferred_for_each_key_kind(minari_root):
    observations = {"word": ["go", "stöp", ""], "pair": {"_index_0": [True] * 3, "_index_1": np.ones((3, 2), np.int64)}}
    episode = {
        "observations": observations,
        "actions": {"gear": [2, 0], "turn": np.zeros((2, 2), "f4")},
        "rewards": [1, 2],
    }
    names = tfh5rl.from_episodes([episode]).spec.observation_names
    spec = EnvSpec(names, {"actions/gear": Field(), "actions/turn": Field(low=[-1, 0], high=1)}, "rewards")
    tfh5rl.save(tfh5rl.from_episodes([episode], spec), minari_root / "my data", "minari")
    dataset = minari.load_dataset("my data")
    turn = spaces.Box(np.float32([-1, 0]), np.float32([1, 1]))
    assert dataset.action_space == spaces.Dict(gear=spaces.Discrete(3), turn=turn)
    actual = dataset[0].observations
    assert (dataset.spec.dataset_id, actual["word"]) == ("my_data-v0", ["go", "stöp", ""])
    assert dataset.observation_space.contains(
        {"word": actual["word"][1], "pair": (np.array(True), actual["pair"][1][0])}
    )


def create_minari_dataset(name, space):
    """One episode whose observations and actions are both sampled from `space`."""
    space.seed(0)
    flags = {"terminations": [False, True], "truncations": [False, False]}
    buffer = EpisodeBuffer(observations=sample_rows(space, 3), actions=sample_rows(space, 2), rewards=[1, 1], **flags)
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and an environment.
        return minari.create_dataset_from_buffers(name, [buffer], observation_space=space, action_space=space)


def sample_rows(space, row_count):
    if isinstance(space, spaces.Dict):
        return {key: sample_rows(subspace, row_count) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample_rows(subspace, row_count) for subspace in space)
    return [space.sample() for _ in range(row_count)]


LEAF_SPACES = OrderedDict(
    switches=spaces.MultiBinary(3),
    gears=spaces.MultiDiscrete([3, 4]),
    grid=spaces.MultiBinary([2, 3]),
    offsets=spaces.MultiDiscrete([[3, 4], [2, 2]], np.int32, start=[[-1, 0], [5, 5]]),
    floor=spaces.Discrete(5, start=-2, dtype=np.int32),
    command=spaces.Text(9, min_length=2, charset="abcxyz"),
    count=spaces.Box(0, 7, (), np.int64),
    bits=spaces.Box(0, 1, (3,), np.int8),
    angle=spaces.Box(np.float32([-0.1, -np.inf]), np.float32([0.3, np.inf])),
)
NESTED_SPACE = spaces.Dict(OrderedDict(z=spaces.Tuple([spaces.Discrete(2)] * 11), a=spaces.Dict(LEAF_SPACES)))


@pytest.mark.parametrize("via_own_layout", [False, True])
@pytest.mark.parametrize("space", [NESTED_SPACE, spaces.MultiDiscrete([3, 4]), spaces.Tuple([spaces.MultiBinary(2)])])
def test_minari_round_trip_preserves_spaces(minari_root, tmp_path, space, via_own_layout):
    original = create_minari_dataset("original-v0", space)
    data = tfh5rl.open(minari_root / "original-v0")
    if via_own_layout:
        tfh5rl.save(data, tmp_path / "a.h5")
        data = tfh5rl.open(tmp_path / "a.h5")
    tfh5rl.save(tfh5rl.clean(data), minari_root / "copy-v0", "minari")
    copy = minari.load_dataset("copy-v0")
    assert serialize_space(copy.observation_space) == serialize_space(copy.action_space) == serialize_space(space)
    first, second = minari.combine_datasets([original, copy], "combined-v0")
    np.testing.assert_equal((second.observations, second.actions), (first.observations, first.actions))


def test_minari_dataset_round_trips_in_place(minari_root):
    create_minari_dataset("a-v0", NESTED_SPACE)
    for layout in "minari", "tfh5rl", "minari":
        tfh5rl.save(tfh5rl.open(minari_root / "a-v0"), minari_root / "a-v0", layout, overwrite=True)
    assert serialize_space(minari.load_dataset("a-v0").action_space) == serialize_space(NESTED_SPACE)


def test_recording_preserves_declared_spaces(minari_root, tmp_path):
    env = gymnasium.make("Blackjack-v1")
    with tfh5rl.Recorder(
        tmp_path / "run", attrs={"observation_space": serialize_space(env.observation_space)}
    ) as recorder:
        recorded = tfh5rl.RecordEpisodes(env, recorder)
        first_observation, _ = recorded.reset(seed=0)
        recorded.step(0)
    tfh5rl.save(tfh5rl.open(tmp_path / "run"), minari_root / "copy-v0", "minari")
    copy = minari.load_dataset("copy-v0")
    assert (copy.observation_space, copy.action_space) == (env.observation_space, env.action_space)
    assert tuple(rows[0] for rows in copy[0].observations) == first_observation


def test_minari_preserves_noninteger_seed_and_id(minari_root, tmp_path):
    with h5py.File(write_minari(tmp_path / "a.h5", make_counter_episodes([2])), "a") as file:
        file["episode_0"].attrs.update(seed="random", id="f3a9")
    tfh5rl.save(tfh5rl.open(tmp_path / "a.h5"), minari_root / "a-v0", "minari")
    [metadata] = minari.load_dataset("a-v0").storage.get_episode_metadata([0])
    assert metadata == {"id": 0, "total_steps": 2, "original_seed": "random", "original_id": "f3a9"}


def test_minari_space_is_inferred_for_modified_key(minari_root):
    create_minari_dataset("original-v0", spaces.Dict(LEAF_SPACES))
    fields = {"observations/switches": Field(dtype="float32"), "observations/floor": Field(low=-9, high=9)}
    data = tfh5rl.open(minari_root / "original-v0", spec=EnvSpec(extras=fields))
    data = data.assign("observations/command", lambda episode: ["?"] * 3)
    tfh5rl.save(
        data.assign("observations/gears", lambda episode: np.full((3, 2), 9)), minari_root / "copy-v0", "minari"
    )
    assert minari.load_dataset("copy-v0").observation_space.spaces == LEAF_SPACES | {
        "switches": spaces.Box(0, 1, (3,)),
        "floor": spaces.Discrete(19, start=-9),
        "command": spaces.Text(1, min_length=0, charset="?"),
        "gears": spaces.MultiDiscrete([10, 10]),
    }


def test_minari_export_handles_missing_final_observations(minari_root):
    episodes = make_counter_episodes([3, 3, 1], final=False)
    episodes[1]["terminated"] = True
    with pytest.warns(UserWarning, match="1 terminated episodes .* repeated. 2 episodes lose their last step"):
        tfh5rl.save(tfh5rl.from_episodes(episodes), minari_root / "a-v0", "minari")
    truncated, terminated = minari.load_dataset("a-v0")
    assert (truncated.observations.ravel().tolist(), truncated.actions.tolist(), truncated.truncations[-1]) == (
        [0, 1, 2],
        [0, 1],
        True,
    )
    assert (terminated.observations.ravel().tolist(), terminated.terminations[-1]) == ([1000, 1001, 1002, 1002], True)


def test_minari_metadata_reflects_cleaning(minari_root, tmp_path):
    path = write_minari(tmp_path / "a.h5", make_counter_episodes([5, 5], terminated=True))
    with h5py.File(path, "a") as file:
        file.attrs["author"] = "Lab"
        file["episode_1"].attrs.update({"seed": "None", "rewards_sum": 5, "total_steps": 5, "options/wind": 2})
    tfh5rl.save(tfh5rl.clean(tfh5rl.open(path)[1:], drop_last=2), minari_root / "a-v0", "minari")
    dataset = minari.load_dataset("a-v0")
    assert dataset.storage.metadata["author"] == {"Lab"}
    expected = {"id": 0, "rewards_sum": 3, "total_steps": 3, "options": {"wind": 2}}
    assert list(dataset.storage.get_episode_metadata([0])) == [expected]
    assert (dataset[0].terminations.any(), dataset[0].truncations.tolist()) == (False, [False, False, True])


@pytest.fixture
def d3rlpy_export(tmp_path):
    episodes = make_random_episodes(np.random.default_rng(0))
    losses = "Final observations are left out.* tuple of 'observations/image', .* left out: 'infos/clock', 'infos/cost'"
    with open(tmp_path / "a.h5", "w+b") as stream, pytest.warns(UserWarning, match=losses):
        tfh5rl.save(tfh5rl.from_episodes(episodes), stream, "d3rlpy")
    return tmp_path / "a.h5", episodes


def test_d3rlpy_loads_every_value(d3rlpy_export):
    d3rlpy, (path, episodes) = pytest.importorskip("d3rlpy"), d3rlpy_export
    with open(path, "rb") as stream:
        buffer = d3rlpy.dataset.ReplayBuffer.load(stream, d3rlpy.dataset.InfiniteBuffer())
        loaded = d3rlpy.dataset.load(d3rlpy.dataset.Episode, stream)
    assert buffer.sample_transition_batch(4).actions.shape == (4, 2)
    for actual, expected in zip(loaded, episodes, strict=True):
        np.testing.assert_array_equal(actual.observations[0], expected["observations/image"][:-1], strict=True)
        np.testing.assert_array_equal(actual.observations[1], expected["observations/state"][:-1], strict=True)
        np.testing.assert_array_equal(actual.actions, expected["actions"], strict=True)
        np.testing.assert_array_equal(actual.rewards, expected["rewards"][:, None], strict=True)
        assert actual.terminated == expected["terminated"]


def test_d3rlpy_dataset_names_match_format(d3rlpy_export):
    path, episodes = d3rlpy_export
    with h5py.File(path) as file:
        assert (file["version"][()], file["num_episodes"][()]) == (b"2.1", len(episodes))
        assert file["columns"][()].tolist() == [b"observations", b"actions", b"rewards", b"terminated"]
        np.testing.assert_array_equal(file["observations_5_1"], episodes[5]["observations/state"][:-1])
        assert [file[f"terminated_{index}"][()] for index in range(6)] == [
            episode["terminated"] for episode in episodes
        ]


def test_field_transposes_images_for_d3rlpy(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 8, 9, 3), dtype=np.uint8)
    spec = EnvSpec({"observations": Field((3, 8, 9), channel_axis=0)}, "actions", "rewards")
    data = tfh5rl.from_episodes([{"observations": frames, "actions": [0, 1], "rewards": [0, 1]}], spec)
    tfh5rl.save(data, tmp_path / "a.h5", "d3rlpy")
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["observations_0"], frames.transpose(0, 3, 1, 2))


def test_d3rlpy_export_concatenates_actions_and_adds_rewards(tmp_path):
    data = tfh5rl.from_episodes([{"observations": [1, 2], "actions": {"go": [3, 4], "turn": [[5, 6], [7, 8]]}}])
    with pytest.warns(UserWarning, match="no rewards, so zeros .* one vector of 'actions/go', 'actions/turn'"):
        tfh5rl.save(data, tmp_path / "a.h5", "d3rlpy")
    with h5py.File(tmp_path / "a.h5") as file:
        actual = [file[f"{name}_0"][()].tolist() for name in ("observations", "actions", "rewards")]
    assert actual == [[[1], [2]], [[3, 5, 6], [4, 7, 8]], [[0], [0]]]


@pytest.mark.parametrize(
    ("layout", "episode", "message"),
    [
        ("d3rlpy", {"observations": ["a", "b"], "actions": [1, 2]}, "only numbers"),
        ("d3rlpy", {"observations": [1, 2]}, "needs observations and actions"),
        ("minari", {"observations": [1], "actions": [1]}, "two observations"),
        ("minari", {"observations": [1j, 2j], "actions": [1]}, "no space"),
        ("minari", {"observations": [b"\xff", b""], "actions": [1]}, "not UTF-8"),
        (
            "minari",
            {"observations": [1, 2], "actions": [1], "cost": [1], "infos/cost": [2]},
            "'infos/cost', which is an invalid",
        ),
    ],
)
def test_unsupported_data_raises(tmp_path, layout, episode, message):
    with pytest.raises(DataError, match=message):
        tfh5rl.save(tfh5rl.from_episodes([episode]), tmp_path / "out", layout)
    assert not list(tmp_path.iterdir())


def test_minari_round_trip_preserves_kind_of_integer_keys(tmp_path):
    episode = {"observations": np.arange(12).reshape(4, 3), "actions": np.arange(3), "rewards": np.ones(3)}
    spec = tfh5rl.EnvSpec("observations", {"actions": tfh5rl.Field(kind="continuous")}, "rewards")
    tfh5rl.save(tfh5rl.from_episodes([episode], spec), tmp_path / "toy-v0", layout="minari")
    saved = tfh5rl.open(tmp_path / "toy-v0").spec
    assert (saved["observations"].kind, saved["actions"].kind) == ("discrete", "continuous")
