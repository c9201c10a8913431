"""An Executor's calls as a worker runs them: real callees, with no store."""

import asyncio
import ctypes
import marshal
import os
import pickle
import resource
import select
import signal
import sys
import threading
import time
from contextlib import closing
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy
import pytest
from harness import until

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.execution import interpreters
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.child import CannotSpawn
from ptaskd.execution.launcher import Launcher
from ptaskd.model.calls import INLINE_LIMIT, Call, digest_of, encode_command
from ptaskd.model.task import Claim, Kind
from ptaskd.system.process import Process

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
SETTINGS = {"resources": {"gpu": {"items": ["0", "1"], "env": "CUDA_VISIBLE_DEVICES"}}}


class Worker:
    def __init__(self, directory):
        self.paths = Paths(directory)
        self.launcher = Launcher(self.paths, parse_settings(self.paths, SETTINGS, {}))
        self.launcher.payload_path = self._fetch
        self.fetched = []
        self.ids = count(1)
        self.default = self.executor()

    def executor(self, initializer=None, path=sys.path, **fields):
        setup = marshal.dumps((path, [""], initializer and cloudpickle.dumps((initializer, ())), os.urandom(8)))
        return {"python": sys.executable, "version": VERSION, "setup": self._put(setup), "max_calls": None} | fields

    def run(self, function, *args, on=None, timeout=None, grants=None, env=None):
        """Returns the outcome, with its value wherever that was written."""
        arguments = cloudpickle.dumps([(args, {})], 5)
        if len(arguments) > INLINE_LIMIT:
            arguments = self._put(arguments)
        command = encode_command("label", Call(self._put(cloudpickle.dumps(function)), arguments))
        options = {"function": on or self.default, "env": env or {}}
        claim = Claim(
            next(self.ids), 1, os.urandom(8).hex(), 1, "default", Kind.DATA, command, options, None, grants or {}
        )
        directory, poller = self.paths.attempt_output(claim.id, claim.token), select.poll()
        child = self.launcher.start(claim)
        attempt = Attempt(
            child, claim.token, lambda stream: self.launcher.capture(directory, stream), poller, timeout, 5
        )
        while not attempt.ended:
            attempt.handle([descriptor for descriptor, _ in poller.poll(20)])
        outcome, self.result_file = attempt.outcome(), Path(self.paths.call_result(claim.id, claim.token))
        return outcome._replace(value=self.result_file.read_bytes()) if self.result_file.exists() else outcome

    def result(self, *call, **options):
        outcome = self.run(*call, **options)
        assert (outcome.reason, outcome.value[:1]) == (None, b"R"), outcome
        return pickle.loads(outcome.value[1:])[0]

    def exception(self, *call, **options):
        outcome = self.run(*call, **options)
        assert (outcome.reason, outcome.value[:1]) == ("exception", b"E"), outcome
        pickled, summary, traceback = marshal.loads(outcome.value[1:])
        assert outcome.error.endswith(summary)
        return pickled and pickle.loads(pickled), outcome.error, traceback

    def close(self):
        self.launcher.close()

    def _put(self, payload):
        Path(self.paths.root, digest := digest_of([payload])).write_bytes(payload)
        return digest

    def _fetch(self, digest):
        self.fetched.append(digest)
        return f"{self.paths.root}/{digest}"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with closing(Worker(tmp_path_factory.mktemp("worker"))) as made:
        yield made


def unloadable():
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

        def __call__(self):
            pass

    return Unloadable()


def raising(make):
    def function():
        raise make()

    return function


def test_a_function_is_fetched_and_unpickled_once(worker):
    seen = []

    def remember(item):
        seen.append(item)
        return seen

    assert worker.result(remember, 1) == [1]
    worker.fetched.clear()
    assert worker.result(remember, 2) == [1, 2]
    assert not worker.fetched


def test_a_forgotten_function_is_loaded_again_and_a_busy_one_is_kept(worker):
    def counter(name):
        calls = []
        return lambda: (calls.append(name), len(calls))[1]

    busy, rare = counter("busy"), counter("rare")
    assert worker.result(rare) == 1
    for number in range(1, 70):
        assert (worker.result(counter(number)), worker.result(busy)) == (1, number)
    assert worker.result(rare) == 1


