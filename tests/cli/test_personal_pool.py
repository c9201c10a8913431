import json
import os
import socket
import subprocess
from contextlib import closing
from functools import partial

import pytest
from harness import PTASKD, WAIT_LIMIT, Pool, is_alive, until


@pytest.fixture
def personal(tmp_path):
    """The personal pool of a new home. Its directory is not there yet, and commands run in `work`."""
    for name in ("home/.local/state", "run", "work"):
        (tmp_path / name).mkdir(parents=True)
    with closing(Pool(tmp_path / "home/.local/state/ptaskd")) as pool:
        os.removedirs(pool.directory)
        (tmp_path / "home").mkdir()
        pool.env |= {"HOME": str(tmp_path / "home"), "XDG_RUNTIME_DIR": str(tmp_path / "run")}
        pool.work, pool.runtime_fifo = tmp_path / "work", tmp_path / "run/ptaskd.fifo"
        pool.q = lambda *arguments, **options: pool.run("-u", *arguments, cwd=pool.work, **options)
        yield pool


def test_submit_starts_the_pool_and_tasks_keep_their_own_surroundings(personal):
    assert "'ptaskd -u submit COMMAND'" in personal.q("list", code=3).stderr
    assert "'ptaskd -u'" in personal.run("list", cwd=personal.work, code=3).stderr
    assert not personal.directory.exists()
    assert personal.q("submit", "--wait", "printenv", "FIRST", env={"FIRST": "1"}).stdout == "1\n"
    later = personal.q("submit", "--wait", 'echo "$PWD,$FIRST,$LATER"', env={"LATER": "2", "PTASKD_DIR": "/nowhere"})
    assert (later.stdout, later.stderr) == (f"{personal.work},,2\n", "")
    personal.runtime_fifo.write_text("echo line\n")
    assert personal.stdout(personal.finish()[-1].id) == "line\n"
    assert not list(personal.work.iterdir())


def test_several_shells_start_one_pool_with_no_runtime_directory(personal):
    del personal.env["XDG_RUNTIME_DIR"]
    shells = [personal.spawn("-u", "submit", "echo", number, cwd=personal.work) for number in range(4)]
    printed = [shell.communicate(timeout=2 * WAIT_LIMIT) for shell in shells]
    assert sorted(int(out) for out, _ in printed) == [1, 2, 3, 4]
    assert sum(len(err.splitlines()) for _, err in printed) == 1
    assert [task.state for task in personal.finish()] == ["succeeded"] * 4
    assert personal.log().count(" started with ") == 1


def test_map_starts_the_pool_again_at_its_last_size_and_keeps_its_input(personal):
    personal.q("start", "-n", 3)
    personal.q("stop")
    assert f"{personal.directory}/ptaskd.toml" in personal.q("list", "--queue", "new", code=2).stderr
    assert "'ptaskd -u start'" in personal.q("scale", 1, code=3).stderr
    assert personal.q("map", "--submit", "echo", input="a\nb\n").stdout == "1\n2\n"
    assert [personal.stdout(task.id) for task in personal.finish()] == ["a\n", "b\n"]
    assert len(personal.workers()) == 3


def test_nothing_is_added_if_the_pool_cannot_start(personal):
    personal.directory.mkdir(parents=True)
    personal.configure("wrokers = 1")
    assert "did you mean 'workers'" in personal.q("submit", "true", code=1).stderr
    personal.configure("")
    assert personal.client.list() == []


def test_a_unit_that_starts_later_takes_over_with_the_task_running(personal, gate):
    personal.q("start", "-n", 2)
    task = int(personal.q("submit", gate.command).stdout)
    gate.wait_until_reached()
    before = personal.supervisor()
    personal.runtime_fifo.unlink()
    os.mkfifo(personal.runtime_fifo, 0o600)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{personal.mark}")
        systemd.settimeout(WAIT_LIMIT)
        activate = ["bash", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<>"$0"', personal.runtime_fifo]
        start = [*PTASKD, "-C", personal.directory, "start", "--foreground", "--fifo", personal.runtime_fifo]
        env = personal.env | {"NOTIFY_SOCKET": f"@{personal.mark}"}
        with subprocess.Popen([*activate, *start], env=env, stderr=subprocess.DEVNULL) as unit:
            try:
                until(lambda: systemd.recv(4096) == b"READY=1")
                assert json.loads(personal.q("status", "--json", code=None).stdout)["supervisor_pid"] == unit.pid
                assert not is_alive(before)
                personal.runtime_fifo.write_text("true\n")
                gate.open()
                assert [each.state for each in personal.finish()] == ["succeeded"] * 2
                assert len(gate.pids()) == 1, f"task {task} ran again"
            finally:
                unit.terminate()


def test_advice_leads_to_the_pool_that_was_named(personal):
    personal.q("start", "-n", 1)
    personal.q("stop")
    for option in (["-u"], ["-C", "../home/.local/state/ptaskd"]):
        ptaskd = " ".join(["ptaskd", *option])
        run = partial(personal.run, *option, cwd=personal.work)
        assert f"run '{ptaskd} start'" in run("health", code=3).stdout
        assert f"'{ptaskd} list --all'" in run("show", 9, code=2).stderr
        assert f"{ptaskd} signal INT 9" in run("signal", 9, "INT", code=2).stderr
        assert f"{ptaskd} send 9 ''" in run("send", 9, code=2).stderr
    assert "'ptaskd -C ../run start', or" in personal.run("-C", "../run", "list", cwd=personal.work, code=3).stderr
    personal.configure("workers = 0.5")
    assert f"ptaskd: {personal.directory}/ptaskd.toml: " in personal.q("start", code=2).stderr


def test_advice_after_a_pruned_dependency_leads_to_the_personal_pool(personal):
    personal.q("start", "-n", 1)
    parent = personal.client.submit("false")
    child = personal.client.submit("true", after=parent, wait=True)
    personal.client.prune(parent)
    assert f"'ptaskd -u edit {child.id} --no-after'" in personal.q("retry", child.id, code=2).stderr
