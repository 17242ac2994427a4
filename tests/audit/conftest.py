import uuid

import pytest

from tests.support.commands import write

# Quick to start, since it needs no torch. SCALE changes its bits from step 2 on.
JOB = """
    import os
    import sys

    import numpy as np

    import reprotrack

    for step in range(int(os.environ.get("STEPS", 4))):
        scale = float(os.environ.get("SCALE", 1)) if step >= 2 else 1
        reprotrack.watch("values", np.float32([1, 2, 3 + step]) * np.float32(scale))
        reprotrack.step()
    sys.exit(int(os.environ.get("CODE", 0)))
"""


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def project(database, monkeypatch, in_scratch_folder):
    """job.py in the working folder, and an experiment of the test's own."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"test-{uuid.uuid4().hex}")
    monkeypatch.setenv("REPROTRACK_UPLOAD_WAIT", "300")
    write("job.py", JOB)
    write("suite.yaml", "jobs:\n  - name: job\n    command: python job.py\n")


@pytest.fixture
def audit(project):
    """Runs suite.yaml in this process, after replacing it with `text` if that is given."""
    from reprotrack.audit.run import run_audit
    from reprotrack.audit.suite import read_suite

    def run(text=None, *, explain=False, **options):
        return run_audit(read_suite(write("suite.yaml", text) if text else "suite.yaml"), explain=explain, **options)

    return run