def test_a_coroutine_is_run_and_another_awaitable_is_returned(worker):
    async def double(number):
        await asyncio.sleep(0)
        return 2 * number

    class Lazy:
        def __await__(self):
            raise AssertionError

    assert worker.result(double, 4) == 8
    assert type(worker.result(Lazy)) is Lazy


@pytest.mark.parametrize("size", [INLINE_LIMIT - 100, INLINE_LIMIT, 100_000])
def test_a_result_is_in_a_file_only_past_the_inline_limit(worker, size):
    assert worker.result(bytes, size) == bytes(size)
    assert worker.result_file.exists() == (size >= INLINE_LIMIT)


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_is_writable_and_is_never_copied(worker, order):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    def add_one(array):
        array += 1
        return array

    executor, array = worker.executor(), numpy.zeros((2048, 2048), order=order)
    before = worker.result(lambda _: peak(), numpy.zeros(1), on=executor)
    assert (worker.result(add_one, array, on=executor) == 1).all()
    assert worker.result(peak, on=executor) - before < 1.3 * array.nbytes


@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt])
def test_what_a_function_raises_is_sent_back_and_the_process_goes_on(worker, kind):
    pid = worker.result(os.getpid)
    error, summary, traceback = worker.exception(raising(lambda: kind(3)))
    assert (type(error), error.args, summary) == (kind, (3,), f"{kind.__name__}: 3")
    assert traceback.count("File ") == 1
    assert worker.run(raising(lambda: kind(3))).stderr.decode() == traceback
    assert worker.result(os.getpid) == pid


def test_what_cannot_be_pickled_or_unpickled_is_named(worker):
    assert worker.exception(unloadable())[1].startswith("its function cannot be unpickled: ValueError")
    for _ in ("with the load", "with the call"):
        assert worker.exception(repr, unloadable())[1].startswith("its arguments cannot be unpickled: ValueError")
        assert worker.result(repr, 1) == "1"
    error, summary, _ = worker.exception(lambda: [bytes(100_000), threading.Lock()])
    assert (type(error), error.__notes__[-1]) == (TypeError, "The call failed because its result cannot be sent back.")
    assert not worker.result_file.exists()
    error, summary, _ = worker.exception(raising(lambda: ValueError(threading.Lock())))
    assert (error, summary[:11]) == (None, "ValueError:")


def test_a_result_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreters, "MAX_PAYLOAD", 1 << 20)
    with closing(Worker(tmp_path)) as worker:
        assert "larger than the limit" in worker.exception(bytes, 2 << 20)[1]


def test_a_result_or_an_exception_that_cannot_be_written_fails_the_call(worker):
    executor = worker.executor(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert "its result cannot be sent back: OSError" in worker.exception(bytes, 100_000, on=executor)[1]
    assert not worker.result_file.exists()
    error, _, _ = worker.exception(raising(lambda: ValueError("x" * 100_000)), on=executor)
    assert "the call raised ValueError: xxx" in str(error)


def test_a_crash_costs_one_call(worker):
    executor = worker.executor(lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)))
    assert worker.run(lambda: ctypes.string_at(0), on=executor).signal == signal.SIGSEGV
    outcome = worker.run(os._exit, 0, on=executor)
    assert (outcome.reason, outcome.error, outcome.value) == ("exit", "it exited in mid-call", None)
    assert worker.result(abs, -1, on=executor) == 1


def test_only_the_parent_answers_when_a_function_forks(worker):
    def fork():
        if pid := os.fork():
            os.waitpid(pid, 0)
            return "parent"
        return bytes(100_000)

    assert worker.result(fork) == "parent"


def test_the_initializer_runs_once_and_what_it_sets_lasts(worker, tmp_path):
    def initializer():
        os.environ["RUNS"] = os.environ.get("RUNS", "") + "x"
        os.chdir(tmp_path)

    def look():
        seen = os.environ["RUNS"], os.getcwd()
        os.environ["RUNS"] = "changed"
        os.chdir("/")
        return seen

    executor = worker.executor(initializer)
    for _ in range(2):
        assert worker.result(look, on=executor, env={"RUNS": "-"}) == ("-x", str(tmp_path))
        assert worker.result(os.getenv, "RUNS") is None


