import numpy as np
import pytest

import tfh5rl
from tests.trees import make_vectors, write_tree


@pytest.fixture
def flat_path(tmp_path):
    tree = {"observations": make_vectors(*range(1, 7)), "actions": np.ones(6), "fell": np.arange(6) == 3}
    return write_tree(tmp_path / "flat.h5", tree | {"terminals": np.arange(6) == 5})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [False, False, True]),
        (["--terminated-key", "fell"], [False, True, False]),
        (["--never-terminated"], [False, False, False]),
    ],
)
def test_episode_length_and_terminated_options(run_cli, flat_path, options, expected):
    run_cli("convert", flat_path, "-o", "out.h5", "--episode-length", 2, *options)
    data = tfh5rl.open("out.h5")
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 2, 2], expected)


def test_float_dtype_option(run_cli, flat_path):
    run_cli("convert", flat_path, "-o", "out.h5", "--float-dtype", "float16")
    assert tfh5rl.open("out.h5")[0]["actions"].dtype == np.float16


def test_inspect_snippet_repeats_the_options(run_cli, flat_path):
    output = run_cli("inspect", flat_path, "--terminated-key", "fell", "--episode-length", 2)
    assert "terminated='fell', episode_length=2)" in output


def test_invalid_options_are_reported(run_cli, flat_path):
    assert "'fell'" in run_cli("inspect", flat_path, "--terminated-key", "fel", status=1)
    assert "one flag" in run_cli("inspect", flat_path, "--terminated-key", "observations", status=1)
    assert "exclusive" in run_cli("inspect", flat_path, "--terminated-key", "fell", "--never-terminated", status=2)
    assert "--episode-length" in run_cli("inspect", flat_path, "--episode-length", 0, status=2)
