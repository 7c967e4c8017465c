"""A real browser, which opens pages from files."""

import os
import shutil

import pytest

from warpsmith.report import html

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
    if not (program := next(filter(None, map(shutil.which, _NAMES)), None)):
        missing("needs Chromium or Chrome on the PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs playwright: pip install 'warpsmith[test]'")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page, or its file. The test fails if it logs an error or asks for any other file."""
    troubles, tabs = [], []

    def open_page(page, **options):
        if isinstance(path := page, str):
            html.write(page, path := tmp_path / f"{len(tabs)}.html")
        tabs.append(tab := browser.new_page(offline=True, **options))
        tab.on("pageerror", troubles.append)
        tab.on("console", lambda message: troubles.append(message.text))
        tab.on("request", lambda it: it.url == path.as_uri() or troubles.append(it.url))
        tab.goto(path.as_uri())
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert not troubles
