"""A callee as its worker sees it: a long-lived Python process, which makes calls for `--call` or for an Executor.

A timeout, a crash or a leak in the user's code costs that process only. `runtime.server` describes the protocol.
"""

import marshal
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Container
from contextlib import ExitStack, suppress
from math import inf
from typing import Any, NamedTuple

from ptaskd.execution import callee
from ptaskd.execution.attempt import discard_rest
from ptaskd.execution.child import Child, Program, open_two_pipes, outcome_of
from ptaskd.execution.environment import TaskEnvironment
from ptaskd.execution.process_options import ProcessOptions
from ptaskd.model.task import Outcome, Reason
from ptaskd.system import libc
from ptaskd.system.descriptors import close_all

POOL_DIRECTORY = "/proc/self/fd/7"
"""How an Executor's callee reaches the pool's files, wherever they are moved."""

with open(callee.__file__, "rb") as _file:  # read now, since an upgrade may replace the files while this process lives
    _SOURCES = marshal.dumps((_file.read(), callee.read_sources(os.path.dirname(__file__))), 4)
_RUN_CALLEE = b"""def run():
    import marshal, sys
    if sys.path[:1] == ['']: del sys.path[0]
    with open(4, 'rb') as file: script, sources = marshal.load(file)
    names = {'__name__': 'callee'}
    exec(compile(script, '<ptaskd>', 'exec'), names)
    names['main'](sources)
run()"""
"""It takes the directory off the path first, or a module in it could replace one of the standard library."""
_MARSHAL_VERSION = 4
_BLOCK = 1 << 14
_SECONDS_TO_EXIT = 2.0
_CLOSED = -1


class Startup(NamedTuple):
    python: str
    version: str | None
    """The version of Python that an Executor's pickles need. It is None for `--call`."""
    directory: bytes
    variables: dict[bytes, bytes]
    max_calls: int | None
    options: ProcessOptions | None


