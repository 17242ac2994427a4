import codecs
from pathlib import Path

import pytest

from reprotrack.audit.suite import HydraLauncher, Job, read_suite
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance

SMALLEST = "jobs:\n  - name: loop\n    command: python loop.py 5\n"
ACCENTED = SMALLEST.replace("name: loop", "name: café")


def read(content):
    path = Path("suite.yaml")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_suite(path)


def refusal(content):
    with pytest.raises(ReprotrackError) as caught:
        read(content)
    return str(caught.value)


def test_the_smallest_suite_is_named_after_its_file():
    suite = read(SMALLEST)
    assert (suite.name, suite.jobs) == ("suite", (Job("loop", "python loop.py 5"),))


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + ACCENTED.encode(),
        ACCENTED.replace("\n", "\r\n"),
        ACCENTED.replace("\n", "\r"),
        ACCENTED.replace("\n", "\r\r\n"),
        ACCENTED.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + ACCENTED.encode("utf-16-be"),
        ACCENTED.replace(": ", ":\t").replace("\n", " \t\n"),
        ACCENTED.replace("jobs", "Jobs").replace("name", "NAME"),
        f"# nightly\n---\n{ACCENTED}...\n---\n",
        ACCENTED.rstrip(),
        '{"jobs": [{"name": "café", "command": "python loop.py 5"}]}',
    ],
)
def test_files_as_people_save_them_read_the_same(content):
    assert read(content).jobs == (Job("café", "python loop.py 5"),)


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-32", 1), ("utf-32-be", 1), ("utf-16-le", 1)])
def test_another_encoding_is_refused_as_such(encoding, line):
    message = refusal(ACCENTED.encode(encoding))
    assert f"line {line}: the file's encoding is neither UTF-8 nor UTF-16" in message
    assert message.endswith("Save the file as UTF-8. [bad-suite]")


@pytest.mark.parametrize("name", ["1.10", "no", "on", "null", "0412", "1e3", "2026-01-01", "12:30"])
def test_a_name_stays_as_written(name):
    assert read(SMALLEST.replace("name: loop", f"name: {name}")).jobs[0].name == name


def test_values_that_yaml_would_retype_keep_their_meaning():
    job = read(
        """
        jobs:
          - name: a
            command: [python, x.py, 1.10, no, null, ""]
            tolerance: {atol: 1e-3, rtol: 1.E-5, ulp: 1_000}
            explain: off
            env: {FLAG: on, MASK: 010, EMPTY: "", GONE: null}
            overrides: {optim.lr: 1e-3, mode: on}
        """
    ).jobs[0]
    assert job.command == ("python", "x.py", "1.10", "no", "null", "")
    assert job.tolerance == Tolerance(ulp=1000, atol=0.001, rtol=1e-5)
    assert job.explain is False
    assert job.env == {"FLAG": "on", "MASK": "010", "EMPTY": "", "GONE": None}
    assert job.overrides == ("optim.lr=1e-3", "mode=on")


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("90", 90), ("1.5", 1.5), ("90s", 90), ("10m", 600), ("1h30m", 5400), ("2 Hours", 7200), ("none", None)],
)
def test_timeouts(written, seconds):
    assert read(f"{SMALLEST}    timeout: {written}\n").jobs[0].timeout == seconds


@pytest.mark.parametrize("written", ["0", "-1", "500ms", "1 000", "1,5", "1h30", "soon", ".nan", "1e999", "[1]", ""])
def test_a_timeout_is_never_guessed(written):
    assert "line 4: timeout is" in refusal(f"{SMALLEST}    timeout: {written}\n")


def test_a_matrix_gives_a_job_for_each_point_whatever_the_order_of_its_keys():
    one = read("jobs: [{name: m, overrides: [steps=3], matrix: {seed: [0, 1], optim.lr: [1e-3, 1.10]}}]")
    other = read("jobs: [{name: m, overrides: steps=3, matrix: {optim.lr: [1e-3, 1.10], seed: [0, 1]}}]")
    assert one.jobs == other.jobs
    assert len(one.jobs) == 4
    assert one.jobs[3] == Job("m[optim.lr=1.10,seed=1]", "python train.py", ("steps=3", "optim.lr=1.10", "seed=1"))


def test_top_level_settings_and_anchors_are_defaults():
    suite = read(
        """
        name: nightly
        command: python app.py
        overrides: [steps=3]
        env: {A: "1", B: "1"}
        tolerance: {ulp: 2}
        launcher: {name: joblib, n_jobs: 2}
        x-twice: &twice {repeats: 2, level: full}
        jobs:
          - {<<: *twice, name: a, level: light, env: {B: "2"}, overrides: [seed=1], tolerance: null}
          - {name: b}
        """
    )
    assert suite.launcher == HydraLauncher("joblib", ("hydra.launcher.n_jobs=2",))
    assert suite.jobs == (
        Job("a", "python app.py", ("steps=3", "seed=1"), {"A": "1", "B": "2"}, repeats=2, level="light"),
        Job("b", "python app.py", ("steps=3",), {"A": "1", "B": "1"}, tolerance=Tolerance(ulp=2)),
    )


