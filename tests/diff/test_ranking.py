"""Which of the changed facts come first, on made-up records."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from reprotrack.diff.compare import compare_records
from reprotrack.diff.ranking import rules
from reprotrack.diff.ranking.roles import roles_in
from reprotrack.facts.table import Role
from reprotrack.schema.facts import Fact
from reprotrack.schema.sites import Site
from reprotrack.schema.trace_writer import TraceWriter
from tests.support.commands import reprotrack, reprotrack_json
from tests.support.made_up_runs import (
    GRADIENT,
    INIT,
    INNER,
    INPUT,
    LOSS,
    PARAMETER,
    VALIDATION,
    changed,
    nudged,
    opened,
    training,
    values,
)

RATE = Site("hyperparameter", "SGD", "lr")
OPTIONS = Site("hyperparameter", "SGD", "options")
GENERATOR_AT_START = Site("generator", "torch", "start")
GENERATOR = Site("generator", "torch")
BUFFER = Site("buffer", "bn.running_mean")
WATCHED = Site("watch", "tokens")
SECOND_INPUT = Site("input", "critic")
ON_OFF = ("False", "True")


@pytest.fixture(autouse=True)
def plain_learning_rates(monkeypatch):
    """The recorder stores a rate's own bits in place of a digest."""
    append = TraceWriter.append

    def append_plainly(self, step, slots, digests, kept, **rest):
        digests = list(digests)
        for index, slot in enumerate(slots):
            if slot.site == RATE:
                (digests[index],) = struct.unpack("<Q", kept[index])
        append(self, step, slots, digests, kept, **rest)

    monkeypatch.setattr(TraceWriter, "append", append_plainly)


def parting_at(site, change=np.negative, step=0, run=None):
    """The steps of two runs."""
    run = run or training()
    return run, changed(run, step, site, change)


def with_site(run, site, value):
    return [[*entries, (site, value)] for entries in run]


def with_sites(runs, site, before, after):
    return with_site(runs[0], site, before), with_site(runs[1], site, after)


def parting_at_new(site):
    return with_sites((training(), training()), site, values(1), values(2))


def with_generator(runs, at_start):
    runs = with_sites(runs, GENERATOR_AT_START, values(0), values(at_start))
    return with_sites(runs, GENERATOR, values(2), values(3))


def with_own_site(runs, site):
    """The candidate alone has the site, before anything else."""
    return runs[0], [[(site, values(7)), *entries] for entries in runs[1]]


def restarted():
    """From the weights after step 1, and parting one step later."""
    run = training()
    rest = changed(run, 3, INNER, np.negative)[2:]
    rest[0] = [(INIT, dict(run[1])[PARAMETER]), *rest[0]]
    return run, rest


def fact(name, value):
    if isinstance(value, Fact):
        return replace(value, id=name)
    if name.startswith(("arg.", "config.")):
        return Fact(name, "config", value, detail={"typed": json.dumps([[value]])})
    return Fact(name, "environment", value)


def switched_at(step):
    return "a", Fact("", "environment", "a", changes=((step, "b"),))


def records(runs, changes, same=None, **options):
    """`changes` maps ids to (baseline, candidate): a value, a file's content, a Fact, or None for no such fact."""
    for side, steps in enumerate(runs):
        given = {"observed.device": "cpu", **(same or {})}
        given |= {name: pair[side] for name, pair in changes.items() if pair[side] is not None}
        contents = [name for name in given if name.startswith(("code.", "file.")) and not isinstance(given[name], Fact)]
        files = {name: given.pop(name) for name in contents}
        yield opened(steps, [fact(name, value) for name, value in given.items()], files, **options)


def ranked(runs, changes, same=None, **options):
    return compare_records(*records(runs, changes, same, **options))


def ids(suspects):
    return [suspect.id for suspect in suspects]


def edited(name, before, after):
    """The file's entry among the suspects or the folded differences."""
    result = ranked(parting_at(INNER), {name: (before, after)})
    (found,) = result.suspects + result.folded
    return found


def case(runs, name, pair, score, reason, same=None, beside=None, **options):
    return pytest.param(runs, {name: pair, **(beside or {})}, same, options, score, reason, id=f"{name}: {reason}")


