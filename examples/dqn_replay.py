"""Double DQN on CartPole, from a replay buffer on disk that is sampled while it is filled.

    python examples/dqn_replay.py [--seed 0]

It stops once the greedy policy's mean return over 20 episodes passes 195.
"""

import argparse

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import tfh5rl

ENV_COUNT, TARGET_RETURN = 4, 195
# In steps, summed over all envs.
WARM_UP_STEPS, EXPLORATION_STEPS, EVALUATION_INTERVAL, MAX_STEPS = 1_000, 8_000, 1_000, 100_000


class Agent:
    def __init__(self):
        layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(128, "relu"), keras.layers.Dense(2)]
        self.online = keras.Sequential([keras.Input((4,)), *layers])
        self.target = keras.models.clone_model(self.online)
        self.target.set_weights(self.online.get_weights())
        self.optimizer = keras.optimizers.Adam(5e-4)

    @tf.function(jit_compile=True)
    def select_actions(self, observations):
        return tf.argmax(self.online(observations), axis=1)

    @tf.function(jit_compile=True)
    def train_step(self, batch):
        next_observations = batch["next/observations"]
        next_values = tf.gather(self.target(next_observations), self.select_actions(next_observations), batch_dims=1)
        # The discount is 0 on termination, but not on truncation.
        td_targets = batch["rewards"] + batch["discount"] * next_values
        with tf.GradientTape() as tape:
            predicted = tf.gather(self.online(batch["observations"]), batch["actions"], batch_dims=1)
            loss = keras.losses.huber(td_targets, predicted)
        self.optimizer.apply(tape.gradient(loss, self.online.trainable_weights), self.online.trainable_weights)
        for target, online in zip(self.target.weights, self.online.weights, strict=True):
            target.assign(0.99 * target + 0.01 * online)


def evaluate_agent(agent, episode_count=20):
    envs = gymnasium.make_vec("CartPole-v1", episode_count)
    (observations, _), returns, is_active = (
        envs.reset(seed=1_000),
        np.zeros(episode_count),
        np.ones(episode_count, bool),
    )
    while is_active.any():
        observations, rewards, terminated, truncated, _ = envs.step(agent.select_actions(observations).numpy())
        returns += rewards * is_active
        is_active &= ~(terminated | truncated)
    return returns.mean()


def main(seed):
    keras.utils.set_random_seed(seed)
    agent, rng = Agent(), np.random.default_rng(seed)
    with tfh5rl.ReplayBuffer(None, capacity=50_000) as buffer:
        envs = tfh5rl.RecordEpisodes(gymnasium.make_vec("CartPole-v1", ENV_COUNT, "sync"), buffer)
        dataset = tfh5rl.transitions(buffer, n_step=5, gamma=0.99, batch_size=128, repeat=True, seed=seed)
        batches = iter(dataset)  # Nothing is sampled before the first `next`.
        observations, _ = envs.reset(seed=seed)
        print("| Steps | Return |\n|--:|--:|")
        for step_count in range(ENV_COUNT, MAX_STEPS + 1, ENV_COUNT):
            is_random = rng.random(ENV_COUNT) < max(0.05, 1 - step_count / EXPLORATION_STEPS)
            observations, *_ = envs.step(
                np.where(is_random, rng.integers(2, size=ENV_COUNT), agent.select_actions(observations))
            )
            if step_count > WARM_UP_STEPS:
                agent.train_step(next(batches))
            if step_count % EVALUATION_INTERVAL == 0:
                print(f"| {step_count:,} | {(mean_return := evaluate_agent(agent)):.0f} |", flush=True)
                if mean_return > TARGET_RETURN:
                    return
    raise SystemExit(f"The return did not pass {TARGET_RETURN} within {MAX_STEPS:,} steps.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
