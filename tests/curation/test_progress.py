import sys

import pytest

import tfh5rl
from tests.factories import make_counter_episodes
from tfh5rl.curation.checking import find_errors

JOBS = {
    "Measuring": lambda data, directory: tfh5rl.stats(data),
    "Balancing": lambda data, directory: tfh5rl.balance(data, "actions"),
    "Checking": lambda data, directory: find_errors(data),
    "Saving": lambda data, directory: tfh5rl.save(data, directory / "out"),
}


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("name", JOBS)
def test_progress_bar_is_shown_only_on_terminal(name, is_terminal, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tfh5rl.utils.progress._DELAY_SECONDS", 0)
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    JOBS[name](tfh5rl.from_episodes(make_counter_episodes([3, 4])), tmp_path)
    assert (name in capsys.readouterr().err) == is_terminal
