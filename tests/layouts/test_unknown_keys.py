"""Files with numbered keys, and files whose key names are not conventional."""

import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, write_tree
from tfh5rl.layouts import Homemade


def make_episode(start, step_count, names=("lidar", "steer")):
    rows = make_vectors(*range(start, start + step_count + 1))
    return {names[0]: rows, names[1]: -rows[:-1]}


def make_numbered_tree(pattern, step_counts, names=("states", "actions")):
    episodes = {number: make_episode(number, count, names) for number, count in step_counts.items()}
    return {pattern.format(key, number): rows for number, tree in episodes.items() for key, rows in tree.items()}


@pytest.mark.parametrize("pattern", ["{}_{}", "{}{}", "{}-{:03}", "data/{}_{}", "{}_ep{}", "{}_{}/x"])
@pytest.mark.parametrize("names", [("states", "actions"), ("obs", "act")])
@pytest.mark.parametrize("step_count", [2, 3])
def test_numbered_keys_give_episode_per_number(open_tree, pattern, names, step_count):
    data = open_tree("homemade", make_numbered_tree(pattern, {10: step_count, 2: 2}, names) | {"returns": [1.0, 2.0]})
    assert [(episode.name.removeprefix("data/"), len(episode)) for episode in data] == [("2", 2), ("10", step_count)]
    assert get_first_values(data, *data.spec.action_names) == [[-2, -3], [-10, -11, -12][:step_count]]


def test_numbered_keys_accept_spec_and_unknown_names(path):
    write_tree(path, make_numbered_tree("{}_{}", {0: 2, 1: 4}, ("lidar", "steer")))
    assert tfh5rl.open(path).lengths.tolist() == [2, 4]
    assert get_first_values(tfh5rl.open(path, spec=tfh5rl.EnvSpec("lidar", "steer")), "steer")[0] == [0, -1]


@pytest.mark.parametrize(("name", "extras"), [("data.h5", {"done": [0, 0, 1]}), ("episode_0.h5", {})])
def test_numbered_agents_are_not_episodes(tmp_path, name, extras):
    tree = make_numbered_tree("{}_{}", {0: 3, 1: 3}, ("obs", "action")) | extras
    data = tfh5rl.open(write_tree(tmp_path / name, tree))
    assert get_first_values(data, "action_1") == [[-1, -2, -3]]


@pytest.mark.parametrize("pattern", ["{}", "demo_{}", "data/traj_{}", "scene_{}", "task_{}/a", "run_0/episode_{}"])
def test_groups_with_unknown_keys_open_without_roles(open_tree, pattern):
    extras = {"intrinsics": np.eye(3), "seed": 7}
    data = open_tree("homemade", {pattern.format(n): make_episode(n, n) | extras for n in (10, 6)})
    assert (data.spec.names, data.lengths.tolist(), data[0].attrs["seed"]) == ([], [6, 10], 7)
    assert get_first_values(data, "lidar") == [list(range(6, 13)), list(range(10, 21))]


@pytest.mark.parametrize("pattern", ["episode_{}.h5", "2026-01-{}.h5"])
def test_files_with_unknown_keys_open_without_roles(tmp_path, pattern):
    for count in 3, 4:
        write_tree(tmp_path / pattern.format(count), make_episode(0, count, ("front/lidar", "drive/steer")))
    data = tfh5rl.open(tmp_path)
    assert (data.spec.names, get_first_values(data, "drive/steer")) == ([], [[0, -1, -2], [0, -1, -2, -3]])


@pytest.mark.parametrize(("names", "expected"), [(("obs", "steer"), ["obs"]), (("lidar", "action"), ["action"])])
def test_known_names_and_flags_still_count(open_tree, names, expected):
    data = open_tree("homemade", {"0": make_episode(0, 3, names) | {"done": [0, 0, 1]}})
    assert (data.spec.names, data.lengths.tolist(), data.terminated.tolist()) == (expected, [3], [True])


def test_flat_unknown_keys_split_at_known_flag(open_tree):
    data = open_tree("homemade", {"x": np.arange(5.0), "u": np.ones(5), "done": [0, 1, 0, 0, 1]})
    assert get_first_values(data, "x") == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize("prefixes", [[""], ["train/", "test/"]])
