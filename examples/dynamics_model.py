"""Train a multi-step dynamics model straight from HDF5, and compare it with predicting no change.

    python examples/dynamics_model.py [PATH]

Without a path, it first records some episodes of Gymnasium's Pendulum.
"""

import argparse
import tempfile

import keras
import numpy as np

import tfh5rl

HORIZON = 8


def record_pendulum(directory, episode_count=60):
    import gymnasium

    with tfh5rl.RecordEpisodes(gymnasium.make("Pendulum-v1"), directory) as env:
        env.action_space.seed(0)
        for seed in range(episode_count):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
    return directory


def add_vector_keys(data):
    """Return a view of `data` with the keys `state` (the low-dimensional observations) and `plan` (the actions)."""
    spec = data.spec
    states = [key for key in spec.observation_names if spec[key].dtype.kind == "f" and len(spec[key].shape) < 2]
    if not states or not spec.action_names:
        raise SystemExit(f"This example needs actions and vector observations, but the data has {spec.names}.")

    def make_concatenator(keys):
        return lambda episode: np.column_stack([episode[key] for key in keys]).astype(np.float32)

    return data.assign("state", make_concatenator(states)).assign("plan", make_concatenator(spec.action_names))


def build_model(inputs, stats):
    """Build a model that predicts each step's state change from the initial state and the actions so far."""
    scale = np.maximum(stats["state"].std, 1e-3)
    state = keras.layers.Normalization(mean=stats["state"].mean, variance=scale**2)(inputs["state"])
    plan = keras.layers.Normalization(mean=stats["plan"].mean, variance=stats["plan"].std ** 2 + 1e-6)(inputs["plan"])
    initial_state = keras.layers.Dense(96, activation="tanh")(keras.layers.Dense(96, activation="swish")(state))
    hidden = keras.layers.GRU(96, return_sequences=True, unroll=True)(plan, initial_state=initial_state)
    changes = keras.layers.Dense(len(scale), kernel_initializer="zeros")(hidden) * (0.1 * scale).astype(np.float32)
    return keras.Model(inputs, inputs["state"][:, None] + keras.ops.cumsum(changes, axis=1))


def compute_errors(model, dataset):
    """Return the mean squared error over unpadded steps, of `model` and of predicting no change."""
    sums, step_count = np.zeros(2), 0
    for x, y, weights in dataset.as_numpy_iterator():
        is_valid = weights > 0
        sums += [
            ((prediction - y)[is_valid] ** 2).mean(-1).sum() for prediction in (np.array(model(x)), x["state"][:, None])
        ]
        step_count += is_valid.sum()
    return sums / step_count


def main(path, epochs):
    keras.utils.set_random_seed(0)
    data = add_vector_keys(tfh5rl.open(path))
    train, held_out = data.split(0.8, seed=0)
    print(f"{data.layout}: {len(train)} episodes to train on, and {len(held_out)} held out")

    def make_dataset(split, **options):
        windows = tfh5rl.dynamics(split, HORIZON, observations="state", actions="plan", outputs="state", **options)
        return tfh5rl.for_fit(windows, y="state")

    training, validation = (
        make_dataset(train, batch_size=64, seed=0),
        make_dataset(held_out, batch_size=1024, shuffle=False),
    )
    inputs = tfh5rl.keras_inputs(training)
    model = build_model(inputs, tfh5rl.stats(train, ["state", "plan"]))
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(training))), "mse")
    model.fit(training, validation_data=validation, epochs=epochs, shuffle=False, verbose=2)

    model_error, baseline_error = compute_errors(model, validation)
    print(f"\nMean squared error over {HORIZON} steps, on held-out episodes")
    print(f"  the model:             {model_error:.5f}\n  predicting no change:  {baseline_error:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", help="a file, a directory or a glob of rollouts")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.path or record_pendulum(temporary_directory), arguments.epochs)
