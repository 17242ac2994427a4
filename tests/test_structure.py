"""Rules of the source that neither ruff nor `lint-imports` can check."""

import ast
import re
import sys
from collections import defaultdict

import pytest

from tests.support.commands import ROOT, python

PACKAGE = ROOT / "reprotrack"
SOURCES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def nodes(kind, sources=SOURCES):
    for path, tree in sources.items():
        for node in ast.walk(tree):
            if isinstance(node, kind):
                yield path, node


def hides_its_error(handler):
    """Whether a handler of every kind of error neither raises again nor shows the error under REPROTRACK_DEBUG."""
    caught = ast.unparse(handler.type) if handler.type else "BaseException"
    if not re.search(r"\b(Base)?Exception\b", caught):
        return False
    inside = [node for statement in handler.body for node in ast.walk(statement)]
    raises = any(isinstance(node, ast.Raise) for node in inside)
    passes_it_on = any(isinstance(node, ast.Name) and node.id == handler.name for node in inside)
    return not (raises or passes_it_on)


def test_no_handler_hides_an_unforeseen_error():
    assert [f"{path}:{node.lineno}" for path, node in nodes(ast.ExceptHandler) if hides_its_error(node)] == []


@pytest.mark.parametrize(
    ("handler", "hides"),
    [
        ("except Exception: pass", True),
        ("except (OSError, Exception) as error: result = None", True),
        ("except Exception as error: swallowed(error)", False),
        ("except BaseException: clean_up(); raise", False),
        ("except FileNotFoundError: result = None", False),
    ],
)
def test_a_hidden_error_is_noticed(handler, hides):
    ((_, node),) = nodes(ast.ExceptHandler, {"example": ast.parse(f"try: work()\n{handler}")})
    assert hides_its_error(node) == hides


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            # The API's classes are the public faces of the result types of the same names.
            if isinstance(node, ast.ClassDef) and not path.startswith("api/"):
                homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("torch", "observed/torch/compat.py"),
        ("mlflow", "observed/mlflow_compat.py"),
        ("hydra", "observed/hydra_compat.py"),
    ],
)
def test_a_librarys_private_modules_are_named_in_one_place(library, home):
    private = re.compile(rf"\b_?{library}(\.\w+)*\._[A-Za-z]")
    code = [(path, ast.unparse(node)) for path, node in nodes(ast.Attribute | ast.ImportFrom)]
    code += [(path, node.value) for path, node in nodes(ast.Constant) if re.fullmatch(r"[\w.:]+", str(node.value))]
    assert {path for path, text in code if private.search(str(text))} == {home}


def test_importing_the_observed_package_loads_no_other_library():
    """The import contract lets `observed` name torch and numpy, for types and once the script has loaded them."""
    modules = [f"reprotrack.{path[:-3].replace('/', '.')}" for path in SOURCES if path.startswith("observed/")]
    programs = ("__init__", "sitecustomize", "cupy_compile")
    imports = "; ".join(f"import {module}" for module in modules if not module.endswith(programs))
    code = f"import sys; before = set(sys.modules); {imports}; print(*set(sys.modules) - before)"
    loaded = {module.partition(".")[0] for module in python("-c", code).stdout.split()}
    assert loaded - sys.stdlib_module_names == {"reprotrack", "xxhash"}
