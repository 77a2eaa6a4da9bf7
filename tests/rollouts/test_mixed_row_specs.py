"""Keys whose dtype or shape differs between episodes."""

import numpy as np
import pytest

import tfh5rl
from tests.trees import read_full_epoch, write_tree
from tfh5rl.rollouts import summary


def write_directory(directory, *observations):
    for index, rows in enumerate(observations):
        write_tree(directory / f"{index}.h5", {"obs": rows, "actions": np.zeros(len(rows))})
    return directory


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.float32([0.5, 1.5]), np.float64([0.1]), np.float64([0.5, 1.5, 0.1])),
        (np.int8([-1]), np.uint8([200]), np.int16([-1, 200])),
        (np.array([b"go"]), np.array([b"stop"]), np.array([b"go", b"stop"])),
    ],
)
def test_dtypes_are_promoted_across_files(tmp_path, first, second, expected):
    data = tfh5rl.open(write_directory(tmp_path, first, second))
    assert data.spec["obs"].dtype == expected.dtype
    np.testing.assert_array_equal(read_full_epoch(tfh5rl.numpy.windows, data, 1)["obs"][:, 0], expected, strict=True)


def test_uint8_and_float_images_are_not_promoted(tmp_path):
    data = tfh5rl.open(write_directory(tmp_path, np.full((2, 8, 8), 255, np.uint8), np.ones((2, 8, 8), np.float32)))
    with pytest.raises(tfh5rl.DataError, match="convert it with a Field"):
        tfh5rl.numpy.windows(data, 1)


def test_summary_lists_row_spec_variants(tmp_path):
    data = tfh5rl.open(write_directory(tmp_path, *(np.ones((2, width), np.float32) for width in (3, 5, 5, 4))))
    keys = summary.summarize_rollouts(data._catalog, data._episode_indices, [])["keys"]
    assert keys["obs"]["episodes"] == 4
    assert summary.build_key_table(keys, 4)[1][-1] == "(5,) float32 in 2, (3,) float32 in 1, (4,) float32 in 1"
