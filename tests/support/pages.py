"""Opening a page in Chromium, and reading what it shows."""

from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

HOSTILE = "</script><img src=x onerror=alert(1)> 🙂 中文 </script><!--"


@contextmanager
def opened(browser, path, view="", width=1280, height=900):
    """Fails on any console message, script error, dialog, or request beyond the file itself."""
    page, faults = browser.new_page(), []
    page.set_viewport_size({"width": width, "height": height})
    page.set_default_timeout(15_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(str(fault)))
    own = (path.as_uri(), "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.goto(f"{path.as_uri()}#{view}")
    assert not faults
    yield page
    page.close()
    assert not faults


def cells(page, within):
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{within} tbody tr").evaluate_all(read)


def on_screen(page, selector):
    """Whether the start of an element is in the window, with nothing drawn over it."""
    seen = """node => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + 3, y + Math.min(height / 2, 20)));
    }"""
    return page.locator(selector).first.evaluate(seen)


def in_sight(page, selector):
    """Whether the middle of an element is in the window, with nothing drawn over it."""
    seen = """node => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    return page.locator(selector).first.evaluate(seen)


def box(key):
    """The selector of a box of the figure."""
    return f'#figure [data-key="{key}"]'


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def strongest_key(page, prefix=""):
    row = page.locator(f"#{prefix}readout tbody tr").first
    row.wait_for()
    position, _, weight = row.locator("td").all_inner_texts()
    return int(position), float(weight)


def downloaded(page, name):
    """The path of a table's file, saved beside the page."""
    with page.expect_download() as download:
        page.click(f"[data-table={name}] .download")
    path = Path(url2pathname(urlparse(page.url).path)).with_name(download.value.suggested_filename)
    download.value.save_as(path)
    return path
