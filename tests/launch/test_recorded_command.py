"""A script under `reprotrack run` behaves as under plain Python. Most need no torch, which keeps them quick."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import reprotrack
from reprotrack.launch.recorded_command import Launch
from reprotrack.observed.plan import Plan
from reprotrack.schema.record import open_record
from tests.support.commands import environment, python, record, write
from tests.support.commands import reprotrack as cli

RUN = [sys.executable, "-m", "reprotrack", "run", "--no-mlflow", "--out", "run", "--"]

INTROSPECTION = """
    import json, os, signal, sys, threading
    print(json.dumps({
        "argv": sys.argv, "name": __name__, "file": globals().get("__file__"), "path": sys.path,
        "stdin": sys.stdin.read(), "cwd": os.getcwd(), "threads": threading.active_count(),
        "site": getattr(sys.modules.get("sitecustomize"), "MARK", None),
        "handlers": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "heavy": sorted({"torch", "numpy", "mlflow", "cupy", "pandas", "random", "xxhash"} & set(sys.modules)),
    }))
"""


def script_output(stderr):
    return [line for line in stderr.splitlines() if not line.startswith("reprotrack: ")]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def handles(pid, number):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (number - 1) & 1


@pytest.mark.parametrize("own_site", [False, True])
@pytest.mark.parametrize("start", [["sub dir/probe.py"], ["-m", "probe"], ["-c", "exec(open('probe.py').read())"]])
def test_the_script_sees_what_it_would_see_unrecorded(start, own_site):
    write("sub dir/probe.py", INTROSPECTION)
    write("probe.py", INTROSPECTION)
    write("site/sitecustomize.py", "MARK = 'mine'")
    paths = filter(None, (os.path.abspath("site"), os.environ.get("PYTHONPATH")))
    options = {"env": {"PYTHONPATH": os.pathsep.join(paths)} if own_site else None, "input": "typed"}
    args = [*start, "--out", "x y", "--", "-é"]
    plain = json.loads(python(*args, **options).stdout)
    assert json.loads(record("run", *args, **options).stdout) == plain
    assert plain["site"] == ("mine" if own_site else None)


def test_nothing_that_a_users_file_could_shadow_is_loaded_before_the_script():
    probe = "import sys; print(*sys.modules)"
    added = set(record("run", "-c", probe).stdout.split()) - set(python("-c", probe).stdout.split())
    foreign = {name for name in added if not name.startswith("reprotrack") and name not in sys.builtin_module_names}
    assert foreign <= {"__future__"}


def test_debugging_is_quiet_on_a_healthy_run():
    done = record("run", "-c", "import reprotrack; reprotrack.watch('x', 1)", env={"REPROTRACK_DEBUG": "1"})
    assert done.stderr == 'reprotrack: recorded "run" in run\n'


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("pass", 0, "finished"),
        ("sys.exit(7)", 7, "failed"),
        ("sys.exit('stop')", 1, "failed"),
        ("1 / 0", 1, "failed"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "interrupted"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "killed"),
    ],
)
def test_it_ends_as_the_script_does(ending, code, status):
    write("script.py", f"import os, sys, reprotrack\nreprotrack.watch('x', 1.5)\n{ending}\n")
    plain, recorded = python("script.py", code=code), record("run", "script.py", code=code)
    assert script_output(recorded.stderr) == plain.stderr.splitlines()
    run = reprotrack.load("run")
    assert (run.status, run.incomplete is None) == (status, code == 0)


def test_a_traceback_through_modules_backward_and_loaders_is_unchanged():
    write(
        "script.py",
        """
        import traceback, torch
        model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)))
        for attempt in (
            lambda: model(torch.ones(2)).backward(),
            lambda: list(torch.utils.data.DataLoader([object()])),
        ):
            try:
                attempt()
            except Exception:
                traceback.print_exc()
        model(torch.ones(3))
        """,
    )
    assert script_output(record("run", "script.py", code=1).stderr) == python("script.py", code=1).stderr.splitlines()
    assert "RuntimeError: mat1 and mat2" in "".join(reprotrack.load("run").notes)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_script_exactly_once(send):
    write(
        "script.py",
        """
        import signal, time
        received = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
        for count in range(3):
            print("ready", flush=True)
            while len(received) <= count:
                time.sleep(0.01)
        time.sleep(1)
        print(*received)
        """,
    )
    process = subprocess.Popen(
        [*RUN, sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_for(lambda: handles(process.pid, signal.SIGUSR2))  # the last that the launcher takes over
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        assert process.stdout.readline() == "ready\n"
        send(process.pid, number)
    assert (process.communicate(timeout=120)[0], process.returncode) == ("SIGINT SIGTERM SIGUSR1\n", 0)
    assert reprotrack.load("run").status == "interrupted"


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (signal.SIGKILL, "reprotrack.step()"),
        (signal.SIGKILL, "pass"),
        (signal.SIGTERM, "pass"),
        (signal.SIGINT, "pass"),
    ],
)
def test_a_killed_run_keeps_what_it_did_and_is_incomplete(number, ending):
    script = f"import os, time, reprotrack\nfor n in range(500):\n reprotrack.watch('n', n); {ending}\n"
    write("script.py", script + "print(os.getpid(), flush=True)\ntime.sleep(600)")
    process = subprocess.Popen([*RUN, sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    status = Path(f"/proc/{int(process.stdout.readline())}/status")

    def watched():
        run = reprotrack.load("run")
        return sum((run.sites(step).phase == "watch").sum() for step in run.steps.step[-1:]) + len(run.steps) - 1

    wait_for(lambda: watched() == 500)  # on disk while the script sleeps
    process.send_signal(number)
    assert process.wait(120) == -number
    wait_for(lambda: not status.exists() or "zombie" in status.read_text())
    assert watched() == 500
    assert reprotrack.load("run").status == ("interrupted" if number == signal.SIGINT else "killed")
    assert reprotrack.compare("run", "run").verdict == "inconclusive"


def test_each_program_of_a_shell_wrapper_is_recorded():
    write("part.py", "import sys, reprotrack\nreprotrack.watch('x', sys.argv[1])")
    write("job.sh", "#!/bin/sh\npython -c pass\npython part.py first\npython part.py $1\n").chmod(0o755)
    for name, value in (("a", "1"), ("b", "1"), ("c", "2")):
        cli("run", "--no-mlflow", "--out", name, "./job.sh", value)
    assert reprotrack.compare("a", "b").verdict == "identical"
    assert reprotrack.compare("a", "c").first_divergence["trace"] == "0.1"


def test_helpers_and_pool_workers_leave_the_runs_own_trace_alone():
    write("helper.py", "import os, reprotrack\nreprotrack.watch('helper', os.getpid())")
    write(
        "script.py",
        """
        import multiprocessing, os, subprocess, sys, reprotrack
        def work(_):
            reprotrack.watch("worker", os.getpid())
        if __name__ == "__main__":
            subprocess.run([sys.executable, "helper.py"], check=True)
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    pool.map(work, range(2))
            reprotrack.watch("main", 1)
            subprocess.run([sys.executable, "helper.py"], check=True)
            if not os.fork():
                work(0)
                sys.exit()
            os.wait()
        """,
    )
    record("run", "script.py")
    run = open_record("run")
    watched = {
        key: [entry.site.name for entry in trace.entries(0) if entry.site.judged]
        for key, trace in run.all_traces.items()
    }
    assert run.incomplete is None
    assert watched == {"0": ["main"], "0.100000": ["helper"], "side": ["helper", *["worker"] * 5]}


@pytest.mark.parametrize(
    "launcher",
    [
        "subprocess.run([sys.executable, '-c', 'import script; script.train()'])",
        "multiprocessing.get_context('fork').Process(target=train).start()",
        "multiprocessing.get_context('spawn').Process(target=train).start()",
    ],
)
def test_a_launcher_that_computes_nothing_has_its_child_recorded(launcher):
    header = "import multiprocessing, subprocess, sys, reprotrack\ndef train(): reprotrack.watch('child', 1)\n"
    write("script.py", f"{header}if __name__ == '__main__': {launcher}")
    record("run", "script.py")
    run = reprotrack.load("run")
    assert (run.incomplete, list(run.sites().query("phase == 'watch'").site)) == (None, ["child"])


@pytest.mark.slow
def test_data_loader_workers_leave_the_same_record_as_none():
    write(
        "script.py",
        """
        import sys, torch
        class Data(torch.utils.data.Dataset):
            transform = torch.nn.Softsign()
            def __len__(self): return 8
            def __getitem__(self, n): return self.transform(torch.full((3,), float(n)))
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        for epoch in range(2):
            for x in torch.utils.data.DataLoader(Data(), 4, num_workers=int(sys.argv[1])):
                model(x).sum().backward()
        """,
    )
    for workers in "02":
        record(workers, "script.py", workers)
    assert reprotrack.compare("0", "2").verdict == "identical"


def test_an_interpreter_without_reprotrack_is_recorded():
    venv.create("bare", symlinks=True)
    cli("run", "--no-mlflow", "--out", "run", "bare/bin/python", "-c", "import reprotrack; reprotrack.watch('x', 1)")
    assert reprotrack.load("run").incomplete is None


def test_a_run_without_tensors_is_told_and_never_identical():
    assert "[nothing-recorded]" in record("run", "-c", "pass").stderr
    assert reprotrack.compare("run", "run").verdict == "inconclusive"


def test_a_folder_that_cannot_be_made_is_told_and_the_script_runs():
    write("file", "")
    done = record("file/run", "-c", "print('trained'); exit(4)", code=4)
    assert (done.stdout, "NOT RECORDING" in done.stderr) == ("trained\n", True)


def test_a_full_disk_is_told_and_the_script_goes_on():
    write(
        "script.py",
        """
        import resource, time, reprotrack
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))  # writes fail as on a full disk, even for root
        for n in range(20_000):
            reprotrack.watch("n", n)
            reprotrack.step()
        time.sleep(1)
        reprotrack.step()
        print("trained")
        """,
    )
    done = record("run", "script.py")
    assert (done.stdout, done.stderr.count("NOT RECORDING"), "Traceback" in done.stderr) == ("trained\n", 1, False)
    assert reprotrack.compare("run", "run").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("args", "slug"),
    [
        (["--out", "taken", "python"], "folder-in-use"),
        (["--out", "taken/notes.txt", "python"], "folder-in-use"),
        (["no-such-program"], "cannot-run"),
        (["script.py"], "cannot-run"),
        (["--keep", "lots", "python"], "bad-option"),
        (["--name", "a\nb", "python"], "bad-option"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(args, slug):
    notes = write("taken/notes.txt", "mine")
    done = cli("run", "--no-mlflow", *args, "-c", "print('ran')", code=2)
    assert (done.stdout, len(done.stderr.splitlines()), notes.read_text()) == ("", 1, "mine")
    assert done.stderr.rstrip().endswith(f"[{slug}]")


def test_a_contained_command_that_times_out_is_killed_and_says_so():
    launch = Launch([sys.executable, "-c", "import time; time.sleep(600)"], Plan(out="run"))
    with open("log", "wb") as log:
        info = launch.run_contained(log, timeout=0.2)
    assert (info.status, info.error, info.exit_code) == ("killed", "timed out after 0.2 s", -signal.SIGTERM)


def test_a_program_that_cannot_start_fails_its_run():
    write("no-interpreter", "print(1)").chmod(0o755)
    launch = Launch(["./no-interpreter"], Plan(out="run"))
    with open("log", "wb") as log, pytest.raises(reprotrack.ReprotrackError, match="needs a #! line"):
        launch.run_contained(log)
    assert reprotrack.load("run").status == "failed"


def test_help_loads_neither_torch_nor_mlflow():
    command = [sys.executable, "-X", "importtime", "-m", "reprotrack", "--help"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"torch", "mlflow", "numpy", "pandas"}
