import pickle

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import concatenate_batches, make_counter_episodes, write_minari
from tfh5rl import DataError


def make_counter_data(lengths):
    return tfh5rl.from_episodes(make_counter_episodes(lengths))


def measure_shares(data, **options):
    windows = tfh5rl.numpy.windows(data, 1, keys=["origin/dataset"], seed=0, **options)
    origin = concatenate_batches(windows)["origin/dataset"]
    return np.bincount(origin.ravel()) / origin.size


@pytest.mark.parametrize("memory", ["1GB", "20kB"])
def test_different_layouts_are_sampled_by_weight(tmp_path, memory):
    large = write_minari(tmp_path / "a.h5", make_counter_episodes([300] * 10), compression="gzip")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo.update({"obs/x": -np.arange(1.0, 51)[:, None], "actions": -np.arange(1, 51), "rewards": np.zeros(50)})
    mixed = tfh5rl.mix([tfh5rl.open(large, memory=memory), tfh5rl.open(tmp_path / "b.h5")], weights=[1, 3])
    assert (mixed.layout, mixed.spec.names) == ("minari+robomimic", ["observations", "actions", "rewards"])
    batch = concatenate_batches(tfh5rl.numpy.windows(pickle.loads(pickle.dumps(mixed)), 1, seed=0))
    np.testing.assert_array_equal(batch["observations"][..., 0], batch["actions"])
    assert (batch["actions"] < 0).mean() == pytest.approx(0.75, abs=0.03)
    assert (mixed[-1].name, mixed[-1]["origin/episode"][0], mixed[0].attrs) == ("demo_0", 10, {"id": 0})


def test_shares_survive_split_clean_weights_and_nesting():
    mixed = tfh5rl.mix([make_counter_data([100] * 80), make_counter_data([20] * 20)], [3, 1])
    for view in mixed.split(0.8)[0], tfh5rl.clean(mixed, max_length=80), mixed.assign("x", lambda e: e["rewards"]):
        np.testing.assert_allclose(measure_shares(view), [0.75, 0.25], atol=0.02)
    np.testing.assert_allclose(measure_shares(mixed, weights=tfh5rl.balance(mixed, len)), [0.75, 0.25], atol=0.02)
    nested = tfh5rl.mix([mixed, make_counter_data([5])])
    episode = concatenate_batches(tfh5rl.numpy.windows(nested, 1, keys=["origin/episode"], seed=0))["origin/episode"]
    np.testing.assert_allclose(np.histogram(episode, [0, 80, 100, 101])[0] / episode.size, [0.375, 0.125, 0.5], 0.1)


def test_unshuffled_mixture_yields_each_window_once():
    mixed = tfh5rl.mix([make_counter_data([2, 1])[::-1], make_counter_data([2])], [1, 9])
    batch = concatenate_batches(tfh5rl.numpy.windows(mixed, 1, shuffle=False))
    assert batch["actions"].ravel().tolist() == [1000, 0, 1, 0, 1]


def test_only_requested_keys_must_be_consistent():
    other = tfh5rl.from_episodes([{"observations": np.zeros((2, 5)), "actions": [7, 8], "rewards": [0, 0]}])
    mixed = tfh5rl.mix([make_counter_data([3]), other], [0, 1])
    assert set(concatenate_batches(tfh5rl.numpy.windows(mixed, 1, keys=["actions"]))["actions"].ravel()) <= {7, 8}
    with pytest.raises(DataError, match="key 'observations'"):
        tfh5rl.numpy.windows(mixed, 1)


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, np.nan]])
def test_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match="each of the 2 datasets"):
        tfh5rl.mix([make_counter_data([2]), make_counter_data([2])], weights)


def test_duplicated_episode_stays_in_one_split():
    data = tfh5rl.from_episodes(make_counter_episodes([2] * 20))
    first, second = ({int(episode["actions"][0]) for episode in part} for part in tfh5rl.mix([data, data]).split(0.5))
    assert (len(first), len(second), first & second) == (10, 10, set())


def test_uint8_and_float_images_are_not_combined(tmp_path):
    frames = np.full((2, 8, 8, 3), 255, np.uint8)
    mixed = tfh5rl.mix([tfh5rl.from_episodes([{"observations": rows}]) for rows in (frames, frames / np.float32(255))])
    for consume in lambda: tfh5rl.numpy.windows(mixed, 1), lambda: tfh5rl.save(mixed, tmp_path / "mixed.h5"):
        with pytest.raises(tfh5rl.DataError, match="float32"):
            consume()
