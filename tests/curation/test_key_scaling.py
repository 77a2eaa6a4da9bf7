import numpy as np
import pytest

import tfh5rl


@pytest.fixture
def data():
    observations = np.array([[0, 0, 5], [2, 1e-7, 6], [4, 0, 7], [4, 0, 7]])
    return tfh5rl.from_episodes([{"observations": observations, "actions": np.arange(3) % 2, "rewards": np.ones(3)}])


def test_stored_options_and_defaults_apply(data):
    stats = tfh5rl.stats(data, method={"observations": "range"}, exclude={"observations": [2]})
    batch = {"observations": np.array([4, 0.001, 6]), "actions": 1, "rewards": 1}
    result = tfh5rl.Stats.from_dict(stats.to_dict()).normalize(batch)
    np.testing.assert_allclose(result["observations"], [1, 0.001, 6], atol=1e-6)
    assert (result["actions"], result["rewards"]) == (1, 1)
    with pytest.raises(ValueError, match="'action'"):
        stats.denormalize({"action": 1})


def test_padded_reward_stays_zero(data):
    batch = {"rewards": np.array([[3.0, 0.0]]), "mask": np.array([[True, False]])}
    assert tfh5rl.stats(data, "rewards").normalize(batch)["rewards"].tolist() == [[2, 0]]


@pytest.mark.parametrize("mean", [None, float("nan"), "text"])
def test_invalid_stored_mean_names_the_key(data, mean):
    plain = tfh5rl.stats(data).to_dict()
    plain["rewards"]["mean"] = mean
    with pytest.raises(ValueError, match="'rewards'"):
        tfh5rl.Stats.from_dict(plain)


def measure_rows(rows, **options):
    return tfh5rl.stats(tfh5rl.from_episodes([{"observations": rows}]), "observations", **options)


def test_batch_of_only_unscaled_keys_is_unchanged(data):
    assert tfh5rl.stats(data).denormalize({"actions": 1}) == {"actions": 1}
    with pytest.raises(ValueError, match="'next/other'"):
        tfh5rl.stats(data).normalize({"next/other": 1})


@pytest.mark.parametrize("method", ["std", "range", "quantile"])
def test_jitter_of_a_resting_joint_is_only_centred(method):
    rows = 0.5 + 1e-7 * np.random.default_rng(0).standard_normal(200)
    batch = {"observations": np.array(0.501)}
    assert measure_rows(rows, method=method).normalize(batch)["observations"] == pytest.approx(0.001, abs=1e-6)
    assert measure_rows(rows).normalize(batch, method=method)["observations"] == pytest.approx(0.001, abs=1e-6)
    assert measure_rows(rows, method=method, min_spread=0).normalize(batch)["observations"] > 1000


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1e9 + 0.25 * np.arange(5), np.float64), (10**9 + np.arange(5), np.float32)]
)
def test_values_with_a_large_offset_stay_distinct(rows, dtype):
    result = measure_rows(rows, method="range").normalize({"observations": rows})["observations"]
    assert (result.tolist(), result.dtype) == ([-1, -0.5, 0, 0.5, 1], dtype)


def test_group_names_select_keys_and_options():
    rows = np.array([[0.0, 0.0], [4.0, 4.0], [2.0, 2.0], [2.0, 2.0]])
    batch = {"observations/arm": rows, "observations/hand": rows, "observations/mode": np.arange(4), "actions": rows}
    data = tfh5rl.from_episodes([batch])
    method = {"observations/hand": "std", "observations": "range"}
    stats = tfh5rl.stats(data, ["observations/arm", "observations/hand"], method, {"observations": [-1]})
    result = stats.normalize(batch)
    np.testing.assert_allclose([result["observations/arm"][1], result["observations/hand"][1]], [[1, 4], [2**0.5, 4]])
    assert list(tfh5rl.stats(data, "observations").scales()) == list(batch)[:3]
    assert list(tfh5rl.stats(data).scales(keys="observations")) == list(batch)[:2]


def test_other_component_count_raises(data):
    with pytest.raises(ValueError, match=r"'observations' is scaled with shape \(3,\), but has shape \(5, 1\)"):
        tfh5rl.stats(data).denormalize({"observations": np.zeros((5, 1))})


def test_field_kind_decides_between_channels_and_components():
    episodes = [{"observations": np.ones((2, 40, 40)), "actions": np.ones((2, 4, 4))}]
    fields = {"observations": tfh5rl.Field(kind="continuous")}, {"actions": tfh5rl.Field(kind="image")}
    data = tfh5rl.from_episodes(episodes, spec=tfh5rl.EnvSpec(*fields))
    assert {key: summary.mean.shape for key, summary in tfh5rl.stats(data).items()} == {"observations": (40, 40)}
    assert tfh5rl.stats(data, "actions")["actions"].mean.shape == ()


def test_to_dict_returns_copies(data):
    stats = tfh5rl.stats(data, exclude={"observations": [2]})
    plain = stats.to_dict()["observations"]
    plain["exclude"].append(0)
    plain["mean"][0] = 99
    assert [part[0] for part in stats.scales()["observations"]] == [2.5, np.std([0, 2, 4, 4])]


def test_numeric_text_is_loaded_as_a_number(data):
    plain = tfh5rl.stats(data).to_dict()
    plain["rewards"]["mean"] = "0.02"
    assert tfh5rl.Stats.from_dict(plain)["rewards"].mean == 0.02
