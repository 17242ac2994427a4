import os
from pathlib import Path

from reprotrack.facts.details import Listing, WrittenFiles
from reprotrack.facts.table import describe
from reprotrack.observed.fingerprint.contents import file_value
from reprotrack.observed.watch.files import MOST_OF_A_SUFFIX
from reprotrack.observed.watch.snapshot import COPY_BYTES, WHOLE_BYTES
from tests.support.commands import write
from tests.support.facts import facts_of, facts_of_command


def sparse(name, size, last=b"x"):
    with open(name, "wb") as file:
        file.seek(size - 1)
        file.write(last)


def test_a_file_is_recorded_as_it_was_when_read():
    write("small.csv", "1,2\n")
    write("settings.json", '{"lr": 1}')
    sparse("large.bin", COPY_BYTES + 1)
    before = {name: file_value(name) for name in ("small.csv", "settings.json", "large.bin")}
    run = facts_of("""
        for name in ("small.csv", "settings.json", "large.bin"):
            open(name, "rb").read(1)
            open(name, "w").write("overwritten")
        open("own.txt", "w").write("made here")
        open("own.txt").read()
        open(__file__, "a").write("# edited")
    """)
    assert run.family("file.") == before
    assert run.kept("file.small.csv") == b"1,2\n"
    assert run.kept("code.train.py") + b"# edited" == Path("train.py").read_bytes()
    assert run["file.small.csv"].detail["kept"].startswith("data/")
    assert run["file.settings.json"].detail["kept"].startswith("files/")
    written = [*before, "own.txt", "train.py"]
    assert list(WrittenFiles.of(run["files.written"]).paths) == [os.path.abspath(name) for name in written]


def test_a_huge_file_is_sampled_to_its_last_byte_and_says_so():
    sparse("x.bin", WHOLE_BYTES + 1, b"x")
    sparse("y.bin", WHOLE_BYTES + 1, b"y")
    values = facts_of("open('x.bin', 'rb'), open('y.bin', 'rb')").family("file.")
    assert values["x.bin"] != values["y.bin"]
    assert values["x.bin"].endswith(" (1,073,741,825 bytes, sampled)")


def test_a_folder_of_many_files_is_bounded_and_leaves_room_for_others():
    for number in range(MOST_OF_A_SUFFIX + 50):
        write(f"images/{number}.png", str(number))
    write("weights.pt", "w")
    run = facts_of("import glob\nfor name in [*glob.glob('images/*'), 'weights.pt']: open(name).read()")
    assert len(run.family("file.images/")) == MOST_OF_A_SUFFIX
    assert "(50 files" in run.value("files.more")
    assert "file.weights.pt" in run
    backwards = facts_of("import glob\nfor name in [*glob.glob('images/*')[::-1], 'weights.pt']: open(name).read()")
    assert backwards.value("files.more") == run.value("files.more")
    assert run.keys() - backwards.keys()
    assert all(describe(key, run[key], None).harmless for key in run.keys() - backwards.keys())
    assert list(Listing.of(run["listing.images"]).names) == os.listdir("images")


def test_reads_in_forked_workers_are_seen():
    write("shard.txt", "1")
    run = facts_of("""
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=lambda: open("shard.txt").read())
        worker.start()
        worker.join()
    """)
    assert run.kept("file.shard.txt") == b"1"


def test_native_readers_are_seen():
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from safetensors.numpy import save_file

    np.save("a.npy", np.ones(2))
    save_file({"w": np.ones(2)}, "b.safetensors")
    pq.write_table(pa.table({"x": [1]}), "c.parquet")
    run = facts_of("""
        import numpy, pyarrow.parquet, safetensors
        numpy.load("a.npy", mmap_mode="r")
        with safetensors.safe_open("b.safetensors", framework="np") as file:
            assert isinstance(file, safetensors.safe_open) and file.get_tensor("w").sum() == 2
        pyarrow.parquet.write_table(pyarrow.parquet.read_table("c.parquet"), "own.parquet")
        pyarrow.parquet.read_table("own.parquet")
    """)
    assert set(run.family("file.")) == {"a.npy", "b.safetensors", "c.parquet"}
    assert not run.family("unread.")


def test_a_local_file_that_shadows_a_package_is_a_root_and_a_new_helper_is_not():
    write("helper.py", "")
    write("six.py", "")
    run = facts_of("import six, helper")
    assert "site-packages" in run["module.six"].detail["shadows"]
    assert not describe("module.six", None, run["module.six"]).echo
    assert describe("module.helper", None, run["module.helper"]).echo
    assert set(run.family("code.")) == {"train.py", "six.py", "helper.py"}


def test_import_order_is_the_order_in_which_imports_start():
    write("outer.py", "import importlib; importlib.import_module('inner')")
    write("inner.py", "")
    a, b = (facts_of(f"import {names}")["import.order"] for names in ("outer, inner", "inner, outer"))
    assert (a.value, b.value) == ("outer, inner", "inner, outer")
    assert not describe("import.order", a, b).echo


def test_odd_names_no_git_and_an_unusable_home():
    write("my données/train.py", "import os\nopen(b'bad\\xff.csv').read(), os.environ['ODD']")
    Path(os.fsdecode(b"my donn\xc3\xa9es/bad\xff.csv")).write_text("1")
    odd = os.fsdecode(b"\xfe")
    run = facts_of_command("python", "train.py", odd, cwd="my données", env={"HOME": "/dev/null", "ODD": odd})
    assert run.kept("file.bad\\udcff.csv") == b"1"
    assert run.value("env.ODD") == run.value("arg.1") == "\\udcfe"
    assert run["git.commit"].unknown == "not in a git repository"
    assert not run.family("unread.")


def test_a_file_that_is_only_looked_up_is_an_input_unless_the_run_changes_it(own_cache):
    for name in ("marker.txt", "parts/0.csv", "parts/notes.md", "output.txt", "opened.txt"):
        write(name, "a b\n")
    write("passphrase", "swordfish\n")
    run = facts_of("""
        import glob, os, pathlib, pickle, shutil, subprocess
        os.path.exists("marker.txt"), pathlib.Path("output.txt").is_file(), os.stat("opened.txt")
        glob.glob("parts/*.csv")
        subprocess.run(["true", "passphrase"])
        shutil.copy2("opened.txt", "output.txt", follow_symlinks=False)
        assert os.stat in os.supports_fd and pickle.loads(pickle.dumps(os.stat)) is os.stat
    """)
    unopened = {name for name, fact in run.items() if "opened" in fact.detail}
    assert unopened == {"file.marker.txt", "file.parts/0.csv", "file.passphrase"}
    assert "file.opened.txt" in run and "file.output.txt" not in run
    assert run.value("file.passphrase") == "one word"
    assert "swordfish" not in run.everything_stored()
