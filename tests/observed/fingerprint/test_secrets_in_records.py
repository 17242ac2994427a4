import random
import subprocess
from pathlib import Path

import pytest

from reprotrack.observed.fingerprint.contents import NOT_UTF8, file_value
from tests.support.commands import write
from tests.support.facts import facts_of, facts_of_command

SCRIPT = """
    import argparse, os
    parser = argparse.ArgumentParser()
    for option in ("--api-key", "--tokenizer", "--max-tokens", "--uri"):
        parser.add_argument(option)
    parser.add_argument("--password", default="planted-in-default")
    parser.parse_args()
    os.environ["HF_TOKEN"], os.environ["OPAQUE"], dict(os.environ)
    for name in ("settings.yaml", ".env", "notes.txt", "blob.bin"):
        open(name, "rb").read()
"""
READ_ALL = """
    import sys
    for name in sys.argv[1:]:
        open(name, "rb").read()
"""
NOT_UTF8_ENCODINGS = ["latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], check=True)


def commit_all():
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")


def test_no_secret_reaches_the_record():
    write("settings.yaml", "lr: 1\n")
    write("other.py", "x = 1\n")
    write(".env", "LR=0.5\n")
    commit_all()
    git("remote", "add", "origin", "https://planted-in-remote@example.org/r.git")
    write("settings.yaml", "lr: 2\ndb:\n  password: planted-in-yaml\n")
    write("other.py", 'x = 2\nAUTH_TOKEN = "planted-in-diff"\n')
    write(".env", "LR=0.25\nANYTHING=planted-in-dotenv\n")
    write("notes.txt", "remember planted-in-variable\n")
    write("blob.bin", "\0planted-in-variable")
    run = facts_of(
        SCRIPT,
        *("--api-key", "planted-in-argument", "--tokenizer", "bert-base", "--max-tokens=512"),
        "--uri=https://me:planted-in-url@example.org",
        env={
            "HF_TOKEN": "planted-in-variable",
            "OPAQUE": "planted9aB3dE5fG7hJ1kL",
            "UNREAD": "planted-in-unread",
            "NCCL_SECRET": "planted-in-listed",
            "MLFLOW_TRACKING_URI": "postgresql://me:planted-in-uri@localhost/db",
        },
    )
    assert "planted" not in run.everything_stored()
    assert (run.value("arg.tokenizer"), run.value("arg.max_tokens")) == ("bert-base", "512")
    assert run.value("git.remote") == "https://example.org/r.git"
    assert b"+x = 2" in run.kept("git.changes")
    assert run.kept("file.settings.yaml") == b"lr: 2\ndb:\n  password: __secret_PASSWORD__\n"
    assert run["file.settings.yaml"].detail["redacted"] == "yes"
    assert run.value("file..env") == "credentials, and the settings LR=0.25"
    assert "kept" not in run["file..env"].detail


def test_a_patch_hides_secrets_that_span_lines():
    many = "".join(f"  - planted-in-item-{number}\n" for number in range(9))
    write("unread.yaml", f"secret: |\n  planted-in-old\n  planted-in-both\napi_keys:\n{many}")
    commit_all()
    write("unread.yaml", f"secret: |\n  planted-in-new\n  planted-in-both\napi_keys:\n{many}  - planted-last\nlr: 2\n")
    patch = facts_of("pass").kept("git.changes")
    assert b"planted" not in patch
    assert b"+lr: 2" in patch


@pytest.mark.parametrize("encoding", ["utf-8", *NOT_UTF8_ENCODINGS])
def test_a_files_hash_says_nothing_of_its_secret(encoding):
    values = []
    for lr, secret in ((1, "first-secret"), (1, "another-and-longer"), (2, "first-secret")):
        Path("a.yaml").write_text(f"lr: {lr}\nname: é\npassword: {secret}\n", encoding)
        values.append(file_value("a.yaml"))
    assert values[0] == values[1] != values[2]


def test_utf8_is_kept_byte_for_byte_with_its_mark_and_line_ends():
    plain = "\ufefflr: 1\r\nname: é\r\n".encode()
    Path("plain.yaml").write_bytes(plain)
    Path("login.json").write_bytes('\ufeff{"password": "planted",\r\n"name": "é"}'.encode())
    Path(".env").write_bytes("\ufeffLR=0.5\r\nDEPTH=2\r\n".encode())
    run = facts_of(READ_ALL, "plain.yaml", "login.json", ".env")
    assert run.kept("file.plain.yaml") == plain
    assert run.kept("file.login.json") == '\ufeff{"password": "__secret_PASSWORD__",\r\n"name": "é"}'.encode()
    assert run["file.login.json"].category == "config"
    assert run.value("file..env") == "credentials, and the settings LR=0.5, DEPTH=2"


def test_no_secret_reaches_the_record_from_a_file_that_is_not_utf8():
    files = {
        "settings.yaml": "name: é\npassword: planted-in-yaml\n",
        "settings.json": '{"name": "é", "api_key": "planted-in-json"}',
        "harmless.toml": 'name = "é"\n',
        "notes.txt": "SOME_KEY=planted-in-notes\né\n",
        "table.csv": "é,postgresql://me:planted-in-url@db/x\n",
        "known.dat": "é planted-in-variable\n",
        "corpus.txt": "café au lait\n",
    }
    for number, encoding in enumerate(NOT_UTF8_ENCODINGS):
        Path(encoding).mkdir()
        for name, text in files.items():
            Path(encoding, name).write_text(text, encoding)
        Path(encoding, ".env").write_text(f"DB_PASSWORD=planted-é-{number}\nLR=0.5\n", encoding)
        Path(encoding, "token.txt").write_text(f"planted-é-word-{number}\n", encoding)
    write("learnt.yaml", "".join(f"- planted-é-{n} planted-é-word-{n}\n" for n in range(len(NOT_UTF8_ENCODINGS))))
    Path("wide.txt").write_text("пароль-дня", "utf-16")
    paths = [str(path) for path in Path().glob("*/*")]
    env = {"HF_TOKEN": "planted-in-variable", "DB_SECRET": "пароль-дня"}
    run = facts_of(READ_ALL, "learnt.yaml", "wide.txt", *paths, env=env)

    assert "planted" not in run.everything_stored()
    assert run["file.wide.txt"].detail["not_kept"] == "it holds a secret"
    for encoding in NOT_UTF8_ENCODINGS:
        assert {name: run[f"file.{encoding}/{name}"].detail.get("not_kept") for name in files} == {
            **dict.fromkeys(["settings.yaml", "settings.json", "harmless.toml"], NOT_UTF8),
            **dict.fromkeys(["notes.txt", "table.csv", "known.dat"], "it holds a secret"),
            "corpus.txt": None,
        }
        assert run.kept(f"file.{encoding}/corpus.txt") == files["corpus.txt"].encode(encoding)
        assert run.value(f"file.{encoding}/.env") == "credentials, and the settings LR=0.5"
        for name, text in files.items():
            path = Path(encoding, name)
            assert file_value(path) == run.value(f"file.{path}")
            path.write_text(text.replace("é", "è"), encoding)
            assert file_value(path) != run.value(f"file.{path}")


def test_a_source_that_is_not_utf8_runs_and_is_not_kept():
    Path("train.py").write_text('# coding: latin-1\nPASSWORD = "planted-é"\n', "latin-1")
    run = facts_of_command("python", "train.py")
    assert run["code.train.py"].detail["not_kept"] == NOT_UTF8
    assert "planted" not in run.everything_stored()


def test_binary_data_is_kept_whole():
    noise = random.Random(0).randbytes(50_000)
    files = {"a.npy": noise + b"://by:chance@", "b.pt": b"\0key\0=" + noise, "c.bin": noise, "d": bytes(100)}
    for name, content in files.items():
        Path(name).write_bytes(content)
    run = facts_of(READ_ALL, *files)
    assert {name: run.kept(f"file.{name}") for name in files} == files


def test_a_patch_leaves_out_what_is_not_utf8_and_still_shows_that_it_changed():
    def edit(lr):
        for encoding in NOT_UTF8_ENCODINGS:
            Path(f"{encoding}.yaml").write_text(f"name: é\npassword: planted-{lr}\nlr: {lr}\n", encoding)

    edit(1)
    write(".gitattributes", "utf-16*.yaml diff\n")  # else git takes them for binary files
    write("plain.yaml", "lr: 1\n")
    commit_all()
    write("plain.yaml", "lr: 2\n")
    edit(2)
    run = facts_of("pass")
    assert "planted" not in run.everything_stored()
    patch = run.kept("git.changes").decode()
    assert f"diff --git a/latin-1.yaml b/latin-1.yaml\nLeft out: {NOT_UTF8}.\n" in patch
    assert patch.count("+lr: 2") == 1
    edit(3)
    assert facts_of("pass").value("git.changes") != run.value("git.changes")


def test_git_is_described_without_touching_its_index(tmp_path):
    write("train.py", "pass\n")
    git("init", "-q")
    assert "no commit yet" in facts_of_command("python", "train.py")["git.commit"].unknown
    git("add", "train.py")
    git("commit", "-qm", "first")
    write("train.py", "pass\n")  # a newer time alone, which `git status` would write to the index
    index = (tmp_path / ".git/index").read_bytes()
    run = facts_of_command("python", "train.py")
    assert run.value("git.commit") == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert run.value("git.changes") == "none"
    assert (tmp_path / ".git/index").read_bytes() == index
