"""One thing that the doctor found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# ok and note do not matter; a warning can change numbers or break later; failed is broken now.
Status = Literal["ok", "note", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    summary: str
    advice: str = "Nothing to do."

    @property
    def matters(self) -> bool:
        return self.status in ("warning", "failed")
