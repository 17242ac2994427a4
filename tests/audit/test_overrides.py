"""What the audit writes in Hydra's grammar, read back by Hydra's own parser."""

import json
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st

from reprotrack.audit.suite import read_suite

PARSER = OverridesParser.create()
# No digits, so that no text spells a number.
TEXTS = st.text(st.sampled_from("ax\\\\\\'\",:=()[]{}$ \té#/"), max_size=8)


def job_with(**settings):
    suite = {"jobs": [{"name": "j", **settings}]}
    Path("suite.yaml").write_text(json.dumps(suite, ensure_ascii=False), encoding="utf-8")
    return read_suite("suite.yaml").jobs[0]


def written(value):
    (override,) = job_with(overrides={"key": value}).overrides
    return override


def is_enclosed(text):
    """Such a text is taken to be in Hydra's grammar already."""
    return len(text) > 1 and text[0] + text[-1] in ("''", '""', "[]", "{}")


@given(TEXTS.filter(lambda text: not is_enclosed(text.strip())))
@example("C:\\a,b\\")
@example("C:\\dir\\")
@example("\\\\server\\share")
@example("é, it's (x)")
@example("a : b")
@example("${a} (b)")
@example("")
def test_hydra_reads_back_any_text_alone_or_nested(text):
    for value in (text, [text, [text, text]], {"a": text, "b": text}):
        assert PARSER.parse_override(written(value)).value() == value


def test_values_keep_their_types():
    value = [1, 1e-3, True, None, [2, "x=y"], {"d": 1}]
    assert PARSER.parse_override(written(value)).value() == value


@pytest.mark.parametrize("text", ["1e-3", "on", "a b", "C:\\dir", "${oc.env:A,b}/c", "[a,b] ", "'a,b'", "{a:1}", ""])
def test_what_needs_no_quotes_gets_none(text):
    assert written(text) == f"key={text}"


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("1e-3", "j[k=1e-3]"),
        ("${a} (b)", "j[k=${a} (b)]"),
        ("${a}=b", "j[k=${a}=b]"),
        (" a ", "j[k= a ]"),
        ("C:\\dir\\", "j[k=C:\\dir\\]"),
        ("\\\\server\\share", "j[k=\\\\server\\share]"),
        ("a\\ b", "j[k=a\\ b]"),
        ("C:\\a,b", "j[k='C:\\a,b']"),
        ("it's", "j[k='it\\'s']"),
        ("é", "j[k='é']"),
        ("a\\'b", "j[k='a\\\\'b']"),
        ("[a,b] ", "j[k=[a,b] ]"),
        ("[a", "j[k=[a]"),
        ("", "j[k=]"),
        (None, "j[k=null]"),
        ([" a", "x=y", ""], "j[k=[ a,'x=y',]]"),
        ({"d": "a\\", "e": [None]}, "j[k={d:a\\,e:[null]}]"),
    ],
)
def test_a_matrix_names_its_jobs_as_the_first_release_did_so_their_baselines_are_found(value, name):
    job = job_with(matrix={"k": [value]})
    assert job.name == name
    assert job.overrides == job_with(overrides={"k": value}).overrides
