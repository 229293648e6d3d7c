import pytest
from browser import system_chromium
from playwright.sync_api import sync_playwright


# Playwright holds an event loop while it is open, which other modules' tests must not find.
@pytest.fixture(scope="module")
def browser():
    """One context for all of a module's pages, since making one costs more than most tests."""
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        chromium = playwright.chromium.launch(executable_path=system_chromium(), args=flags)
        yield chromium.new_context(has_touch=True, reduced_motion="reduce")
