"""`save` under SIGKILL, Ctrl-C and a full file system."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import tfh5rl
from tests.export.test_saving import get_first_values, make_counter_data
from tests.factories import run_python
from tfh5rl import DataError
from tfh5rl.export import targets
from tfh5rl.hdf5.output import write_file

KILL_BEFORE_EACH_OPERATION = """
    import itertools, os, shutil, signal, sys, tfh5rl
    from tests.export.test_saving import make_counter_data, get_first_values

    template, directory = sys.argv[1:]
    target = os.path.join(directory, "out.h5")
    for operation_count in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(template, directory)
        if not (pid := os.fork()):
            counter = itertools.count()

            def kill_at_operation(event, arguments):
                if event in ("os.rename", "os.remove", "os.rmdir") and next(counter) == operation_count:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(kill_at_operation)
            tfh5rl.save(make_counter_data([2]), target, max_bytes="1MB", overwrite=True)
            os._exit(0)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(exit_code, len(get_first_values(target)))
        if exit_code != -signal.SIGKILL:
            break
"""


@pytest.mark.parametrize("max_bytes", [None, "1MB"], ids=["over a file", "over a directory"])
def test_sigkill_leaves_old_or_new_target(tmp_path, max_bytes):
    tfh5rl.save(make_counter_data([2, 2]), tmp_path / "template/out.h5", max_bytes=max_bytes)
    results = run_python(KILL_BEFORE_EACH_OPERATION, tmp_path / "template", tmp_path / "copy").splitlines()
    assert list(dict.fromkeys(results)) == [f"{-signal.SIGKILL} 2", f"{-signal.SIGKILL} 1", "0 1"]


@pytest.mark.parametrize(("code", "message"), [(errno.EINVAL, "atomically"), (errno.EACCES, "Permission denied")])
def test_directory_is_not_replaced_without_atomic_exchange(tmp_path, monkeypatch, code, message):
    def fail_exchange(first, second):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(targets, "exchange_paths", fail_exchange)
    (tmp_path / "out").mkdir()
    tfh5rl.save(make_counter_data([2, 2]), tmp_path / "out")
    with pytest.raises(DataError, match=message):
        tfh5rl.save(make_counter_data([2]), tmp_path / "out", overwrite=True)
    assert (os.listdir(tmp_path), get_first_values(tmp_path)) == (["out"], [0, 1])


@pytest.fixture
def small_file_system(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if sys.platform != "linux" or not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("A tmpfs cannot be mounted.")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_full_file_system_raises_data_error_and_leaves_no_files(small_file_system):
    script = """
        import itertools, os, sys, numpy as np, tfh5rl
        os.chdir(sys.argv[1])
        rows = np.random.default_rng(0).random((301, 8))
        formats = [*itertools.product(["tfh5rl", "minari", "d3rlpy"], [None, "gzip", "lzf"]), ("tfh5rl", "zstd")]
        for (layout, compression), free_kib in itertools.product(formats, [0, 4, 8, 12, 16, 100]):
            with open("filler", "wb") as filler:
                filler.write(bytes((256 - free_kib) << 10))
            observations = rows[: 300 + (layout != "d3rlpy")]
            episode = {"observations": observations, "actions": rows[1:], "rewards": rows[1:, 0]}
            try:
                tfh5rl.save(tfh5rl.from_episodes([episode] * 9), "parent/out", layout, compression=compression)
            except tfh5rl.DataError as error:
                print(error.file, "No space left" in error.problem, os.listdir())
    """
    assert run_python(script, small_file_system).splitlines() == ["parent/out True ['filler']"] * 60


def test_hdf5_reads_back_writes_after_file_system_is_full(small_file_system):
    expected, actual = np.arange(100_000), []

    def fill_file(file, check_error):
        file["rows"] = expected
        actual.append(file["rows"][()])

    with pytest.raises(OSError, match="No space left"):
        write_file(str(small_file_system / "a.h5"), fill_file)
    np.testing.assert_array_equal(actual[0], expected)


def test_interrupt_during_write_callback_raises_keyboard_interrupt(tmp_path):
    script = """
        import itertools, os, signal, sys, threading, tfh5rl
        from tests.export.test_saving import make_counter_data
        from tfh5rl.hdf5.output import _ErrorCapturingFile

        signal.signal(signal.SIGINT, signal.default_int_handler)
        original_write = _ErrorCapturingFile.write

        def write_with_interrupt(self, data):
            if next(counter) == write_index:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return original_write(self, data)

        _ErrorCapturingFile.write = write_with_interrupt
        for layout, write_index in itertools.product(["tfh5rl", "minari", "d3rlpy"], range(5)):
            counter = itertools.count()
            try:
                data = make_counter_data([3000] * 4, layout != "d3rlpy")
                tfh5rl.save(data, sys.argv[1] + "/out", layout, compression="gzip")
            except KeyboardInterrupt:
                print(os.listdir(sys.argv[1]))
    """
    assert run_python(script, tmp_path).splitlines() == ["[]"] * 15


def test_save_inside_h5py_callback_does_not_deadlock(tmp_path):
    script = """
        import sys, h5py, numpy as np, tfh5rl

        def save_dataset(name, dataset):
            episode = {"observations": dataset[:], "actions": np.zeros(3)}
            tfh5rl.save(tfh5rl.from_episodes([episode]), f"{sys.argv[1]}/{name}.hdf5")

        with h5py.File(sys.argv[1] + "/source.h5", "w") as file:
            file["states"] = np.arange(4.0)
            file.visititems(save_dataset)
        print(tfh5rl.open(sys.argv[1] + "/states.hdf5")[0]["observations"].tolist())
    """
    assert run_python(script, tmp_path).strip() == "[0.0, 1.0, 2.0, 3.0]"
