"""Headless Chromium, as the system has it. EKIDEN_CHROMIUM names one that is not on PATH."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import sync_playwright

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    names = (os.environ.get("EKIDEN_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not installed. Install it, or name it in EKIDEN_CHROMIUM.")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=path, args=[*_QUIET, "--no-proxy-server"]
        )
        with closing(launched) as browser:
            yield browser
