"""What a task gets, and what it can do to its worker."""

import os
import signal
import subprocess

import pytest
from harness import is_alive, kill, until

PRINT_ENVIRONMENT = "cat /proc/self/environ"


def environment_of(pool, task):
    return dict(entry.split("=", 1) for entry in pool.stdout(task).split("\0") if entry)


def test_words_after_two_dashes_are_kept_exactly(pool):
    pool.start()
    pool.submit("--", "printf", r"%s\n", "a b", "$HOME", "*", "")
    pool.submit("--", "echo", "--", "--wait")
    pool.submit("--", "touch x")
    *_, one_word = pool.finish()
    assert [pool.stdout(1), pool.stdout(2)] == ["a b\n$HOME\n*\n\n", "-- --wait\n"]
    assert (one_word.command, one_word.reason, one_word.exit_code) == (["touch x"], "spawn", 127)


@pytest.mark.parametrize("how", ["", "--foreground &"])
def test_a_task_inherits_the_umask_but_no_descriptor_or_signal_setting(pool, how):
    blocking = "import os, signal, sys; signal.pthread_sigmask(0, {10, 15}); os.execvp('ptaskd', sys.argv[1:])"
    pool.shell(
        f"umask 027; trap '' PIPE TERM USR2 TSTP CHLD; exec 7> held 200> held > /dev/null 2>&1 < held; "
        f'nohup python3 -c "{blocking}" ptaskd start -n 1 {how}'
    )
    until(lambda: pool.status()["workers"])
    probes = ["grep -e Umask -e SigBlk -e SigIgn /proc/self/status", "ls /proc/self/fd", "readlink /proc/self/fd/0"]
    expected = [f"Umask:\t0027\nSigBlk:\t{0:016}\nSigIgn:\t{0:016}\n", "0\n1\n2\n3\n", "/dev/null\n"]  # 3 is ls's own
    for _ in range(2):
        tasks = pool.finish(*probes, *(f"command {probe}" for probe in probes))[-6:]
        assert [pool.stdout(task) for task in tasks] == expected * 2
        pool.run("reload")


def test_a_task_has_its_own_group_and_the_usual_sigpipe(pool):
    pool.start()
    piped, grouped = pool.finish("yes | head -1", "read -r pid _ _ _ group _ < /proc/$$/stat; [ $pid = $group ]")
    assert (piped.state, grouped.state, pool.client.logs(piped)) == ("succeeded", "succeeded", (b"y\n", b""))


def test_environment_comes_from_the_pool_or_the_submitter(pool, tmp_path, monkeypatch):
    ordinary = {"LISTEN_ADDRESS": "a", "WATCHDOG_EMAIL": "b", "PTASKD_WORKERS": "c", "LINES_TOO": "x\ny=z"}
    pool.start(workers=1, env={"WHO": "pool", "ONLY_POOL": "1", "INVOCATION_ID": "of a unit"} | ordinary)
    pool.finish(PRINT_ENVIRONMENT)
    monkeypatch.chdir(tmp_path)
    for name, value in ({"WHO": "caller", "PTASKD_TASK_ID": "77"} | ordinary).items():
        monkeypatch.setenv(name, value)
    pool.client.submit(PRINT_ENVIRONMENT, env={"GIVEN": "1", "PTASKD_ATTEMPT": "9"})
    pool.client.submit(PRINT_ENVIRONMENT, clean_env=True)
    pool.finish("export LEFT=1; cd /; umask 777", PRINT_ENVIRONMENT)
    first, submitted, clean, last = (environment_of(pool, task) for task in (1, 2, 3, 5))
    for task, found, who, directory in (
        (1, first, "pool", pool.directory),
        (2, submitted, "caller", tmp_path),
        (3, clean, "pool", tmp_path),
    ):
        ours = {"DIR": pool.directory, "TASK_ID": task, "ATTEMPT": 1, "WORKER": 1}
        assert found.items() >= {f"PTASKD_{name}": str(value) for name, value in ours.items()}.items()
        assert found.items() >= ({"WHO": who, "PWD": str(directory)} | ordinary).items()
    assert (submitted["GIVEN"], submitted.get("ONLY_POOL"), first.get("INVOCATION_ID")) == ("1", None, None)
    assert {name for name in first | last if first.get(name) != last.get(name)} == {"PTASKD_TASK_ID", "PTASKD_TOKEN"}


def test_running_tasks_have_different_worker_numbers(pool, gate):
    pool.start(workers=3)
    pool.write(*[f"echo $PTASKD_WORKER; {gate.command}"] * 3)
    gate.wait_until_reached(3)
    gate.open()
    assert sorted(pool.stdout(task) for task in pool.finish()) == ["1\n", "2\n", "3\n"]


def test_a_task_whose_directory_is_gone_fails_with_the_remedy(pool):
    pool.start()
    for command in ("true", "ls", ["ls"]):
        task = pool.client.submit(command, cwd="gone", wait=True)
        assert (task.reason, "edit --cwd" in task.error) == ("spawn", True)


