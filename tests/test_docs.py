"""The docs' `sh` and `python` blocks run as written, their links resolve, and every slug is explained."""

import ast
import re
import shutil
import subprocess

import pytest

from tests.support.commands import ROOT, environment, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands(page):
    shutil.copy(ROOT / "train.py", ".")
    for folder in ("conf", "examples"):
        shutil.copytree(ROOT / folder, folder)
    script = "".join(blocks(page, "sh"))
    done = subprocess.run(["bash", "-exc", script], env=environment(), input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_api_example():
    (example,) = blocks(ROOT / "docs" / "api.md", "python")
    assert "observed.optimizer.SGD.lr" in python("-c", example).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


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
