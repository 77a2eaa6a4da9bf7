import sys

import pytest

from tests.factories import run_python


@pytest.mark.parametrize("command", [["inspect"], ["stats"], ["convert", "-o", "out"], ["view", "-o", "out.png"]])
def test_data_error_prints_one_line(run_cli, tmp_path, command):
    (tmp_path / "page.h5").write_text("<html>Not found</html>")
    for name in "page.h5", "missing.h5":
        message = run_cli(*command, name, status=1)
        assert message.startswith("Error: file '")
        assert name in message
        assert message.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["page.h5"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--layout", "minary"], 1, "Did you mean 'minari'"),
        (["--memory", "lots"], 1, "'512MiB'"),
        (["--key", "action"], 1, "Did you mean 'actions'"),
        (["--subset", "train"], 1, "no split 'train'"),
        (["--episodes", "100:"], 1, "None of the 8 episodes is left"),
        (["--episodes", "3"], 2, "Expected a slice"),
        (["--storage-option", "anon"], 2, "NAME=VALUE"),
    ],
)
def test_invalid_option_prints_error(run_cli, path, options, status, message):
    assert message in run_cli("stats", path, *options, status=status)


def test_warning_prints_one_line(run_cli, path):
    path.with_name("empty.h5").touch()
    assert run_cli("inspect", ".", "--skip-bad").startswith("Warning: Left out 1 bad")


def test_missing_matplotlib_error_names_extra(run_cli, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tfh5rl.curation.drawing", raising=False)
    monkeypatch.delattr("tfh5rl.curation.drawing", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'tfh5rl[plot]'" in run_cli("view", path, "-o", "out.png", status=1)


def test_commands_import_neither_tensorflow_nor_gymnasium(path):
    script = """
        import runpy, sys
        path, output = sys.argv[1:]
        for command in ["inspect"], ["check"], ["stats"], ["convert", "-o", output], ["view", "-o", output + ".png"]:
            sys.argv[1:] = [*command, path]
            try:
                runpy.run_module("tfh5rl", run_name="__main__")
            except SystemExit as error:
                assert error.code == 0, command
        print(sorted({"tensorflow", "keras", "gymnasium"} & set(sys.modules)))
    """
    assert run_python(script, path, path.with_name("out")).endswith("out.png.\n[]\n")
