"""Headless Chromium, as the system has it. EKIDEN_CHROMIUM names one that is not on PATH."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
_LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def expect(locator):
    """Playwright's `expect`, imported late so that tests can be collected without it."""
    from playwright import sync_api

    sync_api.expect.set_options(timeout=30_000)
    return sync_api.expect(locator)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("EKIDEN_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not installed. Install it, or name it in EKIDEN_CHROMIUM.")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=[*_QUIET, *_LOOPBACK_ONLY])
        with closing(launched) as browser:
            yield browser
