"""Each floor imports only those below it, and Beam stays out of the lowest."""

import ast
import graphlib
import subprocess
import sys

import pytest

from linucb import Bandit
from tests.support import ROOT

FORBIDDEN = {
    "linucb": {"apache_beam", "transforms", "pipeline"},
    "transforms": {"pipeline"},
    "pipeline": set(),
}
NOWHERE = {"tests", "benchmarks", "pickle"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("floor", FORBIDDEN)
def test_the_import_rule(floor):
    paths = list((ROOT / floor).rglob("*.py"))
    wrong = {path.name: (FORBIDDEN[floor] | NOWHERE).intersection(imported_packages(path)) for path in paths}
    assert paths and not {name: packages for name, packages in wrong.items() if packages}


def source_modules():
    paths = (path for floor in FORBIDDEN for path in (ROOT / floor).rglob("*.py"))
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }


@pytest.mark.slow
def test_no_import_goes_round_in_a_cycle():
    """Imports inside functions count too."""
    modules, needs = source_modules(), {}
    for name, path in modules.items():
        froms = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        named = ((node.module, f"{node.module}.{alias.name}") for node in froms for alias in node.names)
        needs[name] = {whole if whole in modules else module for module, whole in named} & modules.keys()
    assert set(graphlib.TopologicalSorter(needs).static_order()) == set(modules)


def test_options_are_typed_at_the_top_and_nothing_is_mocked():
    sources = {name: path.read_text() for name, path in source_modules().items()}
    assert {name for name, text in sources.items() if "Namespace" in text} == {"pipeline.options"}
    assert not [name for name, text in sources.items() if "unittest" in text]


def modules_after(program, folder):
    ending = "\nimport sys\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program + ending], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_loads_nothing_heavy(tmp_path):
    program = """
import contextlib
from pipeline.cli import main
for words in (["--help"], ["train", "--help"]):
    with contextlib.suppress(SystemExit):
        main(words)
"""
    assert not {"apache_beam", "numpy"} & modules_after(program, tmp_path)


def test_serving_and_inspecting_load_no_beam(tmp_path):
    bandit = Bandit(1)
    bandit.learn("a", [1], 1)
    bandit.save(tmp_path / "model.avro")
    program = """
from linucb import *
from pipeline.cli import main
Bandit.load("model.avro").choose([1])
assert main(["inspect", "model.avro"]) == 0
"""
    assert not {"apache_beam", "numba"} & modules_after(program, tmp_path)
