"""One `--call` does not spoil the next."""

import json
import marshal
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import WAIT_LIMIT, is_alive, until

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.errors import UsageError
from ptaskd.execution import check, timeouts

WORK = """
import asyncio, ctypes, multiprocessing, os, signal, subprocess, sys, threading, time

kept, turnstile, copy_of_stdout = [], asyncio.Semaphore(1), open("/dev/stdout", "w", 1)

def run(item):
    exec(item.replace("|", "\\n"), globals())

async def contend(item):
    async def one():
        async with turnstile:
            await asyncio.sleep(0)
    await asyncio.gather(one(), one())

async def park(name):
    try:
        print("began", name)
        await asyncio.sleep(600)
    finally:
        await asyncio.sleep(0)
        print("cleaned", name)

async def leave_a_task(item):
    kept.append(asyncio.create_task(park(item)))
    await asyncio.sleep(0)

def block(name):
    try:
        print("began", name)
        time.sleep(600)
    except Exception:
        print("swallowed")
    finally:
        print("cleaned", name)

async def block_the_loop(name):
    block(name)
"""
HANGING = """
import os, subprocess, time
orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
with open("pids.new", "w") as file:
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, orphan, file=file)
os.rename("pids.new", "pids")
time.sleep(600)
"""
PID = "print(os.getpid())"


@pytest.fixture
def start(pool):
    (pool / "work.py").write_text(WORK)
    return lambda function="run", *flags, **options: pool.start(
        "--call", f"work:{function}", *flags, workers=1, **options
    )


def hanging_pids(pool):
    until((pool / "pids").exists)
    return [int(pid) for pid in (pool / "pids").read_text().split()]


def time_out_once_it_has_printed(pool, item):
    """A timeout that is given with the task could come before the function has begun."""
    task = pool.client.submit(item)
    until(lambda: pool.stdout(task))
    pool.client.edit(task, timeout="1ms")
    return pool.reach(task, "failed")


def test_all_calls_share_one_event_loop(pool, start):
    start("contend")
    assert [task.error for task in pool.finish("a", "b", "c")] == [None] * 3


def test_calls_run_on_the_loop_that_the_import_made(pool):
    (pool / "own.py").write_text(
        "import asyncio\nasyncio.set_event_loop(loop := asyncio.new_event_loop())\n"
        "async def f(item):\n    print(asyncio.get_running_loop() is loop)"
    )
    pool.start("--call", "own:f", workers=1)
    assert pool.stdout(pool.finish("x")[0]) == "True\n"


def test_the_asyncio_tasks_that_a_call_leaves_are_cancelled_with_it(pool, start):
    start("leave_a_task")
    assert [pool.stdout(task) for task in pool.finish("a", "b")] == ["began a\ncleaned a\n", "began b\ncleaned b\n"]


@pytest.mark.parametrize("function", ["block", "park", "block_the_loop"])
def test_finally_runs_on_timeout_cancel_and_stop(pool, start, function):
    pool.configure('grace = "10m"')
    start(function)
    late = time_out_once_it_has_printed(pool, "late")
    assert (late.reason, late.signal, pool.stdout(late)) == ("timeout", signal.SIGTERM, "began late\ncleaned late\n")
    for name, end in (("cancelled", pool.client.cancel), ("stopped", lambda _: pool.run("stop"))):
        task = pool.client.submit(name)
        until(lambda task=task: pool.stdout(task))
        end(task)
        assert pool.client.logs(task) == (f"began {name}\ncleaned {name}\n".encode(), b"")


def test_kill_follows_the_grace_for_a_function_that_will_not_end(pool, start):
    pool.configure('grace = "0.2s"')
    start()
    task = time_out_once_it_has_printed(pool, "try: print(1); time.sleep(600)|except BaseException: time.sleep(600)")
    assert (task.reason, task.signal) == ("timeout", signal.SIGKILL)


def test_a_function_that_handles_term_and_returns_does_not_wait_out_the_grace(pool, start):
    pool.configure('grace = "10m"')
    start()
    task = pool.client.submit("signal.signal(15, lambda *_: sys.exit()); print(1); time.sleep(600)")
    until(lambda: pool.stdout(task))
    assert [each.state for each in pool.client.cancel(task)] == ["cancelled"]


def test_term_ends_a_forked_child_as_usual(pool, start):
    start()
    code = (
        "fork = multiprocessing.get_context('fork'); began = fork.Event()|"
        "child = fork.Process(target=lambda: (began.set(), time.sleep(600)))|"
        "child.start(); began.wait(); child.terminate(); child.join(); print(child.exitcode)"
    )
    spawn = "with multiprocessing.get_context('spawn').Pool(1) as workers: print(workers.apply(abs, [-1]))"
    assert [pool.stdout(task) for task in pool.finish(code, spawn)] == ["-15\n", "1\n"]


