import pytest

from reprotrack.facts.details import Spelling
from reprotrack.facts.table import describe
from reprotrack.observed.fingerprint.arguments import PythonCommand, argument_facts, launcher_facts
from reprotrack.schema.facts import Fact
from reprotrack.trials.respell import with_argument
from tests.support.commands import write
from tests.support.facts import facts_of, facts_of_command

PARSER = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--learning-rate", dest="lr", type=float, default={lr})
    parser.add_argument("-j", type=int, default=0)
    parser.add_argument("--amp", action=argparse.BooleanOptionalAction)
    parser.add_argument("--hook", default=lambda: 0)
    fit = parser.add_subparsers(dest="mode").add_parser("fit")
    fit.add_argument("data")
    fit.add_argument("--sizes", nargs="+", type=int, default=[1])
    parser.parse_known_args()
"""


def undeclared(line):
    words = ["python", "t.py", *line.split()]
    facts = argument_facts(PythonCommand.parse(words, words[1:]), [], {}, hydra=False)
    return words, {fact.id: fact for fact in facts}


def values(facts):
    return {fact_id: fact.value for fact_id, fact in facts.items()}


def test_parsed_values_and_defaults_are_facts_and_each_can_be_set_alone():
    typed = ["--learn=1e-2", "-j4", "--no-amp", "fit", "a.csv", "--sizes", "3", "4", "--extra", "-1"]
    a, b = facts_of(PARSER.format(lr=0.1), *typed), facts_of(PARSER.format(lr=0.1), "fit", "b.csv")
    assert a.family("arg.") == {
        "lr": "0.01",
        "j": "4",
        "amp": "False",
        "hook": "<function <lambda>>",
        "mode": "fit",
        "data": "a.csv",
        "sizes": "[3, 4]",
        "extra": "-1",
    }

    def undo(name):
        return " ".join(with_argument(["python", "train.py", "fit", "b.csv"], b.get(name), a.get(name))[2:])

    assert undo("arg.lr") == "--learn=1e-2 fit b.csv"
    assert undo("arg.sizes") == "fit b.csv --sizes 3 4"
    assert undo("arg.data") == "fit a.csv"
    assert with_argument(["python", "train.py", *typed], a["arg.amp"], b["arg.amp"])[2:] == typed[:2] + typed[3:]
    assert not describe("arg.lr", a["arg.lr"], b["arg.lr"]).echo

    edited = facts_of(PARSER.format(lr=0.2), "fit", "b.csv")
    assert describe("arg.lr", b["arg.lr"], edited["arg.lr"]).echo
    assert with_argument(["python", "train.py", "fit", "b.csv"], edited["arg.lr"], b["arg.lr"]) is None


def test_click_options_are_parsed_values():
    script = """
        import click
        @click.command()
        @click.option("--fast/--slow")
        @click.option("--rate", "lr", default=0.5)
        @click.argument("data")
        def main(**_): pass
        main()
    """
    assert facts_of(script, "--fast", "a.csv").family("arg.") == {"fast": "True", "lr": "0.5", "data": "a.csv"}


def test_without_a_parser_the_words_are_split_sensibly():
    _, facts = undeclared("in.csv 7 --lr -0.5 depth=3 --fast --batch-size=8")
    assert values(facts) == {
        "arg.1": "in.csv",
        "arg.2": "7",
        "arg.lr": "-0.5",
        "arg.depth": "3",
        "arg.fast": "True",
        "arg.batch_size": "8",
    }


@pytest.mark.parametrize(
    ("candidate", "baseline"),
    [("5 5", "5 6"), ("--n 5 x=1", "--n 6 x=2 y=3"), ("a --v --k 1 --k 2", "b --k 3"), ("", "a b --c")],
)
def test_setting_every_differing_option_gives_the_other_runs_facts(candidate, baseline):
    (command, present), (_, wanted) = undeclared(candidate), undeclared(baseline)
    for name in sorted(present.keys() | wanted.keys()):
        command = with_argument(command, present.get(name), wanted.get(name)) or command
    assert values(undeclared(" ".join(command[2:]))[1]) == values(wanted)


def test_launcher_and_interpreter_options_can_be_set():
    def launched(command, original):
        python = PythonCommand.parse(original.split(), ["t.py", "--lr", "1"])
        return {fact.id: fact for fact in launcher_facts(python, command.split(), "/work")}

    one, two = (f"torchrun --standalone --nproc-per-node {n} t.py --lr 1" for n in (1, 2))
    a, b = (launched(command, "python -u t.py --lr 1")["launcher.nproc_per_node"] for command in (one, two))
    assert with_argument(two.split(), b, a) == one.split()

    optimised = "python -O t.py --lr 1"
    facts = launched(optimised, optimised)
    assert set(facts) == {"launcher.script", "launcher.python_options"}
    plain = with_argument(optimised.split(), facts["launcher.python_options"], None)
    assert plain == ["python", "t.py", "--lr", "1"]
    assert with_argument(plain, None, facts["launcher.python_options"]) == optimised.split()


def test_a_wrapper_script_is_code_and_its_own_words_cannot_be_set():
    write("train.py", "pass")
    write("go.sh", 'python train.py --lr 3 --depth "$1"\n')
    run = facts_of_command("sh", "go.sh", "4")
    assert b"--lr 3" in run.kept("code.go.sh")
    assert run.value("launcher.2") == "4"
    assert with_argument(["sh", "go.sh", "4"], run["arg.lr"], None) is None


def test_a_spelling_is_stored_in_the_strings_of_format_1():
    fact = undeclared("fit --lr=0.1 a.csv")[1]["arg.lr"]
    assert fact.detail == {"typed": '[["--lr=0.1"]]', "at": "[1]", "script": "t.py", "before": "a.csv"}
    assert Spelling.of(fact) == Spelling(typed=(("--lr=0.1",),), at=(1,), script="t.py", before="a.csv")


@pytest.mark.parametrize(
    "detail",
    [
        *({"typed": typed} for typed in ("{", "3", "[[1]]", '[["a"], []]')),
        *({"typed": '[["a"]]', "at": at} for at in ("{", "[1, 2]", '["1"]')),
    ],
)
def test_a_malformed_detail_sets_nothing(detail):
    fact = Fact("arg.x", "config", "1", detail=detail)
    assert with_argument(["python", "t.py", "a"], None, fact) is None
    assert with_argument(["python", "t.py", "a"], fact, None) is None
