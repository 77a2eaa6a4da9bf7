import pytest

import tfh5rl
from tests.trees import write_tree


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.fixture
def open_tree(path):
    """Return a function that writes `tree`, opens it, and asserts that `expected_layout` is detected."""

    def write_and_open(expected_layout, tree, **options):
        data = tfh5rl.open(write_tree(path, tree), **options)
        assert data.layout == expected_layout
        return data

    return write_and_open
