"""`from_episodes`, `Rollouts` and `Episode`."""

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import make_counter_episodes, write_d4rl
from tests.trees import get_first_values, read_full_epoch


@pytest.fixture(params=["memory", "file"])
def data(request, tmp_path):
    episodes = make_counter_episodes([1, 2, 3, 4, 5])
    episodes[1]["terminated"] = True
    if request.param == "memory":
        return tfh5rl.from_episodes(episodes)
    return tfh5rl.open(write_d4rl(tmp_path / "a.h5", episodes, compression="gzip"))


def test_indexing_returns_episode_or_view(data):
    assert (len(data), len(data[-1]), data[np.int64(1)].terminated, data[2].name) == (5, 5, True, "2")
    for index, lengths in [(slice(3, 0, -2), [4, 2]), ([4, 0, 0], [5, 1, 1]), (data.terminated, [2]), ([], [])]:
        assert data[index].lengths.tolist() == lengths
    assert data[1:][1:][0]["actions"].tolist() == [2000, 2001, 2002]
    with pytest.raises(IndexError):
        data[5]
    with pytest.raises(TypeError, match=r"data\[0\]\['actions'\]"):
        data["actions"]


def test_episode_returns_copy_of_rows(data):
    data[2]["observations"][:] = -1
    assert data[2]["observations"].ravel().tolist() == [2000, 2001, 2002, 2003]
    with pytest.raises(tfh5rl.DataError, match=r"episode '2'.*Did you mean 'actions'"):
        data[2]["action"]


def test_filter_keeps_matching_episodes(data):
    assert data.filter(lambda episode: episode["rewards"].sum() > 3).lengths.tolist() == [4, 5]
    with pytest.raises(tfh5rl.DataError, match="no episodes"):
        tfh5rl.numpy.windows(data.filter(lambda episode: False), 1)


def test_split_is_disjoint_and_seeded(data):
    def get_split_lengths(*arguments):
        return [part.lengths.tolist() for part in data.split(*arguments)]

    train, valid = get_split_lengths(0.6, 1)
    assert (len(train), sorted(train + valid)) == (3, [1, 2, 3, 4, 5])
    assert get_split_lengths(0.6, 1) == [train, valid]
    assert any(get_split_lengths(0.6, seed) != [train, valid] for seed in range(2, 6))
    assert [[len(part) for part in get_split_lengths(fraction)] for fraction in (0, 0.01, 0.99, 1)] == [
        [0, 5],
        [1, 4],
        [4, 1],
        [5, 0],
    ]
    assert not set.intersection(*(set(part.lengths) for part in data[[0, 0, 1, 1, 2, 2]].split(0.5)))
    with pytest.raises(ValueError, match="between 0 and 1"):
        data.split(90)
    with pytest.raises(tfh5rl.DataError, match="two episodes"):
        data[:1].split(0.5)
    with pytest.raises(tfh5rl.DataError, match=r"data\.split"):
        data.subset("train")


def test_assign_adds_or_replaces_key_only_in_view(data):
    view = data.assign("to_go", lambda episode: np.cumsum(episode["rewards"])[::-1])
    view = view.assign("rewards", lambda episode: episode["to_go"][:, None] * 2)
    view = view.assign("observations", lambda episode: -episode["observations"])
    batch = read_full_epoch(tfh5rl.numpy.transitions, view[2:3])
    assert (batch["rewards"].tolist(), batch["next/observations"].ravel().tolist()) == (
        [6, 4, 2],
        [-2001, -2002, -2003],
    )
    assert (view.spec.names, "to_go" in view.spec.extra_names) == (data.spec.names, True)
    assert (data[2]["rewards"].tolist(), "to_go" in data.spec) == ([1, 1, 1], False)


@pytest.mark.parametrize("compute", [lambda _: np.zeros(9), lambda _: 3, lambda episode: np.eye(len(episode))])
def test_assign_rejects_wrong_row_count_or_shape(data, compute):
    with pytest.raises(tfh5rl.DataError, match=r"key 'invalid'.*row per step"):
        get_first_values(data.assign("invalid", compute), "invalid")


