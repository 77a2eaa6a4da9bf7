import contextlib
import json
import socket
import subprocess
import sys

import pytest

from tests.factories import make_counter_episodes, write_minari

LENGTHS = [9, 1, 1, 8, 1, 1, 2]
WINDOW_IDS = [1000 * index + step for index, length in enumerate(LENGTHS) for step in range(length)]


@pytest.fixture
def path(tmp_path):
    return write_minari(tmp_path / "a.h5", make_counter_episodes(LENGTHS))


def run_programs(*programs):
    """Run `programs` concurrently, and return the JSON report that each prints."""
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in programs:
            command = [sys.executable, "-m", "tests.tf.distributed", *map(str, arguments)]
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(programs)
        return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_mirrored_devices_read_each_window_once_and_average_unpadded_loss(path):
    (report,) = run_programs(["mirrored", path])
    assert report["losses"] == pytest.approx([1, 0.25])  # Every reward is 1, and a step halves the error.
    assert sorted(report["window_ids"]) == WINDOW_IDS


def test_two_workers_partition_windows_and_end_with_equal_weights(path):
    with (
        socket.create_server(("127.0.0.1", 0)) as first_server,
        socket.create_server(("127.0.0.1", 0)) as second_server,
    ):
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first_server, second_server)]
    first, second = run_programs(*(["worker", path, index, *addresses] for index in range(2)))
    assert first["weight"] == second["weight"] != 0
    for parts in [*zip(first["epochs"], second["epochs"], strict=True), (first["partitioned"], second["partitioned"])]:
        assert len(parts[0]) == len(parts[1]) == len(WINDOW_IDS) // 2
        assert len(set(parts[0] + parts[1]) & set(WINDOW_IDS)) == len(WINDOW_IDS) - 1
    assert sorted(first["seeded"] + second["seeded"]) == WINDOW_IDS
    assert "worker_or_a_seed" in first["unseeded"]
