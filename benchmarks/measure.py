"""Time one loader on one workload, and print the metrics as JSON. Memory comes from /proc, so this needs Linux.

python benchmarks/measure.py LOADER WORKLOAD DIRECTORY
"""

import importlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

from loaders import LOADERS
from workloads import WORKLOADS, warm_page_cache

STEADY_SECONDS = 2.5
MAX_EPOCH_SECONDS = 20  # A longer epoch is extrapolated.


def read_anonymous_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


class PeakMemoryMonitor:
    """Tracks the peak increase in this process's anonymous memory since construction."""

    def __init__(self):
        self._baseline_bytes, self.bytes = read_anonymous_bytes(), 0
        threading.Thread(target=self._poll_memory, daemon=True).start()

    def _poll_memory(self):
        while not time.sleep(0.1):
            self.bytes = max(self.bytes, read_anonymous_bytes() - self._baseline_bytes)


def measure_rate(batches, seconds=STEADY_SECONDS, max_count=None):
    """Consume `batches` for `seconds` or up to `max_count`. Return the batches per second and the batch count."""
    start_time, count = time.perf_counter(), 0
    for _ in itertools.islice(batches, max_count):
        count += 1
        if (elapsed := time.perf_counter() - start_time) > seconds:
            break
    return count / elapsed, count


def measure_loader(loader, path, workload):
    for module in loader.imports:
        importlib.import_module(module)
    warm_page_cache(path)
    peak, start_time = PeakMemoryMonitor(), time.perf_counter()
    batches = iter(loader.make_batches(path, workload))
    next(batches)
    steady_rate, count = measure_rate(batches, max_count=workload.window_count // workload.batch_size)
    remaining_count = workload.window_count // workload.batch_size - count
    if remaining_count / steady_rate > MAX_EPOCH_SECONDS:
        epoch_seconds = time.perf_counter() - start_time + remaining_count / steady_rate
    else:
        all(True for _ in itertools.islice(batches, remaining_count))
        epoch_seconds, (steady_rate, _) = time.perf_counter() - start_time, measure_rate(batches)
    return {"epoch": epoch_seconds, "rate": steady_rate * workload.batch_size, "memory": peak.bytes}


if __name__ == "__main__":
    name, workload_name, directory = sys.argv[1:]
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ["XDG_CACHE_HOME"] = tempfile.tempdir  # Start with an empty index cache.
        workload = WORKLOADS[workload_name]
        metrics = measure_loader(LOADERS[name], Path(directory, workload.file), workload)
    print(json.dumps(metrics), flush=True)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)  # A plain `from_generator` can hang an orderly exit.