def test_possible_flag_among_unknown_keys_raises(path, prefixes):
    tree = {"x": np.arange(5.0), "u": np.ones(5), "fertig": [0, 1, 0, 0, 1]}
    write_tree(path, {prefix + key: rows for prefix in prefixes for key, rows in tree.items()})
    assert_open_raises(path, "ends='fertig'")
    assert tfh5rl.open(path, layout=Homemade(ends="fertig")).lengths.tolist() == [2, 3] * len(prefixes)


@pytest.mark.parametrize(
    "tree",
    [
        {"x": np.ones((6, 2)), "game": [0, 0, 0, 1, 1, 1], "u": np.ones(6)},
        {"x": np.ones((6, 2)), "game": [4, 4, 4, 5, 5, 5]},
        {"x": np.ones((6, 2)), "t": [0, 1, 2, 0, 1, 2]},
        {"x": np.ones((6, 10, 3)), "u": np.ones((6, 9))},
    ],
)
def test_uncertain_episodes_require_explicit_ends(path, tree):
    assert_open_raises(write_tree(path, tree), r"Homemade\(ends=\[\]\)")
    assert tfh5rl.open(path, layout=Homemade(ends=[])).lengths.tolist() == [6]


def test_equal_length_sibling_groups_require_spec(path):
    write_tree(path, {"left": make_episode(0, 3), "right": make_episode(5, 3)})
    assert_open_raises(path, "episodes or sensors")
    assert len(tfh5rl.open(path, spec=tfh5rl.EnvSpec("lidar", "steer"))) == 2
    assert len(tfh5rl.open(path, spec=tfh5rl.EnvSpec("left/lidar", "right/steer"))) == 1


@pytest.mark.parametrize("layer", ["{}/", "layers/dense_{}/", "fc{}.", "policy/action/{}/"])
@pytest.mark.parametrize("names", [("weight", "bias"), ("vars/0", "vars/1"), ("kernel:0", "bias:0"), ("W", "b")])
def test_model_weights_are_refused_and_not_overwritten(tmp_path, layer, names):
    tree = {
        layer.format(n) + name: np.ones(shape) for n in (0, 1) for name, shape in zip(names, [(8, 8), 8], strict=True)
    }
    path = write_tree(tmp_path / "model.h5", tree)
    assert_open_raises(path, "model weights")
    with pytest.raises(tfh5rl.DataError, match="holds no rollouts"):
        tfh5rl.save(tfh5rl.from_episodes([{"observations": np.ones((3, 2))}]), tmp_path, overwrite=True)
    assert path.exists()


@pytest.mark.parametrize("tree", [{"table": np.ones((9, 2))}, {"p": np.ones((4, 8)), "q": np.ones((8, 2))}])
def test_unrelated_arrays_are_refused(path, tree):
    assert_open_raises(write_tree(path, tree), "No episodes were recognised")


def test_defaults_without_roles_are_numeric_step_keys(path):
    write_tree(path, {"0": make_episode(0, 3) | {"done": [0, 0, 1], "note": [b"a", b"b", b"c"]}})
    data = tfh5rl.open(path)
    batch = next(iter(tfh5rl.numpy.windows(data, 1, batch_size=3, shuffle=False)))
    assert set(batch) == {"lidar", "steer", "done", "terminated", "mask"}
    assert batch["steer"][:, 0, 0].tolist() == [0, -1, -2]
    assert list(tfh5rl.stats(data)) == ["lidar", "steer"]
    with pytest.raises(ValueError, match="observation role"):
        tfh5rl.numpy.transitions(data)
    with pytest.raises(ValueError, match="observation role"):
        tfh5rl.numpy.dynamics(data, 1)
    explicit = tfh5rl.open(path, spec=tfh5rl.EnvSpec("steer"))
    assert "lidar" not in next(iter(tfh5rl.numpy.windows(explicit, 1, batch_size=3)))


def test_table_without_roles_is_not_overwritten(tmp_path):
    write_tree(tmp_path / "digits.h5", {"images": np.ones((4, 8, 8)), "labels": [3, 1, 4, 7]})
    with pytest.raises(tfh5rl.DataError, match="holds no rollouts"):
        tfh5rl.save(tfh5rl.from_episodes([{"observations": np.ones((3, 2))}]), tmp_path, overwrite=True)
