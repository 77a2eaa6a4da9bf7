import importlib.util
import sys
from pathlib import Path

import pytest

import tfh5rl

_spec = importlib.util.spec_from_file_location("raw_runs", Path(__file__).parents[2] / "examples/raw_runs.py")
raw_runs = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(raw_runs)


def test_example_saves_successful_runs_and_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["raw_runs.py", str(tmp_path), "--epochs", "3"])
    raw_runs.main()
    assert tfh5rl.open(tmp_path / "hdf5").lengths.tolist() == [78] * 20
    assert max(file.stat().st_size for file in (tmp_path / "hdf5").iterdir()) <= 2_000_000
    assert float(capsys.readouterr().out.split()[-1]) < 0.1  # Always steering straight gives about 0.35.


@pytest.fixture
def log(tmp_path):
    (tmp_path / "a.png").touch()
    return tmp_path / "log.csv"


def test_read_log_accepts_spreadsheet_csv(log):
    log.write_bytes('\ufeffSteering , time, Image\r\n-0.5,1,"a.png"\r\n,,\r\n\r\n 2.5E-1, 2, a.png\r\n'.encode())
    images, steering = raw_runs.read_log(log)
    assert ([image.name for image in images], steering.tolist()) == (["a.png"] * 2, [-0.5, 0.25])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image;steering\na.png;0,5", "line 2: the steering '0,5'"),
        ("My run\nimage,steering", "begin with the names"),
        ("image,steering\na.png,0,5", "line 2 has 3 cells"),
        ("image,steering\n\na.png,NaN", "line 3: the steering 'NaN'"),
        ("image,steering\nb.png,0", "no image 'b.png'"),
    ],
)
def test_read_log_error_names_line_and_value(log, text, message):
    log.write_text(text)
    with pytest.raises(ValueError, match=message):
        raw_runs.read_log(log)
