"""How time and memory grow with episodes, files and bytes, and how much two workers read.

    python benchmarks/scale.py [episodes] [files] [bytes] [workers] [--gigabytes 28] [--folder KEEP]

`bytes` writes `--gigabytes`, which should be more than the machine's RAM. Each result comes from a new process, with
an empty index cache for a first open. Memory and bytes read come from /proc, so this needs Linux.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import shutil
import tempfile
import time
import zlib
from pathlib import Path

import h5py
import numpy as np
from workloads import evict_page_cache

import tfh5rl

MEMORY = 256 << 20
FRAME_SHAPE, CHUNK_ROWS, DEMO_ROWS = (84, 84, 3), 10, 500


def write_episodes(path, count):
    """Write `count` episodes of 40 to 160 steps in Minari's layout."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for index in range(count):
            if index >= 100:  # Copying is ten times as fast as writing.
                h5py.h5o.copy(file.id, b"episode_%d" % (index % 100), file.id, b"episode_%d" % index)
                continue
            step_count = int(rng.integers(40, 161))
            arrays = {
                "observations": rng.standard_normal((step_count + 1, 17), np.float32),
                "actions": rng.standard_normal((step_count, 6), np.float32),
                "rewards": rng.standard_normal(step_count),
                "terminations": np.arange(step_count) == step_count - 1,
                "truncations": np.zeros(step_count, bool),
            }
            for key, rows in arrays.items():
                file.create_dataset(f"episode_{index}/{key}", data=rows, maxshape=(None, *rows.shape[1:]))


def write_files(directory, count):
    directory.mkdir()
    write_episodes(directory / "0.hdf5", 1)
    for index in range(1, count):
        shutil.copyfile(directory / "0.hdf5", directory / f"{index}.hdf5")


def write_frames(path, gigabytes):
    """Write gzipped noise in robomimic's layout. Noise is incompressible, so the file is as large as its rows."""
    chunk = zlib.compress(np.random.default_rng(0).bytes(CHUNK_ROWS * int(np.prod(FRAME_SHAPE))), 1)
    with h5py.File(path, "w") as file:
        for index in range(round(gigabytes * 1e9 / DEMO_ROWS / np.prod(FRAME_SHAPE))):
            demo = file.create_group(f"data/demo_{index}")
            demo["actions"], demo["rewards"] = np.zeros((DEMO_ROWS, 7), np.float32), np.zeros(DEMO_ROWS, np.float32)
            shape, chunks = (DEMO_ROWS, *FRAME_SHAPE), (CHUNK_ROWS, *FRAME_SHAPE)
            frames = demo.create_dataset("obs/image", shape, np.uint8, chunks=chunks, compression="gzip")
            for row in range(0, DEMO_ROWS, CHUNK_ROWS):
                frames.id.write_direct_chunk((row, 0, 0, 0), chunk)


def read_counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def time_open(path):
    start_time = time.perf_counter()
    tfh5rl.open(path)
    return time.perf_counter() - start_time


def measure_first_epoch(path, horizon, memory, worker=None):
    """Return the open and read seconds, the window count, the peak cache and process bytes, and the bytes read."""
    start_time = time.perf_counter()
    data = tfh5rl.open(path, memory=memory)
    open_time, initial_bytes = time.perf_counter(), read_counter("io", "rchar")
    window_count = cached = 0
    for batch in tfh5rl.numpy.windows(data, horizon, batch_size=256 if horizon > 2 else 32, seed=0, worker=worker):
        window_count, cached = window_count + len(batch["mask"]), max(cached, data._session.cache.size_bytes)
    seconds, read_bytes = time.perf_counter() - open_time, read_counter("io", "rchar") - initial_bytes
    return open_time - start_time, seconds, window_count, cached, read_counter("status", "VmHWM") << 10, read_bytes


def run_in_subprocess(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def ensure_written(directory, write, size):
    path = directory / f"{write.__name__.removeprefix('write_')}_{size:g}"
    if not path.exists():
        write(path, size)
    return path


def benchmark_growth(directory, write, sizes, unit, horizon, memory):
    for size in sizes:
        path = ensure_written(directory, write, size)
        if write is write_frames:
            evict_page_cache(path)
        first_open, seconds, window_count, cached, peak, _ = run_in_subprocess(
            measure_first_epoch, path, horizon, memory
        )
        second_open = run_in_subprocess(time_open, path)
        times = f"{first_open:.2f} | {second_open:.3f} | {seconds:.1f} | {window_count / seconds:,.0f}"
        print(f"| {size:,g} {unit} | {times} | {cached >> 20:,} of {memory >> 20:,} | {peak >> 20:,} |", flush=True)


def benchmark_workers(directory, gigabytes):
    path = ensure_written(directory, write_frames, gigabytes)
    print("\n| Rows | One worker reads, MB | Two workers read, MB |\n|---|--:|--:|")
    for name, memory in {"kept": 2 * path.stat().st_size, "pooled": MEMORY}.items():
        single, *pair = (
            run_in_subprocess(measure_first_epoch, path, 2, memory, worker)[-1] for worker in (None, (0, 2), (1, 2))
        )
        print(f"| {name} | {single / 1e6:,.0f} | {pair[0] / 1e6:,.0f} + {pair[1] / 1e6:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["episodes", "files", "bytes", "workers"])
    parser.add_argument("--gigabytes", type=float, default=28)
    parser.add_argument("--folder", dest="directory", type=Path, help="a directory that keeps the data between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["XDG_CACHE_HOME"] = temporary_directory
        directory, gigabytes = arguments.directory or Path(temporary_directory), arguments.gigabytes
        directory.mkdir(exist_ok=True)
        print("| Data | First open, s | Second open, s | Epoch, s | Windows/s | Rows held, MiB | Peak, MiB |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        if "episodes" in arguments.parts:
            benchmark_growth(directory, write_episodes, (10_000, 100_000), "episodes", 16, 2 << 30)
        if "files" in arguments.parts:
            benchmark_growth(directory, write_files, (1_000, 10_000), "files", 16, 2 << 30)
        if "bytes" in arguments.parts:
            benchmark_growth(directory, write_frames, (gigabytes / 10, gigabytes), "GB", 2, MEMORY)
        if "workers" in arguments.parts:
            benchmark_workers(directory, 1)


if __name__ == "__main__":
    main()
