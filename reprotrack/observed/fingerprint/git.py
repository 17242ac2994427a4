"""The commit and the uncommitted changes. Only plumbing is used, which takes no lock on the user's index."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from reprotrack.errors import swallowing
from reprotrack.facts.redact import redact_file, redact_text, secret_lines
from reprotrack.facts.secret_shapes import is_credential_file
from reprotrack.observed.fingerprint.contents import is_source_or_config
from reprotrack.schema.facts import Fact
from reprotrack.schema.files import keep_file

PATCH_BYTES = 1 << 20
PATCH_FILES = 200
_SECONDS = 3


class _Unanswered(Exception):
    pass


def _top(folder: str) -> str | None:
    return next((str(path) for path in (Path(folder), *Path(folder).parents) if os.path.exists(path / ".git")), None)


def _git(top: str, scratch: Path | None, *arguments: str, allow: int = 0) -> bytes:
    program = shutil.which("git")
    if program is None:
        raise _Unanswered("git is not installed")
    command = [program, "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=", "-C", top, *arguments]
    try:
        # No pipe, and close_fds=False so that Python makes none of its own: a data-loader worker that forked
        # meanwhile would inherit it and keep us waiting.
        with tempfile.TemporaryFile(dir=scratch) as output:
            null = subprocess.DEVNULL
            done = subprocess.run(command, stdin=null, stdout=output, stderr=null, close_fds=False, timeout=_SECONDS)
            if done.returncode not in (0, allow):
                raise _Unanswered(f"git {arguments[0]} failed: there is no commit yet, or another user owns the folder")
            output.seek(0)
            return output.read(PATCH_BYTES + 1)
    except subprocess.TimeoutExpired:
        raise _Unanswered(f"git {arguments[0]} took over {_SECONDS} s") from None
    except OSError as error:
        raise _Unanswered(f"git could not run: {error.strerror}") from None


def git_facts(folders: list[str], run_folder: Path | None) -> list[Fact]:
    """Of the repository around the first of `folders` that is in one."""
    top = next(filter(None, map(_top, folders)), None)
    if top is None:
        return [Fact("git.commit", "code", None, "not in a git repository")]
    facts = []
    try:
        commit, branch = os.fsdecode(_git(top, run_folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")).split()
        facts += [Fact("git.commit", "code", commit, detail={"path": top}), Fact("git.branch", "code", branch)]
        if remote := os.fsdecode(_git(top, run_folder, "config", "--get", "remote.origin.url", allow=1)).strip():
            # Whatever stands before the @ of an HTTP remote may be a token.
            facts.append(Fact("git.remote", "code", redact_text(re.sub(r"^(https?://).*@", r"\1", remote))))
        facts.append(_changes(top, run_folder))
    except _Unanswered as reason:
        facts.append(Fact("git.changes" if facts else "git.commit", "code", None, str(reason)))
    return facts


def _without(patch: bytes, secrets: dict[str, str]) -> bytes:
    for value in sorted(secrets, key=len, reverse=True):
        patch = patch.replace(value.encode(errors="replace"), secrets[value].encode())
    return patch


def _redacted(section: bytes, path: str) -> bytes:
    """The marks in a patch's first column hide what spans lines, so its old and new sides are searched too."""
    lines = section.splitlines(keepends=True)
    sides = [b"".join(line[1:] for line in lines if line[:1] in (b" ", mark)) for mark in (b"-", b"+")]
    return redact_file(_without(section, secret_lines(sides[0], path) | secret_lines(sides[1], path)), path)


def _changes(top: str, run_folder: Path | None) -> Fact:
    """The patch covers source and config files. Data and credentials are only named."""
    plain = ("diff-index", "--no-ext-diff", "--no-renames", "--ignore-submodules")
    rows = _git(top, run_folder, *plain, "--numstat", "-z", "HEAD", "--").split(b"\0")[:-1]
    names = [os.fsdecode(row.split(b"\t", 2)[-1]) for row in rows]
    if not names:
        return Fact("git.changes", "code", "none")
    readable = [name for name in names if is_source_or_config(name) and not is_credential_file(name)]
    readable = [name for name in readable if not name.endswith(".ipynb")][:PATCH_FILES]  # notebooks hold outputs
    patch = _git(top, run_folder, *plain, "-p", "HEAD", "--", *readable) if readable else b""
    detail = {}
    if len(patch) > PATCH_BYTES:
        patch, detail = b"", {"not_kept": "the patch is too large"}
    sections = []
    for section in re.split(rb"(?m)^(?=diff --git )", patch):
        # The index line is a hash of the file with its secrets in it.
        section = re.sub(rb"(?m)^index .*\n", b"", section, count=1)
        sections.append(_redacted(section, os.fsdecode(section.partition(b"\n")[0].rstrip(b'"'))))
    patch = b"".join(sections)
    for name in readable if patch else ():
        with swallowing(OSError), open(os.path.join(top, name), "rb") as file:
            patch = _without(patch, secret_lines(file.read(PATCH_BYTES), name))
    if patch and run_folder is not None:
        detail["kept"] = keep_file(run_folder, patch, local=False)
    shown = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
    return Fact("git.changes", "code", f"{xxh3_64_hexdigest(patch)} ({shown})", detail=detail)
