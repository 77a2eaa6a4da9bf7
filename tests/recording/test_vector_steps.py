"""`step_batch`, and the autoresets of envs in other processes."""

import functools

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import tfh5rl
from tests.factories import assert_batches_equal
from tests.recording.envs import AUTORESET_MODES, CounterEnv, make_counter_envs
from tests.recording.test_interrupts import KINDS, create_sink
from tests.recording.test_wrapper import run_vector_env, sort_episodes
from tfh5rl import DataError, RecordEpisodes
from tfh5rl.evaluation.env_policy import EnvPolicy
from tfh5rl.evaluation.evaluator import PolicyEvaluator

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class NestedInfoEnv(CounterEnv):
    def __init__(self):
        super().__init__(infos=lambda _: {"nested": {"state": self.state}})


def create_async_env(create_env=CounterEnv, **options):
    return AsyncVectorEnv([create_env] * 2, context="fork", **options)


def generate_batches(env, mode, count):
    observations, _ = env.reset(seed=0)
    for _ in range(count):
        actions = observations[:, 2].astype(int) % 3
        returned_observations, rewards, terminated, truncated, infos = env.step(actions)
        next_observations = returned_observations.copy()
        for lane in np.flatnonzero(infos.get("_final_obs", [])):
            next_observations[lane] = infos["final_obs"][lane]
        yield observations, actions, next_observations, rewards, terminated, truncated
        observations = returned_observations
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            observations, _ = env.reset(options={"reset_mask": terminated | truncated})


@KINDS
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_step_batch_matches_wrapper(kind, mode, tmp_path):
    env = RecordEpisodes(make_counter_envs(4, mode), tmp_path / "expected")
    with create_sink(kind, tmp_path / "actual") as sink:
        for batch in generate_batches(env, mode, 30):
            sink.step_batch(*batch, skip_autoreset=mode == AutoresetMode.NEXT_STEP or None)
    env.close()
    actual, expected = (sort_episodes(tfh5rl.open(tmp_path / name)) for name in ("actual", "expected"))
    assert_batches_equal(tuple(actual), tuple(expected))
    assert actual[-2]["observations"][:, 2].tolist() == [0, 1, 2, 3, 4, 5]


def test_step_batch_supports_n_step_returns():
    with tfh5rl.ReplayBuffer(None, 1000) as buffer:
        for t in range(100):
            observations = {"x": 1000 * np.arange(4) + t}
            buffer.step_batch(observations, np.zeros(4), {"x": observations["x"] + 1}, np.ones(4), t == 99, False)
        assert (buffer.lanes, len(buffer)) == (4, 400)
        (batch,) = tfh5rl.numpy.transitions(buffer, n_step=3, batch_size=400)
    assert (batch["next/observations/x"] - batch["observations/x"] == 3).sum() == 4 * 98


def test_step_batch_rejects_ambiguous_autoreset_row_atomically():
    with tfh5rl.ReplayBuffer(None, 100) as buffer:
        buffer.step_batch([0, 10], [0, 0], [1, 11], [1, 1], [False, True], False)
        with pytest.raises(DataError, match=r"Row 1 .*skip_autoreset=True"):
            buffer.step_batch([1, 11], [0, 0], [2, 20], [1, 0], False, False)
        with pytest.raises(DataError, match="cannot hold"):
            buffer.step_batch([1, 11], [0, 0.5], [2, 20], [1, 0], False, False)
        assert len(buffer) == 2
        buffer.step_batch([1, 11], [0, 0], [2, 20], [1, 0], False, False, skip_autoreset=False)
        assert buffer[:]["next/observations"].tolist() == [1, 2, 11, 20]


@pytest.mark.parametrize("mode", AUTORESET_MODES[:2])
def test_extend_rejects_vector_steps_and_suggests_step_batch(mode):
    with tfh5rl.ReplayBuffer(None, 1000) as buffer:
        batches = list(generate_batches(make_counter_envs(4, mode, length=50), mode, 3))
        buffer.extend(*batches[0])
        buffer.extend(*batches[1])
        with pytest.raises(DataError, match="step_batch"):
            buffer.extend(*batches[2])
        assert len(buffer) == 8


@pytest.mark.parametrize("state_count", [1, 2, 9])
def test_extend_accepts_shuffled_transitions_of_few_states(state_count):
    rng = np.random.default_rng(0)
    with tfh5rl.ReplayBuffer(None, 10_000) as buffer:
        for observations, next_observations in rng.integers(state_count, size=(500, 2, 2)):
            buffer.extend(observations, [0, 0], next_observations, [0, 0], False, False)
        assert len(buffer) == 1000


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_async_env_that_reuses_arrays_matches_sync_env(tmp_path, mode, shared_memory):
    env = create_async_env(NestedInfoEnv, autoreset_mode=mode, shared_memory=shared_memory)
    run_vector_env(RecordEpisodes(env, tmp_path / "async"), mode, 12)
    run_vector_env(RecordEpisodes(SyncVectorEnv([NestedInfoEnv] * 2, autoreset_mode=mode), tmp_path / "sync"), mode, 12)
    actual, expected = (sort_episodes(tfh5rl.open(tmp_path / name)) for name in ("async", "sync"))
    assert_batches_equal(tuple(actual), tuple(expected))
    assert actual[0]["observations"].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]
    assert actual[0]["infos/nested/state"].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]


@pytest.mark.parametrize("options", [None, {"reset_mask": np.array([True, True])}])
def test_pending_autoreset_is_not_recorded_as_step(tmp_path, options):
    async_env = create_async_env(shared_memory=False)
    async_env.reset(seed=0)
    async_env.step([1, 1])
    assert async_env.step([1, 1])[2].tolist() == [True, False]
    env = RecordEpisodes(async_env, tmp_path)
    env.reset(seed=5, options=options and dict(options))
    rewards = sum(env.step([1, 1])[1] for _ in range(3))
    env.close()
    episodes = sort_episodes(tfh5rl.open(tmp_path))
    assert [episode["observations"][:, 2].tolist() for episode in episodes] == [[0, 1, 2], [0, 1, 2, 3]]
    assert [episode["rewards"].sum() for episode in episodes] == rewards.tolist() == [2, 3]


def test_evaluator_seeds_every_episode_of_async_env(tmp_path):
    env = create_async_env(functools.partial(CounterEnv, 2), shared_memory=False)
    with tfh5rl.Recorder(tmp_path) as recorder:
        policy = EnvPolicy(lambda _: [1, 1], env, None, None)
        metrics = PolicyEvaluator(env, 6, 0, None, lambda *_: {}).run_episodes(policy, recorder, {})
    env.close()
    assert [(episode.total_reward, episode.length) for episode in metrics] == [(2, 2)] * 6
    assert [episode["observations"][0].tolist() for episode in tfh5rl.open(tmp_path)] == [[i, 0, 0] for i in range(6)]
