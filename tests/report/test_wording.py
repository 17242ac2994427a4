import pytest

from reprotrack.report.wording import aligned, fact_text
from reprotrack.results.comparison import Suspect


@pytest.mark.parametrize(
    ("name", "baseline", "candidate", "change"),
    [
        ("arg.lr", "0.1", "0.2", "0.1 → 0.2"),
        ("env.X", None, "", '(absent) → ""'),
        ("env.X", "a\nb", "a", "a\\nb → a"),
        ("env.PATH", "x" * 50 + "a", "x" * 50 + "b", "…xxxxxxxxxxa → …xxxxxxxxxxb"),
        ("env.PATH", "a" * 50, "b", "a" * 39 + "… → b"),
        ("code.train.py", "12ab", "34cd", "changed"),
        ("file.a.csv", "12ab", None, "only in the baseline"),
        ("file.a.csv", None, "34cd", "only in the candidate"),
    ],
)
def test_a_changed_fact(name, baseline, candidate, change):
    assert fact_text(Suspect(name, "config", baseline, candidate, "")) == f"{name}  {change}"


def test_the_last_cell_of_a_short_row_widens_no_column():
    rows = [["a", "b", "c"], ["long", "runs on and on"]]
    assert list(aligned(rows)) == ["a     b  c", "long  runs on and on"]
