"""Every builder against the oracle, on every way of reading rows."""

import numpy as np
import pytest

import tfh5rl
from tests import oracle
from tests.factories import (
    assert_batches_equal,
    concatenate_batches,
    make_counter_episodes,
    make_random_episodes,
    write_d4rl,
    write_minari,
)

KEYS = ["observations/image", "observations/state", "actions", "rewards", "infos/cost", "infos/clock"]
SEEDS = range(60)


def make_random_case(seed, directory):
    """Episodes, and rollouts that hold them in some storage, under some budget, perhaps as a reordered view."""
    rng = np.random.default_rng(seed)
    kind = ["memory", "plain", "gzip", "frames", "flat", "tiles"][seed % 6]
    episodes = make_random_episodes(rng, *rng.choice([(5, 9), (30, 40)]), final=kind == "flat" or bool(rng.integers(2)))
    memory = int(rng.choice([0, 3_000, 20_000, 50_000, 1 << 30]))
    if kind == "memory":
        data = tfh5rl.from_episodes(episodes)
    elif kind == "flat":
        episodes = [episode | {"infos/clock": episode["infos/clock"][:-1]} for episode in episodes]
        data = tfh5rl.open(write_d4rl(directory / "flat.h5", episodes, compression="gzip"), memory=memory)
    else:
        options = {"gzip": {"compression": "gzip"}, "frames": {"compression": "lzf"}, "tiles": {"chunks": True}}
        data = tfh5rl.open(write_minari(directory / "groups.h5", episodes, **options.get(kind, {})), memory=memory)
    if rng.integers(2):
        indices = rng.integers(len(episodes), size=len(episodes) - 1).tolist()
        return rng, [episodes[index] for index in indices], data[indices]
    return rng, episodes, data


def sort_windows(batch):
    """One pass in an order that depends only on its contents."""
    flat = batch if isinstance(batch, dict) else batch[1] | {f"input/{key}": rows for key, rows in batch[0].items()}
    exact = [rows.reshape(len(rows), -1) for key, rows in sorted(flat.items()) if key not in ("rewards", "discount")]
    order = np.lexsort(np.concatenate(exact, axis=1, dtype=float).T)
    return {key: rows[order] for key, rows in flat.items()}


def check_builder(builder, seed, data, expected, **arguments):
    build = getattr(tfh5rl if seed % 7 == 0 else tfh5rl.numpy, builder)
    if expected is None:
        with pytest.raises(tfh5rl.DataError, match="No window fits"):
            build(data, **arguments)
        return
    in_order, shuffled = (
        concatenate_batches(build(data, batch_size=7, shuffle=shuffle, **arguments)) for shuffle in (False, True)
    )
    for actual, expected_batch in (in_order, expected), (sort_windows(shuffled), sort_windows(expected)):
        if builder == "transitions":  # Sums may round differently.
            for key in "rewards", "discount":
                np.testing.assert_allclose(actual[key], expected_batch[key], rtol=1e-6, atol=1e-7, strict=True)
                actual[key] = expected_batch[key]
        assert_batches_equal(actual, expected_batch)
    assert data._session.cache.size_bytes <= data._session.cache.budget


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_match_oracle(seed, tmp_path):
    rng, episodes, data = make_random_case(seed, tmp_path)
    choices = [0, -2, [-1, 0], [0, 1, 2], [3, -1, -1, 0], [1]]
    offsets = {key: choices[rng.integers(len(choices))] for key in KEYS if rng.random() < 0.25}
    horizon, shift, stride = int(rng.integers(1, 9)), *rng.choice([1, 1, 2, 3], 2).tolist()
    arguments = {"horizon": horizon, "keys": KEYS, "offsets": offsets, "shift": shift, "stride": stride}
    arguments["edge"] = str(rng.choice(["pad", "drop"]))
    check_builder("windows", seed, data, oracle.windows(episodes, **arguments), **arguments)


@pytest.mark.parametrize("seed", SEEDS)
def test_dynamics_match_oracle(seed, tmp_path):
    rng, episodes, data = make_random_case(seed, tmp_path)
    outputs = rng.choice(KEYS, rng.integers(1, 5), replace=False).tolist()
    arguments = {"horizon": int(rng.integers(1, 9)), "outputs": outputs, "edge": str(rng.choice(["pad", "drop"]))}
    check_builder("dynamics", seed, data, oracle.dynamics(episodes, **arguments), **arguments)


@pytest.mark.parametrize("seed", SEEDS)
def test_transitions_match_oracle(seed, tmp_path):
    rng, episodes, data = make_random_case(seed, tmp_path)
    arguments = {"keys": KEYS, "n_step": int(rng.choice([1, 3, 100])), "gamma": float(rng.choice([0, 0.5, 0.99, 1]))}
    arguments["history"] = [None, 1, 4][rng.integers(3)]
    check_builder("transitions", seed, data, oracle.transitions(episodes, **arguments), **arguments)


