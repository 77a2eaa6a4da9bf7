import tracemalloc

import numpy as np
import pytest

import tfh5rl
from tests.factories import make_counter_episodes, make_random_episodes, write_flat, write_minari
from tfh5rl import DataError, Stats


def measure_observations(*episodes, **options):
    return tfh5rl.stats(tfh5rl.from_episodes([{"observations": rows} for rows in episodes], **options), "observations")


def assert_summary_matches(summary, rows, axis=0):
    rows = np.asarray(rows, float)
    expected = [np.nanmean(rows, axis), np.nanstd(rows, axis), *np.nanquantile(rows, [0, 1, 0.01, 0.99], axis)]
    actual = [summary.mean, summary.std, summary.min, summary.max, summary.q01, summary.q99]
    np.testing.assert_allclose(np.squeeze(actual), np.squeeze(expected), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("steps", [1, 2, 101, 150_000])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
def test_vector_statistics_match_numpy(steps, dtype):
    rows = (np.random.default_rng(0).standard_normal((steps, 9 if dtype == "float64" else 2)) * 20).astype(dtype)
    assert_summary_matches(measure_observations(*np.array_split(rows, min(steps, 7)))["observations"], rows)


def test_large_offset_preserves_precision():
    assert measure_observations(np.float32([10000, 10001, 10002]))["observations"].std == pytest.approx(
        0.8165, abs=1e-4
    )
    assert measure_observations(1e12 + np.arange(900_000) % 3)["observations"].std == pytest.approx(0.8165, abs=1e-4)


def test_view_statistics_include_repeats_and_final_observations():
    episodes = make_counter_episodes([3, 5, 2])
    episodes[1]["observations"][:] = 1e9
    stats = tfh5rl.stats(tfh5rl.from_episodes(episodes)[[2, 0, 2]])
    for key in "observations", "actions", "rewards":
        assert_summary_matches(stats[key], np.concatenate([episodes[index][key] for index in (2, 0, 2)]))


def test_statistics_are_independent_of_file_partitioning(tmp_path):
    episodes = make_random_episodes(np.random.default_rng(0), count=30, longest=200)
    parts = [
        write_minari(tmp_path / f"{start}.h5", episodes[start : start + 7], compression="gzip")
        for start in range(0, 30, 7)
    ]
    unsplit, split = tfh5rl.stats(tfh5rl.from_episodes(episodes)), tfh5rl.stats(tfh5rl.open(parts[::-1], memory=0))
    assert list(unsplit) == ["observations/state", "actions", "rewards"]
    for key in unsplit:
        np.testing.assert_array_equal([unsplit[key].q01, unsplit[key].q99], [split[key].q01, split[key].q99])
        np.testing.assert_allclose([unsplit[key].mean, unsplit[key].std], [split[key].mean, split[key].std], rtol=1e-12)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(("shape", "axes"), [((40, 50, 3), (0, 1, 2)), ((3, 40, 50), (0, 2, 3)), ((40, 50), (0, 1, 2))])
def test_images_are_measured_per_channel(shape, axes, dtype):
    frames = np.random.default_rng(0).normal(128, 20, (5, *shape)).astype(dtype)
    stats = measure_observations(frames[:2], frames[2:])
    assert_summary_matches(stats["observations"], frames, axes)
    np.testing.assert_allclose(stats.normalize({"observations": frames})["observations"].std(axes), 1, rtol=1e-3)


def test_nonfinite_values_are_excluded():
    rows = np.random.default_rng(0).standard_normal((500, 3))
    rows[::3, 0], rows[7, 1] = np.nan, -np.inf
    assert_summary_matches(measure_observations(rows)["observations"], np.where(np.isfinite(rows), rows, np.nan))
    assert measure_observations(rows)["observations"].count.tolist() == [333, 499, 500]
    assert measure_observations([np.nan]).normalize({"observations": [1.0]})["observations"] == 1


def test_peak_memory_is_bounded(tmp_path):
    rows, ends = np.random.default_rng(0).random((200_000, 128), np.float32), np.zeros(200_000, bool)
    path = write_flat(tmp_path / "a.h5", observations=rows, actions=ends, rewards=1.0 * ends, terminals=ends)
    data, stats = tfh5rl.open(path, memory="1MB"), tfh5rl.stats
    tracemalloc.start()
    summary = stats(data, "observations")["observations"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 + 12e6 * tfh5rl.utils.threads.count_cores()
    assert_summary_matches(type(summary)(*(part[5] for part in vars(summary).values())), rows[:, 5])


def test_sampled_quantiles_are_unbiased_for_periodic_data(monkeypatch):
    monkeypatch.setattr("tfh5rl.curation.row_statistics._MIN_TAIL_BYTES", 64_000)
    rows = np.float32(np.arange(1_000_000) % 1000)
    unsplit, split = (measure_observations(*np.split(rows, parts), memory=0)["observations"] for parts in (1, 40))
    assert (unsplit.q01, unsplit.q99) == (split.q01, split.q99) == pytest.approx((10, 989), abs=2)


@pytest.mark.parametrize("method", ["std", "range", "quantile"])
def test_denormalize_inverts_normalize_with_constant_channel(method):
    rows = np.stack([np.arange(101.0), np.full(101, 0.1)], axis=1)
    stats, batch = (
        measure_observations(rows),
        {"observations": rows, "next/observations": rows, "mask": np.ones(101, bool)},
    )
    scaled = stats.normalize(batch, method=method)
    expected_max = {"std": 50 / rows[:, 0].std(), "range": 1, "quantile": 50 / 49}[method]
    np.testing.assert_allclose(scaled["next/observations"][[0, -1]], [[-expected_max, 0], [expected_max, 0]])
    assert scaled["mask"] is batch["mask"]
    np.testing.assert_allclose(stats.denormalize((scaled, {}), method=method)[0]["observations"], rows, atol=1e-12)


def test_stats_round_trip_through_json(tmp_path):
    stats = tfh5rl.stats(tfh5rl.from_episodes(make_counter_episodes([3, 4])))
    stats.save(tmp_path / "stats.json")
    assert Stats.load(tmp_path / "stats.json") == stats
    for text in "{", "[]", '{"a": {"mean": 1}}', '{"a": 3}':
        (tmp_path / "stats.json").write_text(text)
        with pytest.raises(DataError, match=r"Stats\.save"):
            Stats.load(tmp_path / "stats.json")


def test_invalid_arguments_raise():
    data = tfh5rl.from_episodes([{"observations": [1, 2], "words": ["a", "b"]}])
    for call, error, message in [
        (lambda: tfh5rl.stats(data, "observation"), DataError, "Did you mean 'observations'"),
        (lambda: tfh5rl.stats(data, "words"), DataError, "no real numbers"),
        (lambda: tfh5rl.stats(data[:0]), DataError, "no episodes"),
        (lambda: tfh5rl.stats("data.h5"), TypeError, "tfh5rl.open"),
        (lambda: tfh5rl.stats(data)["words"], DataError, "not measured"),
        (lambda: tfh5rl.stats(data).normalize({}, method="minmax"), ValueError, "'range'"),
    ]:
        with pytest.raises(error, match=message):
            call()
