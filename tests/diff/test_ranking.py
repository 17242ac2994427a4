import json
import struct

import numpy as np
import pytest

from reprotrack.diff.compare import compare_records
from reprotrack.report.comparison import comparison_json, comparison_text
from reprotrack.schema.facts import Fact
from reprotrack.schema.sites import Site
from reprotrack.schema.trace_writer import TraceWriter
from tests.support.made_up_runs import GRADIENT, INIT, INNER, INPUT, LOSS, PARAMETER, changed, nudged, opened, training

CPU = Fact("observed.device", "config", "cpu")
SCRIPT = """
import torch
torch.manual_seed(args.a)
loader = DataLoader(items, shuffle=args.b)
model = torch.nn.Sequential(torch.nn.Dropout(args.c))
criterion = torch.nn.CrossEntropyLoss(label_smoothing=args.d)
torch.nn.utils.clip_grad_norm_(weights, args.e)
optimizer = torch.optim.SGD(weights, momentum=args.f)
torch.set_num_threads(args.g)
print(args.h)
"""


def gross(array):
    return -array


def fact(name, value, **more):
    if name.startswith(("arg.", "config.")):
        return Fact(name, "config", value, detail={"typed": json.dumps([[value]])}, **more)
    return Fact(name, "environment", value, **more)


def ranked(run, changes=None, files=None, baseline=None, same=(CPU,)):
    """`changes` and `files` map ids to (baseline, candidate)."""
    sides = [
        opened(
            steps,
            [*same, *(fact(name, pair[side]) for name, pair in (changes or {}).items() if pair[side] is not None)],
            {name: pair[side] for name, pair in (files or {}).items()},
        )
        for side, steps in enumerate([baseline or training(), run])
    ]
    return compare_records(*sides)


def ids(suspects):
    return [suspect.id for suspect in suspects]


@pytest.mark.parametrize(
    ("site", "change", "cause"),
    [
        (INIT, gross, "a"),
        (INPUT, gross, "b"),
        (INNER, gross, "c"),
        (LOSS, gross, "d"),
        (GRADIENT, gross, "e"),
        (PARAMETER, gross, "f"),
        (INNER, nudged, "g"),
    ],
)
def test_the_trace_picks_among_options_whose_names_say_nothing(site, change, cause):
    options = {f"arg.{name}": (f"{name}1", f"{name}2") for name in "abcdefgh"}
    result = ranked(changed(training(), 0, site, change), options, {"code.train.py": (SCRIPT, SCRIPT)})
    assert result.suspects[0].id == f"arg.{cause}"
    assert ids(result.folded) == ["arg.h"]


def test_a_cuda_fact_cannot_explain_a_cpu_run():
    run, changes = changed(training(), 0, INNER), {"lib.cublas": ("12.1", "12.4"), "host.name": ("a", "b")}
    on_cpu = ranked(run, changes)
    assert (ids(on_cpu.suspects), ids(on_cpu.folded)) == ([], ["lib.cublas", "host.name"])
    assert "nondeterminism" in comparison_text(on_cpu)
    assert ids(ranked(run, changes, same=[Fact("observed.device", "config", "cuda")]).suspects) == ["lib.cublas"]


def test_a_root_comes_before_its_echo():
    source = "import torch\ntorch.set_flush_denormal(args.quick)\nfit(args.other)"
    changes = {"arg.quick": ("False", "True"), "arg.other": ("1", "2"), "backend.flush_denormal": ("False", "True")}
    result = ranked(changed(training(), 0, INNER), changes, {"code.train.py": (source, source)})
    assert result.suspects[0].id == "arg.quick"
    assert {suspect.id: suspect.echo_of for suspect in result.suspects}["backend.flush_denormal"] == "arg.quick"


def test_a_setting_is_judged_by_the_step_at_which_it_changed():
    def settings(*steps):
        names = ("backend.mkldnn.enabled", "backend.flush_denormal")
        return [
            CPU,
            *(fact(name, "a", changes=((step, "b"),) * bool(step)) for name, step in zip(names, steps, strict=True)),
        ]

    baseline = opened(training(9), [*settings(0, 0), fact("package.torch", "1")])
    candidate = opened(changed(training(9), 4, INNER), [*settings(4, 7), fact("package.torch", "2")])
    result = compare_records(baseline, candidate)
    assert ids(result.suspects) == ["backend.mkldnn.enabled", "package.torch"]
    assert (result.suspects[0].baseline, result.suspects[0].candidate) == ("a", "b")
    assert ids(result.folded) == ["backend.flush_denormal"]


def test_a_number_equal_to_the_first_step_counts():
    result = ranked(
        changed(training(), 3, INPUT, gross),
        {"arg.p": ("7", "8"), "arg.q": ("3", "9"), "arg.eval_batch_size": ("3", "9")},
    )
    assert ids(result.suspects) == ["arg.q", "arg.p", "arg.eval_batch_size"]


