import numpy as np
import pytest

import tfh5rl
from tests.trees import assert_open_raises, get_first_values, make_vectors, open_with_skip, write_tree

COLUMNS = ["observations", "actions", "rewards", "terminated"]


def make_numbered_tree(episode_count):
    tree = {"columns": COLUMNS, "num_episodes": episode_count, "version": "2.1"}
    for index in range(episode_count):
        steps = make_vectors(*(100 * index + np.arange(index + 1)))
        tree |= {
            f"observations_{index}_0": steps,
            f"observations_{index}_1": -steps,
            f"terminated_{index}": index % 2 == 0,
        }
        tree |= {f"actions_{index}": steps[:, :1].astype(int), f"rewards_{index}": steps[:, :1]}
    return tree


def test_reads_format_2_1_tuple_observations(open_tree):
    data = open_tree("d3rlpy", make_numbered_tree(12))
    assert data.lengths.tolist() == list(range(1, 13))
    assert data.terminated.tolist() == [True, False] * 6
    assert data.spec.names == ["observations/0", "observations/1", "actions", "rewards"]
    assert data[10]["observations/1"][:2, 0].tolist() == [-1000, -1001]
    assert (data[1]["actions"].shape, data[1]["rewards"].shape) == ((2, 1), (2,))


def test_custom_columns_become_extras(open_tree):
    data = open_tree("d3rlpy", make_numbered_tree(1) | {"columns": [*COLUMNS, "cost_2"], "cost_2_0": [5.0]})
    assert get_first_values(data, "cost_2") == [[5]]


def test_missing_episode_and_short_column_raise(path):
    assert (
        assert_open_raises(write_tree(path, make_numbered_tree(3) | {"num_episodes": 10**13}), "there are 3").key
        == "num_episodes"
    )
    error = assert_open_raises(write_tree(path, make_numbered_tree(3) | {"rewards_2": [[1.0]]}))
    assert (error.episode, error.key) == ("2", "rewards")
    assert open_with_skip(path).lengths.tolist() == [1, 2]


def test_reads_format_2_0_stacked_episodes(open_tree):
    steps = np.arange(6.0).reshape(2, 3, 1)
    tree = {"columns": COLUMNS, "total_size": 2, "version": "2.0", "terminated": [False, True]}
    observations = {"observations_0": np.tile(steps, 4), "observations_1": -steps}
    data = open_tree("d3rlpy", tree | observations | {"actions": 10 + steps, "rewards": 20 + steps})
    assert get_first_values(data, "observations/0") == [[0, 1, 2], [3, 4, 5]]
    assert get_first_values(data, "observations/1") == [[0, -1, -2], [-3, -4, -5]]
    assert (data[1]["rewards"].tolist(), data.terminated.tolist()) == ([23, 24, 25], [False, True])
    assert data.spec["observations/0"].shape == (4,)


def make_flat_tree(**overrides):
    steps = np.arange(7)
    tree = {
        "observations": make_vectors(*steps),
        "actions": 10 + steps,
        "rewards": 20.0 + steps,
        "discrete_action": True,
    }
    return tree | {"episode_terminals": [0.0, 0, 1, 0, 1, 0, 0]} | overrides


REPEATED_TERMINALS = [0.0, 1, 1, 0, 0, 0, 0]


def test_format_1_splits_only_at_episode_terminals(open_tree):
    data = open_tree("d3rlpy", make_flat_tree(terminals=REPEATED_TERMINALS, version="1.0"))
    assert get_first_values(data, "rewards") == [[20, 21, 22], [23, 24], [25, 26]]
    assert data.terminated.tolist() == [True, False, False]
    assert data.attrs == {"discrete_action": True, "version": "1.0"}


def test_terminals_split_without_episode_terminals(open_tree):
    tree = make_flat_tree(terminals=REPEATED_TERMINALS, version="1.0")
    del tree["episode_terminals"]
    assert open_tree("d3rlpy", tree).lengths.tolist() == [2, 1, 4]


def test_unversioned_format_shifts_rewards(open_tree):
    data = open_tree("d3rlpy", make_flat_tree(terminals=REPEATED_TERMINALS))
    assert get_first_values(data, "observations") == [[0, 1, 2], [3, 4], [5, 6]]
    assert get_first_values(data, "actions") == [[10, 11], [13], [15]]
    assert get_first_values(data, "rewards") == [[21, 22], [24], [26]]
    assert data.terminated.tolist() == [True, False, False]


def test_minari_0_2_does_not_shift_rewards(open_tree):
    data = open_tree("minari", make_flat_tree(terminations=[0, 0, 1, 0, 0, 0, 0], truncations=[0, 0, 0, 0, 1, 0, 0]))
    assert get_first_values(data, "rewards") == [[20, 21, 22], [23, 24], [25, 26]]
    assert data.terminated.tolist() == [True, False, False]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_tuple", [False, True])
def test_matches_buffer_written_by_d3rlpy(path, is_tuple):
    d3rlpy, rng = pytest.importorskip("d3rlpy"), np.random.default_rng(0)
    components = [rng.random((9, 3), np.float32), rng.integers(0, 256, (9, 3, 8, 8), np.uint8)]
    steps = np.arange(9)
    buffer = d3rlpy.dataset.MDPDataset(
        components if is_tuple else components[0], steps % 3, rng.random(9), steps == 3, steps == 8
    )
    with path.open("w+b") as stream:
        buffer.dump(stream)
    data = tfh5rl.open(path)
    for episode, expected in zip(data, buffer.episodes, strict=True):
        for key, rows in zip(
            data.spec.observation_names, expected.observations if is_tuple else [expected.observations], strict=True
        ):
            np.testing.assert_array_equal(episode[key], rows, strict=True)
        np.testing.assert_array_equal(episode["actions"], expected.actions, strict=True)
        np.testing.assert_array_equal(episode["rewards"], expected.rewards[:, 0], strict=True)
        assert episode.terminated == expected.terminated
    assert len(tfh5rl.numpy.transitions(data, batch_size=1)) == buffer.transition_count
