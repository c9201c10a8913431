"""What the release stored opens whole."""

import json
import sqlite3
from contextlib import closing

from harness import until
from installations import assert_still_says

LONG_OUTPUT = "".join(f"{number}\n" for number in range(1, 50_001))


def spooled(pool):
    """It leaves out the temporary file that replaces a spool, which may vanish."""
    return b"".join(path.read_bytes() for path in (pool / ".ptaskd/spool").glob("*.[ab]"))


def test_a_store_opens_whole_after_a_crash_of_the_release(installed, gate):
    pool = installed
    pool.configure('[queues.words]\nhandler = "echo got"\n[resources.gpu]\nitems = ["a"]')
    pool.start()
    pool.run("pause", "words")
    lines = [
        {"command": "seq 50000; echo warning >&2", "name": "long"},
        {"command": "echo no; exit 3", "retries": 1, "retry_delay": 0},
        {"command": "echo cancelled", "delay": "1h"},
        {"command": "echo late", "delay": "1h", "priority": 5, "unique": "key"},
        {"command": f"{gate.command}; echo $WORD", "name": "held", "needs": {"gpu": 1}, "env": {"WORD": "done"}},
        {"command": "echo dependent", "after": "held"},
    ]
    pool.run("submit", "--file", "-", input="".join(f"{json.dumps(line)}\n" for line in lines))
    pool.run("cancel", 3)
    pool.write("paused", fifo="words.fifo")
    gate.wait_until_reached()
    pool.run("wait", 1, 2, code=1)
    until(lambda: len(pool.listed()) == 7)
    with pool.locked("cursors", "ACCESS EXCLUSIVE"):
        pool.write("echo unread")
        until(lambda: b"echo unread\n" in spooled(pool))
        pool.kill_all()
    listed, shown, schema = pool.listed(), json.loads(pool.run("show", 2, "--json").stdout), pool.schema()
    states = ["succeeded", "failed", "cancelled", "queued", "running", "queued", "queued"]
    assert [task["state"] for task in listed] == states
    assert any(path.stat().st_size > 100_000 for path in (pool / ".ptaskd/output").rglob("*"))

    pool.install_today()
    assert_still_says(pool.listed(), listed)
    assert_still_says(json.loads(pool.run("show", 2, "--json").stdout), shown)
    assert pool.schema() == schema

    gate.open()
    pool.start()
    assert pool.is_migrated()
    assert_still_says(pool.listed()[:4], listed[:4])
    assert (pool.stdout(1), pool.client.logs(1).stderr, pool.stdout(2)) == (LONG_OUTPUT, b"warning\n", "no\n")
    pool.reach(6, "succeeded")
    pool.reach(8, "succeeded")
    assert pool.state(7) == "queued"
    assert pool.submit("--unique", "key", "true") == 4
    pool.run("resume", "words")
    pool.reach(7, "succeeded")
    assert [pool.stdout(task) for task in (5, 6, 7, 8)] == ["done\n", "dependent\n", "got paused\n", "unread\n"]
    assert len(pool.client.list()) == 8


def test_a_batch_record_opens_whole_and_resumes(make_installed):
    pool = make_installed()
    (pool / "ptaskd.toml").unlink()
    (pool / "lines").write_text("echo >> first; seq 50000\necho >> second; test -e mended\n")
    pool.run("run", "lines", "--record", "record", code=1)
    listing = ("-C", "record", "list", "--all", "--json")
    listed = [json.loads(line) for line in pool.run(*listing).stdout.splitlines()]
    assert [task["state"] for task in listed] == ["succeeded", "failed"]

    pool.install_today()
    assert_still_says([json.loads(line) for line in pool.run(*listing).stdout.splitlines()], listed)
    (pool / "mended").touch()
    pool.run("run", "lines", "--record", "record", "--resume")
    assert ((pool / "first").read_text(), (pool / "second").read_text()) == ("\n", "\n\n")
    assert pool.run("-C", "record", "logs", 1).stdout == LONG_OUTPUT
    with closing(sqlite3.connect(pool / "record/.ptaskd/tasks.db")) as record:
        assert record.execute("SELECT 1 FROM meta WHERE name = 'migrations'").fetchall()
