"""Imports run one way, and the heavy libraries stay in their folders."""

import ast
from pathlib import Path

import pytest

import tfh5rl
from tests.factories import make_counter_episodes, run_python, write_minari

PACKAGE = Path(tfh5rl.__file__).parent
LAYERS = [
    *["__main__", "cli", "__init__", "augment", "tf", "export", "evaluation", "curation", "recording", "transforms"],
    *["numpy", "loading", "sampling", "rollouts", "layouts", "native", "catalog", "hdf5", "columns", "io", "spec"],
    *["utils", "errors"],
]
ALLOWED_LAYERS = {"tensorflow": ["tf"], "keras": ["tf"], "gymnasium": ["recording", "evaluation"]}


def list_imports(path):
    """Dotted names, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}))
def test_layer_imports_only_lower_layers(layer):
    name = layer.removesuffix(".py")
    for path in [PACKAGE / layer] if name != layer else (PACKAGE / layer).rglob("*.py"):
        for library, *inside in (imported.split(".") for imported in list_imports(path)):
            assert name in ALLOWED_LAYERS.get(library, [name]), f"{path} imports {library}"
            if library == "tfh5rl":
                target = inside[0] if inside and inside[0] in LAYERS else "__init__"
                assert LAYERS.index(target) >= LAYERS.index(name), f"{path} imports {target}"


def test_numpy_batches_need_neither_tensorflow_nor_gymnasium(tmp_path):
    code = """
        import sys, tfh5rl
        data = tfh5rl.open(sys.argv[1])
        tfh5rl.stats(data)
        print(len(list(tfh5rl.numpy.transitions(data))), {"tensorflow", "keras", "gymnasium"} & sys.modules.keys())
        """
    assert run_python(code, write_minari(tmp_path / "a.h5", make_counter_episodes([3]))) == "1 set()\n"


@pytest.mark.parametrize("name", tfh5rl.__all__)
def test_public_name_exists_and_is_documented(name):
    assert getattr(tfh5rl, name).__doc__
    assert name in (PACKAGE.parent / "docs/api.md").read_text()
