import itertools
import shutil
import threading

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.demos import EPISODE_COUNT, read_anchors


def read_run(data, count, **options):
    return read_anchors(itertools.islice(build_endless_windows(data, **options), count))


def build_endless_windows(data, horizon=4, **options):
    return tfh5rl.numpy.windows(data, horizon, **{"seed": 1, "repeat": True, "batch_size": 64} | options)


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"weights": np.arange(EPISODE_COUNT)}, {"worker": (1, 2)}],
    ids=lambda o: "".join(o),
)
def test_start_matches_uninterrupted_run(reopen, options):
    full_run = read_run(reopen(), 200, **options)
    for start in 0, 1, 83, 170:
        assert read_run(reopen(), 30, start=start, **options) == full_run[64 * start : 64 * (start + 30)]


def test_every_pass_begins_at_start(plain_path):
    windows = build_endless_windows(tfh5rl.open(plain_path), start=5)
    assert read_anchors([next(iter(windows))]) == read_anchors([next(iter(windows))])


def test_skipped_batches_are_not_read(reopen, read_counters):
    def count_bytes_read(start):
        data = reopen()
        read_counters()
        other_threads = set(threading.enumerate())
        read_run(data, 1, start=start)
        for thread in set(threading.enumerate()) - other_threads:  # They finish their tasks in the background.
            thread.join()
        return read_counters()["bytes"]

    assert count_bytes_read(10**9) <= 2 * count_bytes_read(0)


def test_position_resumes_on_copied_file(plain_path, tmp_path):
    tfh5rl.Position(tmp_path / "at.json", build_endless_windows(tfh5rl.open(plain_path))).save(7, loss=0.5)
    windows = build_endless_windows(tfh5rl.open(shutil.copy(plain_path, tmp_path)))
    position = tfh5rl.Position(tmp_path / "at.json", windows)
    assert (position.batch, position.notes) == (7, {"loss": 0.5})
    assert read_anchors(itertools.islice(windows, 2)) == read_run(tfh5rl.open(plain_path), 9)[7 * 64 :]


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"seed": 2}, "seed=1"),
        ({"batch_size": 8}, "batch_size=64"),
        ({"horizon": 5}, "other windows"),
        ({"keys": "actions"}, "keys="),
        ({"weights": np.arange(EPISODE_COUNT)}, "other weights"),
        ({"worker": (0, 2)}, "worker="),
    ],
)
def test_position_rejects_changed_arguments(plain_path, tmp_path, options, difference):
    data = tfh5rl.open(plain_path)
    tfh5rl.Position(tmp_path / "at.json", build_endless_windows(data)).save(7)
    with pytest.raises(tfh5rl.DataError, match=difference):
        tfh5rl.Position(tmp_path / "at.json", build_endless_windows(data, **options))


def test_position_rejects_changed_data(plain_path, tmp_path):
    tfh5rl.Position(tmp_path / "at.json", build_endless_windows(tfh5rl.open(plain_path))).save(7)
    with pytest.raises(tfh5rl.DataError, match="other episodes"):
        tfh5rl.Position(tmp_path / "at.json", build_endless_windows(tfh5rl.open(plain_path)[1:]))
    with h5py.File(shutil.copy(plain_path, tmp_path), "r+") as file:
        file["data/demo_50/actions"][3] = -1
    with pytest.raises(tfh5rl.DataError, match="other values"):
        tfh5rl.Position(tmp_path / "at.json", build_endless_windows(tfh5rl.open(tmp_path / plain_path.name)))


def test_position_checks_budget_only_when_sharded(plain_path, gzip_path, tmp_path):
    for path in plain_path, gzip_path:
        tfh5rl.Position(tmp_path / path.stem, build_endless_windows(tfh5rl.open(path, memory="1.5MB"))).save(7)
    assert tfh5rl.Position(tmp_path / plain_path.stem, build_endless_windows(tfh5rl.open(plain_path))).batch == 7
    with pytest.raises(tfh5rl.DataError, match="memory=1500000"):
        tfh5rl.Position(tmp_path / gzip_path.stem, build_endless_windows(tfh5rl.open(gzip_path)))


@pytest.mark.parametrize("text", ["", "[]", '{"format": "tfh5rl position 1", "batch": -1, "notes": {}, "run": {}}'])
def test_corrupt_position_raises_and_is_not_modified(plain_path, tmp_path, text):
    (tmp_path / "at.json").write_text(text)
    with pytest.raises(tfh5rl.DataError, match="not a position"):
        tfh5rl.Position(tmp_path / "at.json", build_endless_windows(tfh5rl.open(plain_path)))
    assert (tmp_path / "at.json").read_text() == text


def test_position_requires_repeat_and_seed(plain_path, tmp_path):
    with pytest.raises(ValueError, match="repeat=True and a seed"):
        tfh5rl.Position(tmp_path / "at.json", build_endless_windows(tfh5rl.open(plain_path), seed=None))