ENDINGS = {
    "exit 3": ("exit", 3, None, 1),
    "exec false": ("exit", 1, None, 1),
    "set -e; false; true": ("exit", 1, None, 1),
    "kill 0": ("signal", None, signal.SIGTERM, 1),
    "kill -9 0": ("signal", None, signal.SIGKILL, 1),
    "ulimit -c 0; kill -SEGV $$": ("signal", None, signal.SIGSEGV, 1),
    "kill -40 $$": ("signal", None, 40, 1),
    "exec >&- 2>&- <&-; sleep 0.05; exit 4": ("exit", 4, None, 1),
    "kill -HUP $PPID; kill -USR1 $PPID": (None, 0, None, 1),
    "kill -9 $PPID; sleep 600": ("interrupted", None, None, 3),
    "kill -QUIT $PPID; sleep 600": ("interrupted", None, None, 3),
    "kill $PPID; exec sleep 600": ("interrupted", None, signal.SIGTERM, 3),
}


def test_every_kind_of_exit_is_recorded(pool, gate):
    pool.shell("ulimit -c 0; ptaskd start -n 2")
    supervisor = pool.supervisor()
    found = {task.command: (task.reason, task.exit_code, task.signal, task.attempts) for task in pool.finish(*ENDINGS)}
    assert found == ENDINGS
    pool.write(gate.command, gate.command)
    gate.wait_until_reached(2)
    assert (pool.supervisor(), len(pool.workers())) == (supervisor, 2)


@pytest.fixture
def leftovers(pool):
    """Reads the PID that a task has written to a file, and kills that process after the test."""
    pids = []

    def pid_in(name):
        pids.append(int(until(lambda: (pool / name).exists() and (pool / name).read_text())))
        return pids[-1]

    yield pid_in
    kill(*filter(is_alive, pids))


def test_a_background_process_outlives_its_task(pool, leftovers):
    pool.start(workers=1)
    os.mkfifo(pool / "go")
    talker = "{ read < go; head -c 1000000 /dev/zero && echo late >&2 && touch spoke; } & echo $! > talker"
    tasks = pool.finish("sleep 600 & echo $! > sleeper; echo done", talker, "yes & echo $! > flood")
    sleeper, _ = leftovers("sleeper"), leftovers("talker")
    kill(leftovers("flood"))
    assert ([task.state for task in tasks], pool.stdout(1)) == (["succeeded"] * 3, "done\n")
    assert pool.client.submit("sleep 600", timeout=0.05, wait=True).reason == "timeout"
    pool.run("stop")
    (pool / "go").write_text("\n")
    until((pool / "spoke").exists)
    assert is_alive(sleeper)


STUBBORN = """sh -c 'trap "" TERM; echo $$ > {}; exec sleep 600'"""
ESCAPES = {
    "child": f"{STUBBORN} &",
    "session": f"setsid {STUBBORN} &",
    "orphan": f"setsid -f {STUBBORN};",
    "bare": f"setsid env -i {STUBBORN} &",
    "bare-orphan-in-group": f"(env -i {STUBBORN} &);",
    "frozen": "setsid sh -c 'echo $$ > {}; kill -STOP $$; sleep 600' &",
}


@pytest.mark.parametrize(("how", "state"), [("stop", "queued"), ("cancel", "cancelled"), ("timeout", "failed")])
def test_ending_a_task_ends_all_of_its_processes_and_no_others(pool, leftovers, how, state):
    pool.configure('grace = "200ms"')
    pool.start(workers=1)
    pool.finish("setsid sleep 600 & echo $! > earlier")
    line = " ".join(escape.format(name) for name, escape in ESCAPES.items()) + " trap 'exit 0' TERM; sleep 600 & wait"
    [worker] = pool.workers()
    task = pool.client.submit(f"kill -STOP $PPID; {line}", timeout=1.5 if how == "timeout" else None)
    earlier, *escaped = map(leftovers, ("earlier", *ESCAPES))
    os.kill(worker, signal.SIGCONT)  # so no timeout came before they had all escaped
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            if how == "stop":
                pool.run("stop")
            elif how == "cancel":
                pool.client.cancel(task)
            pool.reach(task, state)
            assert [name for name, pid in zip(ESCAPES, escaped, strict=True) if is_alive(pid)] == []
            assert is_alive(earlier) and stranger.poll() is None
        finally:
            stranger.kill()


def test_exit_0_after_term_counts_as_interrupted(pool):
    pool.start()
    line = "trap 'exit 0' TERM; [ $PTASKD_ATTEMPT -gt 1 ] && exit 1; touch $PTASKD_TASK_ID; sleep 600 & wait"
    again = pool.client.submit(line, retries=1, retry_delay=0)
    once = pool.client.submit(line, on_interrupt="fail")
    until(lambda: (pool / "1").exists() and (pool / "2").exists())
    pool.run("stop")
    assert (pool.state(again), pool.client.show(once).reason) == ("queued", "interrupted")
    pool.start()
    pool.finish()
    attempts = [(each.reason, each.exit_code) for each in pool.client.attempts(again)]
    assert attempts == [("interrupted", 0), ("exit", 1), ("exit", 1)]
