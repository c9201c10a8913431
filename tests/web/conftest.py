"""A served dashboard, and a headless Chromium that fails the test on any error in its console."""

import shutil
import urllib.error
import urllib.request
from contextlib import ExitStack
from email.message import Message
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from harness import WAIT_LIMIT, require

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class Answer(NamedTuple):
    status: int
    text: str
    headers: Message


class Site:
    """A running `ptaskd web`. `url` ends with the token and a slash, and `origin` has neither."""

    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().decode().strip()
        assert self.url, process.stderr.read().decode()
        parts = urlsplit(self.url)
        self.origin, self.port, self.token = f"http://{parts.netloc}", parts.port, parts.path.strip("/")

    def __truediv__(self, path):
        return self.url + path.removeprefix("/")

    def get(self, path="", headers=None, method="GET"):
        """`path` is below the token, unless it is a whole URL."""
        address = path if path.startswith("http://") else self / path
        request = urllib.request.Request(address, headers={"Accept": "text/html"} | (headers or {}), method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=WAIT_LIMIT)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Answer(response.status, response.read().decode(errors="replace"), response.headers)

    def post(self, path, headers=None):
        return self.get(path, {"Accept": "*/*"} | (headers or {}), "POST")

    def close(self):
        """End the server, which must have written nothing to stderr."""
        if not self.process.stderr.closed:
            self.process.terminate()
            assert self.process.communicate(timeout=WAIT_LIMIT)[1].decode() == ""


@pytest.fixture
def serve(make_pool):
    """Starts `ptaskd web` for a pool, with these flags. It ends before the pools are checked for processes."""
    with ExitStack() as sites:

        def start(pool, *flags, listen="127.0.0.1:0", directory=None):
            site = Site(pool.spawn(*(["-C", directory] if directory else []), "web", "--listen", listen, *flags))
            sites.callback(site.close)
            return site

        yield start


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    expect.set_options(timeout=1000 * WAIT_LIMIT)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser, serve):
    """A tab that accepts every confirmation. A test that expects console errors clears `page.errors`."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(1000 * WAIT_LIMIT)
    tab = context.new_page()
    tab.errors = []
    tab.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
    tab.on("pageerror", lambda error: tab.errors.append(str(error)))
    tab.on("dialog", lambda dialog: dialog.accept())
    yield tab
    errors = list(tab.errors)
    context.close()
    assert errors == []


def pytest_collection_modifyitems(items):
    """Tests with a browser go last: once Playwright has started, `asyncio.run` fails in this process."""
    items.sort(key=lambda item: "browser" in item.fixturenames)