GROSS = parting_at(INNER)
ROUNDED = parting_at(INNER, nudged)
LATE = parting_at(INNER, step=3)
DOUBLE = parting_at(INNER, np.float64)
HALVED = parting_at(INNER, lambda array: array[:3])
SUBNORMAL = parting_at(INNER, np.zeros_like, run=changed(training(), 0, INNER, lambda _: np.float32([1e-40])))
RATES = with_sites(parting_at(PARAMETER), RATE, np.float64(0.1), np.float64(0.25))
NO_GRADIENTS = [[entry for entry in entries if entry[0] != GRADIENT] for entries in training()]
AB = ("a", "b")
UNREAD = Fact("", "config", None, "it could not be printed")
TAGGED = tuple(Fact("", "code", "1f", detail={"tag": f"key:{mac}"}) for mac in AB)
LOOKED_UP = tuple(Fact("", "data", value, detail={"opened": "no"}) for value in AB)
RATES_DIFFER = "the learning rate is 0.1 → 0.25 at this step"
BY_ROUNDING = "the difference is the size of rounding"
SPLITS = "sets how sums are split among threads"

# In the order of the table. A score is the fact's prior times the factors.
CASES = [
    case(ROUNDED, "lib.cublas", AB, 0, "it concerns CUDA, and these runs did not use it"),
    case(GROSS, "arg.run_name", AB, 0, "labels the run or its outputs"),
    case(GROSS, "backend.nnpack", switched_at(2), 0, "it differs only from step 2 on"),
    case(GROSS, "code.a.py", ("f()\n", "\ufeff# Why.\r\nf( )\r\n"), 0, "only comments or layout changed"),
    case(GROSS, "file.c.yaml", ("a: 1\n", "a:  1  # why\n"), 0, "its keys and values are the same"),
    case(GROSS, "modified.a.csv", AB, 0, "the file's samples differ too", beside={"file.a.csv": AB}),
    case(restarted(), "file.last.ckpt", (None, "weights"), 0, "it comes with a restart from a checkpoint"),
    case(LATE, "backend.nnpack", switched_at(4), 0.7 * 20, "selects the CPU's kernels; it changed at step 4"),
    case(RATES, "arg.lr", ("0.1", "0.25"), 0.7 * 10 * 5, "these are the learning rates in the trace"),
    case(RATES, "arg.x", ("10", "4"), 0.7 * 3 * 2, "the learning rate changed by the same factor"),
    case(DOUBLE, "arg.x", ("32", "64"), 0.7 * 6 * 2, "it matches the dtypes in the trace"),
    case(HALVED, "arg.x", ("6", "3"), 0.7 * 6 * 2, "it matches the shapes in the trace"),
    case(HALVED, "arg.x", ("2", "4"), 0.7 * 3 * 2, "a size in the trace changed by the same factor"),
    case(LATE, "arg.x", ("[1, 9]", "[1, 3]"), 0.7 * 4 * 2, "3 is the step at which the runs part"),
    case(LATE, "arg.x", ("4", "9"), 0.7 * 2 * 2, "its value is next to step 3, where the runs part"),
    case(
        LATE,
        "arg.pool_size",
        ("3", "9"),
        0.7 * 5 * 0.3,
        "a module's output differs first, but the first steps were equal",
    ),
    case(DOUBLE, "arg.amp", ON_OFF, 0.7 * 10, "the dtype differs"),
    case(SUBNORMAL, "arg.flush_denormal", ON_OFF, 0.7 * 4 * 8, "the difference is as small as subnormal numbers"),
    case(ROUNDED, "lib.cublas", AB, 0.8 * 8, f"computes matrix products; {BY_ROUNDING}", {"observed.device": "cuda"}),
    case(
        parting_at(INNER, lambda array: array * 1.001),
        "arg.tf32",
        ON_OFF,
        0.7 * 4,
        "the difference is the size of a lower precision",
    ),
    case(GROSS, "arg.tf32", ON_OFF, 0.7 * 3, "the difference was not kept, and may be rounding", keep=False),
    case(GROSS, "arg.tf32", ON_OFF, 0.7, "nothing in the traces points to it"),
    case(parting_at(INIT), "arg.pretrained", AB, 0.7 * 5, "the initial weights differ"),
    case(parting_at(INIT), "arg.vocab", AB, 0.7 * 3, "the initial weights differ"),
    case(parting_at(INPUT), "arg.shuffle", ON_OFF, 0.7 * 5, "the input differs"),
    case(parting_at(INPUT), "arg.num_workers", AB, 0.7 * 3, "the input differs"),
    case(parting_at_new(SECOND_INPUT), "arg.activation", AB, 0.7 * 3, "a later input differs first"),
    case(GROSS, "code.models/vit.py", ("f()", "g()"), 0.6 * 5, "a module's output differs first"),
    case(parting_at(LOSS), "arg.label_smoothing", AB, 0.7 * 5, "the loss differs first"),
    case(parting_at(LOSS), "arg.accumulate", AB, 0.7 * 3, "the loss differs first"),
    case(parting_at(GRADIENT), "arg.clip", AB, 0.7 * 5, "a gradient differs first"),
    case(parting_at(GRADIENT), "arg.criterion", AB, 0.7 * 2, "a gradient differs first"),
    case(
        parting_at(PARAMETER, run=NO_GRADIENTS),
        "arg.clip",
        AB,
        0.7 * 5,
        "the gradients were not recorded, and may differ",
    ),
    case(parting_at(PARAMETER), "arg.momentum", AB, 0.7 * 5, "the optimizer's step differs first"),
    case(RATES, "arg.scheduler", AB, 0.7 * 5, RATES_DIFFER),
    case(RATES, "arg.epochs", AB, 0.7 * 3, RATES_DIFFER),
    case(parting_at_new(BUFFER), "arg.bn_momentum", AB, 0.7 * 5, "a buffer differs first"),
    case(parting_at_new(WATCHED), "arg.temperature", AB, 0.7 * 3, "a watched value differs first"),
    case(GROSS, "arg.x", AB, 0.7 * 2, "nothing rules it out"),
    case(with_generator(GROSS, 1), "arg.seed", AB, 0.7 * 3, "a random generator is in another state"),
    case(
        with_own_site(GROSS, VALIDATION),
        "arg.val_every",
        AB,
        0.7 * 5,
        "one run alone ran modules without gradients by then",
    ),
    case(with_generator(GROSS, 0), "arg.num_workers", AB, 0.7 * 2, "a random generator began equal and has parted"),
    case(
        with_own_site(GROSS, Site("gradient", "head.bias")),
        "arg.freeze",
        AB,
        0.7 * 2,
        "one run has sites that the other lacks",
    ),
    case(GROSS, "arg.clip", ("1", UNREAD), 0.7 * 0.2, "one run could not tell its value, so it may be equal"),
    case(
        GROSS,
        "file.cache.csv",
        AB,
        0.8 * 0.2,
        "it may be a cache of a changed file that the script only looked up; 1 of its 1 lines changed, first line 1",
        beside={"file.rows.csv": LOOKED_UP},
    ),
    case(GROSS, "code.loss.py", TAGGED, 0.6 * 0.1, "only text that was hidden as a secret changed"),
    case(GROSS, "code.loss.py", ('"A."\nf()', '"B."\nf()'), 0.6 * 0.1, "only docstrings, comments or layout changed"),
    case(
        parting_at(GRADIENT, nudged),
        "env.OMP_NUM_THREADS",
        AB,
        0.8 * 8 * 0.2,
        f"{SPLITS}; {BY_ROUNDING}, but no threads.* fact changed with it",
        {"threads.torch": "1"},
    ),
    case(
        GROSS,
        "backend.mha_fastpath",
        ON_OFF,
        0.8 * 0.2,
        "selects the attention kernel; no module is named like the layers that it acts on",
        {"observed.modules": "Linear, ReLU"},
    ),
    case(GROSS, "arg.pin_memory", ON_OFF, 0.7 * 0.2, "its name suggests that it only moves data"),
    case(GROSS, "arg.eval_iters", AB, 0.7 * 0.2, "its name suggests validation, and training differs"),
    case(LATE, "arg.momentum", AB, 0.7 * 0.3, "the first steps were equal"),
    case(GROSS, "arg.threads", AB, 0.7 * 0.5, "these tensors may be too small to be split"),
    case(
        GROSS,
        "cpu.model",
        AB,
        0.5 * 0.1,
        "decides which kernels run; the modules did not run on the CPU",
        {"observed.device": "cuda"},
    ),
]


