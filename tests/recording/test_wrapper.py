import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

import tfh5rl
from tests.factories import assert_batches_equal, run_python
from tests.recording.envs import AUTORESET_MODES, CounterEnv, RandomEnv, make_counter_envs
from tfh5rl import DataError, RecordEpisodes, ReplayBuffer
from tfh5rl.utils.names import flatten_tree

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar box": spaces.Box(-1, 1, ()),
    "image": spaces.Box(0, 255, (6, 5, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([3, 4]),
    "multi-binary": spaces.MultiBinary(4),
    "text": spaces.Text(9),
    "tuple": spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]),
    "dict": spaces.Dict(z=spaces.Box(0, 1, (2,)), a=spaces.Dict(b=spaces.Tuple([spaces.Discrete(3), spaces.Text(4)]))),
}


def get_varying_info(t):
    return [{}, {"x": 1}, {"x": 0, "episode": {"r": 3.5}, "phase": "late", "pos": np.ones(2)}, {}][t]


def read_columns(episode):
    stored = {key: episode[key] for key in episode if not key.startswith("origin/")}
    return stored | {"terminated": np.array(episode.terminated)}


def sort_episodes(data):
    return sorted(map(read_columns, data), key=lambda episode: episode["observations"][0].tolist())


def run_vector_env(env, mode, steps):
    """Step and close `env`. Actions derive from the step index, so they do not depend on the autoreset `mode`."""
    observations, _ = env.reset(seed=0)
    for _ in range(steps):
        observations, _, terminated, truncated, _ = env.step(observations[:, 2].astype(int) % 3)
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            observations, _ = env.reset(options={"reset_mask": terminated | truncated})
    env.close()


def test_cartpole_recording_matches_unwrapped_env(tmp_path):
    env, expected_episodes = RecordEpisodes(gymnasium.make("CartPole-v1", max_episode_steps=15), tmp_path), []
    reference_env, rng = gymnasium.make("CartPole-v1", max_episode_steps=15), np.random.default_rng(0)
    for seed in range(8):
        observations, actions, flags = [reference_env.reset(seed=seed)[0]], [], [False]
        np.testing.assert_equal(env.reset(seed=seed), (observations[0], {}))
        while not any(flags):
            actions.append(rng.integers(2))
            observation, _, *flags, _ = result = reference_env.step(actions[-1])
            np.testing.assert_equal(env.step(actions[-1]), result)
            observations.append(observation)
        expected_episodes.append({"observations": observations, "actions": actions, "terminated": flags[0]})
        assert len(tfh5rl.open(tmp_path)) == seed + 1
    env.close()
    data = tfh5rl.open(tmp_path)
    for seed, (episode, expected) in enumerate(zip(data, expected_episodes, strict=True)):
        expected = {key: np.array(rows) for key, rows in expected.items()} | {"rewards": np.ones(len(episode))}
        assert_batches_equal(read_columns(episode), expected)
        assert episode.attrs == {"seed": seed}
    assert 0 < data.terminated.sum() < 8
    assert data.attrs == {"env_id": "CartPole-v1"}
    np.testing.assert_array_equal(data.spec["observations"].high, reference_env.observation_space.high)


