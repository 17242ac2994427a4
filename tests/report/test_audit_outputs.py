import html
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from reprotrack.diff.compare import compare_records
from reprotrack.report.audit import audit_text
from reprotrack.report.junit import junit_xml
from reprotrack.report.markdown import audit_markdown, description, escaped
from reprotrack.results.audit import Audit, Blessing, JobResult, Key, audit_json
from reprotrack.results.explanation import Explanation
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.sites import Site
from tests.support.records import write_record

MARKUP = "a|b <b>&amp; net.__init__ [x](y) `c` *d* ~~e~~ \\ ]]> \"q\" 'r'"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def audit(*jobs, suite="nightly"):
    return audit_json(Audit(suite, 0.0, 2.5, "folder", jobs))


def failed(text):
    blessing = Blessing(Key(text, text, text), "id", text, "hash", text, 0.0, text, 1)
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
    markdown = audit_markdown(audit(*jobs, JobResult("last", "diverged", "diverged")), limit=1000)
    assert len(markdown) <= 1000
    assert "1 failed, 500 passed" in markdown
    assert "| last | **failed** |" in markdown


def test_the_terminal_leads_with_the_verdict_and_the_worst_job():
    lines = audit_text(audit(JobResult("a", "identical", "fine"), JobResult("b", "no_baseline", "none"))).splitlines()
    assert lines[0] == "INCONCLUSIVE  nightly: 1 inconclusive, 1 passed"
    assert lines[2].split() == ["inconclusive", "b", "none"]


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
    assert "not confirmed: config.lr: 0 → 1" in lines[1]
    assert MARKUP in html.unescape(lines[2])

    long = replace(comparison, verdict="inconclusive", reason="<" * 9999)
    long = replace(long, baseline=replace(long.baseline, name="<" * 9999))
    assert len(description(long, Explanation("unexplained", "<" * 9999, "a", "b", fix=("<" * 9999,))).encode()) <= 5000
