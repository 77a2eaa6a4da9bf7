"""The notebooks run, draw their plots, and are stored without outputs. Their cells assert their results."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), f"Clear the outputs of {path.name}."

    monkeypatch.delenv("MPLBACKEND")  # The kernel's own backend shows the plots.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    (working_directory := tmp_path / "empty").mkdir()
    nbclient.execute(notebook, cwd=working_directory, timeout=120)

    for cell in cells:
        images = [output for output in cell.outputs if "image/png" in output.get("data", {})]
        assert len(images) == cell.source.count("plt.show()")
        assert not any("Warning: " in output.get("text", "") for output in cell.outputs), cell.outputs
    assert not list(working_directory.iterdir())
