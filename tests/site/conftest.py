"""The built site, served on loopback to a headless Chromium."""

import functools
import http.server
import shutil
import threading

import pytest

from everyrank._base.lessons import ROOT


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site():
    folder = ROOT / "docs/_build/html"
    assert (folder / "index.html").is_file(), "The site is not built. Run: make test-site"
    return folder


@pytest.fixture(scope="session")
def address(site):
    handler = functools.partial(QuietHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("Chromium is not on PATH. On Debian: apt install chromium")
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own background requests go nowhere.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--disable-quic"])


@pytest.fixture
def new_tab(chromium, address):
    """Open a tab. A console error, failed request or outside request in it fails the test."""
    contexts, faults = [], []

    def new_tab(width=1280, height=800, **options):
        viewport = {"width": width, "height": height}
        contexts.append(chromium.new_context(base_url=address, viewport=viewport, **options))
        tab = contexts[-1].new_page()

        def fault(text):
            faults.append(f"{tab.url}: {text}")

        inside = (address, "data:", "blob:", "file:")
        tab.on("console", lambda message: message.type == "error" and fault(message.text))
        tab.on("pageerror", fault)
        tab.on("request", lambda ask: ask.url.startswith(inside) or fault(f"asks for {ask.url}"))
        tab.on("response", lambda got: got.status >= 400 and fault(f"{got.status} for {got.url}"))
        return tab

    yield new_tab
    for context in contexts:
        context.close()
    assert faults == []
