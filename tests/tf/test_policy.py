import json
import runpy
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import tfh5rl
from tests.factories import run_python
from tests.recording.envs import CounterEnv, RandomEnv, make_counter_envs
from tests.tf.test_rollout_callback import make_constant_model, run_callback
from tfh5rl import DataError, EnvSpec, Field, Policy

TASKS = ["lift", "öffnen"]


def make_robot_episode(seed):
    rng = np.random.default_rng(seed)
    observations = {"camera": rng.integers(0, 256, (7, 16, 16, 3), np.uint8), "joints": rng.normal(size=(7, 2))}
    actions = rng.normal(size=(6, 2)).astype(np.float32)
    return {"observations": observations, "actions": actions, "task": TASKS[seed]}


@pytest.mark.parametrize("env_count", [None, 2])
def test_training_and_inference_agree(env_count):
    episodes = [make_robot_episode(seed) for seed in range(2)]
    image, state = Field((8, 8, 3), source="observations/camera"), Field(dtype="float32", source="observations/joints")
    data = tfh5rl.from_episodes(
        episodes, EnvSpec({"image": image, "qpos": state}, {"command": Field(source="actions")})
    )
    relative = tfh5rl.RelativeActions("command", "qpos", state_index=-1)
    offsets = {"image": [-1, 0], "qpos": [-1, 0]}
    keys = ["image", "qpos", "command", "task"]
    batches = tfh5rl.numpy.windows(data, 3, keys=keys, offsets=offsets, shuffle=False, batch_size=12).map(relative)
    stats = tfh5rl.stats(batches, keys=["qpos", "command"], method={"command": "range"})
    (batch,) = batches.map(stats.normalize)
    inputs = {key: keras.Input(batch[key].shape[1:], dtype=batch[key].dtype.name, name=key) for key in offsets}
    inputs["task"] = keras.Input((), dtype="string", name="task")
    model = keras.Model(inputs, keras.layers.RepeatVector(3)(inputs["qpos"][:, 0]))
    policy, lanes = Policy(model, data.spec, stats, relative, history=2, action_steps=3), np.arange(env_count or 1)

    def predict_targets(tensors):
        for key in inputs:
            np.testing.assert_array_equal(tensors[key], batch[key][6 * lanes + step], strict=True)
        predicted_steps.append(step)
        return keras.ops.convert_to_tensor(batch["command"][6 * lanes + step])

    policy._adapter._call, predicted_steps, index = predict_targets, [], slice(None) if env_count else 0
    for _ in range(2):
        policy.reset(env_count and np.ones(env_count, bool), inputs={"task": TASKS[index]})
        for step in range(6):
            observation = {
                key: np.stack([episode["observations"][key][step] for episode in episodes])[index]
                for key in ("camera", "joints")
            }
            expected = np.stack([episode["actions"][step] for episode in episodes])[index]
            np.testing.assert_allclose(policy(observation), expected, atol=1e-5)
    assert predicted_steps == [0, 3, 0, 3]


def make_ramp_model():
    """Return a model whose chunk is the observation plus 0, 100 and 200."""
    inputs = keras.Input((1,))
    return keras.Model(inputs, keras.layers.RepeatVector(3)(inputs) + np.float32([[0], [100], [200]]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"action_steps": 2}, [[0, 0], [100, 1], [2, 101], [102, 3]]),
        ({"ensemble": np.log(2)}, [[0, 0], [201 / 3, 1], [1004 / 7, 204 / 3], [1011 / 7, 1011 / 7]]),
    ],
)
def test_each_env_has_its_own_chunks(options, expected):
    policy, actions = Policy(make_ramp_model(), **options), []
    for step in range(4):
        policy.reset([step == 0, step <= 1])
        actions.append(policy(np.full((2, 1), step))[:, 0])
    np.testing.assert_allclose(actions, expected, 1e-5)


def test_masked_reset_replaces_history_and_inputs_of_masked_envs():
    inputs = {"observations": keras.Input((2, 1), name="observations"), "goal": keras.Input((1,), name="goal")}
    policy = Policy(keras.Model(inputs, inputs["observations"][:, 0] + inputs["goal"]), history=2)
    policy.reset([True, True], inputs={"goal": [[10], [20]]})
    policy(np.ones((2, 1)))
    policy.reset([False, True], inputs={"goal": [[30], [40]]})
    assert policy(np.full((2, 1), 2)).tolist() == [[11], [42]]


