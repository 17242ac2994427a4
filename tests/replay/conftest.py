import pytest

from reprotrack.errors import ReprotrackError
from reprotrack.replay.shield.choice import VARIABLE, usable_shields


@pytest.fixture
def needs_shield(tmp_path, tmp_path_factory):
    def check(shield):
        try:
            usable_shields(str(tmp_path), tmp_path_factory.mktemp("probe"), {VARIABLE: shield})
        except ReprotrackError:
            pytest.skip(f"this system does not allow the {shield} shield")

    return check
