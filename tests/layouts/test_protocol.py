"""Layout selection, custom layouts, and invariants of all layouts."""

import contextlib
import copy
import pathlib
import runpy

import numpy as np
import pytest

import tfh5rl
from tests.layouts import (
    test_d3rlpy,
    test_d4rl,
    test_imitation,
    test_manipulation,
    test_minari,
    test_rings,
    test_robots,
    test_shifted_rows,
)
from tests.layouts.test_robomimic import make_demo_tree, make_libero_tree
from tests.trees import assert_open_raises, get_first_values, make_vectors, write_tree
from tfh5rl import layouts

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "gail_layout.py"

TREES = [
    test_manipulation.ROBOTWIN_TREE,
    test_manipulation.make_robomind_tree(test_manipulation.RED_JPEGS),
    {"env": {"state": make_vectors(0, 1, 2)}, "policy": {"actions": make_vectors(0, 1)}},
    {"timestamp": [0, 1], **{role: {"joint": {"position": make_vectors(0, 1)}} for role in ("state", "action")}},
    test_d4rl.make_antmaze_tree(),
    test_d4rl.make_flat_tree([0, 1, 0], next_observations=make_vectors(1, 2, 3)),
    test_d3rlpy.make_numbered_tree(2),
    test_d3rlpy.make_flat_tree(terminals=test_d3rlpy.REPEATED_TERMINALS),
    {"columns": test_d3rlpy.COLUMNS, "total_size": 1, "terminated": [True], "actions": np.ones((1, 2, 1))},
    {"episode_0": test_minari.make_episode_tree(0)},
    test_rings.make_tianshou_tree(test_rings.make_transitions([3, 3]), 4),
    {
        "states": make_vectors(1, 2),
        "next_states": make_vectors(2, 3),
        "actions": [0, 1],
        "rewards": [0, 1],
        "terminates": [1, 0],
    },
    test_shifted_rows.make_shard_tree(),
    test_shifted_rows.make_worldmodel_tree(),
    test_imitation.make_arobocar_tree(),
    test_imitation.make_kkelchte_tree(np.ones((30, 2)), np.arange(30) == 4),
    test_robots.make_land_tree(3),
    test_robots.make_aloha_tree([test_robots.RED] * 2) | {"@compress": True},
    {"traj_0": test_robots.make_trajectory_tree(obs=np.arange(8.0), terminated=[0, 0, 1])},
    {"Trial0": {"observations": make_vectors(0, 1), "actions": make_vectors(0, 1), "rewards": [0, 1], "done": [0, 1]}},
    {"observation": {"robot_state": {"x": [1, 2]}}, "action": {"y": [1, 2]}},
    {
        "data": {"demo_0": make_demo_tree(next_obs={"pos": make_vectors(1, 2, 3)}, dones=[0, 0, 1])},
        "mask": {"train": ["demo_0"]},
    },
    make_libero_tree(),
    {
        "obs": make_vectors(1, 2, 3),
        "next_obs": make_vectors(2, 3, 4),
        "act": [1.0, 2, 3],
        "episode_ends": [1, 3],
        "step": [0, 0, 1],
    },
    {"0": {"obs": make_vectors(1, 2), "act": [1.0, np.nan], "rew": [0.0, 1], "done": [0, 1], "truncated": [0, 0]}},
]


def test_gail_example_excludes_padding(path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE)])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "layout 'gail'> of lengths [50, 20, 35]" in capsys.readouterr().out
    data = tfh5rl.open(example["write_sample"](path), layout=example["Gail"]())
    assert get_first_values(data, "r_B_T") == [[1] * 50, [1] * 20, [1] * 35]
    assert data[1]["obs_B_T_Do"].all()
    assert assert_open_raises(write_tree(path.with_name("b.h5"), {"x": [1]}), layout=example["Gail"]()).key == "len_B"


def test_registered_layout_is_detected(path, monkeypatch):
    example = runpy.run_path(str(EXAMPLE))
    assert_open_raises(example["write_sample"](path), "layout=")
    monkeypatch.setattr(layouts, "LAYOUTS", [example["Gail"](), *layouts.LAYOUTS])
    assert tfh5rl.open(path).layout == "gail"


def test_invalid_layout_argument_raises(path):
    with pytest.raises(ValueError, match="Did you mean 'robomimic'"):
        tfh5rl.open(path, layout="robomimc")
    with pytest.raises(TypeError, match="name, recognise and read"):
        tfh5rl.open(path, layout=len)


def test_opens_files_with_different_layouts(tmp_path):
    write_tree(tmp_path / "a.h5", test_d4rl.make_flat_tree([0, 1, 0]))
    write_tree(tmp_path / "b.h5", {"episode_0": test_minari.make_episode_tree(1)})
    data = tfh5rl.open(tmp_path)
    assert (data.layout, get_first_values(data, "observations")) == ("d4rl+minari", [[0, 1], [2], [100, 101, 102]])


def check_row_counts(path, **options):
    """Return whether every key of `path` fits its episode, or `None` on `DataError`. Other errors propagate."""
    with contextlib.suppress(tfh5rl.DataError), tfh5rl.open(path, index_cache=False, **options) as data:
        return all(len(episode[key]) - len(episode) in (0, 1) for episode in data for key in episode)
    return None


def test_detects_every_layout(path):
    recognised = set()
    for tree in TREES:
        with tfh5rl.open(write_tree(path, tree)) as data:
            recognised.add(data.layout)
        assert False not in [check_row_counts(path, layout=layout) for layout in layouts.LAYOUTS]
    assert recognised == {layout.name for layout in layouts.LAYOUTS} - {"tfh5rl"}


def iter_member_paths(tree, parents=()):
    for key, value in tree.items():
        yield (*parents, key)
        yield from iter_member_paths(value, (*parents, key)) if isinstance(value, dict) else ()


MALFORMED_VALUES = [
    None,
    3,
    "text",
    {},
    {"inner": [1, 2, 3]},
    [],
    np.ones((3, 0)),
    np.ones((3, 2, 2)),
    [np.nan] * 3,
    [b"a"] * 3,
]


@pytest.mark.parametrize("tree_index", range(len(TREES)))
def test_malformed_member_is_read_or_raises_data_error(path, tree_index):
    for *parents, name in iter_member_paths(TREES[tree_index]):
        for value in MALFORMED_VALUES:
            parent = tree = copy.deepcopy(TREES[tree_index])
            for key in parents:
                parent = parent[key]
            parent[name] = value
            if value is None or (name.startswith("@") and isinstance(value, dict)):
                del parent[name]
            assert check_row_counts(write_tree(path, tree)) is not False, (name, value)
