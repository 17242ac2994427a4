import importlib
import sys
import traceback

import pytest

from reprotrack.observed.import_hooks import ImportHooks
from tests.support.commands import write


@pytest.fixture
def failures():
    return []


@pytest.fixture
def hooks(failures, tmp_path, monkeypatch):
    write("some_library.py", "VALUE = 1")
    write("broken_library.py", "1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    made = ImportHooks(failures.append)
    yield made
    made.close()
    sys.modules.pop("some_library", None)
    assert made not in sys.meta_path


def test_a_callback_runs_once_when_the_script_has_imported_the_module(hooks):
    seen = []
    hooks.on_import("some_library", lambda module: seen.append(module.VALUE))
    assert (seen, "some_library" in sys.modules) == ([], False)
    module = importlib.import_module("some_library")
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    importlib.reload(module)
    hooks.on_import("some_library", lambda module: seen.append("at once"))
    assert seen == [1, "at once"]


def test_a_failing_callback_stops_neither_the_import_nor_the_others(hooks, failures):
    seen = []
    hooks.on_import("some_library", lambda module: 1 / 0)
    hooks.on_import("some_library", seen.append)
    assert [importlib.import_module("some_library")] == seen
    assert [type(failure) for failure in failures] == [ZeroDivisionError]


def test_a_failing_import_has_its_usual_traceback_and_runs_no_callback(hooks):
    def frames():
        with pytest.raises(ZeroDivisionError) as caught:
            import broken_library  # noqa: F401
        return traceback.format_tb(caught.value.__traceback__)

    plain = frames()
    hooks.on_import("broken_library", pytest.fail)
    assert frames() == plain
