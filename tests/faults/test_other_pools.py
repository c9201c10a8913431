"""No pool acts on the tasks of another: not through a shared host name, a copy, or a task's own commands."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import psutil
import pytest
from harness import is_alive, kill, until
from pool_processes import holding

from ptaskd.config.paths import Paths


def copy_directory(source, target):
    """The locks keep a live pool from emptying its store's log, or replacing a spool, in the middle of the copy."""

    def special(directory, names):
        paths = {name: os.path.join(directory, name) for name in names}
        return [name for name, path in paths.items() if not (os.path.isfile(path) or os.path.isdir(path))]

    paths = Paths(source.directory)
    with holding(paths.store_lock, paths.queue_lock):
        shutil.copytree(source.directory, target.directory, ignore=special, dirs_exist_ok=True)


def copy_store(source, target):
    (target / ".ptaskd").mkdir(mode=0o700)
    with (
        closing(sqlite3.connect(source / ".ptaskd/tasks.db")) as original,
        closing(sqlite3.connect(target / ".ptaskd/tasks.db")) as copy,
    ):
        original.backup(copy)


def write_notes_as_the_first_release(pool):
    with open(pool / ".ptaskd/slots/1", "r+b") as slot:
        note = json.loads(slot.read()[128:].partition(b"\n")[0])
        slot.seek(128)
        slot.write(json.dumps({key: note[key] for key in ("token", "leader", "boot", "worker")}).encode() + b"\n")


def assert_runs_once(pool, gate, task=1):
    gate.open()
    assert [(each.state, each.attempts) for each in pool.client.wait(task, timeout=40)] == [("succeeded", 1)]


@pytest.mark.parametrize("command", ["stop", "restart", "start", "reload", "scale 2"])
@pytest.mark.parametrize("origin", ["stopped", "copied"])
def test_a_directory_with_the_host_name_of_a_live_pool_leaves_its_tasks_alone(host, make_pool, gate, origin, command):
    live, other = host("same", workers=0), make_pool("other")
    if origin == "stopped":
        shutil.copy(live / "ptaskd.toml", other.directory)
        other.start(workers=1)
        other.run("stop")
    live.start(workers=2)
    live.write(gate.command)
    [shell] = gate.wait_until_reached()
    if origin == "copied":
        copy_directory(live, other)
    done = other.run(*command.split(), code={"stop": 0, "restart": 2, "start": 2}.get(command, 3))
    assert command not in ("start", "restart") or "another pool uses this store" in done.stderr
    assert is_alive(shell)
    assert [each["alive"] for each in live.status()["hosts"]] == [True]
    assert_runs_once(live, gate)
    assert gate.pids() == [shell]


def test_a_renamed_pool_that_died_is_the_same_host_and_a_new_one_at_its_old_path_is_not(host, make_pool, gate):
    old, new = host("old", lease=3600), make_pool("new")
    old.write(gate.command)
    [shell] = gate.wait_until_reached()
    kill(old.supervisor(), *old.workers())
    os.rename(old.directory, new.directory)
    old.directory.mkdir()
    shutil.copy(new / "ptaskd.toml", old.directory)
    assert "another pool uses this store" in old.run("start", code=2).stderr
    assert is_alive(shell)
    new.start(workers=1)
    gate.wait_until_reached(2)
    assert not is_alive(shell)


def test_a_pool_that_is_renamed_while_it_runs_keeps_its_host_name(host, make_pool, gate):
    old, new = host("old", workers=2, lease=3600), make_pool("new")
    old.write(gate.command)
    gate.wait_until_reached()
    os.rename(old.directory, new.directory)
    try:
        new.run("reload")
        assert_runs_once(new, gate)
    finally:
        new.run("stop")
    assert [each["alive"] for each in new.status()["hosts"]] == [False]
    new.start(workers=1)


@pytest.mark.parametrize("copy", [copy_store, copy_directory])
@pytest.mark.parametrize("original", ["live", "dead", "of the first release"])
def test_a_pool_on_a_copy_leaves_the_original_alone(pool, make_pool, gate, copy, original):
    pool.start(workers=1)
    pool.write(gate.command)
    [shell] = gate.wait_until_reached()
    if original != "live":
        kill(pool.supervisor(), *pool.workers())
    if original == "of the first release":
        write_notes_as_the_first_release(pool)
    copy(pool, other := make_pool("copy"))
    other.run("stop")
    other.start(workers=1)
    gate.wait_until_reached(2)
    for command in ("scale 2", "reload", "cancel --all", "restart", "stop"):
        other.run(*command.split())
    assert is_alive(shell)
    if original == "live":
        assert_runs_once(pool, gate)
    else:
        pool.run("stop")
        assert not is_alive(shell)


