"""Clone a CartPole controller from its recorded episodes, and watch the clone's return rise as it trains.

python examples/behaviour_cloning.py
"""

import tempfile
from pathlib import Path

import gymnasium
import keras
import numpy as np

import tfh5rl


def record_demonstrations(directory, episode_count=20):
    """Record a linear controller. Occasional random actions add examples of recovery."""
    env, rng = tfh5rl.RecordEpisodes(gymnasium.make("CartPole-v1"), directory), np.random.default_rng(0)
    for seed in range(100, 100 + episode_count):
        (observation, _), is_done = env.reset(seed=seed), False
        while not is_done:
            action = rng.integers(2) if rng.random() < 0.2 else int(observation @ [0.1, 0.5, 5, 1] > 0)
            observation, _, terminated, truncated, _ = env.step(action)
            is_done = terminated or truncated
    env.close()


def main(directory):
    record_demonstrations(directory / "demonstrations")
    data = tfh5rl.open(directory / "demonstrations")
    print(data)

    transitions = tfh5rl.transitions(data, keys=["observations", "actions"], batch_size=128, seed=0)
    dataset = tfh5rl.for_fit(transitions, x="observations", y="actions")

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential([tfh5rl.keras_inputs(dataset), *layers])
    model.compile(keras.optimizers.Adam(3e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    envs = gymnasium.make_vec("CartPole-v1", 10, "sync")
    policy = tfh5rl.Policy(model, data.spec)
    rollouts = tfh5rl.RolloutCallback(envs, directory / "rollouts", policy, episodes=10)
    history = model.fit(dataset, epochs=12, shuffle=False, callbacks=[rollouts], verbose=0).history

    print("| Epoch | Loss | Return |\n|--:|--:|--:|")
    for epoch, (loss, mean_return) in enumerate(zip(history["loss"], history["rollout/return"], strict=True), 1):
        print(f"| {epoch} | {loss:.3f} | {mean_return:.0f} |")
    print(tfh5rl.open(directory / "rollouts"))
    policy.save(directory / "policy.zip")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
