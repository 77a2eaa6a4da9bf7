import numpy as np
import pytest

import tfh5rl
from tests.curation.test_statistics import assert_summary_matches
from tests.factories import assert_batches_equal, concatenate_batches, make_random_episodes
from tfh5rl import DataError

STATE, IMAGE = "observations/state", "observations/image"


@pytest.fixture
def episodes():
    return make_random_episodes(np.random.default_rng(0), count=9)


@pytest.fixture
def data(episodes):
    return tfh5rl.from_episodes(episodes)


@pytest.fixture(params=["numpy", "tf"])
def builders(request):
    return tfh5rl.numpy if request.param == "numpy" else tfh5rl


def concatenate_key(episodes, key, stop=None):
    return np.concatenate([episode[key][:stop] for episode in episodes])


@pytest.mark.parametrize("options", [{}, {"repeat": True, "start": 1, "seed": 0}], ids=str)
def test_relative_chunks_are_measured_for_one_epoch_without_padding(builders, data, episodes, options):
    relative = tfh5rl.RelativeActions("actions", STATE)
    batches = builders.windows(data, 1, offsets={STATE: 0, "actions": range(4)}, batch_size=7, **options)
    stats = tfh5rl.stats(batches.map(relative))
    expected = np.concatenate(
        [e["actions"][t : t + 4] - e[STATE][t, :2] for e in episodes for t in range(len(e["actions"]))]
    )
    assert list(stats) == [STATE, "actions", "rewards"]
    assert stats["actions"].count.tolist() == [len(expected)] * 2
    assert_summary_matches(stats["actions"], expected)
    assert_summary_matches(stats[STATE], concatenate_key(episodes, STATE, -1))
    assert list(stats.scales()) == [STATE, "actions"]


def test_episode_batches_match_rows(builders, data, episodes):
    stats = tfh5rl.stats(builders.episodes(data, batch_size=4), ["observations", "rewards"])
    assert_summary_matches(stats["rewards"], concatenate_key(episodes, "rewards"))
    assert_summary_matches(stats[IMAGE], concatenate_key(episodes, IMAGE, -1), (0, 1, 2))


def test_dynamics_pools_inputs_and_outputs(builders, data):
    inputs, outputs = concatenate_batches(tfh5rl.numpy.dynamics(data, 3))
    stats = tfh5rl.stats(builders.dynamics(data, 3))
    assert_summary_matches(stats["actions"], inputs["actions"][outputs["mask"]])
    assert_summary_matches(stats[STATE], np.concatenate([inputs[STATE], outputs[STATE][outputs[f"mask/{STATE}"]]]))


def test_transition_history_excludes_padding(data, episodes):
    stats = tfh5rl.stats(tfh5rl.numpy.transitions(data, history=3))
    assert_summary_matches(stats[STATE], concatenate_key(episodes, STATE, -1))
    assert_summary_matches(stats["rewards"], concatenate_key(episodes, "rewards"))


def test_measuring_preserves_the_seeded_order(builders, data):
    measured, expected = (builders.windows(data, 2, seed=0) for _ in range(2))
    tfh5rl.stats(measured)
    assert_batches_equal(concatenate_batches(measured), concatenate_batches(expected))


def test_repeated_tf_dataset_is_measured_once(data, episodes):
    stats = tfh5rl.stats(tfh5rl.windows(data, 1, batch_size=7).repeat().prefetch(1))
    assert_summary_matches(stats["actions"], concatenate_key(episodes, "actions"))


def test_mapped_keys_use_the_window_mask(data):
    def map_batch(batch):
        return batch | {"double": 2 * batch["actions"], STATE: batch[STATE][..., :1], IMAGE: batch[IMAGE] / 255}

    batches = tfh5rl.numpy.windows(data, 3).map(map_batch)
    stats, batch = tfh5rl.stats(batches, ["double", "observations"]), concatenate_batches(batches)
    for key, axis in ("double", 0), (STATE, 0), (IMAGE, (0, 1, 2)):
        assert_summary_matches(stats[key], batch[key][batch["mask"]], axis)


def test_quantiles_are_sampled_beyond_the_budget(monkeypatch):
    monkeypatch.setattr("tfh5rl.curation.batch_statistics._MAX_SAMPLE_BYTES", 200_000)
    rows = np.linspace(0, 1000, 400_000)
    batches = tfh5rl.numpy.windows(tfh5rl.from_episodes([{"observations": rows}]), 1, batch_size=9999, shuffle=False)
    summary = tfh5rl.stats(batches)["observations"]
    assert (summary.mean, summary.std, summary.max) == pytest.approx((500, rows.std(), 1000))
    assert (summary.q01, summary.q99) == pytest.approx((10, 990), abs=3)


def test_unmeasurable_batches_raise(data):
    batches = tfh5rl.numpy.windows(data, 3, offsets={"actions": range(-1, 2)})
    for function, keys, error, message in [
        (lambda batch: batch, "action", DataError, "Did you mean 'actions'"),
        (lambda batch: {"actions": batch["actions"]}, None, DataError, "without 'mask/actions'"),
        (lambda batch: batch | {"delta": batch["actions"]}, "delta", DataError, "as 'mask/delta'"),
        (lambda batch: batch | {"actions": batch["actions"][:, :2]}, None, DataError, "does not fit"),
        (lambda batch: {"x": batch["actions"]}, None, DataError, "Pass keys="),
        (lambda batch: batch["actions"], None, TypeError, "dicts or pairs"),
    ]:
        with pytest.raises(error, match=message):
            tfh5rl.stats(batches.map(function), keys)


def test_per_episode_key_counts_once_per_step(data):
    data = data.assign("length", lambda episode: np.full(3, float(len(episode))), per="episode")
    for source in data, tfh5rl.numpy.windows(data, 3, ["length", "actions"]):
        summary = tfh5rl.stats(source, "length")["length"]
        assert_summary_matches(summary, np.repeat(data.lengths, data.lengths)[:, None] * np.ones(3))
