import numpy as np
import pytest
from click.testing import CliRunner

from tests.factories import make_random_episodes, write_minari
from tfh5rl.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, asserts its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run_cli


@pytest.fixture
def episodes():
    return make_random_episodes(np.random.default_rng(0), count=8)


@pytest.fixture
def path(tmp_path, episodes):
    return write_minari(tmp_path / "data.hdf5", episodes)