def test_the_timeout_leaves_out_the_initializer_and_the_first_unpickling(worker, tmp_path, monkeypatch):
    (skipped := tmp_path / "skipped").touch()
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped.stat().st_size)
    monkeypatch.setattr("ptaskd.execution.attempt.time", clock)

    def take_two_minutes():
        os.truncate(skipped, skipped.stat().st_size + 120)
        time.sleep(0.1)  # the attempt looks at its clock meanwhile

    class Slow:
        def __reduce__(self):
            return take_two_minutes, ()

    executor = worker.executor(take_two_minutes)
    assert worker.result(repr, Slow(), on=executor, timeout=60) == "None"
    assert skipped.stat().st_size == 240
    outcome = worker.run(time.sleep, 600, on=executor, timeout=0.05)
    assert (outcome.reason, outcome.value, outcome.stderr) == ("timeout", None, b"")


def test_a_failed_initializer_is_marked_and_is_tried_again(worker):
    executor = worker.executor(lambda: 1 / 0)
    for _ in range(2):
        outcome = worker.run(print, "ran", on=executor)
        assert (outcome.value[:1], outcome.stdout) == (b"I", b"")
        assert outcome.error == "the initializer failed: ZeroDivisionError: division by zero"


def test_a_process_exits_after_its_last_call(worker):
    executor = worker.executor(max_calls=2)

    def run_a_program():
        os.system("true")
        return os.getpid()

    pids = [worker.result(run_a_program, on=executor) for _ in range(4)]
    assert pids[0] == pids[1] != pids[2] == pids[3]
    until(lambda: os.waitid(os.P_PID, pids[3], os.WEXITED | os.WNOHANG | os.WNOWAIT))


def test_executors_that_alternate_keep_their_processes_until_they_are_idle(worker):
    executors = worker.executor(), worker.executor()
    pids = [worker.result(os.getpid, on=executor) for executor in executors * 2]
    assert pids[:2] == pids[2:]
    assert pids[0] != pids[1]
    kept = worker.launcher.interpreters
    kept.drop_idle(time.monotonic() + 10)
    assert worker.result(os.getpid, on=executors[0]) == pids[0]
    while kept.due_at != float("inf"):
        kept.drop_idle(kept.due_at)
    assert not any(map(Process.find, pids))


def test_a_process_sees_one_grant_from_its_start_and_makes_way_for_the_next(worker):
    def granted():
        return os.getpid(), b"CUDA_VISIBLE_DEVICES=1\0" in Path("/proc/self/environ").read_bytes()

    first, second, third = (worker.result(granted, grants={"gpu": [item]}) for item in "011")
    assert (first[1], second[1], third) == (False, True, second)
    worker.result(abs, 1, on=worker.executor())
    assert Process.find(second[0]) is None


def test_an_idle_process_gives_up_its_gpu_soon(worker):
    pid = worker.result(os.getpid, grants={"gpu": ["0"]})
    assert worker.launcher.interpreters.due_at < time.monotonic() + 2
    worker.launcher.interpreters.drop_idle(time.monotonic() + 2)
    until(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def test_a_call_whose_directory_is_gone_leaves_its_arguments_to_no_other(worker, tmp_path):
    (directory := tmp_path / "own").mkdir()
    executor = worker.executor(lambda: os.chdir(directory))
    worker.result(abs, 0, on=executor)
    directory.rmdir()
    assert worker.exception(str, 1, on=executor)[1].startswith("its directory is missing or closed")
    directory.mkdir()
    assert worker.result(str, 2, on=executor) == "2"


def test_an_interpreter_that_cannot_serve_is_explained(worker):
    with pytest.raises(CannotSpawn, match="interpreter /missing/python is not on this host"):
        worker.run(abs, 1, on=worker.executor(python="/missing/python"))
    outcome = worker.run(abs, 1, on=worker.executor(version="3.99"))
    assert outcome.reason == "spawn"
    assert f"is Python {VERSION} here, but the call was made by Python 3.99" in outcome.error
    outcome = worker.run(abs, 1, on=worker.executor(path=[os.path.dirname(os.__file__)]))
    assert (outcome.reason, outcome.value) == ("spawn", None)
    assert "cannot import cloudpickle" in outcome.error


def test_a_callee_imports_nothing_of_ptaskd_and_nothing_from_its_directory(worker):
    Path(worker.paths.root, "traceback.py").write_text("raise SystemExit(9)")
    assert not worker.result(lambda: "ptaskd" in sys.modules, on=worker.executor())
