"""Headless Chromium, from PATH."""

import contextlib
import importlib.util
import shutil

import pytest

_PROGRAM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")

needs_browser = pytest.mark.skipif(
    not _PROGRAM or not importlib.util.find_spec("playwright"), reason="needs Playwright, and Chromium on PATH"
)


@contextlib.contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in _QUIET)]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=_PROGRAM, args=flags, timeout=300_000)
        try:
            yield chromium
        finally:
            chromium.close()
