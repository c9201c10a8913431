"""Files of a pool that are damaged or too new: a message that names the file and the remedy, and no reset."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from harness import Pool, kill, until

import ptaskd


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with closing(Pool(tmp_path_factory.mktemp("template"))) as pool:
        pool.start("--handler", "echo")
        pool.run("stop")
        pool.client.submit_many(f"item {number} {'x' * 100}" for number in range(500))
    return pool / ".ptaskd"


@pytest.fixture
def stopped(pool, template):
    """A stopped pool with 500 queued tasks."""
    shutil.copytree(template, pool / ".ptaskd", ignore=shutil.ignore_patterns("fifos", "*.bell", "*.sock"))
    return pool


def from_a_newer_release(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE meta SET value = '999' WHERE name = 'version'")


def of_another_program(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE other (x)")


def changed(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "emptied": (changed(lambda old: b""), "backup"),
    "one-byte": (changed(lambda old: old[:1]), "backup"),
    "cut-in-half": (changed(lambda old: old[: len(old) // 2]), "backup"),
    "last-bytes-cut": (changed(lambda old: old[:-100]), "backup"),
    "overwritten": (changed(lambda old: random.Random(1).randbytes(len(old))), "backup"),
    "zeroed-after-header": (changed(lambda old: old[:2048].ljust(len(old), b"\0")), "backup"),
    "foreign": (of_another_program, "backup"),
    "newer": (from_a_newer_release, "upgrade"),
}


@pytest.mark.parametrize(("damage", "remedy"), DAMAGE.values(), ids=DAMAGE)
def test_store_that_cannot_be_used_is_named_and_left_as_it_is(stopped, damage, remedy):
    damage(store := stopped / ".ptaskd/tasks.db")
    before = store.read_bytes()
    [message] = stopped.start(code=1).stderr.splitlines()
    assert str(store) in message and remedy in message
    for use in (stopped.client.list, lambda: stopped.client.submit("x")):
        with pytest.raises(ptaskd.PtaskdError, match=remedy):
            use()
    assert store.read_bytes() == before
    until(lambda: not stopped.processes())


def test_remedy_works_and_the_queue_still_takes_data(stopped):
    (store := stopped / ".ptaskd/tasks.db").write_text("overwritten")
    assert stopped.run("status", code=3).stdout.splitlines()[-1] == "NOK"
    stopped.run("stop")
    store.rename(stopped / "damaged.db")
    stopped.start()
    assert stopped.stdout(stopped.finish("touch x")[0]) == "touch x\n"


@pytest.mark.parametrize(
    ("name", "content"), [("launch.json", b""), ("launch.json", b'{"flags": 1}'), ("spool/default.a", b"")]
)
def test_other_damaged_files_are_named_and_can_be_deleted(stopped, name, content):
    stopped.client.cancel(all=True)
    (path := stopped / ".ptaskd" / name).write_bytes(content)
    [message] = stopped.start(code=None).stderr.splitlines()
    assert f"{path} is damaged" in message and "delete it" in message
    path.unlink()
    stopped.start()
    assert stopped.stdout(stopped.finish("touch x")[-1]) == "touch x\n"


def test_store_that_goes_missing_under_a_running_pool_is_not_made_anew(pool):
    pool.start()
    pool.finish("true")
    (store := pool / ".ptaskd/tasks.db").rename(pool / "away")
    with pytest.raises(ptaskd.PtaskdError, match="is gone while the pool runs"):
        pool.client.submit("true")
    (pool / "away").rename(store)
    assert [task.state for task in pool.finish("true")] == ["succeeded"] * 2


def test_no_process_of_a_pool_makes_a_missing_store_anew(pool):
    pool.start()
    pool.finish("true")
    workers = pool.workers()
    (store := pool / ".ptaskd/tasks.db").rename(pool / "away")
    kill(*workers)
    until(lambda: "is missing" in pool.log())
    pool.write("true")
    pool.run("reload", code=1)
    pool.run("stop")
    assert not store.exists()


def test_lines_written_while_the_store_is_damaged_run_once_it_is_restored(pool):
    pool.start()
    pool.finish("true")
    pool.run("stop")
    backup = (store := pool / ".ptaskd/tasks.db").read_bytes()
    pool.start()
    store.write_bytes(b"x" * len(backup))
    pool.write("echo kept")
    pool.run("stop")
    for leftover in store.parent.glob("tasks.db-*"):
        leftover.unlink()
    store.write_bytes(backup)
    pool.start()
    assert [task.command for task in pool.finish()] == ["true", "echo kept"]