@pytest.mark.parametrize(("runs", "changes", "same", "options", "score", "reason"), CASES)
def test_a_rule_gives_its_factor_and_its_reason(runs, changes, same, options, score, reason):
    result = ranked(runs, changes, same, **options)
    found, *others = sorted(result.suspects + result.folded, key=lambda suspect: suspect.id != next(iter(changes)))
    assert len(others) == len(changes) - 1
    assert (found.score, found.reason) == (pytest.approx(score), reason)
    assert bool(result.folded) == (score == 0)


def test_every_rule_has_a_case(monkeypatch):
    applied = set()
    rules_for = rules.rules_for

    def noting(change, evidence):
        applied.update(rules_for(change, evidence))
        return rules_for(change, evidence)

    monkeypatch.setattr(rules, "rules_for", noting)
    for runs, changes, same, options, _, _ in (case.values for case in CASES):
        ranked(runs, changes, same, **options)
    assert applied == set(rules.RULES)


@pytest.mark.parametrize(
    ("runs", "leaders"),
    [
        (parting_at(INIT), ["arg.activation", "arg.seed"]),
        (parting_at(INPUT), ["arg.shuffle"]),
        (GROSS, ["arg.activation"]),
        (parting_at(LOSS), ["arg.smoothing"]),
        (parting_at(GRADIENT), ["arg.clip"]),
        (parting_at(PARAMETER), ["arg.momentum"]),
        (with_sites(parting_at(PARAMETER, nudged), OPTIONS, values(1), values(2)), ["arg.momentum"]),
        (parting_at(GRADIENT, nudged), ["arg.threads"]),
    ],
)
def test_the_place_of_the_first_difference_picks_among_options(runs, leaders):
    names = ["seed", "shuffle", "activation", "smoothing", "clip", "momentum", "threads", "log_every", "x", "outdir"]
    result = ranked(runs, {f"arg.{name}": AB for name in names})
    assert [suspect.id for suspect in result.suspects if suspect.score == result.suspects[0].score] == leaders
    assert (result.suspects[-1].id, ids(result.folded)) == ("arg.log_every", ["arg.outdir"])


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("MultiStepLR", Role.SCHEDULE),
        ("already", Role.UNKNOWN),
        ("optim.weight-decay", Role.OPTIMIZER),
        ("eval_batch_size", Role.VALIDATION | Role.DATA),
        ("val_split", Role.DATA),
    ],
)
def test_roles_come_from_whole_words(name, roles):
    assert roles_in(name) == roles


