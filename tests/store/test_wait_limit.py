import threading

import pytest

from reprotrack.errors import ReprotrackError
from reprotrack.store import wait_limit
from reprotrack.store.wait_limit import WaitLimit, unless_too_slow, usual_seconds

SERVER, DATABASE = "http://tracking.invalid", "sqlite:////project/mlflow.db"


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(wait_limit, "time", Clock())
    return wait_limit.time


def test_only_the_time_that_a_requests_size_does_not_explain_counts(clock):
    limit = WaitLimit()
    with limit.request(SERVER, usual_seconds(size=500 << 20)):
        clock.now += 100
    for _ in range(3):
        with limit.request(SERVER, 1):
            clock.now += 2.25
    assert not limit.is_reached()
    with limit.request(SERVER, 1):
        clock.now += 1.5
        assert limit.is_reached()
        limit.renew()
        assert not limit.is_reached()
        clock.now += 3.75
        assert limit.is_reached()


@pytest.mark.parametrize(
    ("uri", "chosen", "seconds"),
    [(SERVER, "", 4), (DATABASE, "", 60), (SERVER, "10", 10), (SERVER, "soon", 4), (SERVER, "nan", 4)],
)
def test_the_limit_is_the_stores_unless_one_is_chosen(uri, chosen, seconds, clock, monkeypatch):
    monkeypatch.setenv("REPROTRACK_UPLOAD_WAIT", chosen)
    limit = WaitLimit()
    with limit.request(uri, 0):
        clock.now = seconds
        assert not limit.is_reached()
        clock.now += 0.01
        assert limit.is_reached()


def test_a_hanging_store_is_left_and_not_asked_again(clock, monkeypatch):
    monkeypatch.setattr(wait_limit, "_avoided_until", {})
    answered = threading.Event()

    def hang(limit):
        with limit.request(SERVER, 0):
            clock.now += 5
            answered.wait()

    for work in (hang, lambda limit: pytest.fail("it was asked again")):
        with pytest.raises(ReprotrackError, match="store-slow"):
            unless_too_slow(work, SERVER)
    answered.set()
    clock.now += 21
    assert unless_too_slow(lambda limit: "the answer", SERVER) == "the answer"
