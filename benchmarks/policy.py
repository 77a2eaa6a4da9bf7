"""Measure the CPU time of a step of `Policy` on vectors, beside the bare compiled model.

python benchmarks/policy.py
"""

import functools
import statistics
import time
import timeit

import keras
import numpy as np
import tensorflow as tf

import tfh5rl


def main():
    rows = np.random.default_rng(0).normal(size=(100, 14)).astype(np.float32)
    data = tfh5rl.from_episodes([{"observations": rows, "actions": rows[1:]}])
    layers = [keras.layers.Flatten(), keras.layers.Dense(256, "relu"), keras.layers.Dense(16 * 14)]
    model = keras.Sequential([keras.Input((2, 14)), *layers, keras.layers.Reshape((16, 14))])
    compiled = tf.function(functools.partial(model, training=False), autograph=False)
    arguments = model, data.spec, tfh5rl.stats(data), tfh5rl.RelativeActions("actions", "observations")
    calls = {
        "Compiled model": lambda: compiled(rows[None, :2]).numpy(),
        "Policy, history only": functools.partial(tfh5rl.Policy(model, history=2), rows[0]),
        "Policy, with spec, stats and relative": functools.partial(tfh5rl.Policy(*arguments, history=2), rows[0]),
        "The same, with ensemble": functools.partial(tfh5rl.Policy(*arguments, history=2, ensemble=0.01), rows[0]),
    }
    rounds = [
        [timeit.timeit(call, timer=time.process_time, number=100) * 10 for call in calls.values()] for _ in range(15)
    ]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("| Call | CPU ms a step | Added |\n|---|--:|--:|")
    for name, median in zip(calls, medians, strict=True):
        print(f"| {name} | {median:.3f} | {median - medians[0]:.3f} |")


if __name__ == "__main__":
    main()
