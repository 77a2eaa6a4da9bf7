"""Train a chunked policy from images to turn a pendulum to the side that its task names. Needs pygame-ce.

python examples/chunked_policy.py
"""

import tempfile
from pathlib import Path

import gymnasium
import keras
import numpy as np
from keras import layers

import tfh5rl
from tfh5rl import augment

GOALS, CHUNK_LENGTH = {"left": np.pi / 2, "right": -np.pi / 2}, 8
IMAGE, ANGLE = "observations/pixels", "observations/state"


class ServoPendulum(gymnasium.Wrapper):
    """Pendulum in low gravity, with a position controller: the action is a target angle."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", g=1.0, max_episode_steps=50, render_mode="rgb_array"))
        self.unwrapped.screen_dim = 48
        self.observation_space = self.action_space = gymnasium.spaces.Box(-20, 20, (1,))

    def reset(self, *, seed=None, options=None):
        self.env.reset(seed=seed, options=options)
        self.task = str(self.np_random.choice(list(GOALS)))
        return np.float32(self.unwrapped.state[:1]), {"task": self.task, "is_success": False}

    def step(self, action):
        angle, velocity = self.unwrapped.state
        _, _, terminated, truncated, _ = self.env.step(8 * (action - angle) - 2 * velocity)
        alignment = np.cos(self.unwrapped.state[0] - GOALS[self.task])
        return np.float32(self.unwrapped.state[:1]), alignment, terminated, truncated, {"is_success": alignment > 0.95}


def make_env():
    return gymnasium.wrappers.AddRenderObservation(ServoPendulum(), render_only=False)


def record_demonstrations(directory, episode_count):
    """Record a controller that moves the target towards the goal, by at most 0.6 radians."""
    with make_env() as env, tfh5rl.Recorder(directory, tfh5rl.EnvSpec.from_env(env)) as recorder:
        for seed in range(100, 100 + episode_count):
            (observation, info), truncated = env.reset(seed=seed), False
            recorder.reset(observation, attrs={"task": info["task"]})
            while not truncated:
                error = (GOALS[info["task"]] - observation["state"] + np.pi) % (2 * np.pi) - np.pi
                action = observation["state"] + error.clip(-0.6, 0.6)
                observation, reward, terminated, truncated, _ = env.step(action)
                recorder.step(action, observation, reward, terminated, truncated)


def build_model(inputs):
    frames = layers.Permute((2, 3, 1, 4))(inputs["observations.pixels"])
    features = layers.Rescaling(-1 / 255, 1)(layers.Reshape((48, 48, 6))(frames))
    for filter_count in (16, 32):
        features = layers.Conv2D(filter_count, 4, 3, activation="relu")(features)
    task = layers.Embedding(len(GOALS) + 1, 128)(layers.StringLookup(vocabulary=list(GOALS))(inputs["task"]))
    features = layers.Dense(128, "relu")(layers.Flatten()(features)) * (1 + 20 * task)
    chunk = layers.Dense(CHUNK_LENGTH)(layers.Dense(128, "relu")(features))
    return keras.Model(inputs, layers.Reshape((CHUNK_LENGTH, 1))(chunk))


def main(directory, episode_count=80, epoch_count=6, rollout_count=10):
    keras.utils.set_random_seed(0)
    record_demonstrations(directory / "demonstrations", episode_count)
    data = tfh5rl.open(directory / "demonstrations")
    options = {"keys": [IMAGE, ANGLE, "actions", "task"], "offsets": {IMAGE: [-1, 0], ANGLE: 0}, "batch_size": 32}
    relative = tfh5rl.RelativeActions("actions", ANGLE)
    dataset = tfh5rl.windows(data, CHUNK_LENGTH, **options).map(relative)
    stats = tfh5rl.stats(dataset, keys="actions", method="range")
    dataset = augment.apply(dataset.map(stats.normalize), augment.random_shift(IMAGE, pad=1, seed=0))
    dataset = tfh5rl.for_fit(dataset, x=[IMAGE, "task"], y="actions")

    model = build_model(tfh5rl.keras_inputs(dataset))
    model.compile(keras.optimizers.Adam(2e-3), "mae", jit_compile=False)
    policy = tfh5rl.Policy(model, data.spec, stats, relative, history=2, action_steps=4)
    envs = gymnasium.vector.SyncVectorEnv([make_env] * rollout_count)
    rollouts = tfh5rl.RolloutCallback(envs, None, policy, rollout_count, inputs=lambda _, info: {"task": info["task"]})
    rollouts.on_train_begin()
    rollouts.on_epoch_end(0, untrained := {})
    history = model.fit(dataset, epochs=epoch_count, shuffle=False, callbacks=[rollouts], verbose=0).history
    for name in ("rollout/return", "rollout/success"):
        print(f"{name}: untrained {untrained[name]:.1f}, by epoch", *(f"{value:.1f}" for value in history[name]))
    policy.save(directory / "policy.zip")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
