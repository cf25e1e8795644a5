"""Opens report pages in Chromium, and checks that they load without errors or network requests."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """Yield a headless Chromium. If none is on the PATH, skip the test, or fail it in CI."""
    from playwright.sync_api import sync_playwright  # Imported lazily, so that the CUDA tests run without playwright.

    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=["--disable-background-networking"])


def open_page(browser, path, width=1280, javascript_enabled=True, anchor=""):
    """Open the file at `path`, and assert that it causes no console message, error, dialog or external request."""
    page = browser.new_page(viewport={"width": width, "height": 800}, java_script_enabled=javascript_enabled)
    page_url = path.as_uri()
    unexpected_events = []

    def record_external_request(request):
        """Record `request` unless it is for the page itself or a data URL."""
        if not request.url.startswith(("data:", page_url)):
            unexpected_events.append(request.url)

    page.on("console", lambda message: unexpected_events.append(message.text))
    for event_name in ("pageerror", "dialog"):
        page.on(event_name, lambda event: unexpected_events.append(event))
    page.on("request", record_external_request)
    page.goto(f"{page_url}#{anchor}" if anchor else page_url)
    assert unexpected_events == []
    return page