def test_from_episodes_flattens_keys_and_copies_arrays():
    position = np.arange(3.0)
    episode = {"observations": {"arm": {"pos": position}, "task": ["a", "b", "c"]}, "actions": [1, 2]}
    data = tfh5rl.from_episodes(iter([episode | {"rewards": [[5], [6]], "infos": {"cost": [0, 1]}}]))
    position[:] = -1
    assert data.spec.names == ["observations/arm/pos", "observations/task", "actions", "rewards"]
    assert (data.spec.extra_names[0], data.layout, data[0].terminated) == ("infos/cost", "memory", False)
    assert (data[0]["observations/arm/pos"].tolist(), data[0]["rewards"].tolist()) == ([0, 1, 2], [5, 6])
    assert tfh5rl.from_episodes([{"observations": np.zeros((4, 2))}]).lengths.tolist() == [4]


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (
            {"observations": np.zeros(5), "actions": np.zeros(3)},
            "episode '0', key 'observations': Key 'observations' has 5 rows",
        ),
        ({"actions": np.zeros(3), "rewards": np.zeros(4)}, "key 'rewards': Key 'rewards' has 4 rows"),
        ({"actions": np.zeros(3), "rewards": np.zeros((3, 2))}, "a reward is a scalar"),
        ({"observations": [[1], [2, 3]]}, "differ in shape"),
        ({"observations": [{"a": 1}]}, "neither numbers nor text"),
        ({"observations": []}, "no episodes"),
    ],
)
def test_from_episodes_rejects_invalid_episode(episode, message):
    with pytest.raises(tfh5rl.DataError, match=message):
        tfh5rl.from_episodes([episode])


def test_assign_per_episode_computes_each_value_once(data):
    calls = []
    view = data[2:].assign("size", lambda episode: calls.append(len(episode)) or [len(episode), 7], per="episode")
    view = view.assign("label", lambda episode: f"length {len(episode)}", per="episode")
    batch = read_full_epoch(tfh5rl.numpy.transitions, view, keys=["observations", "size"])
    assert batch["size"].tolist() == [[3, 7]] * 3 + [[4, 7]] * 4 + [[5, 7]] * 5
    assert (view[1]["size"].tolist(), view[1]["label"], calls) == ([4, 7], b"length 4", [3, 4, 5])


def test_assign_per_episode_rejects_varying_shape_and_unknown_unit(data):
    with pytest.raises(tfh5rl.DataError, match="one shape and type"):
        data.assign("invalid", lambda episode: np.zeros(len(episode)), per="episode")
    with pytest.raises(ValueError, match="per must be"):
        data.assign("invalid", len, per="file")


def test_transform_replaces_and_adds_keys(data):
    view = data.transform(
        lambda rows: {"observations": -rows["observations"], "cost": rows["rewards"] * 2}, ["observations", "rewards"]
    )
    batch = read_full_epoch(tfh5rl.numpy.transitions, view[2:3], keys=["observations", "cost"])
    assert (batch["next/observations"].ravel().tolist(), batch["cost"].tolist()) == ([-2001, -2002, -2003], [2, 2, 2])
    with pytest.raises(tfh5rl.DataError, match="Keep the row count"):
        data.transform(lambda rows: {"rewards": rows["rewards"][::2]}, "rewards")


def test_split_divides_each_part_of_mixture():
    mixture = tfh5rl.mix([tfh5rl.from_episodes(make_counter_episodes(lengths)) for lengths in ([2] * 40, [3] * 2)])
    for seed in range(5):
        assert mixture.split(0.95, seed)[1].lengths.tolist() == [2, 2, 3]


def test_open_overrides_terminated(tmp_path):
    episodes = make_counter_episodes([2, 3])
    episodes[1]["terminated"] = True
    path = write_d4rl(tmp_path / "a.h5", episodes)
    flags = [tfh5rl.open(path, terminated=value).terminated.tolist() for value in (False, "rewards", None)]
    assert flags == [[False, False], [True, True], [False, True]]
    with pytest.raises(tfh5rl.DataError, match="one flag"):
        tfh5rl.open(path, terminated="observations")


def test_task_comes_from_key_or_attribute(tmp_path):
    path = write_d4rl(tmp_path / "a.h5", make_counter_episodes([2]))
    with h5py.File(path, "a") as file:
        file.attrs["instruction"] = "lift"
    in_memory = tfh5rl.from_episodes([{"actions": [1], "language": ["push"]}, {"actions": [1]}])
    assert [episode.task for episode in (*tfh5rl.open(path), *in_memory)] == ["lift", "push", None]