def test_invalid_arguments_raise_in_constructor():
    data = tfh5rl.from_episodes([{"observations": np.eye(3)[:, :1], "actions": np.eye(2)}])
    with pytest.raises(ValueError, match="action_steps must be at most 3, but is 4"):
        Policy(make_ramp_model(), action_steps=4)
    with pytest.raises(DataError, match="stats has the keys"):
        Policy(make_ramp_model(), EnvSpec("qpos", "command"), tfh5rl.stats(data))
    with pytest.raises(ValueError, match="has 1 components"):
        Policy(make_constant_model([0, 0]), data.spec, relative=tfh5rl.RelativeActions("actions", "observations"))


def test_saved_policy_gives_same_actions_in_new_process(tmp_path):
    data = tfh5rl.from_episodes([{"observations": np.float32([[0], [1], [5]]), "actions": np.float32([[1], [4]])}])
    relative = tfh5rl.RelativeActions("actions", "observations")
    model = keras.Sequential([keras.Input((2, 1)), keras.layers.Dense(1)])
    policy = Policy(model, data.spec, tfh5rl.stats(data), relative, history=2, action_steps=2, preprocess=dict)
    policy.save(path := tmp_path / "policy.zip")
    code = """
        import sys, tfh5rl
        policy = tfh5rl.Policy.load(sys.argv[1], preprocess=dict)
        print([policy([float(step)]).item() for step in range(4)])
        """
    assert json.loads(run_python(code, path)) == [policy([float(step)]).item() for step in range(4)]
    with pytest.raises(DataError, match="preprocess="):
        Policy.load(path)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(DataError, match="cannot be read"):
        Policy.load(path)


def test_load_rejects_lambda(tmp_path):
    Policy(keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)])).save(tmp_path / "policy.zip")
    with pytest.raises(DataError, match="Lambda"):
        Policy.load(tmp_path / "policy.zip")


def test_sequence_model_requires_action_index():
    model = make_constant_model([[0, 1, 0], [0, 0, 1]], (2, 3))
    with pytest.raises(ValueError, match="action_index=-1"):
        run_callback(model, CounterEnv(1), history=2)
    returns = [run_callback(model, CounterEnv(1), history=2, action_index=i)["rollout/return"] for i in (0, -1)]
    assert returns == [1, 2]


def test_policy_object_is_reset_before_every_episode():
    class Queue(list):
        def reset(self):
            self[:] = [0, 0, 2]

        def __call__(self, observation):
            return self.pop()

    assert run_callback(None, CounterEnv(1), policy=Queue())["rollout/return"] == 2


def test_callback_passes_inputs_and_draws_seeds(tmp_path):
    inputs = {"choice": keras.Input((), dtype="int32", name="choice")}
    options = {"inputs": lambda observation, _: {"choice": int(observation[0]) % 3}, "seed": None, "episodes": 3}
    run_callback(keras.Model(inputs, inputs["choice"] * 1), make_counter_envs(2, length=1), tmp_path, 2, **options)
    data = tfh5rl.open(tmp_path)
    assert all(episode["actions"][0] == int(episode["observations"][0, 0]) % 3 for episode in data)
    assert len({episode.attrs["seed"] for episode in data}) == 6


def test_callback_scales_and_records_under_data_names(tmp_path):
    episode = {"observations": {"qpos": np.float32([[0], [4], [2]])}, "actions": np.float32([[1], [5]])}
    spec = EnvSpec({"obs/qpos": Field(source="observations/qpos")}, {"action": Field(source="actions")})
    stats = tfh5rl.stats(tfh5rl.from_episodes([episode], spec))
    env = RandomEnv(spaces.Dict(qpos=spaces.Box(2, 2, (1,))), spaces.Box(-9, 9, (1,)))
    inputs, options = keras.Input((1,)), {"preprocess": stats.normalize, "postprocess": stats.denormalize}
    run_callback(keras.Model(inputs, inputs + 1), env, tmp_path, spec=EnvSpec("obs/qpos", "action"), **options)
    recorded = tfh5rl.open(tmp_path)[0]
    assert (recorded["action"].tolist(), recorded["obs/qpos"].tolist()) == ([[5]] * 3, [[2]] * 4)


