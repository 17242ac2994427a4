import subprocess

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


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], check=True)


def test_no_secret_reaches_the_record():
    write("settings.yaml", "lr: 1\n")
    write("other.py", "x = 1\n")
    write(".env", "LR=0.5\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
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
    assert b"lr: 2" in run.kept("file.settings.yaml")
    assert run["file.settings.yaml"].detail["redacted"] == "yes"
    assert "LR=0.25" in run.value("file..env")
    assert "kept" not in run["file..env"].detail


def test_a_patch_hides_secrets_that_span_lines():
    many = "".join(f"  - planted-in-item-{number}\n" for number in range(9))
    write("unread.yaml", f"secret: |\n  planted-in-old\n  planted-in-both\napi_keys:\n{many}")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    write("unread.yaml", f"secret: |\n  planted-in-new\n  planted-in-both\napi_keys:\n{many}  - planted-last\nlr: 2\n")
    patch = facts_of("pass").kept("git.changes")
    assert b"planted" not in patch
    assert b"+lr: 2" in patch


def test_a_files_hash_says_nothing_of_its_secret():
    values = []
    for lr, secret in ((1, "first-secret"), (1, "another-and-longer"), (2, "first-secret")):
        write("a.yaml", f"lr: {lr}\npassword: {secret}\n")
        values.append(facts_of("open('a.yaml').read()").value("file.a.yaml"))
    assert values[0] == values[1] != values[2]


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
