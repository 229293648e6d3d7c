import pytest
from browser import system_chromium
from playwright.sync_api import sync_playwright


# Playwright holds an event loop while it is open, which other modules' tests must not find.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=system_chromium(), args=flags)
