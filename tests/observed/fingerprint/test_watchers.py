"""The hooks behind the facts: they do not show, and they say when they cannot be made."""

from tests.support.commands import python, write
from tests.support.facts import facts_of

DEBUG = {"REPROTRACK_DEBUG": "1"}


def test_watched_calls_fail_with_the_tracebacks_of_plain_python():
    script = """
        import argparse, os, random, traceback
        parser = argparse.ArgumentParser(exit_on_error=False)
        parser.add_argument("n", type=int)
        for call in (lambda: os.environ["ABSENT"], lambda: random.setstate([9]), lambda: parser.parse_args(["x"])):
            try:
                call()
            except Exception:
                print(traceback.format_exc())
    """
    printed = facts_of(script).done.stdout
    assert printed.count("Traceback") >= 3
    assert printed == python("train.py").stdout


def test_watching_loads_no_module_that_a_users_file_could_shadow():
    code = (
        "import __future__, sys; before = set(sys.modules);"
        "from reprotrack.observed.fingerprint.fact_watcher import FactWatcher;"
        "FactWatcher(lambda *_: None, from_start=True); print(*(set(sys.modules) - before))"
    )
    assert {name.partition(".")[0] for name in python("-c", code).stdout.split()} == {"reprotrack"}


def test_a_library_that_lacks_a_name_is_left_unpatched_and_becomes_an_unknown_fact():
    write("site-packages/pyarrow/__init__.py", "")
    write("site-packages/pyarrow/parquet.py", "def read_table(path): pass")
    write("checkout/h5py/__init__.py", "__version__ = '99'")
    script = "import h5py, pyarrow.parquet; print(hasattr(pyarrow.parquet.read_table, '__wrapped__'))"
    run = facts_of(script, env={"PYTHONPATH": "site-packages:checkout", **DEBUG})
    assert run.done.stdout == "False\n"
    assert {part: run[f"unread.{part}"].unknown for part in run.family("unread.")} == {
        "files.pyarrow.parquet": "MissingName: pyarrow.parquet.ParquetFile does not exist",
        "files.h5py": "MissingName: h5py.File does not exist",
    }
    assert "MissingName: h5py.File does not exist" in run.done.stderr


def test_a_users_file_with_a_librarys_name_or_an_absent_reader_is_no_miss():
    for name in ("torch.py", "h5py.py", "click/core.py", "safetensors/__init__.py", "site-packages/polars.py"):
        write(name, "")
    script = """
        import click.core, h5py, os, polars, safetensors, torch
        for call in (open, os.listdir):
            try:
                call("absent")
            except FileNotFoundError:
                pass
    """
    run = facts_of(script, env={"PYTHONPATH": "site-packages", **DEBUG})
    assert not run.family("unread.")
    assert not run.family("backend.")
    assert "debug" not in run.done.stderr


def test_a_listener_that_fails_shows_under_debug_and_leaves_the_script_alone():
    script = """
        import argparse
        class Odd:
            def __repr__(self):
                raise RuntimeError("no text")
        parser = argparse.ArgumentParser()
        parser.add_argument("--odd", default=Odd())
        print(type(parser.parse_args().odd).__name__)
    """
    done = facts_of(script, env=DEBUG).done
    assert done.stdout == "Odd\n"
    assert "RuntimeError: no text" in done.stderr


def test_a_record_says_why_it_has_no_facts_at_all():
    run = facts_of("import sys; sys.modules['platform'] = None")
    assert list(run) == ["unread.fingerprint"]
    assert "platform" in run["unread.fingerprint"].unknown
