"""The pool that an Executor starts for itself: its output, its record, and what is left however it ends."""

import io
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path

import cloudpickle
import psutil
import pytest
from harness import WAIT_LIMIT, is_alive, kill, until
from pool_processes import until_asleep

import ptaskd
from ptaskd.config.paths import Paths
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.system.flock import Flock

_PRELUDE = """
import os, signal, sys, threading, time
import ptaskd

def stay():
    print(os.getpid(), os.environ["PTASKD_DIR"])
    signal.pause()
"""


@contextmanager
def script(batch, source, **options):
    """Runs a program in a process group of its own, as a shell would."""
    (batch / "program.py").write_text(_PRELUDE + textwrap.dedent(source))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    argv = [sys.executable, "program.py"]
    with subprocess.Popen(argv, cwd=batch.directory, env=batch.env, text=True, process_group=0, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(batch, source):
    with script(batch, source) as process:
        out, err = process.communicate(timeout=WAIT_LIMIT)
    assert (process.returncode, err) == (0, "")
    return out


def staying_call(process):
    """The PID of a call of `stay`, and the directory of its pool."""
    pid, directory = process.stdout.readline().split()
    until_asleep([process.pid])  # Python misses a signal that comes just before it begins to wait
    return int(pid), Path(directory)


def supervisor_in(directory):
    return Slots(Paths(directory)).holder(SUPERVISOR)


@pytest.fixture(scope="module")
def executor():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with ptaskd.Executor(2) as made:
        yield made
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


# Output


def test_output_is_there_once_when_the_result_is(executor):
    def speak(number):
        print("out", number)
        print("err", number, end="", file=sys.stderr)

    for number in range(20):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            executor.submit(speak, number).result()
        assert (out.getvalue(), err.getvalue()) == (f"out {number}\n", f"err {number}")


def test_output_goes_to_the_notebook_cell_that_submitted_last(executor):
    cell, shown = ContextVar("cell", default=None), {}

    class KernelStream(io.StringIO):
        def write(self, text):
            shown[cell.get()] = shown.get(cell.get(), "") + text

    with redirect_stdout(KernelStream()):
        for number in (1, 2):
            cell.set(number)
            executor.submit(print, number).result()
    assert shown == {1: "1\n", 2: "2\n"}


def test_large_output_keeps_its_characters_whole(executor, capsys):
    executor.submit(lambda: print("€" * 1_000_000)).result()
    assert capsys.readouterr().out == "€" * 1_000_000 + "\n"


def test_lines_of_calls_at_the_same_time_stay_whole(executor, capsys):
    list(executor.map(lambda call: [print(call, line) for line in range(500)], range(8)))
    lines = capsys.readouterr().out.splitlines()
    assert sorted(lines) == sorted(f"{call} {line}" for call in range(8) for line in range(500))


def test_progress_bar_is_shown_while_its_call_runs(executor, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with redirect_stderr(io.StringIO()) as err:
        future = executor.submit(lambda: (print("\r50%", end="", file=sys.stderr, flush=True), fifo.read_text()))
        until(lambda: err.getvalue() == "\r50%")
        fifo.write_text("")
        future.result()
    assert err.getvalue() == "\r50%"


def test_traceback_of_a_failed_call_is_not_printed(executor, capfd):
    with pytest.raises(ZeroDivisionError):
        executor.submit(lambda: print("before") or 1 / 0).result()
    assert capfd.readouterr() == ("before\n", "")


def test_call_that_floods_a_blocked_stream_still_times_out(batch):
    source = """
        def note_pid():  # no timeout runs during an initializer
            os.write(os.open("pid", os.O_WRONLY | os.O_CREAT), b"%d" % os.getpid())

        def flood():
            while True:
                print("y" * 100)

        with ptaskd.Executor(1, initializer=note_pid, timeout=0.3) as pool:
            print(pool.submit(flood).exception().task.reason)
    """
    with script(batch, source) as process:
        call = int(until(lambda: (batch / "pid").exists() and (batch / "pid").read_text()))
        until(lambda: not is_alive(call), "the call to be ended")
        assert process.communicate(timeout=WAIT_LIMIT)[0].endswith("timeout\n")


def test_closed_stream_loses_only_the_output(executor):
    (closed := io.StringIO()).close()
    for stream in (closed, None):
        with redirect_stdout(stream):
            assert executor.submit(lambda: print("lost") or 1).result() == 1


def test_collected_calls_are_freed(executor):
    directory = Path(executor.submit(os.getenv, "PTASKD_DIR").result())
    large = os.urandom(2 << 20)
    assert executor.submit(lambda data: print() or data[::-1], large).result() == large[::-1]
    until(lambda: not ptaskd.Client(directory).list(), "the tasks to be pruned")

    def large_files():
        with suppress(FileNotFoundError):
            return [
                each for each in directory.rglob("*") if each.is_file() and 0 <= each.stat().st_size - len(large) < 999
            ]

    until(lambda: large_files() == [], "the argument and the result to be deleted")


# Starting


def test_pool_starts_in_unusual_surroundings(batch):
    for name in ("sqlite3", "select", "socket", "json"):
        (batch / f"{name}.py").write_text("raise SystemExit('the script was imported')")
    batch.env |= {"PYTHONSAFEPATH": "1", "PTASKD_DIR": "/nowhere"}
    source = """
        del os.environ["PYTHONSAFEPATH"]
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        report = os.fdopen(os.dup(1), "w")
        os.closerange(0, 3)
        made = []
        thread = threading.Thread(target=lambda: made.append(ptaskd.Executor(1)))
        thread.start()
        thread.join()
        with made[0] as pool:
            print(pool.submit(lambda: print("unseen") or 42).result(), file=report, flush=True)
    """
    assert output_of(batch, source) == "42\n"


def test_call_can_have_an_executor_of_its_own(batch):
    source = """
        def outer():
            with ptaskd.Executor(1) as inner:
                return inner.submit(lambda: print("from within") or 42).result()

        with ptaskd.Executor(1) as pool:
            print(pool.submit(outer).result())
    """
    assert output_of(batch, source) == "from within\n42\n"


def test_each_call_gets_a_gpu(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")

    def meet(mode):
        with open(fifo, mode):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    with ptaskd.Executor(gpus=[3, 5]) as pool:
        assert sorted(pool.map(meet, "rw")) == ["3", "5"]


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"needs": {"gpu": 1}}, r"gpus=\[0, 1\]"),
        ({"needs": {"gpu": 2}, "gpus": [0]}, "needs 2"),
        ({"needs": {"licence": 1}}, r"Client\(\).executor"),
        ({"gpus": [0, 0]}, "twice"),
        ({"gpus": 2}, "list of GPUs"),
        ({"record": 7}, "path of a directory"),
        ({"record": __file__}, "takes a directory"),
        ({"max_workers": 5000}, "4096"),
    ],
)
def test_what_the_pool_cannot_serve_is_refused(given, remedy):
    with pytest.raises(ptaskd.UsageError, match=remedy):
        ptaskd.Executor(**given)