def test_with_every_difference_folded_the_answer_says_no_more_than_that():
    a, b = records(ROUNDED, {"lib.cublas": AB, "host.name": AB})
    answer = reprotrack_json("compare", a.folder, b.folder)
    assert (answer["suspects"], [item["id"] for item in answer["folded"]]) == ([], ["lib.cublas", "host.name"])
    assert "no recorded fact that could matter differs" in reprotrack("compare", a.folder, b.folder, code=1).stdout


def test_a_setting_is_shown_with_its_values_at_the_step_at_which_it_changed():
    result = ranked(LATE, {"backend.nnpack": switched_at(3), "package.torch": ("1", "2")})
    assert [(suspect.id, suspect.baseline, suspect.candidate) for suspect in result.suspects] == [
        ("backend.nnpack", "a", "b"),
        ("package.torch", "1", "2"),
    ]


@pytest.mark.parametrize(
    ("runs", "root", "root_values", "echo", "echo_values", "likelihood"),
    [
        (ROUNDED, "env.OMP_NUM_THREADS", ("1", "9"), "threads.torch", ("1", "2"), "probably"),
        (parting_at(INIT), "env.FOLD", (None, "2"), "seed.torch", ("0", "2"), "probably"),
        (
            parting_at(PARAMETER),
            "arg.b2",
            ("0.9", "0.8"),
            "observed.optimizer.Adam.betas",
            ("(0, 0.9)", "(0, 0.8)"),
            "probably",
        ),
        (
            parting_at(PARAMETER),
            "file.c.yaml",
            ("m: 0.5", "m: 0.9"),
            "observed.optimizer.SGD.momentum",
            ("0.5", "0.9"),
            "probably",
        ),
        (ROUNDED, "arg.flush", ON_OFF, "backend.flush_denormal", ON_OFF, "probably"),
        (DOUBLE, "arg.amp", ON_OFF, "backend.autocast.cpu", ("off", "bfloat16"), "probably"),
        (ROUNDED, "arg.quick", ON_OFF, "backend.flush_denormal", ON_OFF, "possibly"),
        (ROUNDED, "code.model.py", ("f()", "g()"), "backend.flush_denormal", ON_OFF, "possibly"),
        (ROUNDED, "package.torch", ("1", "2"), "backend.nnpack", ON_OFF, "possibly"),
    ],
)
def test_a_root_comes_before_its_echo(runs, root, root_values, echo, echo_values, likelihood):
    result = ranked(runs, {root: root_values, echo: echo_values, "arg.clip": AB, "arg.log_every": AB})
    suspects = {suspect.id: suspect for suspect in result.suspects}
    assert result.suspects[0].id == root
    assert (suspects[echo].echo_of, suspects[echo].reason) == (root, f"{likelihood} an effect of {root}")


