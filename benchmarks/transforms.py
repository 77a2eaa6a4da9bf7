"""Measure the time that `transform` and `map` add to a first epoch, beside the function's own time.

python benchmarks/transforms.py
"""

import statistics
import tempfile
import time

import numpy as np

import tfh5rl

BATCH_SIZE, HORIZON = 256, 16


def square_observations(rows):
    return rows | {"observations": rows["observations"] * rows["observations"] + 1}


def time_epoch(build):
    start = time.perf_counter()
    for _ in build():
        pass
    return time.perf_counter() - start


def measure(path, episode_count, builder):
    """Return the median seconds of a plain, a transformed and a mapped epoch, and of the function on each batch."""
    rng = np.random.default_rng(0)
    episodes = [{"observations": rng.random((501, 64), "f4"), "actions": rng.random((500, 8), "f4")}] * episode_count
    tfh5rl.save(tfh5rl.from_episodes(episodes), path, overwrite=True)
    data = tfh5rl.open(path)

    def build(view):
        return builder(view, HORIZON, batch_size=BATCH_SIZE, seed=0)

    batch = next(iter(tfh5rl.numpy.windows(data, HORIZON, batch_size=BATCH_SIZE)))
    cases = [
        lambda: build(tfh5rl.open(path)),
        lambda: build(tfh5rl.open(path).transform(square_observations, "observations")),
        lambda: build(tfh5rl.open(path)).map(square_observations),
        lambda: map(square_observations, [batch] * (data.lengths.sum() // BATCH_SIZE)),
    ]
    rounds = [[time_epoch(case) for case in cases] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main():
    print("| Interface | Steps | Plain epoch, ms | `transform` adds | `map` adds | The function on each batch |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, builder in ("NumPy", tfh5rl.numpy.windows), ("tf.data", tfh5rl.windows):
        for episode_count in 40, 1000:
            with tempfile.TemporaryDirectory() as directory:
                times = measure(f"{directory}/rollouts.hdf5", episode_count, builder)
            plain, transformed, mapped, function = (1000 * seconds for seconds in times)
            added = f"{transformed - plain:.0f} | {mapped - plain:.0f}"
            print(f"| {name} | {500 * episode_count:,} | {plain:.0f} | {added} | {function:.0f} |")


if __name__ == "__main__":
    main()
