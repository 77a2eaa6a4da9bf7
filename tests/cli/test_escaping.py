"""Line breaks in names from a file are escaped in all output."""

import numpy as np
import pytest
from click.testing import CliRunner

import tfh5rl
from tests.trees import write_tree
from tfh5rl.cli import main

NAME = "x\nFORGED"


@pytest.mark.parametrize("arguments", [["check"], ["inspect"], ["stats", "--key", NAME], ["stats", "--key", "y"]])
@pytest.mark.parametrize("options", [[], ["--observation", f"{NAME}2"], ["--observation", f"{NAME}2", "--skip-bad"]])
def test_newline_in_name_is_escaped(tmp_path, arguments, options):
    episode = {"obs": np.ones(3), "actions": np.ones(3), NAME: [0, np.nan, 1]}
    tree = {NAME: episode | {f"{NAME}2": np.ones(9)}, f"{NAME}1": episode | {f"{NAME}2": np.ones(3)}}
    output = CliRunner().invoke(main, [*arguments, *options, str(write_tree(tmp_path / f"{NAME}.h5", tree))]).output
    assert "x\\nFORGED" in output
    assert "\nFORGED" not in output


def test_data_error_message_is_one_line():
    assert str(tfh5rl.DataError(f"No {NAME}.", key=NAME)) == "key 'x\\nFORGED': No x\\nFORGED."