class Interpreter(Child):
    """Each `prepare` begins an attempt. `granted` are variables that libraries read once, at import.

    A terminal belongs to one attempt, so a process that has one makes a single call.
    """

    owns_outputs = False

    def __init__(self, startup: Startup, task: TaskEnvironment, null: int, pool_directory: str) -> None:
        self.granted, self.holds_items, self.options = task.granted, task.holds_items, startup.options
        self.loaded: Container[str] = ()
        """The names of the functions that it can call without a load."""
        self.idle_since = inf
        """When its last attempt ended. It is infinite during an attempt."""
        python = os.fsencode(startup.python)
        argv = [python, b"-c", _RUN_CALLEE, b"ptaskd-call"]
        if startup.version:
            argv.append(startup.version.encode())
        else:
            argv.insert(1, b"-Xutf8=%d" % (sys.getfilesystemencoding() == "utf-8"))
        environment = libc.Environment([b"%s=%s" % pair for pair in startup.variables.items()], 0)
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, their_socket = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(their_socket)
            source = theirs.enter_context(open(libc.memfd_create("callee"), "w+b"))
            source.write(_SOURCES)
            source.seek(0)
            (their_requests, self._replies), (self._requests, their_replies) = open_two_pipes()
            ours.callback(close_all, (self._requests, self._replies))
            theirs.callback(close_all, (their_requests, their_replies))
            files = [null, their_socket.fileno(), source.fileno(), their_requests, their_replies]
            if startup.version:
                files.append(os.open(pool_directory, os.O_PATH))
                theirs.callback(os.close, files[-1])
            self._program = Program(python, argv, environment, startup.directory, files, startup.options)
            ours.pop_all()
        os.set_blocking(self._replies, False)
        self._program.close_writing_ends()
        self._pidfd = self._program.ends[0]
        self._exit = select.poll()  # made once, because it is polled before every call
        self._exit.register(self._pidfd, select.POLLIN)
        self.terminal, self.cgroup = self._program.terminal, self._program.cgroup
        self._calls_left = 1 if self.terminal else startup.max_calls or inf
        self._exit_by = inf
        self._reply = b""
        self._sent_environment: TaskEnvironment | None = None
        self._alive = self._reusable = True
        self._outcome: Outcome | None = None
        self.leader, self.outputs = self._program.leader, self._program.outputs
        self.ends = (self._replies, self._pidfd)

    def is_usable(self) -> bool:
        """False once it has ended, or a call has left it unfit for the next."""
        return self._alive and self._reusable and not self._exit.poll(0)

    def prepare(self, load: Any, name: str, item: Any, environment: TaskEnvironment, entries: list[bytes]) -> None:
        """On `release`, ask for the `load` if there is one, and then call `name` on `item` if there is one."""
        if self.owns_outputs:
            self._give_new_outputs()
        self._load, self._name, self._item, self._environment, self._entries = load, name, item, environment, entries
        self.importing, self.idle_since = load is not None, inf

    def release(self) -> None:
        """Send the request. A load gets a request of its own, so that the timeout can begin when it is done."""
        place = None if self._environment is self._sent_environment else self._changed_place()
        self._outcome = None
        target, item = (self._load, None) if self.importing else (self._name, self._item)
        request = marshal.dumps((target, item, place, self._entries), _MARSHAL_VERSION)
        request = len(request).to_bytes(4) + request
        try:
            while request := request[os.write(self._requests, request) :]:
                pass
        except OSError:  # it has died, and `collect` says how
            self._reusable = False

    def has_ended(self) -> bool:
        try:
            block = os.read(self._replies, _BLOCK)
            self._reply += block
            code, error, cpu_time, peak_memory, reusable, self.owns_outputs, value = marshal.loads(self._reply)
        except EOFError:  # more is to come, unless the pipe is closed
            return not block
        except (OSError, ValueError, TypeError):
            return True
        self._reply = b""
        if self.importing and error is None and self._item is not None:
            self.loaded, self.importing = value, False
            self._reusable &= reusable
            self.release()
            return False
        self._calls_left -= 1
        if not (reusable and self._calls_left):
            self.expect_end()  # it frees what it holds now, though it is reaped only later
        if error is not None:
            reason = Reason.EXCEPTION if code is None else Reason.SPAWN
            self._outcome = Outcome(reason, error, code, None, cpu_time, peak_memory, False, b"", b"", value)
        elif code:
            self._outcome = outcome_of(code, cpu_time, peak_memory)
        else:
            self._outcome = Outcome(None, None, 0, None, cpu_time, peak_memory, False, b"", b"", value)
        return True

    def expect_end(self) -> None:
        """Send no more requests, so that the process exits after this call even if the module handles TERM itself."""
        self._reusable = False
        if self._requests != _CLOSED:
            self._socket.close()
            os.close(self._requests)
            self._requests, self._exit_by = _CLOSED, time.monotonic() + _SECONDS_TO_EXIT

    def may_have_passed(self, max_memory: int) -> bool:
        """Calls that are too short to be sampled must not pile up memory either."""
        peak = self._outcome.peak_memory if self._outcome else None
        return (peak or 0) > max_memory or super().may_have_passed(max_memory)

    def forbid_reuse(self) -> None:
        self._reusable = False

    def collect(self) -> Outcome:
        self.idle_since = time.monotonic()
        if self._outcome and not self.terminal:
            return self._outcome
        self.expect_end()
        outcome, self.owns_outputs = self._reap(), True
        if self._outcome:
            return self._outcome
        return outcome if outcome.reason else outcome._replace(reason=Reason.EXIT, error="it exited in mid-call")

    def close(self) -> None:
        """Let it run its exit handlers, briefly, and then end it."""
        self.expect_end()
        if self._alive:
            self._reap()
        os.close(self._replies)
        if not self.owns_outputs:
            discard_rest(self.outputs)

    def _changed_place(self) -> tuple[bytes, dict[bytes, bytes]] | None:
        """Equal variables are not sent again, since they would override what an import or an initializer set."""
        old, new = self._sent_environment, self._environment
        self._sent_environment = new
        return None if old and (old.cwd, old.variables) == (new.cwd, new.variables) else (new.cwd, new.variables)

    def _give_new_outputs(self) -> None:
        """The last attempt took the old pipes with it, because its call may have left a process that writes to them."""
        readers, writers = open_two_pipes()
        with suppress(OSError):  # it has died, and `collect` says how
            socket.send_fds(self._socket, [b"\0"], writers)
        close_all(writers)
        self.outputs, self.owns_outputs = readers, False

    def _reap(self) -> Outcome:
        self._alive = False
        if not self._exit.poll(max(0.0, self._exit_by - time.monotonic()) * 1000):
            libc.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        return self._program.collect()