def test_a_copy_that_joins_the_store_as_another_host_loses_no_line_of_either(host, make_pool):
    original, copy = host("original"), make_pool("copy")
    original.finish("echo first")
    copy_directory(original, copy)
    copy.configure((original / "ptaskd.toml").read_text().replace('host = "original"', 'host = "copy"'))
    copy.start(workers=1)
    for number in range(3):
        original.finish(f"echo original {number}")
        copy.finish(f"echo copy {number}")
    assert [each.state for each in original.client.list()] == ["succeeded"] * 7


def test_a_batch_on_a_copied_record_leaves_the_original_alone(batch, gate):
    (batch / "lines").write_text(f"[ -e copy ] || {gate.command}\n")
    with batch.spawn("run", "lines", "--record", "record") as original:
        [shell] = gate.wait_until_reached()
        batch.shell("flock record/.ptaskd/store.lock cp -a record copy")
        batch.run("run", "lines", "--record", "copy", "--resume")
        assert is_alive(shell)
        gate.open()
        assert original.wait(40) == 0


@pytest.mark.parametrize(
    "line",
    [
        "ptaskd stop",
        "ptaskd restart",
        "ptaskd stop --drain",
        'env -i PATH="$PATH" ptaskd stop',
        "mkdir sub; cd sub; ptaskd start; ptaskd stop",
    ],
)
def test_a_task_cannot_stop_its_own_pool_by_accident(pool, line):
    pool.start(workers=1)
    supervisor = pool.supervisor()
    [task] = pool.finish(line)
    said = pool.client.logs(1).stderr.decode()
    assert (task.exit_code, task.attempts, pool.supervisor()) == (2, 1, supervisor)
    assert "name the pool that you mean, as in 'ptaskd -C . " in said
    assert "start;" not in line or f"already started in {pool.directory}" in said


def test_a_task_that_names_its_pool_stops_the_others_and_is_not_ended(pool, gate):
    pool.start(workers=2)
    pool.write(gate.command)
    [other] = gate.wait_until_reached()
    pool.write(f"ptaskd -C . stop --grace 0 && ! kill -0 {other} && echo went on")
    until(lambda: not pool.processes())
    assert [(each.state, each.attempts) for each in pool.client.list()] == [("queued", 1), ("succeeded", 1)]
    assert pool.stdout(2) == "went on\n"


def test_two_tasks_that_drain_their_pool_do_not_wait_for_each_other(pool, gate):
    pool.start(workers=2)
    pool.write(*[f"{gate.command}; ptaskd -C . stop --drain"] * 2, "true")
    gate.wait_until_reached(2)
    gate.open()
    until(lambda: not pool.processes())
    assert [each.state for each in pool.client.list()] == ["succeeded", "succeeded", "queued"]


def test_a_task_that_names_its_pool_restarts_it_without_passing_on_its_own_environment(pool):
    pool.start(workers=1, env={"OF_THE_POOL": "kept"})
    before = pool.supervisor()
    pool.submit("--env", "OF_THE_TASK=leaked", "ptaskd -C . restart")
    assert pool.reach(1, "succeeded").attempts == 1
    assert pool.supervisor() not in (None, before)
    pool.finish('echo "$OF_THE_POOL $OF_THE_TASK"')
    assert pool.stdout(2) == "kept \n"


def test_a_task_cannot_stop_its_own_batch(batch):
    done = batch.run("run", "-", input='ptaskd -C "$PTASKD_DIR" stop 2>&1; echo went on\n')
    assert ("cannot stop its own batch" in done.stdout, "went on" in done.stdout) == (True, True)


def test_on_finish_stops_its_pool_once(pool):
    pool.configure('on_finish = "ptaskd stop && echo done >> hook"')
    pool.start(workers=1)
    pool.write("true")
    until(lambda: not pool.processes())
    assert (pool / "hook").read_text() == "done\n"
    pool.start(workers=1)
    pool.run("stop", "--drain")
    assert (pool / "hook").read_text() == "done\n"


def test_on_finish_cannot_restart_its_pool(pool):
    pool.configure('on_finish = "ptaskd -C . restart"')
    pool.start(workers=1)
    pool.write("true")
    until(lambda: "on_finish cannot restart its own pool" in pool.log())


def test_a_pool_that_a_task_starts_is_no_part_of_that_task(pool, make_pool, gate):
    inner = make_pool("inner")
    pool.start(workers=1)
    pool.write(f"ptaskd -C ../inner start -n 1 && {gate.command}")
    gate.wait_until_reached()
    try:
        supervisor = inner.supervisor()
        assert "PTASKD_TOKEN" not in psutil.Process(supervisor).environ()
        pool.run("cancel", "1")
        pool.run("stop")
        inner.finish('echo "$PTASKD_DIR $PTASKD_TASK_ID"')
        assert (inner.supervisor(), inner.stdout(1)) == (supervisor, f"{inner.directory} 1\n")
    finally:
        inner.run("stop")
