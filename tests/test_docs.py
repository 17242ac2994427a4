"""The docs' `sh` and `python` blocks run as written, their links resolve, and every slug is explained.

A `text` block right after a `sh` block is its output, perhaps shortened. In it, `…` stands for anything. Figures may be
off by 1% and hashes may be others, since both depend on the processor.
"""

import ast
import re
import shutil
import subprocess

import pytest

from tests.support.commands import ROOT, environment, python

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
HASH = r"\b(?=\d*[a-f])[0-9a-f]{8,}\b"
FIGURE = r"\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shown_output(page):
    found = re.findall(r"^```sh\n(?:(?!```).*\n)*```\n\n```text\n((?:(?!```).*\n)*)```", page.read_text(), re.MULTILINE)
    return [line for block in found for line in block.splitlines() if line.strip()]


def is_shown_as(line, shown):
    parts = re.split(rf"(…|\s+|{HASH}|{FIGURE})", shown.strip())
    pattern, figures = "", []
    for part in parts:
        if part == "…":
            pattern += ".*"
        elif part.isspace():
            pattern += r"\s+"
        elif re.fullmatch(HASH, part):
            pattern += f"[0-9a-f]{{{len(part)}}}"
        elif re.fullmatch(FIGURE, part):
            pattern += f"({FIGURE})"
            figures.append(number(part))
        else:
            pattern += re.escape(part)
    match = re.fullmatch(pattern, line.strip())
    return bool(match) and [number(text) for text in match.groups()] == pytest.approx(figures, rel=0.01)


def number(text):
    return float(text.replace(",", ""))


def missing_lines(output, shown_lines):
    """The shown lines that the output does not have in that order."""
    lines, position, missing = output.splitlines(), 0, []
    for shown in shown_lines:
        found = [index for index in range(position, len(lines)) if is_shown_as(lines[index], shown)]
        if found:
            position = found[0] + 1
        else:
            missing.append(shown)
    return missing


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_commands_give_the_output_that_is_shown(page):
    shutil.copy(ROOT / "train.py", ".")
    for folder in ("conf", "examples"):
        shutil.copytree(ROOT / folder, folder)
    done = subprocess.run(
        ["bash", "-ec", "".join(blocks(page, "sh"))],
        env=environment({"CUDA_VISIBLE_DEVICES": "", "REPROTRACK_UPLOAD_WAIT": 300}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert shown_output(page), "show what the commands print, in a `text` block right after them"
    assert missing_lines(done.stdout, shown_output(page)) == [], done.stdout


def test_wrong_output_is_noticed():
    output = "First at  step 0, fc1\nloss 0.0388544 hash 0123456789ab\nmax 1,000 ULP in 3 s\n"
    assert missing_lines(output, ["First at step 0, fc1", "loss 0.0388 hash ba9876543210", "max 1,004 ULP…"]) == []
    for wrong in ("First at  step 1, fc1", "First at  step 0, fc2", "max 1,100 ULP in 3 s", "max 1,000 ULP"):
        assert missing_lines(output, [wrong]) == [wrong]
    assert missing_lines(output, ["max …", "loss …"]) == ["loss …"]


@pytest.mark.slow
def test_the_api_example():
    (example,) = blocks(ROOT / "docs" / "api.md", "python")
    assert "observed.optimizer.SGD.lr" in python("-c", example).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def slugs_in(source):
    yield from re.findall(r" \[([a-z]+(?:-[a-z]+)+)\](?:\\n)?\"", source)
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            position = {"ReprotrackError": 1, "StoreError": 2, "Note": 0}.get(call.func.id)
            slug = call.args[position] if position is not None and len(call.args) > position else None
            if isinstance(slug, ast.Constant):
                yield slug.value


def test_every_slug_is_explained():
    used = {slug for path in (ROOT / "reprotrack").rglob("*.py") for slug in slugs_in(path.read_text())}
    explained = set(re.findall(r"`([a-z-]+)`", (ROOT / "docs" / "messages.md").read_text()))
    assert len(used) > 50
    assert used - explained == set()