def test_pool_needs_nothing_on_the_default_path(batch):
    libraries = [str(Path(module.__file__).parent.parent) for module in (ptaskd, cloudpickle)]
    source = f"import sys; sys.path += {libraries}; import ptaskd; print(ptaskd.Executor(1).submit(abs, -7).result())"
    python = os.path.realpath(sys.executable)  # outside the virtual environment
    assert subprocess.check_output([python, "-I", "-c", source], env=batch.env, timeout=WAIT_LIMIT) == b"7\n"


# Ending


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGKILL), (os.kill, signal.SIGKILL)],
    ids=["ctrl-c", "group killed", "caller killed"],
)
def test_nothing_outlasts_the_caller(batch, send, number):
    source = """
        with ptaskd.Executor(2) as pool:
            pool.submit(int).result()
            if (child := os.fork()) == 0:  # it holds all of the caller's descriptors
                os.read(0, 1)
                os._exit(0)
            os.setpgid(child, child)  # the child itself might not get to this before the signal
            pool.submit(stay).result()
    """
    with script(batch, source) as process:
        call, directory = staying_call(process)
        send(process.pid, number)
        process.wait(WAIT_LIMIT)
        until(lambda: len(batch.processes()) == 1 and not directory.exists(), "all but the forked child to go")
        assert not is_alive(call)


