"""Fixtures of demonstration files, under budgets that select each gatherer."""

import collections

import h5py
import numpy as np
import pytest

import tfh5rl
from tfh5rl.hdf5 import arrays
from tfh5rl.io import files

EPISODE_COUNT, FRAME = 120, (16, 16, 3)
FRAME_BYTES = int(np.prod(FRAME))


def write_demos(path, **dataset_options):
    """Each frame's first two values are its episode and its step."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number, steps in enumerate(rng.integers(30, 60, EPISODE_COUNT).tolist()):
            frames = rng.integers(0, 256, (steps, *FRAME), np.uint8)
            frames[:, 0, 0, 0], frames[:, 0, 0, 1] = number, np.arange(steps)
            file[f"data/demo_{number}/actions"] = 1000 * number + np.arange(steps)
            file.create_dataset(f"data/demo_{number}/obs/image", data=frames, **dataset_options)
    return path


@pytest.fixture(scope="session")
def plain_path(tmp_path_factory):
    return write_demos(tmp_path_factory.mktemp("demos") / "plain.hdf5")


@pytest.fixture(scope="session")
def gzip_path(tmp_path_factory):
    return write_demos(tmp_path_factory.mktemp("demos") / "gzip.hdf5", compression="gzip", chunks=(10, *FRAME))


@pytest.fixture(params=["cached", "direct", "sharded"])
def reopen(request, plain_path, gzip_path):
    """A function that opens the demos again, under a budget that selects one of the gatherers."""
    path = plain_path if request.param == "direct" else gzip_path
    return lambda: tfh5rl.open(path, memory="1GiB" if request.param == "cached" else "1.5MB")


@pytest.fixture
def read_counters(monkeypatch):
    """Counts the bytes that are read as rows, and the chunks that are decoded."""
    events, read_into, decode_chunk = [], files.File.read_into, arrays.decode_chunk

    def count_read(file, offset, into):
        events.append({"bytes": len(into)})
        read_into(file, offset, into)

    def count_unfilter(*arguments):
        events.append({"chunks": 1})
        decode_chunk(*arguments)

    def collect_counts():
        total = collections.Counter()
        while events:
            total.update(events.pop())
        return total

    monkeypatch.setattr(files.File, "read_into", count_read)
    monkeypatch.setattr(arrays, "decode_chunk", count_unfilter)
    return collect_counts


def read_anchors(batches):
    """Each window's first step, as 1000 episodes + steps, after checking that its frames belong to its actions."""
    anchors = []
    for batch in batches:
        actions = np.asarray(batch["actions"])
        if "obs/image" in batch:
            labels = np.asarray(batch["obs/image"])[:, :, 0, 0].astype(int)
            np.testing.assert_array_equal(1000 * labels[..., 0] + labels[..., 1], actions)
        anchors += actions[:, 0].tolist()
    return anchors


def list_all_steps(data):
    return [1000 * number + step for number, steps in enumerate(data.lengths.tolist()) for step in range(steps)]