def test_the_import_does_not_count_towards_the_timeout(pool):
    (pool / "slow.py").write_text(
        "import os, time\ntime.sleep(1.5 if 'PTASKD_TASK_ID' in os.environ else 0)\nf = lambda s: time.sleep(int(s))"
    )
    pool.start("--call", "slow:f", "--timeout", "1", workers=1)
    assert [task.error for task in pool.finish("0", "600")] == [None, "it ran past its timeout of 1s"]


@pytest.mark.parametrize("command", [["cancel", "1"], ["stop"]])
def test_cancel_and_stop_end_an_import_that_hangs_in_a_worker(pool, start, command):
    start()
    (pool / "work.py").write_text(HANGING)
    pool.write("x")
    pids = hanging_pids(pool)
    pool.run(*command)
    assert not any(map(is_alive, pids))


def test_an_import_has_a_limit_of_its_own(pool, monkeypatch):
    (pool / "slow.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.setattr(timeouts, "IMPORT_LIMIT", 1.0)
    paths = Paths(pool.directory)
    with pytest.raises(UsageError, match="its import ran past the limit of 1s"):
        check.check_runners(paths, parse_settings(paths, {}, {"call": "slow:f"}))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_import_that_hangs_in_the_check_ends_with_the_checking_process(batch, number):
    (batch / "slow.py").write_text(HANGING)
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from ptaskd.config.paths import Paths\n"
        "from ptaskd.config.settings import parse_settings\n"
        "from ptaskd.execution.check import check_runners\n"
        "check_runners(here := Paths('.'), parse_settings(here, {}, {'call': 'slow:f'}))"
    )
    with subprocess.Popen([sys.executable, "-c", code], env=batch.env, stderr=subprocess.DEVNULL) as checking:
        pids = hanging_pids(batch)
        checking.send_signal(number)
        assert checking.wait(WAIT_LIMIT) == -number
    until(lambda: not any(map(is_alive, pids)))


def test_a_process_that_leaks_descriptors_is_replaced_before_a_call_fails(pool, start):
    start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    tasks = pool.finish(*["kept += [os.open('/', 0) for _ in range(10)]"] * 60)
    assert {task.state for task in tasks} == {"succeeded"}


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (
            "import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 28,) * 2)|while 1: kept += [bytes(9999)]",
            "Mem",
        ),
        ("try: raise OSError(24, 'too many')|except OSError: raise KeyError('wrapped')", "KeyError"),
    ],
)
def test_a_process_that_ran_out_of_something_is_replaced(pool, start, code, error):
    start()
    first, _, second, failed, third = pool.finish(PID, "1 / 0", PID, code, PID)
    assert failed.error.startswith(error)
    assert pool.stdout(first) == pool.stdout(second) != pool.stdout(third) != ""


@pytest.mark.parametrize(
    "leave",
    [
        "kept.append(subprocess.Popen({script!r}, shell=True))",
        "os.system('(' + {script!r} + ') &')",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.system('(' + {script!r} + ') &')",
        "subprocess.Popen({script!r}, shell=True); os._exit(1)",
        "subprocess.Popen({script!r}, shell=True); sys.stdout.close()",
    ],
)
def test_what_a_child_prints_after_its_call_is_discarded(pool, start, leave):
    start()
    script = "until [ -e go ]; do sleep 0.02; done; seq 100000 && echo late >&2 && touch printed"
    release = "open('go', 'w').close()|while not os.path.exists('printed'): time.sleep(0.01)|"
    _, second = pool.finish(leave.format(script=script), release + "print('own'); print('too', file=copy_of_stdout)")
    assert pool.client.logs(second) == (b"own\ntoo\n", b"")


def test_what_a_thread_prints_between_calls_is_discarded(pool, start):
    start()
    pool.finish(
        "def later():|  while not os.path.exists('go'): time.sleep(0.01)|  print('x' * 99999); open('printed', 'w')|"
        "threading.Thread(target=later).start()"
    )
    (pool / "go").touch()
    until((pool / "printed").exists)
    assert pool.stdout(pool.finish("print('own')")[-1]) == "own\n"


def test_a_process_is_kept_although_its_calls_run_programs_and_leave_threads(pool, start):
    start()
    thread = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    tasks = pool.finish(*[f"os.system('true'); {PID}"] * 3, *[f"{thread}; {PID}"] * 3)
    assert len({int(pool.stdout(task)) for task in tasks}) == 1


