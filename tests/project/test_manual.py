"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import manual
import pytest
from harness import require

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
FILES = {
    "a/file": "a",
    "b/file": "b",
    "c/file": "c",
    "one.log": "one",
    "train.py": "import os, sys; print(os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv[1:])",
}
PRINTS = {
    "README.md": ["hello\n", "[0, 1, 4, 9, 16,"],
    "docs/reference/tasks.md": ["OK: 3/3", "now\n", "3\n2\n1\n"],
    "docs/reference/queues.md": ["on GPU 0", "later"],
    "docs/reference/schedules.md": ["30 2 * * * Europe/Berlin", "every 15m"],
    "docs/guides/backup.md": ["hello\nhello\n"],
    "docs/reference/results.md": ["0.01 1\t{"],
}
"""What the `sh` blocks of a page must print, besides not failing."""
TESTED_APART = ["docs/guides/files.md", "docs/guides/service.md", "docs/guides/ci.md"]


def follow(pool, page):
    for name, content in FILES.items():
        (pool / name).parent.mkdir(exist_ok=True)
        (pool / name).write_text(content)
    return manual.follow(pool, (ROOT / page).read_text())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if manual.has_examples((ROOT / page).read_text()) and page not in TESTED_APART]
)
def test_the_examples_run(pool, page):
    printed = follow(pool, page)
    assert [words for words in PRINTS.get(page, []) if words not in printed] == []


def test_wrong_output_is_noticed(pool):
    with pytest.raises(AssertionError, match="The page shows"):
        manual.follow(pool, "```console\n$ echo 2 tasks in 1.5s\n3 tasks in 1.5s\n```")


def test_a_failing_command_is_noticed(pool):
    with pytest.raises(AssertionError, match="test -e missing"):
        manual.follow(pool, "```sh\ntest -e missing\necho goes on\n```")


@pytest.fixture
def flaky_site(pool):
    """Writes urls.txt, with two URLs of a server that refuses the first request for each."""
    require(shutil.which("curl"), "curl")
    refused = set()

    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in refused else 503)
            refused.add(self.path)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (pool / "urls.txt").write_text("".join(f"http://127.0.0.1:{server.server_port}/{n}?a&b\n" for n in "xy"))
        yield
        server.shutdown()


def downloads(pool):
    return {file.name: file.read_text() for file in (pool / "downloads").iterdir()}


def test_the_guide_to_files(pool, flaky_site):
    follow(pool, "docs/guides/files.md")
    assert downloads(pool) == {"x?a&b": "/x?a&b", "y?a&b": "/y?a&b"}


def test_the_guide_to_a_service(pool, flaky_site):
    """A plain start stands in for the units, which scripts/check-systemd.sh tests."""
    pool.env["no_proxy"] = "*"
    pool.start(workers=None)
    follow(pool, "docs/guides/service.md")
    assert downloads(pool) == {"x?a&b": "/x?a&b", "y?a&b": "/y?a&b"}


def test_the_guide_to_ci(pool):
    require(shutil.which("cc"), "a C compiler")
    follow(pool, "docs/guides/ci.md")
    cases = ElementTree.parse(pool / "report.xml").findall(".//testcase")
    assert len(cases) == 5
    assert [case.get("name") for case in cases if case.find("failure") is not None] == ["test-greeting"]
    assert [task.attempts for task in pool.client.list()] == [1, 2, 1, 1]


def test_the_guide_to_several_hosts(make_pool, server):
    """Two directories are the hosts, and a command runs in the one that its prompt names."""
    text = (ROOT / "docs/guides/several-hosts.md").read_text()
    store, gpu = re.findall(r"(?s)```toml\n(.*?)```", text)
    store = re.sub(r'postgresql://[^"]*', server.new_database(), store)
    hosts = {name: make_pool(name) for name in ("alpha", "beta")}
    hosts["alpha"].configure(f'{store}host = "alpha"\n')
    hosts["beta"].configure(f'{store}host = "beta"\n{gpu}')
    manual.follow_on_hosts(hosts, text.replace("/home/you/pool", "/home/you"))
    assert [attempt.host for attempt in hosts["alpha"].client.attempts("train")] == ["beta"]


def test_the_example_script_runs(pool):
    (pool / "some files").mkdir()
    assert "END   check archives/some files.tgz\n" in pool.run("run", ROOT / "docs/examples/archive.sh").stdout


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file