@pytest.mark.parametrize("seed", range(18))
def test_episodes_are_padded_to_longest_in_batch(seed, tmp_path):
    _, episodes, data = make_random_case(seed, tmp_path)
    batches = (tfh5rl if seed % 7 == 0 else tfh5rl.numpy).episodes(data, KEYS, batch_size=3, shuffle=False)
    for first, batch in zip(range(0, len(episodes), 3), batches, strict=True):
        members = episodes[first : first + 3]
        longest = max(map(oracle.count_steps, members))
        assert_batches_equal(
            concatenate_batches([batch]),
            oracle.stack_examples([oracle.make_window(member, KEYS, 0, longest) for member in members]),
        )


def test_window_counts_with_padding_and_dropping():
    data = tfh5rl.from_episodes(make_counter_episodes([1, 2, 5]))
    assert len(tfh5rl.numpy.windows(data, 3, batch_size=1)) == 8
    assert len(tfh5rl.numpy.windows(data, 3, batch_size=1, edge="drop")) == 3
    with pytest.raises(tfh5rl.DataError, match="longest episode has 5 steps"):
        tfh5rl.numpy.windows(data, 6, edge="drop")


def test_edge_drop_keeps_last_step():
    data = tfh5rl.from_episodes([{"observations": [0, 1, 2]}])
    batch = concatenate_batches(tfh5rl.numpy.windows(data, 2, edge="drop", shuffle=False))
    assert batch["observations"].tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0.0)])
def test_n_step_return_stops_at_episode_end(terminated, discount):
    first = {"observations": [0, 1, 2], "actions": [0, 0], "rewards": [1, 1], "terminated": terminated}
    data = tfh5rl.from_episodes([first, {"observations": [5, 6], "actions": [0], "rewards": [100]}])
    batch = concatenate_batches(tfh5rl.numpy.transitions(data, n_step=3, gamma=0.5, shuffle=False))
    assert (batch["rewards"][0], batch["discount"][0], batch["next/observations"][0]) == (1.5, discount, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"horizon": 0}, ValueError, "horizon must be at least 1"),
        ({"horizon": 2.5}, TypeError, "horizon must be an? (integer|whole number)"),
        ({"horizon": 10**12}, ValueError, "horizon must be at most"),
        ({"horizon": 10**6, "batch_size": 4096, "repeat": True}, tfh5rl.DataError, "limit of 4 GiB.*offsets"),
        ({"keys": ["action"]}, tfh5rl.DataError, "Did you mean 'actions'"),
        ({"keys": []}, ValueError, "No keys"),
        ({"offsets": {"actions": [0.5]}}, ValueError, "offsets"),
        ({"edge": "wrap"}, ValueError, "'pad' or 'drop'"),
        ({"shift": 0}, ValueError, "shift"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batchsize": 4}, TypeError, "Did you mean 'batch_size'"),
        ({"drop_remainder": True}, tfh5rl.DataError, "leaves no batch"),
        ({"weights": [1, 2, 3]}, ValueError, r"one per episode \(2\) or one per step \(7\)"),
        ({"weights": [1, -1]}, ValueError, r"weights\[1\]=-1"),
        ({"weights": [1, np.nan]}, ValueError, "finite"),
        ({"weights": [0, 0]}, ValueError, "all 0"),
        ({"weights": [1, 0], "horizon": 4, "edge": "drop"}, tfh5rl.DataError, "weight of 0"),
        ({"indices": [7]}, ValueError, "numbered 0 to 6"),
        ({"indices": [0], "weights": [1, 1]}, ValueError, "one or the other"),
        ({"start": 3}, ValueError, "repeat=True and a seed"),
        ({"worker": (2, 2)}, ValueError, "at most 1"),
        ({"worker": (0, 8)}, tfh5rl.DataError, "too few for 8 workers"),
    ],
)
def test_invalid_arguments_raise_at_build_time(arguments, error, message):
    with pytest.raises(error, match=message):
        tfh5rl.numpy.windows(tfh5rl.from_episodes(make_counter_episodes([3, 4])), **{"horizon": 2} | arguments)


def test_key_named_like_flag_requires_rename():
    episodes = [{"observations": [0, 1], "done": [5, 6]}]
    with pytest.raises(tfh5rl.DataError, match=r"Field\(source='done'\)"):
        tfh5rl.numpy.windows(tfh5rl.from_episodes(episodes), 1, keys=["done"])
    spec = tfh5rl.EnvSpec("observations", extras={"stored_done": tfh5rl.Field(source="done")})
    batches = tfh5rl.numpy.windows(tfh5rl.from_episodes(episodes, spec), 1, keys="stored_done", shuffle=False)
    assert concatenate_batches(batches)["stored_done"].tolist() == [[5], [6]]
