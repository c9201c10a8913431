"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import require

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILES = {
    "a/file": "a",
    "b/file": "b",
    "c/file": "c",
    "one.log": "one",
    "train.py": "import os, sys; print(os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv[1:])",
    "main.c": "void greet(void); int main(void) { greet(); }",
    "greet.c": '#include <stdio.h>\nvoid greet(void) { puts("built"); }',
}


def follow(pool, page):
    """Run a page's blocks in order. One that begins with a comment that names a file is that file."""
    for name, content in FILES.items():
        (pool / name).parent.mkdir(exist_ok=True)
        (pool / name).write_text(content)
    printed = ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
        if named := re.match(r"# (\S+\.\w+)\n", block):
            (pool / named[1]).write_text(block)
        elif language == "sh":
            printed += pool.shell(f"set -e\n{block}")
        elif language == "python":
            subprocess.run([sys.executable, "-c", block], cwd=pool.directory, env=pool.env, check=True)
    return printed


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", ["hello\n", "one.log\n"]),
        ("docs/tasks.md", ["OK: 3/3", "now\n", "3\n2\n1\n"]),
        ("docs/scheduling.md", ["on GPU 0", "later"]),
        ("docs/schedules.md", ["30 2 * * * Europe/Berlin", "every 15m"]),
        ("docs/batches.md", ["a\nb\nc\n", "c.tgz\n", "one\n", "three\n"]),
        ("docs/map.md", ["one.log\t0\n", "one.log has 3 bytes\n", "processed c\n", "sweep"]),
        ("docs/map-inputs.md", ["a 1\nb 2\n", "007 gets 1,5 from a 1.fq\n", "n=4 n=5 n=6\n"]),
        ("docs/map-peers.md", ["ONE\nTWO\n"]),
        ("docs/backup.md", ["hello\nhello\n"]),
        ("docs/python.md", []),
        ("docs/executor.md", []),
        ("docs/results.md", ["0.01 1\t{"]),
    ],
)
def test_the_examples_run(pool, page, expected):
    printed = follow(pool, page)
    assert [words for words in expected if words not in printed] == []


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
        pool.env["no_proxy"] = "*"
        try:
            assert follow(pool, "docs/recipes.md").count(" --rate ") == 6
        finally:
            server.shutdown()
    assert (pool / "downloads/x?a&b").read_text() == "/x?a&b"
    assert pool.client.logs(name="final").stdout == b"0,1 --final\n"
    assert pool.client.logs(name="test").stdout == b"built\n"


def test_the_example_script_runs(pool):
    (pool / "some files").mkdir()
    assert "END   check archives/some files.tgz\n" in pool.run("run", ROOT / "docs/examples/archive.sh").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)]
