"""The facts of a real recorded run. A script that never imports torch is recorded in a fraction of a second."""

import itertools
from pathlib import Path

from reprotrack.schema.files import read_kept_file
from reprotrack.schema.unseal import read_facts
from tests.support.commands import reprotrack, write

_numbers = itertools.count()


class Recorded(dict):
    """Fact id: fact."""

    def __init__(self, folder, done):
        super().__init__(read_facts(folder / "facts.json"))
        self.folder = folder
        self.done = done

    def value(self, fact_id):
        return self[fact_id].value

    def kept(self, fact_id):
        return read_kept_file(self.folder, self[fact_id].detail["kept"])

    def family(self, prefix):
        return {key.removeprefix(prefix): fact.value for key, fact in self.items() if key.startswith(prefix)}

    def differing_from(self, other):
        ours, theirs = ({(fact.id, fact.value, fact.changes) for fact in run.values()} for run in (self, other))
        return {fact_id for fact_id, _, _ in ours ^ theirs}

    def everything_stored(self):
        """Without NULs, so that a word is found in UTF-16 and UTF-32 too."""
        stored = b"".join(path.read_bytes() for path in self.folder.rglob("*") if path.is_file())
        return stored.replace(b"\0", b"").decode("latin-1") + self.done.stderr


def facts_of_command(*command, cwd=".", **options):
    folder = Path(cwd, "records", str(next(_numbers))).resolve()
    return Recorded(folder, reprotrack("run", "--no-mlflow", "--out", folder, "--", *command, cwd=cwd, **options))


def facts_of(script, *arguments, cwd=".", **options):
    write(Path(cwd, "train.py"), script)
    return facts_of_command("python", "train.py", *arguments, cwd=cwd, **options)
