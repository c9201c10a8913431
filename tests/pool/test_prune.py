import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from harness import until
from stores import draft, only

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.pool import retention
from ptaskd.store import Store
from ptaskd.system.flock import Flock

MEGABYTE = 1 << 20
NOISY = f"head -c {MEGABYTE} /dev/zero"


def ids(pool):
    return [task.id for task in pool.client.list()]


def size(pool, pattern):
    while True:
        try:
            return sum(path.stat().st_size for path in (pool / ".ptaskd").glob(pattern) if path.is_file())
        except FileNotFoundError:
            continue


def test_prune_takes_only_what_is_selected_and_has_ended(pool, gate):
    pool.start()
    pool.finish("true", "false", "true")
    pool.write(gate.command)
    gate.wait_until_reached()
    pool.client.submit("true", delay="1h")
    pool.run("prune", code=2)
    assert "pruned 0 tasks" in pool.run("prune", "--older-than", "1h").stderr
    assert "would prune 3 tasks" in pool.run("prune", "--all", "--dry-run").stderr
    assert pool.client.prune(state="failed") == [2]
    assert pool.client.prune(older_than=0) == [1, 3]
    assert pool.client.prune(all=True) == []
    assert ids(pool) == [4, 5]


def test_ids_are_not_used_again(pool):
    pool.start(workers=1)
    pool.finish("true", "true")
    pool.client.prune(all=True)
    assert [task.id for task in pool.finish("true")] == [3]


@pytest.mark.parametrize("relation", ["after", "after_any"])
def test_prune_keeps_the_parents_of_an_open_task(pool, gate, relation):
    pool.start()
    pool.finish("echo needed", "true")
    pool.client.submit(gate.command, delay="1h", **{relation: 1})
    assert pool.client.prune(all=True, dry_run=True) == pool.client.prune(all=True) == [2]
    pool.client.edit(3, delay=0)
    gate.wait_until_reached()
    assert (pool.client.prune(all=True), pool.stdout(1)) == ([], "needed\n")
    gate.open()
    pool.finish()
    assert pool.client.prune(all=True) == [1, 3]


def test_task_that_gains_a_child_while_a_prune_is_under_way_stays(pool):
    pool.start(workers=1)
    pool.finish("true", "true")
    paths = Paths(pool.directory)
    with Store(paths, Launch.load(paths).settings(paths)) as store:
        chosen = store.pruning.prunable([1, 2])
        pool.client.submit("true", after=1, delay="1h")
        assert (chosen, store.pruning.delete(chosen)) == ([1, 2], [2])


def test_selecting_tasks_needs_no_write_lock(pool):
    pool.start(workers=1)
    pool.finish("true")
    pool.run("stop")
    with closing(lock := Flock(Paths(pool.directory).store_lock)), lock:
        assert "would prune 1 task" in pool.run("prune", "--all", "--dry-run").stderr


def test_prune_gives_the_space_back_and_leaves_no_row_or_secret(pool, monkeypatch):
    monkeypatch.setenv("PASSWORD", "swordfish")
    pool.start()
    pool.finish(NOISY)
    pool.client.pause()
    pool.client.submit_many([f"true {'x' * 1000}"] * 4000, after=1)
    pool.client.cancel(all=True)
    assert size(pool, "tasks.db*") > 4 * MEGABYTE and size(pool, "output/**/*") == MEGABYTE
    assert len(pool.client.prune(all=True)) == 4001
    until(lambda: size(pool, "tasks.db*") < MEGABYTE / 4)
    assert not list((pool / ".ptaskd/output").iterdir())
    pool.run("stop")
    assert b"swordfish" not in (pool / ".ptaskd/tasks.db").read_bytes()
    with closing(sqlite3.connect(pool / ".ptaskd/tasks.db")) as database:
        for table in ("tasks", "attempts", "edges", "environments"):
            assert database.execute(f"SELECT count(*) FROM {table}").fetchone() == (0,)


