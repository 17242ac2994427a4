"""What the user wants judged, beyond what is judged anyway."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from fnmatch import fnmatchcase

from reprotrack.schema.sites import Site, site_label


@dataclass(frozen=True)
class Selection:
    """Both hold shell patterns."""

    results: tuple[str, ...] = ()  # written files that count for the verdict
    ignored: tuple[str, ...] = ()  # results that do not

    def __bool__(self) -> bool:
        return bool(self.results or self.ignored)

    def counts(self, site: Site) -> bool:
        if any(names_result(pattern, site) for pattern in self.ignored):
            return False
        if site.phase == "file":
            return any(names_file(pattern, site.name) for pattern in self.results)
        return site.judged


def names_file(pattern: str, path: str) -> bool:
    """By its whole path, by any ending of that, or by a folder that it is in."""
    pattern = posixpath.normpath(pattern)
    return any(_matches(text, path) for text in (pattern, f"*/{pattern}", f"{pattern}/*", f"*/{pattern}/*"))


def names_result(pattern: str, site: Site) -> bool:
    """By its file, by the label that reports give it, or by its key. No pattern can hide a site of the training."""
    if not site.added:
        return False
    if site.phase == "file":
        return names_file(pattern, site.name)
    if site.file and names_file(pattern, site.file):
        return True
    key = site.path.removeprefix(".")
    last_key = key.rstrip("]").replace("[", ".").rpartition(".")[2]
    texts = (site_label(site.name, site.path, site.file), site.name, site.name.partition(".")[0], key, last_key)
    return any(_matches(pattern, text) for text in texts if text)


def _matches(pattern: str, text: str) -> bool:
    """Brackets stand for themselves too, since labels hold them."""
    return fnmatchcase(text, pattern) or fnmatchcase(text, pattern.replace("[", "[[]"))