def test_jobs_are_selected_by_name_matrix_or_pattern():
    suite = read("command: x\njobs: [{name: m, matrix: {s: [0, 1]}}, {name: mlp}, {name: other}]")

    def names(*patterns):
        return [job.name for job in suite.only(patterns).jobs]

    assert names("m") == ["m[s=0]", "m[s=1]"]
    assert names("m[s=1]", "other") == ["m[s=1]", "other"]
    assert names("m*") == ["m[s=0]", "m[s=1]", "mlp"]
    with pytest.raises(ReprotrackError, match='Did you mean "other"'):
        names("othr")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALLEST + "    tolerence: {ulp: 1}\n", 'line 4: a job has no key "tolerence". Did you mean "tolerance"?'),
        (SMALLEST + "    tolerance:\n      ulps: 1\n", 'line 5: tolerance has no key "ulps". Did you mean "ulp"?'),
        (SMALLEST.replace("jobs", "job"), 'line 1: a suite has no key "job". Did you mean "jobs"?'),
        (SMALLEST.replace("command", "run"), 'line 3: a job has no key "run". Did you mean "command"?'),
        (SMALLEST + "    command: other\n", 'line 4: "command" was already given on line 3'),
        (SMALLEST + "    Command: other\n", 'line 4: "command" was already given on line 3'),
        (SMALLEST + SMALLEST[6:], 'line 4: there is already a job "loop" on line 2'),
        (SMALLEST + "---\n" + SMALLEST, "line 5: a second YAML document"),
        (SMALLEST.replace("    command", "\tcommand"), "line 3: it is indented with a tab"),
        (SMALLEST.replace("    command", "\xa0\xa0\xa0\xa0command"), "line 3: it has U+00A0"),
        (SMALLEST.replace("name: ", "name:\xa0"), "line 2: it has U+00A0"),
        (f"```yaml\n{SMALLEST}```", "line 1: this is a Markdown code fence"),
        (SMALLEST.replace("    command", "\xa0\xa0command").encode("utf-16"), "line 3: it has U+00A0"),
        (SMALLEST + "\x1a", "line 4: YAML does not allow the character U+001A"),
        (SMALLEST + "    env: {A: 1, A: 2}\n", 'line 4: "A" was already given on line 4'),
        (SMALLEST + "    <<: [1]\n", 'line 4: << is "1". It must be a mapping'),
        (SMALLEST + "    env: {{a}: 1}\n", "line 4: a key must be text"),
        (SMALLEST + "    tolerance: 1e-3\n", 'line 4: tolerance is "1e-3". It must be a mapping that names'),
        (SMALLEST + "    tolerance: {atol: -1}\n", 'line 4: atol is "-1"'),
        (SMALLEST + "    tolerance: {atol: .inf}\n", 'line 4: atol is ".inf"'),
        (SMALLEST + "    repeats: 0\n", 'line 4: repeats is "0"'),
        (SMALLEST + "    repeats: 1.5\n", 'line 4: repeats is "1.5"'),
        (SMALLEST + "    matrix: {seed: []}\n", 'line 4: the matrix has no value for "seed"'),
        (SMALLEST + "    matrix:\n      seed: 0,1\n", 'line 5: seed is "0,1". It must be a list: write [0,1]'),
        (SMALLEST + "    env: [A=1]\n", "line 4: env is a list"),
        (SMALLEST + '    cwd: "a\\0"\n', "line 4: cwd holds a character"),
        (SMALLEST + "    cwd: !!python/name:os.getcwd\n", "line 4: a suite cannot use the YAML tag"),
        (SMALLEST + "    cwd: a: b\n", "line 4: this is not valid YAML"),
        ("jobs: [{name: a}]", 'the job "a" has no "command"'),
        ("jobs: [{command: a}]", 'this job has no "name"'),
        ("jobs: {a: b}", "jobs is a mapping. It must be a list"),
        ("jobs: &a [*a]", "an alias stands inside its own anchor"),
        ("jobs: [*a]", "line 1: a value that starts with * names no anchor"),
        ("jobs: []", "the suite has no jobs"),
        ("", 'a suite is a mapping with the key "jobs"'),
    ],
)
def test_a_mistake_gets_its_line_and_the_way_out(content, message):
    assert message in refusal(content)


def _doubling(item):
    levels = (f"x-{n}: &a{n} {item.replace('@', f'*a{n - 1}')}\n" for n in range(1, 60))
    return "x-0: &a0 {a: b}\n" + "".join(levels) + SMALLEST


@pytest.mark.parametrize(
    "content",
    [
        _doubling("[@, @, @, @]"),
        _doubling("{<<: [@, @, @, @]}"),
        _doubling("[@]"),
        "jobs: " + "[" * 500_000,
        "- " * 500_000,
        "".join(f"{' ' * depth}a:\n" for depth in range(1000)),
        SMALLEST + "    matrix: {" + ", ".join(f"k{n}: [0, 1, 2]" for n in range(50)) + "}",
        SMALLEST + "#" * (1 << 20),
    ],
    ids=["aliases", "merges", "nested aliases", "brackets", "dashes", "indents", "matrix", "bytes"],
)
def test_what_would_explode_is_refused(content):
    assert refusal(content).endswith("[suite-too-large]")


def test_a_missing_file_or_a_folder_is_named():
    for path in ("absent.yaml", "."):
        with pytest.raises(ReprotrackError, match=f"cannot read the suite {path}"):
            read_suite(path)
