"""Time recording beside Minari's DataCollector, and ReplayBuffer.step beside cpprb's add.

    python benchmarks/recording.py [envs] [buffers] [sampling] [growth] [--rounds 3]

It needs `pip install cpprb "minari[create,hdf5]"`. Runs are interleaved, and each result is a median. A time
includes closing, so every step has been written by its end. The peers never wait for the disk, so fsync is disabled.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import cpprb
import gymnasium
import minari
import numpy as np

import tfh5rl

FRAME_SHAPE, BATCH_SIZE = (84, 84, 3), 256


class Frames(gymnasium.Env):
    """An env with episodes of 200 precomputed frames, so that the recorder dominates the time."""

    observation_space, action_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.frames = np.random.default_rng(0).integers(256, size=(64, *FRAME_SHAPE), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.frames[0].copy(), {}

    def step(self, action):
        self.step_count += 1
        return self.frames[self.step_count % 64].copy(), 1.0, False, self.step_count == 200, {}


gymnasium.register("Frames-v0", f"{__name__}:Frames")
ENVS = {"CartPole": ("CartPole-v1", 10_000), "84x84x3 frames": ("Frames-v0", 4_000)}


def generate_steps(env, step_count):
    """Yield random steps, as (observation, action, next observation, reward, terminated, truncated)."""
    observation, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=step_count):
        next_observation, reward, terminated, truncated, _ = env.step(action)
        yield observation, action, next_observation, reward, terminated, truncated
        observation = env.reset()[0] if terminated or truncated else next_observation


def measure_median_rates(cases, rounds):
    """Return each case's median steps per second. A case maps an empty directory to a step count and a function."""
    rates = {name: [] for name in cases}
    for _ in range(rounds):
        for name, prepare in cases.items():
            with tempfile.TemporaryDirectory() as directory:
                step_count, run = prepare(directory)
                start = time.perf_counter()
                run()
                rates[name].append(step_count / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in rates.items()}


def prepare_env(wrap, env_id, step_count, directory):
    def run():
        for _ in generate_steps(env, step_count):
            pass
        env.close()

    env = wrap(gymnasium.make(env_id), directory)
    return step_count, run


def make_minari_collector(env, directory, **options):
    os.environ["MINARI_DATASETS_PATH"] = directory
    return minari.DataCollector(env, data_format="hdf5", **options)


