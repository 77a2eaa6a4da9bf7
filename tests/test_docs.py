"""The manual builds, and its `python` blocks run. Blocks marked `py` need external files or servers."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.factories import write_d4rl

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if CODE_BLOCK.search(page.read_text())]


def write_rollouts(path):
    """Write the manual's `rollouts.hdf5`: a 2D point whose actions are its velocities."""
    rng, episodes = np.random.default_rng(0), []
    for steps in rng.integers(20, 40, 10).tolist():
        actions = rng.uniform(-1, 1, (steps, 2)).astype(np.float32)
        positions = np.concatenate([np.zeros((1, 2), np.float32), actions.cumsum(0) / 10])
        rewards = -np.linalg.norm(positions[1:], axis=1)
        episodes.append({"observations": positions, "actions": actions, "rewards": rewards, "terminated": steps < 30})
    write_d4rl(path, episodes)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "rollouts.hdf5" in page.read_text():
        write_rollouts("rollouts.hdf5")
    script = tmp_path / "page.py"
    script.write_text("\n".join(CODE_BLOCK.findall(page.read_text())))
    assert "tfh5rl" in runpy.run_path(str(script), run_name="__main__")


def test_docs_build_in_strict_mode(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    api_page = (tmp_path / "api/index.html").read_text()
    assert "Build batches of windows" in api_page
    assert "tfh5rl.Rollouts.split" in api_page
    assert not re.findall("with_defaults|with_location|lock_snapshot|apply_with_index", api_page)


def test_demo_model_beats_identity_baseline(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "1"])
    runpy.run_path(str(ROOT / "examples/dynamics_model.py"), run_name="__main__")
    model_error, baseline_error = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert model_error < baseline_error / 2