def test_workers_go_on_during_a_long_prune(pool, monkeypatch):
    """Each pause of the prune lasts until a new task has run."""
    pool.start(workers=1)
    pool.client.pause()
    pool.write(*["true"] * 2000)
    pool.client.cancel(all=True)
    pool.client.resume()
    seen = set()

    def pause(seconds):
        assert seconds > 0
        pool.reach(pool.client.submit("true").id, "succeeded")
        with closing(sqlite3.connect(".ptaskd/tasks.db")) as database:
            seen.add(database.execute("SELECT count(*) FROM tasks WHERE state = 'cancelled'").fetchone()[0])

    monkeypatch.setattr(retention, "time", SimpleNamespace(sleep=pause))
    assert len(pool.client.prune(state="cancelled")) == 2000
    assert seen - {0, 2000}


@pytest.mark.parametrize("by", ["prune", "keep"])
def test_orphaned_output_is_deleted(pool, by):
    pool.start(workers=1)
    pool.finish(NOISY, f"{NOISY}; false")
    [files] = (pool / ".ptaskd/output/0").glob("1-*")
    shutil.copytree(files, pool / "saved")
    pool.client.prune(1)
    (pool / "saved").rename(files)
    (foreign := files.with_name("99-of-another-store")).mkdir()
    if by == "prune":
        pool.client.prune(state="cancelled")
    else:
        pool.configure('keep = "1d"')
        pool.run("reload")
    until(lambda: not files.exists())
    assert (len(pool.stdout(2)), foreign.exists()) == (MEGABYTE, True)


def test_keep_prunes_only_successes_that_no_open_task_needs(pool):
    pool.start()
    pool.finish("true", "false", NOISY)
    child = pool.client.submit("true", after=1, delay="1h")
    pool.configure('keep = "1h"')
    pool.run("reload")
    assert ids(pool) == [1, 2, 3, 4]
    pool.configure('keep = "300ms"')
    pool.run("reload")
    until(lambda: ids(pool) == [1, 2, 4] and not size(pool, "output/**/*"))
    pool.client.cancel(child)
    until(lambda: ids(pool) == [2, 4])


def test_keep_works_off_a_backlog_in_lots_that_grow(store, monkeypatch):
    """With one small lot for each step of the supervisor, a pool of quick tasks would outrun its pruning."""
    monkeypatch.setattr(retention, "_SECONDS_PER_STEP", 3600)
    store.changes.cancel(only(*store.enqueue.submit([draft()] * 2100, durable=False)))
    expiry, lots = retention.Expiry(store._paths, store), []
    while due := store.pruning.expired(keep=None, keep_failed=0)[0]:
        lots.append(len(expiry.discard(due[: expiry.most_per_step])))
    assert lots == [16, 1000, 1000, 84]


def test_keep_wakes_an_idle_pool_and_gives_the_space_back(pool):
    pool.configure('keep = "3s"')
    pool.start()
    pool.write(*[f": {'x' * 8000}"] * 300)
    until(lambda: size(pool, "tasks.db*") > 2 * MEGABYTE)
    until(lambda: size(pool, "tasks.db*") + size(pool, "spool/*") < MEGABYTE / 4)
    until(lambda: ids(pool) == [])  # a few that ended late fit into that size


def test_keep_deletes_the_output_on_every_host_of_a_shared_store(make_pool, url, gate):
    pools = [make_pool(name) for name in "ab"]
    for pool in pools:
        pool.configure(f'store = "{url}"\nhost = "{pool.directory.name}"\nkeep = "500ms"')
        pool.start(workers=1)
    pools[0].write(*[f"{NOISY}; {gate.command}"] * 2)
    until(lambda: all(size(pool, "output/**/*") for pool in pools))
    gate.open()
    until(lambda: not ids(pools[0]) and not any(size(pool, "output/**/*") for pool in pools))
    scraped = pools[0].run("metrics").stdout
    assert 'ptaskd_tasks_ended_total{queue="default",state="succeeded"} 2\n' in scraped
    assert 'ptaskd_host_up{host="b"} 1\n' in scraped
