import itertools

import numpy as np
import pytest

import tfh5rl
from tests.factories import (
    assert_batches_equal,
    concatenate_batches,
    make_counter_episodes,
    make_random_episodes,
    write_flat,
    write_minari,
)
from tfh5rl import DataError


def clean_reference(episode, drop_first, drop_last, subsample, max_length):
    steps = len(episode["actions"])
    selected = list(range(drop_first, steps - drop_last, subsample))[:max_length]
    if len(selected) < 2:
        return None
    stop = min(selected[-1] + subsample, steps - drop_last)
    observation_rows = [row for row in [*selected, stop] if row < len(episode["observations/image"])]
    return {
        "observations/image": episode["observations/image"][observation_rows],
        "observations/state": episode["observations/state"][observation_rows],
        "actions": episode["actions"][selected],
        "rewards": np.float32([episode["rewards"][a:b].sum() for a, b in itertools.pairwise([*selected, stop])]),
        "infos/clock": np.array([*selected, stop]),
        "origin/step": np.array(selected),
        "terminated": episode["terminated"] and stop == steps,
    }


@pytest.mark.parametrize("final", [True, False])
def test_argument_combinations_match_reference(tmp_path, final):
    episodes = make_random_episodes(np.random.default_rng(0), count=10, longest=20, final=final, image=(32, 32, 3))
    for episode in episodes:
        episode["rewards"] = np.round(episode["rewards"] * 10)
    data = tfh5rl.open(write_minari(tmp_path / "a.h5", episodes, compression="lzf"))
    for arguments in itertools.product([0, 2], [0, 3], [1, 2, 5], [None, 3]):
        expected = list(filter(None, (clean_reference(episode, *arguments) for episode in episodes)))
        view = tfh5rl.clean(data, *arguments, min_length=2)
        for episode, expected_episode in zip(view, expected, strict=True):
            actual = {key: episode.terminated if key == "terminated" else episode[key] for key in expected_episode}
            assert_batches_equal(actual, expected_episode)
        batch = concatenate_batches(tfh5rl.numpy.windows(view, 1, shuffle=False))
        np.testing.assert_array_equal(
            batch["rewards"][:, 0], np.concatenate([episode["rewards"] for episode in expected])
        )


def test_subsampling_preserves_return_and_termination():
    episode = {"observations": np.arange(6), "rewards": np.full(5, 200, np.uint8), "done": [0, 0, 0, 0, 2]}
    actual = tfh5rl.clean(tfh5rl.from_episodes([episode | {"terminated": True}]), subsample=3)[0]
    assert [actual[key].tolist() for key in episode] == [[0, 3, 5], [600, 400], [0, 2]]
    assert actual.terminated


def test_goals_are_remapped_to_selected_steps(tmp_path):
    is_goal, rows = np.float32([1, 0, 0, 0, 1, 1, 1, 0]), np.ones((8, 2))
    arrays = {"observations": rows, "actions": rows, "rewards": is_goal, "terminals": is_goal}
    data = tfh5rl.open(write_flat(tmp_path / "a.h5", timeouts=np.arange(8) == 7, **arrays))
    assert tfh5rl.clean(data, drop_first=1, subsample=2)[0].goals.tolist() == [1, 2]


def test_repeated_cleaning_preserves_origins():
    once = tfh5rl.clean(tfh5rl.from_episodes(make_counter_episodes([1, 9])), drop_first=1, subsample=2)
    (twice,) = tfh5rl.clean(once, drop_first=1, subsample=2)
    assert [twice[key].tolist() for key in ("origin/episode", "origin/step", "rewards")] == [[1, 1], [3, 7], [4, 2]]


@pytest.mark.parametrize("arguments", [{"subsample": 3}, {"drop_last": 1}])
def test_success_is_preserved_when_its_row_is_dropped(arguments):
    data = tfh5rl.from_episodes([{"observations": [0, 0, 0], "success": [0, 0, flag]} for flag in (0, 1)])
    assert [episode.success for episode in tfh5rl.clean(data, **arguments)] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"drop_first": 4}, DataError, "the longest had 4 steps"),
        ({"drop_last": -1}, ValueError, "drop_last must be at least 0"),
        ({"subsample": 0}, ValueError, "subsample"),
        ({"max_length": 2.5}, TypeError, "whole number"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        tfh5rl.clean(tfh5rl.from_episodes(make_counter_episodes([2, 4])), **arguments)


@pytest.mark.parametrize(("flag", "final_value"), [("terminal", 1), ("Done", 1), ("timeout", 1), ("not_done", 0)])
def test_subsampling_preserves_end_flags_under_common_names(tmp_path, flag, final_value):
    flags = [1 - final_value] * 3 + [final_value]
    path = write_flat(tmp_path / "a.h5", obs=np.ones((4, 2)), act=np.arange(4), **{flag: flags})
    assert tfh5rl.clean(tfh5rl.open(path), subsample=2)[0][flag].tolist() == [1 - final_value, final_value]


@pytest.mark.parametrize(("row_count", "expected"), [(5, [0, 1]), (6, [0, 0, 1])])
def test_subsampling_keeps_last_collision(row_count, expected):
    episode = {"observations": np.zeros(6), "actions": np.zeros(5), "infos/hit": np.arange(row_count) == row_count - 1}
    data = tfh5rl.from_episodes([episode])
    assert tfh5rl.clean(data, subsample=3)[0]["infos/hit"].tolist() == expected
    np.testing.assert_allclose(tfh5rl.balance(data, "infos/hit"), [0.625] * 4 + [2.5])


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("first", [2, 4]), ("last", [1, 5]), ("sum", [9, 9]), ("mean", [3, 4.5]), ("min", [1, 4]), ("max", [6, 5])],
)
def test_reduce_combines_skipped_rows(reduction, expected):
    data = tfh5rl.from_episodes([{"observations": np.zeros(6), "actions": {"arm": np.array([2, 6, 1, 4, 5])}}])
    assert tfh5rl.clean(data, subsample=3, reduce={"actions": reduction})[0]["actions/arm"].tolist() == expected
