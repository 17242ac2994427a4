"""A store's failures as one line each, without credentials."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_text
from reprotrack.store import location

if TYPE_CHECKING:
    pass


class StoreError(ReprotrackError):
    """`problem` is the message without the advice."""

    def __init__(self, problem: str, advice: str, slug: str) -> None:
        super().__init__(f"{problem}. {advice}", slug)
        self.args = (problem, advice, slug)
        self.problem = problem


def plain_error(error: Exception, uri: str) -> StoreError:
    text = redact_text(location.without_credentials(str(error) or type(error).__name__, uri))
    where = location.public_uri(uri)
    code = getattr(error, "error_code", "")
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED") or re.search(
        r"error code 40[13]|40[13] Client Error|authentication failed", text
    ):
        return StoreError(
            f"the MLflow store {where} refused the credentials",
            "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
            "store-refused",
        )
    if reason := re.search(r"(?i)connection (refused|reset|aborted)|timed out|too many 5\d\d error responses", text):
        return unreachable(uri, reason[0].lower())
    return StoreError(
        f"the MLflow store {where} failed: {' '.join(text.split())[:300].rstrip('.')}",
        "Check MLFLOW_TRACKING_URI and the store.",
        "store-failed",
    )


def unreachable(uri: str, reason: str) -> StoreError:
    return StoreError(
        f"cannot reach the MLflow store {location.public_uri(uri)} ({reason})",
        "Check MLFLOW_TRACKING_URI and that the server is up.",
        "store-unreachable",
    )


def comes_from_store(error: Exception) -> bool:
    """A fault in the caller's own code inside the block must not be blamed on the store."""
    trace = error.__traceback__
    while trace:
        module = trace.tb_frame.f_globals.get("__name__", "")
        if module.startswith("mlflow") or module == "reprotrack.store.embedded":
            return True
        trace = trace.tb_next
    return False