def test_no_option_is_taken_to_have_changed_the_cpu():
    result = ranked(ROUNDED, {"cpu.capability": ("AVX2", "AVX512"), "arg.x": AB})
    assert [(suspect.id, suspect.echo_of) for suspect in result.suspects] == [("cpu.capability", None), ("arg.x", None)]


def test_an_option_stays_a_suspect_whatever_the_source_seems_to_do_with_it():
    source = "np.savez('cache.npz', x=args.scale)\nfit(np.load('cache.npz'))\n"
    result = ranked(parting_at(INPUT), {"arg.scale": ("1", "2")}, {"code.train.py": source})
    assert ids(result.suspects) == ["arg.scale"]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("code.a.py", '"""--lr=X  [default: 1]"""', '"""--lr=X  [default: 2]"""'),
        ("code.a.py", "print(x)", "print(x, model(x))"),
        ("code.a.py", "x = 1", "x = 1.0"),
        ("code.a.py", "x = '''\n# a\n'''", "x = '''\n# b\n'''"),
        (
            "code.a.py",
            "def f(x):\n    # type: (int) -> int\n    pass",
            "def f(x):\n    # type: (float) -> int\n    pass",
        ),
        ("code.a.py", b"# coding: latin-1\nx = '\xc3\xa9'", b"# coding: utf-8\nx = '\xc3\xa9'"),
        ("code.a.py", "if x:\n    f()\ng()", "if x:\n    f()\n    g()"),
        ("code.a.py", "def f(:  # a", "def f(:  # b"),
        ("code.kernel.cu", "#define BLOCK 32", "#define BLOCK 64"),
        ("code.run.sh", "#SBATCH -c 2\ntrain", "#SBATCH -c 4\ntrain"),
        ("file.c.yaml", "a: 1\nb: 2", "b: 2\na: 1"),
        ("file.c.yaml", "a: 1", "a: 1.0"),
        ("file.c.yaml", "1: a\n'1': c", "1: b\n'1': c"),
        ("file.model.yaml", "name: resnet18", "name: resnet50"),
    ],
)
def test_an_edit_that_may_matter_is_never_folded(name, before, after):
    assert edited(name, before, after).score > 0


def test_a_source_edit_is_shown():
    a, b = records(GROSS, {"code.a.py": ("def act(x):\n    return relu(x)\n", "def act(x):\n    return gelu(x)\n")})
    (suspect,) = reprotrack_json("compare", a.folder, b.folder)["suspects"]
    assert suspect["lines"] == ["@@ -1,2 +1,2 @@", " def act(x):", "-    return relu(x)", "+    return gelu(x)"]
    assert "+    return gelu(x)" in reprotrack("compare", a.folder, b.folder, code=1).stdout


