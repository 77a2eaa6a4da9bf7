"""Factories of small episodes and HDF5 files, and shared assertions."""

import subprocess
import sys
import textwrap

import h5py
import numpy as np


def make_counter_episodes(lengths, final=True, terminated=False):
    """Return an episode for each of `lengths`. Observation t of episode e is 1000 e + t."""
    return [
        {
            "observations": (1000 * index + np.arange(step_count + final, dtype=np.float32))[:, None],
            "actions": 1000 * index + np.arange(step_count),
            "rewards": np.ones(step_count, np.float32),
            "terminated": terminated,
        }
        for index, step_count in enumerate(lengths)
    ]


def make_random_episodes(rng, count=6, longest=12, final=True, image=(6, 5, 3)):
    """Return `count` episodes of 1 to `longest` steps, with random values and images of shape `image`."""
    episodes = []
    for step_count in rng.integers(1, longest + 1, count).tolist():
        episodes.append(
            {
                "observations/image": rng.integers(0, 256, (step_count + final, *image), dtype=np.uint8),
                "observations/state": rng.standard_normal((step_count + final, 3)).astype(np.float32),
                "actions": rng.standard_normal((step_count, 2)),
                "rewards": rng.standard_normal(step_count).astype(np.float32),
                "infos/clock": np.arange(step_count + 1),
                "infos/cost": rng.random(step_count),
                "terminated": bool(rng.integers(2)),
            }
        )
    return episodes


def write_minari(path, episodes, file_options=None, **dataset_options):
    """Write `episodes` in the Minari layout, and return `path`."""
    with h5py.File(path, "w", **(file_options or {})) as file:
        for index, episode in enumerate(episodes):
            group, step_count = file.create_group(f"episode_{index}"), len(episode["actions"])
            group.attrs["id"] = index
            is_last = np.arange(step_count) == step_count - 1
            flags = {"terminations": is_last & episode["terminated"], "truncations": is_last > episode["terminated"]}
            for key, rows in (episode | flags).items():
                if key != "terminated":
                    group.create_dataset(key, data=rows, **dataset_options)
    return path


def write_flat(path, dataset_options=None, **arrays):
    """Write each of `arrays` as a dataset of the root group, and return `path`."""
    with h5py.File(path, "w") as file:
        for key, rows in arrays.items():
            file.create_dataset(key, data=rows, **(dataset_options or {}))
    return path


def write_d4rl(path, episodes, **dataset_options):
    """Write `episodes`, which must have final observations, in the D4RL layout, and return `path`."""
    lengths = [len(episode["actions"]) for episode in episodes]
    is_last = np.concatenate([np.arange(length)[::-1] == 0 for length in lengths])
    is_terminated = np.repeat([episode["terminated"] for episode in episodes], lengths)
    arrays = {"terminals": is_last & is_terminated, "timeouts": is_last & ~is_terminated}
    for key in episodes[0].keys() - {"terminated"}:
        arrays[key] = np.concatenate([episode[key][: len(episode["actions"])] for episode in episodes])
        if key.startswith("observations"):
            arrays[f"next_{key}"] = np.concatenate([episode[key][1:] for episode in episodes])
    return write_flat(path, dataset_options, **arrays)


def concatenate_batches(batches):
    """Concatenate NumPy or TensorFlow `batches` into one dict of arrays, or a pair of them."""
    batches = list(batches)
    if isinstance(batches[0], tuple):
        return tuple(concatenate_batches(part) for part in zip(*batches, strict=True))
    return {key: np.concatenate([np.asarray(batch[key]) for batch in batches]) for key in batches[0]}


def assert_batches_equal(actual, expected):
    """Assert that `actual` and `expected` have equal keys, shapes, dtypes and values."""
    if isinstance(expected, tuple):
        for parts in zip(actual, expected, strict=True):
            assert_batches_equal(*parts)
        return
    assert sorted(actual) == sorted(expected)
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=key, strict=True)


def run_python(code, *arguments, timeout=120):
    """Run `code` with `arguments` in a subprocess, assert that it succeeds, and return its standard output."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr
    return result.stdout