def test_ctrl_c_that_is_caught_and_ctrl_z_leave_the_pool_working(batch):
    source = """
        signal.signal(signal.SIGINT, lambda *_: None)
        with ptaskd.Executor(1) as pool:
            print(pool.submit(os.getpid).result(), flush=True)
            input()
            print(pool.submit(os.getpid).result())
    """
    with script(batch, source) as process:
        call = psutil.Process(int(process.stdout.readline()))
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGTSTP)
        until(lambda: call.status() == psutil.STATUS_STOPPED)
        os.kill(process.pid, signal.SIGCONT)
        assert process.communicate("\n", WAIT_LIMIT) == (f"{call.pid}\n", "")


@pytest.mark.parametrize("victims", [["supervisor"], ["foreground"], ["supervisor", "foreground"]], ids="+".join)
def test_killed_pool_fails_its_futures_and_leaves_nothing(batch, victims):
    source = """
        with ptaskd.Executor(1) as pool:
            futures = [pool.submit(stay), pool.submit(int)]
            errors = [future.exception() for future in futures]
        print(*errors, sep="\\n", flush=True)
        input()
    """
    with script(batch, source) as process:
        _, directory = staying_call(process)
        supervisor = psutil.Process(supervisor_in(directory))
        kill(*({"supervisor": supervisor.pid, "foreground": supervisor.ppid()}[each] for each in victims))
        for _ in range(2):
            assert "was killed; make a new Executor" in process.stdout.readline()
        assert not directory.exists()
        until(lambda: len(batch.processes()) == 1, "all but the caller to go")


# Records

_RECORDED = """
    def count(number):
        print("called", number)
        if number == 2 and not os.path.exists("go on"):
            stay()
        return number

    with ptaskd.Executor(1, record="record") as pool:
        print(list(pool.map(count, range(4))))
"""


def test_record_has_one_user_and_a_rerun_after_a_kill_just_works(batch):
    with script(batch, _RECORDED) as process:
        assert [process.stdout.readline() for _ in range(3)] == [f"called {number}\n" for number in range(3)]
        staying_call(process)
        with pytest.raises(ptaskd.UsageError, match="another Executor is using"):
            ptaskd.Executor(record=batch / "record")
        assert "count(2)" in batch.run("-C", "record", "list").stdout
        assert batch.run("-C", "record", "status").stderr == ""
        (batch / "go on").touch()
        process.kill()
        assert output_of(batch, _RECORDED) == "called 2\ncalled 3\n[0, 1, 2, 3]\n"
    states = [task.state for task in ptaskd.Client(batch / "record").list()]
    assert states == ["succeeded"] * 2 + ["cancelled"] * 2 + ["succeeded"] * 2
    assert batch.run("-C", "record", "logs", 1).stdout == "called 0\n"
    assert "run its program again" in batch.run("-C", "record", "retry", 3, code=2).stderr
    assert "record of an Executor" in batch.run("run", "--record", "record", "-", input="true\n", code=2).stderr


def test_result_that_is_only_in_the_journal_is_kept(batch):
    os.mkfifo(batch / "fifo")
    source = """
        def count():
            print(os.getpid(), os.environ["PTASKD_DIR"])
            return open("fifo").read()

        with ptaskd.Executor(1, record="record") as pool:
            print(pool.submit(count).result())
    """
    with script(batch, source) as process:
        _, directory = staying_call(process)
        paths = Paths(directory)
        with Flock(paths.store_lock):
            (batch / "fifo").write_text("once")
            until(lambda: b"once" in Path(paths.scoreboard).read_bytes(), "the result to be in the journal")
            with Flock(paths.scoreboard_lock):  # the worker has then finished its record
                kill(*(each.pid for each in batch.processes()))
    assert output_of(batch, source) == "once\n"


def test_directory_of_a_batch_or_a_pool_is_refused(batch):
    batch.run("run", "--record", "record", "-", input="true\n")
    with pytest.raises(ptaskd.UsageError, match="record of a batch; give record= one of its own"):
        ptaskd.Executor(record="record")
    (batch / "ptaskd.toml").touch()
    batch.client.submit("true")
    with pytest.raises(ptaskd.UsageError, match="a pool's directory"):
        ptaskd.Executor(record=".")
