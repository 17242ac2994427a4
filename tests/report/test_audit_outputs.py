import html
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from reprotrack.diff.compare import compare_records
from reprotrack.report.audit import audit_text, job_details
from reprotrack.report.audit_markdown import audit_description, audit_markdown
from reprotrack.report.junit import junit_xml
from reprotrack.report.markdown_syntax import escaped
from reprotrack.report.run_description import description
from reprotrack.results.audit import Audit, Blessing, JobResult, timestamp
from reprotrack.results.explanation import Cause, Change, Explanation
from reprotrack.results.public_comparison import public_comparison
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.sites import Site
from tests.support.audits import made_up_run
from tests.support.records import write_record

MARKUP = "a|b <b>&amp; net.__init__ [x](y) `c` *d* ~~e~~ \\ ]]> \"q\" 'r'"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def audit(*jobs, suite="nightly"):
    return Audit(suite=suite, started=timestamp(0), seconds=2.5, folder="folder", jobs=jobs)


def failed(text):
    blessing = Blessing(text, text, text, "id", text, "hash", text, timestamp(0), text)
    return JobResult(text, "crashed", text, baseline=blessing, notes=(text,), log=text, output=text, next=text)


def structure(markdown):
    return [(token.type, [child.type for child in token.children or ()]) for token in MARKDOWN.parse(markdown)]


def test_junit_shows_a_job_that_was_not_judged_as_an_error():
    verdicts = ("identical", "blessed", "diverged", "timed_out", "no_baseline")
    root = ElementTree.fromstring(junit_xml(audit(*(JobResult(verdict, verdict, "why") for verdict in verdicts))))
    assert [root[0].get(total) for total in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "0"]
    assert [case[0].tag for case in root.iter("testcase")] == ["system-out"] * 2 + ["failure"] * 2 + ["error"]


def test_junit_holds_any_text():
    case = ElementTree.fromstring(junit_xml(audit(failed(MARKUP + "é\x1b\0\uffff\udc80"))).encode())[0][0]
    assert case.get("name") == case[0].get("message") == MARKUP + r"é\x1b\x00\uffff\udc80"


@given(st.text(st.sampled_from("ab1 \\`*_[]()<>&|~#!$@:/.;-+=w\"'é"), max_size=40))
def test_escaped_text_renders_as_itself(text):
    rendered = MARKDOWN.renderInline(f"x{escaped(text)}x")
    assert "<" not in rendered
    assert html.unescape(rendered) == f"x{text}x"


def test_users_text_does_not_change_the_summarys_structure():
    text = f"{MARKUP}\n```\n# title\n| a |"
    assert structure(audit_markdown(audit(failed(text), suite=text))) == structure(audit_markdown(audit(failed("x"))))


def test_a_long_summary_keeps_the_failures():
    jobs = [JobResult(f"job{number}", "identical", "identical") for number in range(500)]
    markdown = audit_markdown(audit(*jobs, JobResult("last", "diverged", "diverged")), max_bytes=1000)
    assert len(markdown) <= 1000
    assert "1 failed, 500 passed" in markdown
    assert "| last | **failed** |" in markdown


def test_the_terminal_leads_with_the_verdict_and_the_worst_job():
    lines = audit_text(audit(JobResult("a", "identical", "fine"), JobResult("b", "no_baseline", "none"))).splitlines()
    assert lines[0] == "INCONCLUSIVE  nightly: 1 inconclusive, 1 passed"
    assert lines[2].split() == ["inconclusive", "b", "none"]


def test_the_terminal_shows_all_that_is_known_of_a_failed_job():
    job = replace(failed("x"), output="one\ntwo", link="http://host/#/run")
    assert audit_text(replace(audit(job), link="http://host/#/audit"), needs_ui=True).splitlines()[2:] == [
        "failed        x   x",
        "              Baseline  x, blessed by x on 1970-01-01: x",
        "              Note      x",
        "              Output    one",
        "                        two",
        "              Log       x",
        "              Run       http://host/#/run",
        "              Next      x",
        "",
        "Files     folder",
        "MLflow    http://host/#/audit",
        "          (`reprotrack ui` serves these links)",
    ]


def test_a_confirmed_cause_replaces_the_suspects_and_a_cleared_one_is_dropped():
    comparison = public_comparison(compare_records(made_up_run(1), made_up_run(2)))

    def details(explanation):
        return job_details(JobResult("job", "diverged", "", comparison=comparison, explanation=explanation))

    fact = ("env.SCALE", "environment", "1", "2")
    confirmed = Explanation("confirmed", "", "a", "b", causes=(Cause(*fact),), trials=3, fix=("export SCALE=1",))
    cleared = Explanation("unexplained", "none helps", "a", "b", cleared=(Change(*fact),))
    assert details(None) == [("Suspect", "env.SCALE  1 → 2")]
    assert details(confirmed) == [("Cause", "env.SCALE  1 → 2   (confirmed in 3 trials)"), ("Fix", "export SCALE=1")]
    assert details(cleared) == [("Explain", "unexplained: none helps")]


def test_the_summary_in_mlflow_links_without_the_servers_address():
    night = replace(
        audit(JobResult("a", "identical", "fine", link="http://host/#/runs/1")), link="http://host/#/runs/0"
    )
    assert audit_description(night, 5000) == "**PASSED** nightly: 1 passed\n\n- passed [a](#/runs/1): fine\n"


def test_a_description_leads_with_the_verdict_and_the_link():
    records = [
        open_record(
            write_record(name, [[(Site("forward", MARKUP), np.float32(n))]], [Fact("config.lr", "config", str(n))])
        )
        for n, name in enumerate(("base", "new"))
    ]
    comparison = compare_records(*records)
    lines = MARKDOWN.render(description(comparison, None, "#/runs/a (b)")).splitlines()
    assert "<strong>DIVERGED</strong>" in lines[0]
    assert '<a href="#/runs/a%20%28b%29">' in lines[0]
    assert "not confirmed: config.lr  0 → 1" in lines[1]
    assert MARKUP in html.unescape(lines[2])

    long = replace(comparison, verdict="inconclusive", reason="<" * 9999)
    long = replace(long, baseline=replace(long.baseline, name="<" * 9999))
    assert len(description(long, Explanation("unexplained", "<" * 9999, "a", "b", fix=("<" * 9999,))).encode()) <= 5000
