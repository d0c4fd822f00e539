"""Imports run one way, and never in a circle."""

import ast
import graphlib
import shutil
import subprocess

import pytest

from tests.support import ROOT

# A file may import from its own folder, and from a lower layer.
LAYERS = [
    ["utils"],
    ["data"],
    ["models", "evaluation"],
    ["loader", "config"],
    ["scripts"],
    ["benchmarks"],
]
LAYER_OF = {folder: number for number, folders in enumerate(LAYERS) for folder in folders}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(path for folder in LAYER_OF for path in (ROOT / folder).rglob("*.py"))]
}
CALLED_UPWARD = {  # by Scene.from_* and Scene.plot, which import them when they are called
    ("data.scene", "data.readers.argoverse"),
    ("data.scene", "data.readers.av1"),
    ("data.scene", "data.readers.av2"),
    ("data.scene", "data.recordings.frame"),
    ("data.scene", "evaluation.forecast"),
    ("data.scene", "evaluation.plot"),
    ("utils.evaluator", "evaluation.evaluator"),  # where the config convention looks for the evaluator
}


def folder_of(module):
    return "scripts" if FILES[module].parent == ROOT else module.split(".")[0]


def imported_names(module):
    """Every module that a file imports, in a function or not."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in FILES else node.module


IMPORTS = {module: {name for name in imported_names(module) if name.split(".")[0] in FILES} for module in FILES}


def test_every_folder_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == LAYER_OF.keys() - {"scripts"}


def test_every_imported_module_is_a_file():
    assert not [(module, name) for module, names in IMPORTS.items() for name in names if name not in FILES]


def test_imports_run_one_way():
    pairs = [
        (module, name) for module, names in IMPORTS.items() for name in names if (module, name) not in CALLED_UPWARD
    ]
    across = [(module, name) for module, name in pairs if folder_of(module) != folder_of(name)]
    assert len(across) > 100
    assert not [(a, b) for a, b in across if LAYER_OF[folder_of(a)] <= LAYER_OF[folder_of(b)]]


def test_no_files_import_each_other_in_a_circle():
    graph = {
        module: {name for name in names if (module, name) not in CALLED_UPWARD} for module, names in IMPORTS.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("fails_at", ["-c", "install"])
def test_make_demo_says_which_python_it_needs(tmp_path, fails_at):
    for name in ("Makefile", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    for stand_in in (tmp_path / "python", tmp_path / ".venv" / "bin" / "pip"):
        stand_in.write_text(f'#!/bin/sh\n[ "$1" != {fails_at} ]\n')
        stand_in.chmod(0o755)
    done = subprocess.run(["make", "demo", "PYTHON=./python"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.10 to 3.14" in done.stderr
    assert ("macOS 14" in done.stderr) == (fails_at == "install")