def test_each_call_begins_as_the_import_left_the_process(pool, start):
    start()
    probe = (
        "print(os.getpid(), os.umask(0o22), signal.getitimer(0), signal.pthread_sigmask(0, []), repr(sys.stdin.read()),"
        "signal.getsignal(signal.SIGALRM), signal.getsignal(signal.SIGTERM), os.getenv('HOME'), os.getenv('NEW'))"
    )
    changes = [
        "os.umask(0o777)",
        "signal.signal(signal.SIGALRM, print); signal.alarm(600)",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])",
        "import io; sys.stdin = io.StringIO('left')",
        "exit()",
        "os.environ.update(HOME='/' * 9999, NEW='x')",
        "ctypes.CDLL(None).printf(b'from C')",
        "os.system('true')",
    ]
    tasks = pool.finish(probe, *(each for change in changes for each in (change, probe)))
    assert {task.state for task in tasks} == {"succeeded"}
    assert len({pool.stdout(task) for task in tasks[::2]}) == 1
    assert pool.stdout(tasks[-4]) == "from C"


def test_calls_leave_the_worker_and_their_process_no_more_descriptors(pool, start):
    start()
    code = "os.system('true'); print(len(os.listdir('/proc/self/fd')))"
    pool.finish(code)
    worker = psutil.Process(pool.workers()[0])
    before = worker.num_fds()
    assert len({pool.stdout(task) for task in pool.finish(*[code] * 20)}) == 1
    until(lambda: worker.num_fds() < before + 5)


def test_the_variables_of_each_attempt_reach_c_in_the_same_memory(pool, start):
    start()
    code = (
        "getenv = ctypes.CDLL(None).getenv; getenv.restype = ctypes.c_void_p; at = getenv(b'PTASKD_TASK_ID')|"
        "print(at, ctypes.string_at(at).decode(), os.environ['PTASKD_TASK_ID'])"
    )
    addresses, in_c, in_python = zip(*(pool.stdout(task).split() for task in pool.finish(*[code] * 3)), strict=True)
    assert in_c == in_python == ("1", "2", "3")
    assert len(set(addresses)) == 1


def test_the_callee_speaks_the_protocol_of_the_first_release(pool, start):
    callee = Path(check.__file__).with_name("callee.py")
    ours, theirs = socket.socketpair()
    command = ["sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh", sys.executable, "-I", "-S", callee]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE) as process, ours, theirs:
        replies = []
        for item in (b"os.system('echo $A')", b"print(os.environ['A']); 1 / 0"):
            request = marshal.dumps(("work:run", item, (b"/", {b"PATH": b"/bin"}), [b"A=%d" % len(replies)]))
            ours.sendall(len(request).to_bytes(4) + request)
            code, error, _, _, intact = json.loads(ours.recv(4096))
            replies.append((code, error, intact))
        ours.close()
        assert process.stdout.read() == b"0\n1\n"
    assert replies == [(0, None, True), (None, "ZeroDivisionError: division by zero", True)]


def test_a_module_that_is_only_in_the_active_environment_names_the_interpreter(pool, tmp_path):
    said = pool.start("--call", "elsewhere:f", code=2, env={"VIRTUAL_ENV": str(tmp_path)}).stderr
    assert f"the interpreter is {sys.executable}" in said
    assert f"active environment {tmp_path}" in said


@pytest.mark.parametrize("runner", [("handler", "./señal é"), ("call", "señal:función")])
def test_an_accented_runner_works_under_an_ascii_locale(pool, runner):
    (pool / "señal.py").write_text("def función(item):\n    print('é', item.lower())\n")
    (pool / "señal").write_text('#!/bin/sh\necho "$1" ñ\n')
    os.chmod(pool / "señal", 0o755)
    pool.env |= {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    pool.configure("{} = '{}'".format(*runner))
    pool.start()
    assert pool.stdout(pool.finish("Ñ")[0]) == "é ñ\n"


def test_the_setting_python_names_an_interpreter_without_ptaskd(pool, start):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", pool / "own"], check=True)
    pool.configure('python = "own/bin/python"\nmax_calls = 2')
    start()
    prefix, missing, third = pool.finish(f"import sys; print(sys.prefix); {PID}", "import ptaskd", PID)
    directory, pid = pool.stdout(prefix).split()
    assert (directory, missing.error) == (str(pool / "own"), "ModuleNotFoundError: No module named 'ptaskd'")
    assert int(pool.stdout(third)) != int(pid)


@pytest.mark.parametrize(("python", "complaint"), [("missing", "is not a program"), ("text", "Exec format error")])
def test_a_python_that_cannot_run_stops_the_start(pool, start, python, complaint):
    (pool / "text").write_text("no program")
    (pool / "text").chmod(0o755)
    pool.configure(f'python = "{python}"')
    assert complaint in start(code=2).stderr
