"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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
    "main.c": "void greet(void); int main(void) { greet(); }",
    "greet.c": '#include <stdio.h>\nvoid greet(void) { puts("built"); }',
}
PRINTS = {
    "README.md": ["hello\n", "one.log\n"],
    "docs/reference/tasks.md": ["OK: 3/3", "now\n", "3\n2\n1\n"],
    "docs/reference/queues.md": ["on GPU 0", "later"],
    "docs/reference/schedules.md": ["30 2 * * * Europe/Berlin", "every 15m"],
    "docs/reference/batches.md": ["a\nb\nc\n", "c.tgz\n", "one\n", "three\n"],
    "docs/reference/map.md": ["one.log\t0\n", "one.log has 3 bytes\n", "processed c\n", "sweep"],
    "docs/reference/map-inputs.md": ["a 1\nb 2\n", "007 gets 1,5 from a 1.fq\n", "n=4 n=5 n=6\n"],
    "docs/guides/from-parallel.md": ["ONE\nTWO\n"],
    "docs/guides/backup.md": ["hello\nhello\n"],
    "docs/reference/results.md": ["0.01 1\t{"],
}
"""What the `sh` blocks of a page must print, besides not failing."""
TESTED_APART = ["docs/guides/recipes.md"]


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


def test_the_recipes_run(pool):
    require(shutil.which("curl") and shutil.which("cc"), "curl or a C compiler")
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
        try:
            assert follow(pool, "docs/guides/recipes.md").count(" --rate ") == 6
        finally:
            server.shutdown()
    assert (pool / "downloads/x?a&b").read_text() == "/x?a&b"
    assert pool.client.logs(name="final").stdout == b"0,1 --final\n"
    assert pool.client.logs(name="test").stdout == b"built\n"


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