@pytest.mark.parametrize("should_copy", [True, False])
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_vector_env_recording_matches_single_envs(tmp_path, mode, should_copy):
    make = functools.partial(CounterEnv, infos=get_varying_info)
    vector = RecordEpisodes(SyncVectorEnv([make] * 2, copy=should_copy, autoreset_mode=mode), tmp_path / "vector")
    assert isinstance(vector, VectorWrapper)
    run_vector_env(vector, mode, 12)
    env = RecordEpisodes(make(), tmp_path / "single")
    for seed, length in enumerate([2, 3]):
        for episode in range(12 // (length + (mode == AutoresetMode.NEXT_STEP))):
            env.reset(seed=None if episode else seed)
            for t in range(length):
                env.step(t)
    env.close()
    actual, expected = (sort_episodes(tfh5rl.open(tmp_path / name)) for name in ("vector", "single"))
    assert_batches_equal(tuple(actual), tuple(expected))
    assert actual[0]["observations"].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]
    assert actual[0]["present/infos/x"].tolist() == [False, True, True]
    assert actual[0]["infos/phase"].tolist() == [b"", b"", b"late"]
    assert [bool(episode["terminated"]) for episode in actual[:3]] == [True, False, True]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_buffer_has_one_lane_per_env(mode):
    with ReplayBuffer(None, 12) as buffer:
        run_vector_env(RecordEpisodes(make_counter_envs(3, mode), buffer), mode, 20)
        steps = buffer[:]
    assert steps["observations"][:, 0].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert (steps["next/observations"] - steps["observations"] == [0, 0, 1]).all()


def test_records_infos_from_dict_info_to_list(tmp_path):
    run_vector_env(
        RecordEpisodes(DictInfoToList(make_counter_envs(2, infos=get_varying_info)), tmp_path),
        AutoresetMode.NEXT_STEP,
        3,
    )
    assert [episode["infos/episode/r"].tolist() for episode in tfh5rl.open(tmp_path)] == [[0, 0, 3.5], [0, 0, 3.5, 0]]


def test_records_async_and_native_vector_envs(tmp_path):
    code = """
        import sys, gymnasium, numpy, tfh5rl
        with tfh5rl.Recorder(sys.argv[1]) as recorder:
            for mode in ("vector_entry_point", "async"):
                env = tfh5rl.RecordEpisodes(gymnasium.make_vec("CartPole-v1", 2, mode), recorder)
                env.reset(seed=0)
                print(sum(env.step(numpy.ones(2, int))[1].sum() for _ in range(50)))
                env.close()
    """
    rewards = sum(map(float, run_python(code, tmp_path).split()))
    data = tfh5rl.open(tmp_path)
    assert data.lengths.sum() == rewards
    for episode in data:
        assert (np.diff(episode["observations"][:, 1]) > 0).all()  # Pushed to the right, a cart only gains speed.
        assert episode.terminated == (abs(episode["observations"][-1, 2]) > np.radians(12))


@pytest.mark.parametrize("mode", [None, *AUTORESET_MODES])
@pytest.mark.parametrize("kind", SPACES)
def test_every_space_is_recorded_losslessly(tmp_path, kind, mode):
    sub_envs = [RandomEnv(copy.deepcopy(SPACES[kind]), SPACES[kind]) for _ in range(2 if mode else 1)]
    env = SyncVectorEnv([lambda env=env: env for env in sub_envs], autoreset_mode=mode) if mode else sub_envs[0]
    env = RecordEpisodes(env, tmp_path)
    env.reset(seed=0)
    expected_episodes = [{"observations": sub_env.observations, "actions": sub_env.actions} for sub_env in sub_envs]
    for _ in range(3):
        env.step(env.action_space.sample())
    env.close()
    for episode, roles in zip(tfh5rl.open(tmp_path), expected_episodes, strict=True):
        for role, values in roles.items():
            for key in flatten_tree(role, values[0]):
                expected = np.array([flatten_tree(role, value)[key] for value in values])
                if expected.dtype.kind == "U":
                    assert [text.decode() for text in episode[key]] == expected.tolist()
                else:
                    np.testing.assert_array_equal(episode[key], expected, strict=True)


@pytest.mark.parametrize("is_vector", [False, True])
def test_reset_and_close_store_open_episode_as_not_terminated(tmp_path, is_vector):
    env = RecordEpisodes(make_counter_envs(1, length=9) if is_vector else CounterEnv(9), tmp_path)
    for steps in (2, 0, 1):
        env.reset(seed=0)
        for _ in range(steps):
            env.step([1] if is_vector else 1)
    env.close()
    data = tfh5rl.open(tmp_path)
    assert (data.lengths.tolist(), data.terminated.any(), env.sink.closed) == ([2, 1], False, True)


