import pytest

from reprotrack.audit.context import AuditOptions
from reprotrack.audit.suite import read_suite
from reprotrack.audit.suite_runner import run_audit
from tests.support.audits import write_project
from tests.support.commands import secrets_forgotten, write
from tests.support.stores import own_store  # noqa: F401


@pytest.fixture
def project(own_store):  # noqa: F811
    """job.py and suite.yaml in the working folder, and a store of the test's own."""
    write_project(".")


@pytest.fixture
def audit(project):
    """Runs suite.yaml in this process, after replacing it with `text` if that is given."""

    def run(text=None, *, explain=False, tell=lambda line: None, **options):
        if text:
            write("suite.yaml", text)
        return run_audit(read_suite("suite.yaml"), AuditOptions(explain=explain, **options), tell)

    with secrets_forgotten():
        yield run