def make_gripper_env():
    actions = spaces.Dict(arm=spaces.Box(-9, 9, (2,)), gripper=spaces.Discrete(3), wheel=spaces.Box(-9, 9, (1,)))
    return RandomEnv(spaces.Dict(joints=spaces.Box(2, 2, (3,))), actions)


@pytest.mark.parametrize("is_vector", [False, True])
def test_concatenated_action_is_split_for_dict_env(tmp_path, is_vector):
    command = Field(source=["actions/gripper", "actions/arm"])
    spec = EnvSpec("observations/joints", {"command": command, "wheel": Field(source="actions/wheel")})
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {"command": inputs * np.float32([0.4, 2, 50]), "wheel": inputs[:, :1]})
    env = SyncVectorEnv([make_gripper_env] * 2) if is_vector else make_gripper_env()
    run_callback(model, env, tmp_path, spec=spec)
    with tfh5rl.open(tmp_path, spec=spec) as data:
        assert (data[0]["command"].tolist(), data[0]["wheel"].tolist()) == ([[1, 4, 9]] * 3, [[2]] * 3)


def test_rename_maps_env_names_to_data_names():
    spec = EnvSpec({"qpos": Field(source="obs/position"), "obs/qvel": Field()}, "action")
    inputs = {name: keras.Input((1,), name=name) for name in ("qpos", "obs.qvel")}
    model, observation = keras.Model(inputs, inputs["qpos"] - inputs["obs.qvel"]), {"a": [5.0], "b": [2.0]}
    assert Policy(model, spec, rename={"a": "qpos", "b": "obs/qvel"})(observation).tolist() == [3]
    assert Policy(model, spec, rename={"b": "obs/position", "a": "obs/qvel"})(observation).tolist() == [-3]
    with pytest.raises(ValueError, match="rename has the key 'c'"):
        Policy(model, spec, rename={"c": "qpos"})(observation)


@pytest.mark.parametrize("layout", ["native", "robomimic"])
def test_rollouts_open_together_with_demonstrations(tmp_path, layout):
    (directory := tmp_path / "demonstrations").mkdir()
    rows = np.ones((3, 3), np.float32)
    if layout == "native":
        with tfh5rl.Recorder(directory, EnvSpec("obs/qpos", "actions")) as recorder:
            recorder.reset({"obs/qpos": rows[0]})
            for row in rows:
                recorder.step(row, {"obs/qpos": row}, 0.0, False, False)
    else:
        with h5py.File(directory / "a.hdf5", "w") as file:
            columns = {"obs/qpos": rows, "next_obs/qpos": rows, "actions": rows, "rewards": np.zeros(3)}
            file.create_group("data/demo_0").update(columns | {"dones": [0, 0, 1]})
    spec, inputs = tfh5rl.open(directory).spec, keras.Input((3,))
    policy = Policy(keras.Model(inputs, inputs * 2), spec, rename={"joints": spec.observation_names[0]})
    env = RandomEnv(spaces.Dict(joints=spaces.Box(2, 2, (3,))), spaces.Box(-9, 9, (3,)))
    run_callback(None, env, tmp_path / "rollouts", policy=policy, spec=spec, episodes=1)
    (batch,) = tfh5rl.numpy.transitions(tfh5rl.open([directory, tmp_path / "rollouts"]), shuffle=False, batch_size=6)
    assert batch[spec.observation_names[0]].tolist() == [[1] * 3] * 3 + [[2] * 3] * 3
    assert batch["actions"].tolist() == [[1] * 3] * 3 + [[4] * 3] * 3


def test_replay_buffer_without_spec_takes_data_names():
    buffer, env = tfh5rl.ReplayBuffer(None, 100), make_counter_envs(2, length=3)
    run_callback(make_constant_model([0, 1, 0]), env, buffer, spec=EnvSpec("obs/state", "action"), episodes=2)
    assert (list(buffer.spec.observation_names), list(buffer.spec.action_names)) == (["obs/state"], ["action"])
    assert len(buffer) == 6


def test_chunked_policy_example_trains_and_saves(tmp_path, capsys):
    pytest.importorskip("pygame")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/chunked_policy.py"))["main"](tmp_path, 2, 1, 1)
    assert "rollout/success: untrained" in capsys.readouterr().out
    assert Policy.load(tmp_path / "policy.zip").action_steps == 4
