import csv
import functools

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from PIL import Image

import tfh5rl
from tests.recording.envs import AUTORESET_MODES, CounterEnv, RandomEnv, make_counter_envs
from tfh5rl import RolloutCallback
from tfh5rl.evaluation.actions import convert_to_action, shape_chunk

METRIC_NAMES = ["rollout/length", "rollout/return", "rollout/success"]


def make_constant_model(outputs, shape=(3,)):
    """Return a model that predicts `outputs` for any observation of `shape`."""
    values = np.asarray(outputs, np.float32)
    layers = [keras.layers.Dense(values.size, kernel_initializer="zeros"), keras.layers.Reshape(values.shape)]
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), *layers])
    layers[0].bias.assign(values.ravel())
    return model


def fit_dummy_model(*callbacks, epochs=1):
    """Train a model that is not the policy, and return its history."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=epochs, callbacks=list(callbacks), verbose=0).history


def run_callback(model, env, path=None, epochs=1, **options):
    """Run a `RolloutCallback` without training, and return the logs of the last epoch."""
    callback, logs = RolloutCallback(env, path, **options), {}
    callback.set_model(model)
    callback.on_train_begin()
    for epoch in range(epochs):
        callback.on_epoch_end(epoch, logs)
    return logs


class ScheduledPolicy(keras.callbacks.Callback):
    """A policy whose action depends on the epoch."""

    def __init__(self, *actions):
        super().__init__()
        self.actions, self.epoch = actions, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def __call__(self, observation):
        return self.actions[self.epoch]


@pytest.mark.parametrize("index", [0, 9])
def test_keras_callbacks_see_metrics_at_any_list_index(tmp_path, index):
    policy, monitor_options = ScheduledPolicy(1, 2, 0, 0, 0, 0), {"monitor": "rollout/return", "mode": "max"}
    callbacks = [
        policy,
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board", write_graph=False),
        keras.callbacks.EarlyStopping(patience=2, **monitor_options),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_best_only=True, **monitor_options),
    ]
    env = CounterEnv(infos=lambda t: {"is_success": t == 3})
    callbacks.insert(index, RolloutCallback(env, tmp_path / "rollouts", policy, episodes=2))
    history = fit_dummy_model(*callbacks, epochs=6)
    expected = dict(zip(METRIC_NAMES, [[2.5] * 4, [2.5, 5, 0, 0], [0.5] * 4], strict=True))
    assert {name: history[name] for name in METRIC_NAMES} == expected
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert {name: [float(row[name]) for row in rows] for name in METRIC_NAMES} == expected
    records = tf.data.TFRecordDataset([str(path) for path in tmp_path.glob("board/train/events*")])
    values = [value for record in records for value in tf.compat.v1.Event.FromString(record.numpy()).summary.value]
    assert {n: [tf.make_ndarray(v.tensor) for v in values if v.tag == f"epoch_{n}"] for n in METRIC_NAMES} == expected
    assert sorted(path.name for path in tmp_path.glob("*.keras")) == ["1.keras", "2.keras"]
    attrs = [episode.attrs for episode in tfh5rl.open(tmp_path / "rollouts")]
    assert attrs == [{"epoch": epoch, "seed": seed} for epoch in range(4) for seed in range(2)]


def test_evaluates_current_model_with_fixed_seeds(tmp_path):
    env = gymnasium.make("CartPole-v1")
    data = tfh5rl.from_episodes([{"observations": np.zeros((9, 4), np.float32), "actions": np.ones(8, int)}])
    dataset = tfh5rl.for_fit(
        tfh5rl.windows(data, 1, offsets={"observations": 0, "actions": 0}), "observations", "actions"
    )
    model = make_constant_model([1.2, 0], (4,))
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rollouts = RolloutCallback(env, tmp_path, episodes=1, seed=7)
    history = model.fit(dataset, epochs=2, shuffle=False, callbacks=[rollouts], verbose=0).history
    before, after = tfh5rl.open(tmp_path)
    assert (set(before["actions"]), set(after["actions"])) == ({0}, {1})
    assert before["observations"][0].tolist() == after["observations"][0].tolist() == env.reset(seed=7)[0].tolist()
    assert history["rollout/return"] == [len(before), len(after)]
    assert "rollout/success" not in history


def test_evaluates_first_and_every_nth_epoch(tmp_path):
    policy = ScheduledPolicy(1, 0, 2, 0, 1, 0)
    history = fit_dummy_model(policy, RolloutCallback(CounterEnv(), tmp_path, policy, episodes=1, every=3), epochs=6)
    assert [episode.attrs["epoch"] for episode in tfh5rl.open(tmp_path)] == [0, 2, 5]
    assert history["rollout/return"] == [2, 2, 4, 4, 4, 0]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_vector_env_matches_single_env(tmp_path, mode):
    options = {"infos": lambda t: {"success": t == 4} if t else {}}
    logs = run_callback(make_constant_model([0, 0, 1]), make_counter_envs(3, mode, **options), tmp_path, episodes=5)
    assert logs == run_callback(make_constant_model([0, 0, 1]), CounterEnv(**options), episodes=5)
    assert [logs[name] for name in METRIC_NAMES] == [4, 8, 0.6]
    for seed, episode in enumerate(tfh5rl.open(tmp_path)):
        assert (episode.attrs["seed"], episode.terminated) == (seed, True)
        assert episode["observations"].tolist() == [[seed, 0, t] for t in range(seed + 3)]
    assert seed == 4


def test_inference_is_traced_once_and_batched_over_envs():
    class Model(keras.Model):
        def call(self, observations, training=None):
            calls.append((tuple(observations.shape), training, tf.executing_eagerly()))
            return observations

    calls, model = [], Model()
    model(np.zeros((1, 3)))
    calls.clear()
    run_callback(model, make_counter_envs(4), epochs=3)
    assert calls == [((4, 3), False, False)]


@pytest.mark.parametrize(("env_count", "max_steps"), [(None, None), (None, 7), (2, 7)])
def test_endless_episode_is_truncated(tmp_path, env_count, max_steps):
    env, action = (make_counter_envs(env_count, length=-1), [1] * env_count) if env_count else (CounterEnv(-1), 1)
    logs = run_callback(None, env, tmp_path, policy=lambda _: action, episodes=env_count or 1, max_steps=max_steps)
    data = tfh5rl.open(tmp_path)
    assert (set(data.lengths), data.terminated.any()) == ({max_steps or 10_000}, False)
    assert logs["rollout/length"] == (max_steps or 10_000)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_exception_preserves_finished_episodes(tmp_path, error):
    def policy(observation):
        if epoch_tracker.epoch == 1 and observation.tolist() == [1, 0, 2]:
            raise error
        return 0

    epoch_tracker = ScheduledPolicy()
    with pytest.raises(error):
        fit_dummy_model(epoch_tracker, RolloutCallback(CounterEnv(), tmp_path, policy, episodes=2), epochs=3)
    data = tfh5rl.open(tmp_path)
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3, 2, 2], [True, True, True, False])


def test_records_into_replay_buffer():
    with tfh5rl.ReplayBuffer(None, 100) as buffer:
        run_callback(make_constant_model([0, 1, 0]), make_counter_envs(2), buffer, epochs=2, episodes=2)
        assert buffer[:]["actions"].tolist() == [1] * 10


@pytest.mark.parametrize("env_count", [None, 2])
def test_preprocess_and_history_match_transitions(tmp_path, env_count):
    def policy(observation):
        observations.append(observation[0] if env_count else observation)
        return [0] * env_count if env_count else 0

    observations, env = [], make_counter_envs(env_count, length=4) if env_count else CounterEnv(4)
    normalize = tfh5rl.EnvSpec.from_env(env).normalize
    for preprocess in (lambda values: normalize({"observations": values})["observations"], normalize):
        run_callback(None, env, tmp_path, epochs=2, policy=policy, episodes=1, preprocess=preprocess, history=3)
        (batch,) = tfh5rl.numpy.transitions(tfh5rl.open(tmp_path)[-2:], history=3, shuffle=False)
        np.testing.assert_array_equal(observations[-8:], normalize(batch)["observations"], strict=True)


@pytest.mark.parametrize("env_count", [None, 2])
def test_inputs_and_outputs_are_matched_by_name(tmp_path, env_count):
    def make_env():
        unit = spaces.Box(0, 1, (2,), np.float64)
        return RandomEnv(spaces.Dict(z=unit, a=unit, unused=unit), spaces.Dict(left=unit, right=unit))

    inputs = {name: keras.Input((1, 2), name=name) for name in ("observations.z", "obs.a")}
    model = keras.Model(inputs, {"actions.right": inputs["obs.a"] * 1, "actions.left": inputs["observations.z"] * 1})
    run_callback(model, SyncVectorEnv([make_env] * env_count) if env_count else make_env(), tmp_path, episodes=2)
    for episode in tfh5rl.open(tmp_path):
        np.testing.assert_allclose(episode["actions/left"], episode["observations/z"][:-1], 1e-6)
        np.testing.assert_allclose(episode["actions/right"], episode["observations/a"][:-1], 1e-6)


def test_tuples_are_matched_by_position(tmp_path):
    space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1, (2,))])
    inputs = [keras.Input((), dtype="int32"), keras.Input((2,))]
    run_callback(keras.Model(inputs, [tensor * 1 for tensor in inputs]), RandomEnv(space, space), tmp_path, episodes=1)
    (episode,) = tfh5rl.open(tmp_path)
    for part in "01":
        np.testing.assert_array_equal(episode[f"actions/{part}"], episode[f"observations/{part}"][:-1], strict=True)


def test_statistics_match_keys_by_name_or_raise():
    def compute_stats(name):
        fields = {name: tfh5rl.Field(source="observations/pos")}
        episode = {"observations": {"pos": np.array([[0.0], [4]])}, "actions": np.zeros(1)}
        return tfh5rl.stats(tfh5rl.from_episodes([episode], tfh5rl.EnvSpec(fields, "actions")))

    env, observations = RandomEnv(spaces.Dict(pos=spaces.Box(3, 3, (1,), np.int32)), spaces.Discrete(2)), []
    normalize = functools.partial(compute_stats("obs/pos").normalize, method="range")
    run_callback(
        None, env, policy=lambda observation: observations.append(observation["pos"].item()) or 0, preprocess=normalize
    )
    assert set(observations) == {0.5}
    with pytest.raises(ValueError, match=r"scales for 'obs/angle'.*named 'observations/pos'"):
        run_callback(None, env, policy=lambda _: 0, preprocess=compute_stats("obs/angle").normalize)


def test_postprocess_transforms_model_output(tmp_path):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=1)
    for postprocess in (None, lambda action: action + 1, tfh5rl.EnvSpec.from_env(env).denormalize):
        run_callback(None, env, tmp_path, policy=make_constant_model([0.25]), episodes=1, postprocess=postprocess)
    assert [episode["actions"].item() for episode in tfh5rl.open(tmp_path)] == [0.25, 1.25, 0.5]


@pytest.mark.parametrize(
    ("space", "output", "action"),
    [
        (spaces.Discrete(3, start=5), [0.0, 0, 1], 7),
        (spaces.Discrete(3), [[0.0, 1, 0], [9, 0, 0]], 1),
        (spaces.Discrete(3), [2], 2),
        (spaces.Box(-1, 1, (2,)), [0.5, 7], [0.5, 1]),
        (spaces.Box(-1, 1, (2,)), [[0.5, 0], [1, 1]], [0.5, 0]),
        (spaces.Box(0, 9, (1,), np.int32), [2.7], [3]),
        (spaces.MultiDiscrete([2, 3]), [1.0, 0, 0, 0, 1], [0, 2]),
        (spaces.MultiDiscrete([2, 2]), [[0.0, 1], [1, 0]], [1, 0]),
        (spaces.MultiBinary(2), [True, False], [1, 0]),
    ],
)
def test_convert_to_actions_for_each_space(space, output, action):
    field = tfh5rl.EnvSpec.from_env(RandomEnv(space, space))["actions"]
    actual = convert_to_action(shape_chunk("actions", np.array([output]), field)[:, 0], field, clip=True)
    np.testing.assert_array_equal(actual, space.dtype.type([action]), strict=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_constant_model([0, 0, 1], (5,)), r"shape \(5,\), but 'observations' has \(3,\)"),
        (lambda: make_constant_model([0, 0, 1], (4, 3)), "history="),
        (
            lambda: make_constant_model([0, 1]),
            r"shape \(2,\) for 'actions', which needs scores of a shape in \[\(3,\)\]",
        ),
        (
            lambda: keras.Model(x := {n: keras.Input((3,), name=n) for n in "ab"}, x["a"] + x["b"]),
            "takes the input 'a'",
        ),
    ],
)
def test_incompatible_model_raises_before_first_epoch(make, message):
    fail_on_epoch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: pytest.fail("An epoch has begun."))
    with pytest.raises(ValueError, match=message):
        fit_dummy_model(fail_on_epoch, RolloutCallback(CounterEnv(), None, make()))


@pytest.mark.parametrize(("suffix", "env_count"), [("gif", None), ("gif", 2), ("webp", None), ("png", None)])
def test_video_contains_first_episode(tmp_path, suffix, env_count):
    env = (
        make_counter_envs(env_count, length=4, render_mode="rgb_array")
        if env_count
        else CounterEnv(4, render_mode="rgb_array")
    )
    run_callback(make_constant_model([1, 0, 0]), env, epochs=2, video=tmp_path / "videos" / f"{{epoch:02d}}.{suffix}")
    assert sorted(path.stem for path in tmp_path.glob("videos/*")) == ["01", "02"]
    with Image.open(tmp_path / "videos" / f"02.{suffix}") as video:
        greys = [(video.seek(frame), video.convert("L").getpixel((0, 0)))[1] for frame in range(video.n_frames)]
    np.testing.assert_allclose(greys, [0, 50, 100, 150], atol=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPole-v1"}, r"gymnasium\.make"),
        ({"path": 3}, "path must be a directory"),
        ({"policy": 3}, "policy must be callable"),
        ({"episodes": 0}, "episodes must be"),
        ({"every": 0.5}, "every must be"),
        ({"policy": abs, "postprocess": abs}, "inside your policy"),
        ({"video": "a.gif", "env": CounterEnv()}, "render_mode"),
        ({"video": "a.avi"}, "must end in"),
        ({"video": "{step}.gif"}, "only the field"),
    ],
)
def test_invalid_arguments_raise_in_constructor(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RolloutCallback(**{"env": CounterEnv(render_mode="rgb_array"), "path": None} | options)
