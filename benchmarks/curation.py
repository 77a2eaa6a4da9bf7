"""Time `stats` and `convert` beside a plain h5py and NumPy loop, and weighted sampling beside unweighted.

    python benchmarks/curation.py DATA [--jobs stats convert weights] [--workloads lowdim gzip] [--rounds 3]

DATA is the directory of the workloads; missing ones are generated. Times include opening, with no cached index.
`convert` drops every episode's first step, keeps the attributes, and ends when the uncompressed file is synced to disk.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from PIL import Image
from workloads import WORKLOADS, ensure_written, list_files

import tfh5rl


def iter_groups(path):
    """Yield a group for each episode, or the root group for flat arrays."""
    for name in list_files(path):
        with h5py.File(name) as file:
            yield from file.get("data", file).values() if "data" in file or "episode_0" in file else [file]


def read_rows(dataset):
    rows = dataset[()]
    return np.stack([Image.open(io.BytesIO(frame)) for frame in rows]) if rows.dtype.kind == "S" else rows


def list_keys(group):
    names = []
    group.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return names


def run_h5py_stats(path, vectors, images):
    """Compute the statistics with h5py and NumPy. Images use histograms, since they exceed memory as floats."""
    parts, counts = {key: [] for key in vectors}, {key: np.zeros((3, 256)) for key in images}
    for group in iter_groups(path):
        for key in vectors:
            rows = group[key][()]
            parts[key].append(rows[:-1] if key.startswith("commands/") else rows)  # RECON's last row is not a step.
        for key in images:
            counts[key] += [np.bincount(channel, minlength=256) for channel in read_rows(group[key]).reshape(-1, 3).T]
    results, levels = {}, np.arange(256)
    for key in vectors:
        rows = np.concatenate(parts[key])
        low, high = np.quantile(rows, [0.01, 0.99], axis=0)
        results[key] = rows.mean(0, float), rows.std(0, float), rows.min(0), rows.max(0), low, high
    for key in images:
        frequencies = counts[key] / counts[key].sum(1, keepdims=True)
        mean, cumulative = frequencies @ levels, frequencies.cumsum(1)
        quantiles = [(cumulative < quantile).sum(1) for quantile in (1e-12, 1 - 1e-12, 0.01, 0.99)]
        results[key] = mean, np.sqrt(frequencies @ levels**2 - mean**2), *quantiles
    return results


def run_tfh5rl_stats(path, vectors, images):
    with tfh5rl.open(path, index_cache=False) as data:
        stats = tfh5rl.stats(data, vectors + images)
    return {
        key: (summary.mean, summary.std, summary.min, summary.max, summary.q01, summary.q99)
        for key, summary in stats.items()
    }


def run_h5py_convert(path, target):
    keys = None
    with h5py.File(target, "w") as file:
        for index, group in enumerate(iter_groups(path)):
            keys, selected_rows = keys or list_keys(group), slice(1, None)
            if "timeouts" in keys:
                selected_rows = np.append(False, ~(group["terminals"][:-1] | group["timeouts"][:-1]))
            copy = file.create_group(f"episode_{index}")
            copy.attrs.update(group.attrs)
            for key in keys:
                copy[key] = read_rows(group[key])[selected_rows]
    with open(target, "rb") as written:
        os.fsync(written.fileno())


def run_tfh5rl_convert(path, target):
    with tfh5rl.open(path, index_cache=False) as data:
        tfh5rl.save(tfh5rl.clean(data, drop_first=1), target)


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def benchmark_stats(path, workload):
    images = [key for key in workload.keys if "image" in key]
    vectors = [key for key in workload.keys if key not in images and key != "collision/close"]
    baseline_seconds, expected = time_call(run_h5py_stats, path, vectors, images)
    tfh5rl_seconds, actual = time_call(run_tfh5rl_stats, path, vectors, images)
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-4, atol=1e-6, err_msg=key)
    return baseline_seconds, tfh5rl_seconds


def benchmark_convert(path, workload):
    def time_conversion(convert):
        with tempfile.TemporaryDirectory() as directory:
            return time_call(convert, path, Path(directory, "converted.hdf5"))[0]

    return time_conversion(run_h5py_convert), time_conversion(run_tfh5rl_convert)


def benchmark_weights(path, workload):
    """Return the seconds per million cached windows, without and with weights."""
    with tfh5rl.open(path) as data:
        options = {"keys": workload.keys, "batch_size": workload.batch_size, "repeat": True, "seed": 0}
        weights = tfh5rl.balance(data, data.spec.action_names[0])
        batch_count, seconds = int(data.lengths.sum()) // workload.batch_size, [[], []]
        datasets = [tfh5rl.windows(data, workload.horizon, weights=option, **options) for option in (None, weights)]
        for _ in datasets[0].take(batch_count):
            pass
        for _ in range(3):
            for times, dataset in zip(seconds, datasets, strict=True):
                batches = iter(dataset)
                next(batches)
                times.append(
                    time_call(lambda batches: sum(next(batches) is None for _ in range(batch_count)), batches)[0]
                )
                del batches
        return [statistics.median(times) * 1e6 / (batch_count * workload.batch_size) for times in seconds]


JOBS = {"stats": benchmark_stats, "convert": benchmark_convert, "weights": benchmark_weights}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="runs are interleaved, and medians are shown")
    arguments = parser.parse_args()
    print("| Job | Workload | Plain loop, or unweighted | tfh5rl, or weighted | Ratio |\n|---|---|--:|--:|--:|")
    for job in arguments.jobs:
        for name in arguments.workloads:
            workload = WORKLOADS[name]
            path = ensure_written(arguments.data / workload.file, workload.write)
            rounds = [JOBS[job](path, workload) for _ in range(arguments.rounds)]
            medians = np.median(rounds, axis=0)
            cells = (
                f"{1e6 / seconds:,.0f} windows/s" if job == "weights" else f"{seconds:.2f} s" for seconds in medians
            )
            print(f"| {job} | {name} | {' | '.join(cells)} | {medians[0] / medians[1]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