def test_changed_lines_keep_their_numbers_in_a_long_file():
    lines = [f"x{number}\n" for number in range(9_000)]
    found = edited("file.a.txt", "".join(lines), "".join([*lines[:7_000], "y\n", *lines[7_001:]]))
    assert found.lines == ("@@ -6999,5 +6999,5 @@", " x6998", " x6999", "-x7000", "+y", " x7001", " x7002")


def test_a_long_diff_is_cut():
    lines = edited("file.a.txt", "a\n" * 300, "b\n" * 300).lines
    assert (len(lines), lines[-1]) == (401, "@@ and more @@")
    assert edited("file.a.txt", "a\n" * 5_000, "b\n").lines == ("@@ too many changes to list, from line 1 on @@",)


def test_a_copy_that_is_not_utf_8_has_no_diff():
    found = edited("file.c.yaml", "a: 1\n".encode("utf-16"), "a: 2\n".encode("utf-16"))
    assert (found.lines, found.keys, found.reason) == ((), (), "nothing rules it out")


@pytest.mark.parametrize(
    ("name", "template", "momenta"),
    [
        ("c.yaml", "title: TITLE\noptim:\n  momentum: VALUE\n", ("0.5", "0.9")),
        ("C.JSON", '\ufeff{"title": "TITLE",\r\n "optim": {"momentum": VALUE}}', ("0.5", "0.9")),
        ("c.toml", "title = 'TITLE'\n[optim]\nmomentum = VALUE\n", ("0.5", "0.9")),
        ("c.ini", "title = TITLE\n[optim]\nmomentum = VALUE\n", ('"0.5"', '"0.9"')),
    ],
)
def test_a_config_file_is_judged_by_its_best_changed_key(name, template, momenta):
    texts = [template.replace("TITLE", title).replace("VALUE", value) for title, value in (("a", "0.5"), ("b", "0.9"))]
    (suspect,) = ranked(parting_at(PARAMETER), {f"file.{name}": texts}).suspects
    assert suspect.reason == "optim.momentum: the optimizer's step differs first"
    assert list(map(tuple, suspect.keys)) == [("title", '"a"', '"b"'), ("optim.momentum", *momenta)]


@pytest.mark.parametrize(
    ("after", "summary"),
    [
        ("a\nhidden\nc\n", "1 of its 3 lines changed, first line 2"),
        ("a\nprivate\nc\nhidden\n", "it has 4 lines in place of 3, the first change in line 4"),
        ("c\nprivate\na\n", "its lines are in another order"),
        ("a\r\nprivate\r\nc\r\n", "only its line endings or encoding changed"),
    ],
)
def test_a_data_file_is_located_but_never_quoted(after, summary):
    (suspect,) = ranked(parting_at(INPUT), {"file.rows.csv": ("a\nprivate\nc\n", after)}).suspects
    assert (suspect.reason, suspect.lines, suspect.keys) == (f"the input differs; {summary}", (), ())


def aliases(first, line):
    """Sixty lines, each of which doubles the one before."""
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('*', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        pytest.param("file.c.yaml", aliases("[1]", "[*, *]"), id="aliases"),
        pytest.param("file.c.yaml", aliases("{x: 1}", "{<<: [*, *]}"), id="merges"),
        pytest.param("file.c.yaml", "a: &a [*a]\n", id="a circle"),
        pytest.param("file.c.yaml", "a: !!python/object/apply:os.abort []\n", id="a call"),
        pytest.param("file.c.json", "[" * 50_000, id="deep JSON"),
        pytest.param("code.c.py", "x = " + "1 + " * 5_000 + "1\n", id="a long sum"),
        pytest.param("code.c.py", "f(" + "g(" * 150 + ")" * 151 + "\n", id="deep calls"),
        pytest.param("code.c.py", "x = 0x" + "f" * 5_000 + "\n", id="a huge number"),
    ],
)
def test_a_file_that_is_hard_to_parse_stays_a_suspect(name, text):
    assert edited(name, text, text + "b: int = f()\n").score > 0