def test_the_learning_rates_in_the_trace_name_the_option(monkeypatch):
    rate, append = Site("hyperparameter", "SGD", "lr"), TraceWriter.append

    def plain_values(self, step, slots, digests, kept, **rest):
        append(self, step, slots, [*digests[:-1], struct.unpack("<Q", kept[-1])[0]], kept, **rest)

    monkeypatch.setattr(TraceWriter, "append", plain_values)
    a, b = ([[*entries, (rate, np.float64(lr))] for entries in training()] for lr in (0.1, 0.25))
    changes = {"arg.momentum": ("0.5", "0.9"), "arg.x": ("0.1", "0.25")}
    assert ids(ranked(changed(b, 0, PARAMETER, gross), changes, baseline=a).suspects) == ["arg.x", "arg.momentum"]


def test_a_label_is_a_suspect_once_it_seeds_the_run():
    def result(source):
        files = {"code.train.py": (source, source)}
        return ranked(changed(training(), 0, INIT, gross), {"arg.run_name": ("a", "b")}, files)

    assert ids(result("print(args.run_name)").suspects) == []
    assert ids(result("torch.manual_seed(crc32(args.run_name))").suspects) == ["arg.run_name"]


def test_source_edits_are_shown_and_those_that_cannot_matter_folded():
    main = "import a, b, c\nfit(a.act(x))\nb.show(x)\nc.go()\n"
    files = {
        "code.train.py": (main, main),
        "code.a.py": ("def act(x):\n    return relu(x)\n", "def act(x):\n    return gelu(x)\n"),
        "code.b.py": ("def show(x):\n    print(x)\n", "def show(x):\n    print('x is', x.mean())\n"),
        "code.c.py": ("def go():\n    fit()\n", '\ufeff# Why.\r\ndef go():\r\n    """Go."""\r\n    fit( )\r\n'),
    }
    result = ranked(changed(training(), 0, INNER, gross), files=files)
    assert (ids(result.suspects), ids(result.folded)) == (["code.a.py"], ["code.b.py", "code.c.py"])
    assert result.suspects[0].lines == ("@@ -1,2 +1,2 @@", " def act(x):", "-    return relu(x)", "+    return gelu(x)")
    assert "+    return gelu(x)" in comparison_text(result)


def test_changed_lines_keep_their_numbers_in_a_long_file():
    lines = [f"x{number} = {number}\n" for number in range(9_000)]
    edited = [*lines[:7_000], "fit()\n", *lines[7_001:]]
    result = ranked(changed(training(), 0, INNER), files={"file.a.txt": ("".join(lines), "".join(edited))})
    assert result.suspects[0].lines[:2] == ("@@ -6999,5 +6999,5 @@", " x6998 = 6998")


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("c.yaml", "optim:\n  momentum: %s\ntitle: %s\n"),
        ("C.JSON", '\ufeff{"optim": {"momentum": %s},\r\n "title": "%s"}'),
        ("c.ini", "title = %.0s%s\n[optim]\nmomentum = X\n"),
    ],
)
def test_a_config_file_is_judged_by_its_changed_keys(name, template):
    source = f"cfg = load('{name}')\nSGD(weights, **cfg['optim'])\nprint(cfg['title'])"

    def result(momentum):
        texts = [(template % (value, title)).replace("X", value) for value, title in (("0.5", "a"), (momentum, "b"))]
        return ranked(changed(training(), 0, PARAMETER), files={"code.t.py": (source, source), f"file.{name}": texts})

    suspect = result("0.9").suspects[0]
    assert suspect.reason.startswith("optim.momentum: ")
    assert sorted(key for key, _, _ in suspect.keys) == ["optim.momentum", "title"]
    assert (ids(result("0.5").suspects), ids(result("0.5").folded)) == ([], [f"file.{name}"])


def test_a_data_file_is_located_but_never_quoted():
    result = ranked(
        changed(training(), 2, INPUT, gross), files={"file.rows.csv": ("a\nprivate\nc\n", "a\nhidden\nc\n")}
    )
    assert "first line 2" in result.suspects[0].reason
    assert "hidden" not in comparison_text(result, everything=True) + json.dumps(comparison_json(result))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("file.c.yaml", "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))),
        (
            "file.c.yaml",
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
        ),
        ("file.c.yaml", "a: &a [*a]\n"),
        ("file.c.yaml", "a: !!python/object/apply:os.abort []\n"),
        ("file.c.json", "[" * 50_000),
        ("code.c.py", "x = " + "1 + " * 5_000 + "1\n"),
        ("code.c.py", "f(" + "g(" * 150 + ")" * 151 + "\n"),
        ("code.c.py", "def f(:\n"),
    ],
    ids=range(8),
)
def test_hostile_files_stay_suspects(name, text):
    assert ids(ranked(changed(training(), 0, INNER), files={name: (text, text + "b: int = f()\n")}).suspects) == [name]