def benchmark_envs(rounds):
    wrappers = {
        "bare": lambda env, directory: env,
        "tfh5rl": tfh5rl.RecordEpisodes,
        "default": make_minari_collector,
        "lossless": partial(make_minari_collector, jpeg_encoding=False),
    }
    print("| Steps/s | Bare env | `RecordEpisodes` | Minari | Minari, no JPEG | Ratio to the faster |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (env_id, step_count) in ENVS.items():
        rates = measure_median_rates(
            {label: partial(prepare_env, wrap, env_id, step_count) for label, wrap in wrappers.items()}, rounds
        )
        print_row(name, *rates.values(), ratio=rates["tfh5rl"] / max(rates["default"], rates["lossless"]))


def fill_tfh5rl(sink, steps):
    is_done = True
    for observation, action, next_observation, reward, terminated, truncated in steps:
        if is_done:
            sink.reset(observation)
        sink.step(action, next_observation, reward, terminated, truncated)
        is_done = terminated or truncated


def fill_cpprb(buffer, steps):
    for observation, action, next_observation, reward, terminated, truncated in steps:
        buffer.add(obs=observation, act=action, rew=reward, next_obs=next_observation, done=terminated)
        if terminated or truncated:
            buffer.on_episode_end()


def prepare_tfh5rl_buffer(steps, capacity, directory):
    buffer = tfh5rl.ReplayBuffer(Path(directory, "ring.hdf5"), capacity)
    return len(steps), lambda: (fill_tfh5rl(buffer, steps), buffer.close())


def prepare_cpprb_buffer(steps, capacity, use_next_of, directory):
    return len(steps), partial(fill_cpprb, make_cpprb_buffer(steps[0][0], capacity, use_next_of), steps)


def make_cpprb_buffer(observation, capacity, use_next_of=False):
    observation_spec = {"shape": observation.shape, "dtype": observation.dtype}
    keys = {"obs": observation_spec, "act": {"dtype": np.int64}, "rew": {}, "done": {}} | (
        {} if use_next_of else {"next_obs": observation_spec}
    )
    return cpprb.ReplayBuffer(capacity, keys, next_of="obs" if use_next_of else None)


def benchmark_buffers(rounds):
    print("| Steps/s | `ReplayBuffer.step` | cpprb `add` | cpprb `add`, `next_of` | Ratio to the faster |")
    print("|---|--:|--:|--:|--:|")
    for name, (env_id, step_count) in ENVS.items():
        steps, capacity = (
            list(generate_steps(gymnasium.make(env_id), step_count // 20)) * 200,
            5 * step_count,
        )  # Twice the capacity.
        cases = {
            "tfh5rl": partial(prepare_tfh5rl_buffer, steps, capacity),
            "cpprb": partial(prepare_cpprb_buffer, steps, capacity, False),
            "next_of": partial(prepare_cpprb_buffer, steps, capacity, True),
        }
        rates = measure_median_rates(cases, rounds)
        print_row(name, *rates.values(), ratio=rates["tfh5rl"] / max(rates["cpprb"], rates["next_of"]))


def prepare_sampling(sample, batch_count, directory):
    def run():
        for _ in range(batch_count):
            sample()

    return batch_count * BATCH_SIZE, run


def benchmark_sampling(rounds):
    print("| Transitions/s | Live `numpy.transitions` | cpprb `sample` | Ratio |\n|---|--:|--:|--:|")
    for (name, (env_id, count)), batch_count in zip(ENVS.items(), (2_000, 200), strict=True):
        steps = list(generate_steps(gymnasium.make(env_id), count // 20)) * 100
        with tfh5rl.ReplayBuffer(None, len(steps)) as buffer:
            fill_tfh5rl(buffer, steps)
            fill_cpprb(cpprb_baseline := make_cpprb_buffer(steps[0][0], len(steps)), steps)
            batches = iter(tfh5rl.numpy.transitions(buffer, batch_size=BATCH_SIZE, repeat=True))
            samplers = {"tfh5rl": batches.__next__, "cpprb": partial(cpprb_baseline.sample, BATCH_SIZE)}
            rates = measure_median_rates(
                {label: partial(prepare_sampling, sample, batch_count) for label, sample in samplers.items()}, rounds
            )
            batches.close()
        print_row(name, *rates.values(), ratio=rates["tfh5rl"] / rates["cpprb"])


def read_resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def benchmark_growth(rounds):
    def make_ring(capacity, directory):
        return tfh5rl.ReplayBuffer(Path(directory, "ring.hdf5"), capacity)

    sinks = {
        "`Recorder`, CartPole": (tfh5rl.Recorder, "CartPole-v1"),
        "`ReplayBuffer` of 1,000,000, CartPole": (partial(make_ring, 1_000_000), "CartPole-v1"),
        "`ReplayBuffer` of 20,000, frames": (partial(make_ring, 20_000), "Frames-v0"),
    }
    print("| µs a step | From step 100,000 | Up to step 1,000,000 | Memory gained in between |\n|---|--:|--:|--:|")
    for name, (make_sink, env_id) in sinks.items():
        steps = list(generate_steps(gymnasium.make_sink(env_id), 200)) * 50
        with (
            tempfile.TemporaryDirectory() as directory,
            make_sink(Path(directory, "a")) as early_sink,
            make_sink(Path(directory, "b")) as late_sink,
        ):
            for sink in [early_sink, late_sink] * 10:
                fill_tfh5rl(sink, steps)
            memory = read_resident_mib()
            for _ in range(80):
                fill_tfh5rl(late_sink, steps)
            rates = measure_median_rates(
                {"early": partial(prepare_fill, early_sink, steps), "late": partial(prepare_fill, late_sink, steps)}, 10
            )
            costs = " | ".join(f"{1e6 / rate:.1f}" for rate in rates.values())
            print(f"| {name} | {costs} | {read_resident_mib() - memory:.1f} MiB |", flush=True)


def prepare_fill(sink, steps, directory):
    return len(steps), partial(fill_tfh5rl, sink, steps)


def print_row(name, *rates, ratio):
    print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} | {ratio:.1f}x |", flush=True)


def main():
    parts = {
        "envs": benchmark_envs,
        "buffers": benchmark_buffers,
        "sampling": benchmark_sampling,
        "growth": benchmark_growth,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; the default is all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with mock.patch("os.fsync"):
        for name in arguments.parts or parts:
            parts[name](arguments.rounds)
            print()


if __name__ == "__main__":
    main()
