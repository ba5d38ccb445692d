"""A Chromium fixture, for pages and loopback servers that the tests create."""

import shutil

import pytest

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-sync", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    with api.sync_playwright() as playwright:
        arguments = [*CHROMIUM_FLAGS, "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=path, args=arguments)
