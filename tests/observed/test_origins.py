"""Whose file something is, and who is calling."""

import json
import os
import sys

import click
import pytest

from reprotrack.observed import origins
from reprotrack.observed.patching import Patches
from reprotrack.observed.run_folder import remember
from tests.support.commands import ROOT, python


@pytest.mark.parametrize(
    ("path", "origin"),
    [
        (__file__, "user"),
        ("/usr/src/app/train.py", "user"),
        ("/home/me/lib/model.py", "user"),
        (f"{ROOT}/reprotrack_experiments/train.py", "user"),
        (click.__file__, "library"),
        ("/usr/lib/python3/dist-packages/yaml/__init__.py", "library"),
        ("/etc/hosts", "library"),
        ("/usr/local/cuda-13/version.json", "library"),
        ("/home/me/project/.git/HEAD", "library"),
        ("/tmp/torchinductor_me/ab/kernel.py", "library"),
        (json.__file__, "python"),
        (origins.file_of(None), "python"),
        (origins.__file__, "reprotrack"),
        (f"{ROOT}/hydra_plugins/reprotrack_plugin.py", "reprotrack"),
    ],
)
def test_a_files_origin(path, origin):
    assert origins.origin(path) == origin


def test_paths_are_shown_without_what_differs_between_checkouts():
    shown = [origins.shown_path(path, "/work/a") for path in ("/work/a", "/work/a/data/x", "/work/ab/x")]
    assert shown == [".", "data/x", "/work/ab/x"]
    assert (origins.installed_name(click.__file__), origins.installed_name(__file__)) == ("click/__init__.py", "")
    assert [origins.is_installed(path) for path in (click.__file__, json.__file__, __file__)] == [True, True, False]


def as_listener(function):
    """Listeners live in modules that only forward calls."""
    return type(function)(function.__code__, {**globals(), "FORWARDS_CALLS": True}, closure=function.__closure__)


def test_the_caller_is_found_through_wrappers_and_the_standard_library():
    seen = []

    def listener(*arguments):
        frames = origins.direct_caller(), origins.direct_caller("json"), origins.caller(), origins.users_frame()
        seen.append([frame.f_code.co_name for frame in frames])

    patches = Patches()
    patches.observe(json.JSONEncoder, "encode", as_listener(listener))
    try:
        json.dumps(1)
    finally:
        patches.undo()
    test = sys._getframe().f_code.co_name
    assert seen == [["dumps", test, test, "listener"]]


def test_our_own_work_is_told_from_the_scripts_calls_through_our_wrappers(tmp_path):
    at_work = []
    patches = Patches()
    patches.observe(os, "getcwd", lambda: at_work.append(origins.reprotrack_is_at_work()))
    try:
        os.getcwd()
        remember(tmp_path / ".reprotrack/runs/run", None)
    finally:
        patches.undo()
    assert at_work == [False, True]


def test_our_frames_are_known_under_any_spelling_of_our_folder():
    script = f"""if True:
        import sys
        sys.path.insert(0, "{ROOT}/tests/..")
        from reprotrack.observed import origins
        class Frame:
            f_code = origins.origin.__code__
        print(".." in Frame.f_code.co_filename, origins.is_ours(Frame), origins.origin(Frame.f_code.co_filename))
    """
    assert python("-c", script).stdout == "True True reprotrack\n"