@pytest.mark.parametrize("mode", [None, *AUTORESET_MODES])
def test_rejected_step_splits_episode(tmp_path, mode):
    env = RecordEpisodes(make_counter_envs(2, mode, length=4) if mode else CounterEnv(4), tmp_path)
    env.reset(seed=0)
    for action in (1, 0.5, 1, 1):
        if action == 1:
            env.step([1, 1] if mode else 1)
        else:
            with pytest.raises(DataError, match=r"cannot hold.*0\.5"):
                env.step([action, 1] if mode else action)
    env.close()
    times = [episode["observations"][:, 2].tolist() for episode in sort_episodes(tfh5rl.open(tmp_path))]
    assert times == [[0, 1], [3, 4], *([[0, 1, 2, 3, 4]] if mode else [])]


@pytest.mark.parametrize("is_vector", [False, True])
def test_action_is_recorded_before_in_place_clipping(tmp_path, is_vector):
    class ClippingEnv(CounterEnv):
        action_space = spaces.Box(-9, 9, (1,))

        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action).item())

    env = RecordEpisodes(SyncVectorEnv([ClippingEnv]) if is_vector else ClippingEnv(), tmp_path)
    env.reset(seed=0)
    env.step(np.full(env.action_space.shape, 5, np.float32))
    env.close()
    assert tfh5rl.open(tmp_path)[0]["actions"].tolist() == [[5]]


def test_caller_owned_sink_takes_spaces_and_stays_open(tmp_path):
    for run in range(2):
        with ReplayBuffer(tmp_path / "ring.hdf5", 10) as buffer:
            env = RecordEpisodes(gymnasium.make("Pendulum-v1"), buffer)
            assert buffer.spec["actions"] == tfh5rl.Field((1,), "float32", [-2], [2])
            env.reset()
            env.step(env.action_space.sample())
            env.step(np.array([0.1]))
            env.close()
            assert (len(buffer), buffer[-1]["actions"]) == (2 * run + 2, np.float32(0.1))


def test_invalid_arguments_raise_descriptive_errors(tmp_path):
    with pytest.raises(TypeError, match=r"gymnasium\.make"):
        RecordEpisodes("CartPole-v1", tmp_path)
    with pytest.raises(TypeError, match="sink must be a directory"):
        RecordEpisodes(CounterEnv(), None)
    with pytest.raises(TypeError, match="no fixed shape"):
        RecordEpisodes(RandomEnv(spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2)), tmp_path)
    run_vector_env(RecordEpisodes(make_counter_envs(1), tmp_path), AutoresetMode.NEXT_STEP, 2)
    with pytest.raises(DataError, match="spec differs"):
        RecordEpisodes(gymnasium.make("CartPole-v1"), tmp_path)


def test_interleaved_envs_keep_separate_episodes_in_one_recorder(tmp_path):
    with tfh5rl.Recorder(tmp_path) as recorder:
        envs = [RecordEpisodes(gymnasium.make("CartPole-v1"), recorder) for _ in range(2)]
        expected = [[env.reset(seed=seed)[0]] for seed, env in enumerate(envs)]
        for _ in range(3):
            for env, observations in zip(envs, expected, strict=True):
                observations.append(env.step(0)[0])
    np.testing.assert_array_equal([episode["observations"] for episode in tfh5rl.open(tmp_path)], expected)


def test_step_into_buffer_episode_of_another_env_raises():
    with ReplayBuffer(None, 100) as buffer:
        first, second = (RecordEpisodes(gymnasium.make("CartPole-v1"), buffer) for _ in range(2))
        first.reset(seed=0)
        observation, _ = second.reset(seed=1)
        with pytest.raises(DataError, match="Another env"):
            first.step(0)
        first.close()
        next_observation = second.step(0)[0]
        assert len(buffer) == 1
        np.testing.assert_array_equal(
            [buffer[0]["observations"], buffer[0]["next/observations"]], [observation, next_observation]
        )
