"""Who may reach a pool, and what it keeps to itself. Tests with a second real user need root."""

import json
import os
import pwd
import stat
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from harness import Pool, until

import ptaskd

NOBODY = pwd.getpwnam("nobody")
STRANGER, TEAM = 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@pytest.fixture
def reachable():
    """A pool in a directory that other users can enter."""
    with tempfile.TemporaryDirectory() as directory, closing(Pool(directory)) as pool:
        pool.directory.chmod(0o755)
        yield pool


def as_stranger(pool, script, groups=()):
    who = {"user": STRANGER, "group": STRANGER, "extra_groups": groups}
    return subprocess.run(["/bin/sh", "-c", script], cwd=pool.directory, capture_output=True, text=True, **who)


def test_all_state_is_private_whatever_the_umask(pool):
    pool.shell("umask 0; ptaskd start -n 1; ptaskd submit --wait 'seq 50000' > /dev/null; ptaskd wait")
    paths = [pool.fifo, pool / ".ptaskd", *(path for path in (pool / ".ptaskd").rglob("*") if path.is_file())]
    assert len(paths) > 15
    assert [path for path in paths if path.lstat().st_mode & 0o077] == []


@pytest.mark.parametrize(
    "making", ["mkdir -m 777 .ptaskd", "mkfifo -m 622 queue.fifo", "install -m 666 /dev/null ptaskd.toml"]
)
def test_world_writable_files_are_refused(pool, making):
    pool.shell(making)
    assert f"anyone may write to {pool / making.split()[-1]}" in pool.start(code=2).stderr


@pytest.mark.parametrize(
    "name", ["", "tasks.db", "queue.lock", "ptaskd.log", "launch.json", "reserve", "../ptaskd.toml"]
)
def test_no_link_is_followed(pool, tmp_path, name):
    victim = tmp_path / "victim"
    if name:
        (pool / ".ptaskd").mkdir(0o700)
        victim.write_text("# precious\n")
    else:
        victim.mkdir()
    (pool / ".ptaskd" / name).symlink_to(victim)
    before = victim.stat()
    assert (pool.start(code=None).returncode == 0) == (name in ("ptaskd.log", "reserve"))
    assert (victim.stat().st_mtime_ns, victim.stat().st_size) == (before.st_mtime_ns, before.st_size)


def test_group_may_not_write_shell_lines_unless_that_is_allowed(pool):
    pool.configure('fifo_mode = "0620"')
    assert "allow_shared_shell" in pool.start(code=2).stderr
    pool.start("--handler", "echo")
    pool.configure('fifo_mode = "0620"\n[queues.inherits]')
    assert "inherits.fifo" in pool.run("reload", code=2).stderr
    pool.configure('fifo_mode = "0620"')
    pool.run("stop")
    assert "allow_shared_shell" in pool.start("--no-handler", code=2).stderr
    pool.configure('fifo_mode = "0620"\nallow_shared_shell = true')
    pool.start("--no-handler")
    assert stat.S_IMODE(pool.fifo.stat().st_mode) == 0o620


def test_stored_variables_are_never_printed_and_go_with_their_last_task(pool, monkeypatch):
    secret = os.urandom(12).hex()
    pool.start()
    with monkeypatch.context() as patch:
        patch.setenv("PASSWORD", secret)
        pool.client.submit_many(["false", ["missing"]], env={"GIVEN": secret})
    pool.finish()
    printed = pool.shell("for c in list 'list --json' 'show 1' 'show 2 --json' 'logs --pool'; do ptaskd $c; done 2>&1")
    assert "missing" in printed and secret not in printed

    def on_disk():
        return any(secret.encode() in path.read_bytes() for path in (pool / ".ptaskd").glob("tasks.db*"))

    assert on_disk()
    pool.client.prune(all=True)
    until(lambda: not on_disk())


def test_task_text_is_never_markup_or_control_characters(pool):
    text = "[bold red]x[/oops] \x1b]0;title\x07 \x9b2J \n2026-01-01 forged"
    pool.start()
    pool.finish(json.dumps({"command": [text], "name": text}), json.dumps({"command": "x", text: 1}))
    printed = pool.shell("for c in list 'show 1' 'show 2' 'wait --all' 'logs --pool'; do ptaskd $c; done 2>&1")
    assert "[bold red]x[/oops] \\x1b]0;title\\x07" in printed
    assert not any(each in printed for each in ("\x1b", "\x07", "\x9b", "\n2026-01-01 forged"))


@needs_root
def test_another_user_can_neither_write_nor_read(reachable):
    reachable.start()
    for script in ("echo 'touch x' >> queue.fifo", "cat queue.fifo", "ls .ptaskd", "cat .ptaskd/tasks.db"):
        assert "Permission denied" in as_stranger(reachable, script).stderr


@needs_root
def test_members_of_fifo_group_can_write_data_across_restarts(reachable):
    reachable.configure(f'fifo_mode = "0620"\nfifo_group = {TEAM}\nhandler = "echo"')
    for task in (1, 2):
        reachable.start()
        assert as_stranger(reachable, "echo no >> queue.fifo").returncode != 0
        assert as_stranger(reachable, "cat queue.fifo", [TEAM]).returncode != 0
        assert as_stranger(reachable, "echo '$(id)' >> queue.fifo", [TEAM]).returncode == 0
        assert (len(reachable.finish()), reachable.stdout(task)) == (task, "$(id)\n")
        reachable.run("stop")


@needs_root
@pytest.mark.parametrize("making", ["mkdir .ptaskd", "mkfifo queue.fifo", "touch ptaskd.toml"])
def test_files_of_another_user_are_refused(reachable, making):
    reachable.directory.chmod(0o1777)
    assert as_stranger(reachable, f"umask 022; {making}").returncode == 0
    assert f"{making.split()[-1]} belongs to another user" in reachable.start(code=2).stderr


@needs_root
def test_search_skips_a_pool_of_another_user(reachable):
    (below := reachable / "below").mkdir()
    (reachable / ".ptaskd").mkdir()
    os.chown(reachable / ".ptaskd", STRANGER, STRANGER)
    assert "no pool of yours" in reachable.run("submit", "true", cwd=below, code=3).stderr
    with pytest.raises(ptaskd.UsageError, match="another user"):
        reachable.client.submit("true")


@needs_root
def test_root_acts_as_the_owner_of_a_pool_that_it_names(reachable):
    pool = reachable
    os.chown(pool.directory, NOBODY.pw_uid, NOBODY.pw_gid)
    pool.env["PTASKD_DIR"] = str(pool.directory)
    pool.configure(f"fifo_group = {TEAM}")
    assert "you are not in the group" in pool.start(code=2).stderr
    (pool / "ptaskd.toml").unlink()
    pool.run("-C", pool.directory, "start", "-n", 1, cwd="/", env={"PTASKD_DIR": ""})
    assert "Uid:" + f"\t{NOBODY.pw_uid}" * 4 in Path(f"/proc/{pool.supervisor()}/status").read_text()
    identity = pool.run("submit", "--wait", "id -u; id -G; echo $USER").stdout
    assert identity.split() == [str(NOBODY.pw_uid), str(NOBODY.pw_gid), "nobody"]
    for command in ("list", "show 1", "logs 1", "wait", "metrics", "retry 1", "restart", "prune --all", "stop"):
        pool.run(*command.split())
    assert {path.lstat().st_uid for path in pool.directory.rglob("*")} == {NOBODY.pw_uid}
