"""Windows/s from an object store that adds a delay to each request, beside h5py over fsspec.

    python benchmarks/remote.py [--delay 0.02] [--demos 200] [--seconds 5] [--clients http s3]

The file is robomimic's, with two 84x84 cameras. A server in another process on loopback answers the ranged and
conditional GETs of both fsspec's HTTP client and s3fs. Each loader runs in a new process.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path

import fsspec
import h5py
import numpy as np
from aiohttp import web

import tfh5rl

HORIZON, BATCH_SIZE = 8, 32
CAMERAS = ["obs/agentview_image", "obs/robot0_eye_in_hand_image"]
KEYS = [*CAMERAS, "obs/robot0_eef_pos", "actions", "rewards"]
CACHE_OPTIONS = {"maxblocks": 1 << 15}  # 2 GiB, like tfh5rl's default budget.
SPAWN = multiprocessing.get_context("spawn")


def write_demos(path, demo_count):
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (400, 84, 84, 3), np.uint8)
    with h5py.File(path, "w") as file:
        for index, step_count in enumerate(rng.integers(100, 201, demo_count).tolist()):
            demo = file.create_group(f"data/demo_{index}")
            demo.attrs["num_samples"] = step_count
            demo["actions"] = rng.standard_normal((step_count, 7), np.float32)
            demo["rewards"] = rng.standard_normal(step_count, np.float32)
            demo["dones"] = (np.arange(step_count) == step_count - 1).astype(np.int64)
            demo["obs/robot0_eef_pos"] = rng.standard_normal((step_count, 3), np.float32)
            for camera in CAMERAS:
                demo[camera] = frames[rng.integers(200) :][:step_count]


def serve_directory(listener, directory, delay, counters):
    async def handle_request(request):
        await asyncio.sleep(delay)
        path = directory / request.match_info["name"]
        counters[0] += 1
        if request.method == "GET" and path.exists():
            counters[1] += len(range(path.stat().st_size)[request.http_range])
        return web.FileResponse(path)

    app = web.Application()
    app.router.add_get("/bucket/{name}", handle_request)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextlib.contextmanager
def run_server(directory, delay):
    """Run the server in another process. Yield its address, and its counters of requests and bytes."""
    counters = SPAWN.Array("q", 2, lock=False)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        process = SPAWN.Process(target=serve_directory, args=(listener, directory, delay, counters))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", counters
        finally:
            process.kill()


def run_tfh5rl(url, options, memory):
    data = tfh5rl.open(url, storage_options=options, memory=memory)
    return tfh5rl.numpy.windows(data, HORIZON, KEYS, batch_size=BATCH_SIZE, seed=0, drop_remainder=True)


def run_h5py(url, options, open_options):
    """Sample windows with a typical h5py loop. The datasets stay open, so a window reads only its rows."""
    fs, path = fsspec.core.url_to_fs(url, **options)
    demos = h5py.File(fs.open(path, "rb", **open_options))["data"]
    datasets = [[demo[key] for key in KEYS] for demo in demos.values()]
    rng = np.random.default_rng(0)

    def read_window():
        demo = datasets[rng.integers(len(datasets))]
        start = rng.integers(len(demo[0]) - HORIZON + 1)
        return [dataset[start : start + HORIZON] for dataset in demo]

    return iter(lambda: [np.stack(key) for key in zip(*(read_window() for _ in range(BATCH_SIZE)), strict=True)], None)


def measure_loader(loader, url, options, setting, seconds):
    """Return the seconds to open and the windows/s after that, excluding imports and connecting.

    tfh5rl is timed over the whole first epoch, in which all rows are fetched. h5py is stopped after `seconds`.
    """
    fsspec.core.url_to_fs(url, **options)[0].info(url)
    start_time = time.perf_counter()
    batches = loader(url, options, setting)
    open_time = time.perf_counter()
    window_count = 0
    for _ in batches:
        window_count += BATCH_SIZE
        if loader is run_h5py and time.perf_counter() - open_time > seconds:
            break
    return open_time - start_time, window_count / (time.perf_counter() - open_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds added to each request")
    parser.add_argument("--demos", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each h5py run")
    parser.add_argument("--clients", nargs="+", default=["http", "s3"], choices=["http", "s3"])
    parser.add_argument("--only", default="", help="run the loaders whose names contain this text")
    arguments = parser.parse_args()
    loaders = {
        "tfh5rl, first open": (run_tfh5rl, "2GiB"),
        "tfh5rl, second open": (run_tfh5rl, "2GiB"),
        "tfh5rl, second open, `memory=256MiB`": (run_tfh5rl, "256MiB"),
        "h5py, fsspec's defaults": (run_h5py, {}),
        "h5py, 64 kB blocks": (
            run_h5py,
            {"cache_type": "blockcache", "block_size": 1 << 16, "cache_options": CACHE_OPTIONS},
        ),
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server(Path(directory), arguments.delay) as (address, counters),
    ):
        os.environ.update(XDG_CACHE_HOME=directory, AWS_EC2_METADATA_DISABLED="true")
        write_demos(Path(directory, "image.hdf5"), arguments.demos)
        s3 = {"key": "none", "secret": "none", "endpoint_url": address, "client_kwargs": {"region_name": "us-east-1"}}
        s3["config_kwargs"] = {"max_pool_connections": 64}  # As in tfh5rl, so that all share the first client.
        clients = {"http": (f"{address}/bucket/image.hdf5", {}), "s3": ("s3://bucket/image.hdf5", s3)}
        print("| Client | Loader | Open, s | Windows/s | Requests | MB fetched |\n|---|---|--:|--:|--:|--:|")
        for client in arguments.clients:
            for name in (name for name in loaders if arguments.only in name):
                loader, setting = loaders[name]
                counters[:] = 0, 0
                with concurrent.futures.ProcessPoolExecutor(1, SPAWN) as pool:
                    open_seconds, rate = pool.submit(
                        measure_loader, loader, *clients[client], setting, arguments.seconds
                    ).result()
                cells = f"{open_seconds:.2f} | {rate:,.0f} | {counters[0]:,} | {counters[1] / 1e6:,.0f}"
                print(f"| {client} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
