"""The callee's loop. Its other end is `execution/call.py`.

Requests come through the pipe 5, and replies go through the pipe 6, in turn. Both are in `marshal` form.

- A request is four bytes of length, and then `(target, item, place, entries)`. With no `item` the target is only
  loaded. `place` is a directory and variables, sent when they change. `entries` are the attempt's own variables.
- A reply is `(exit code, error, CPU time, peak memory, reusable, detached, value)`. If it is `detached`, this process
  has let go of its stdout and stderr, and two new pipes come through the socket 3 before the next request. After a
  load that succeeded, `value` names all that is loaded.

Workers of the first release talk through the socket alone, and ask for a call without a load.
"""

import _signal  # type: ignore[import-not-found]  # the enums of `signal` are slow
import marshal
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from .baseline import Baseline
from .c_library import libc
from .failures import is_shortage
from .runner import Ending, Runner, Value
from .streams import Outputs, flush_streams, state_of_streams
from .variables import Environment, Variables

Reply = tuple[int | None, str | None, float, int, bool, bool, Value]
_DETACHED = 5
_MARSHAL_VERSION = 4
_WITHOUT_REAPING = os.WEXITED | os.WNOHANG | os.WNOWAIT


class Terminated(SystemExit):
    """What TERM raises. Like any SystemExit, it passes through `except Exception` and through an event loop."""


class Callee:
    def __init__(self, runner: Runner, may_detach: bool) -> None:
        self._outputs = Outputs()
        self.terminated = False
        self._runner = runner
        self._may_detach = may_detach
        self._cwd = os.getcwdb()
        self._environment = Environment()
        self._reusable = True
        self._room_for_a_traceback = bytes(1 << 21)
        self._pid = os.getpid()
        self._cpu_time = 0.0
        self._page_faults_of_children = 0
        signal.signal(signal.SIGTERM, self._terminate)
        os.register_at_fork(after_in_child=self._after_fork)
        self._baseline = Baseline()

    def answer(self, target: str, item: object, place: tuple[bytes, Variables] | None, entries: list[bytes]) -> Reply:
        if place:
            self._cwd, variables = place
            self._environment.change(variables)
        self._environment.enter(entries)
        code, error, value = self._run(target, item)
        flush_streams()
        if os.getpid() != self._pid:  # the function forked, and its child returned
            os._exit(code or 0)
        if self.terminated:
            raise Terminated
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._cpu_time = self._cpu_time, own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        detached = False
        try:
            must_detach = self._may_detach and item is not None and self._may_have_left_a_writer(children)
            self._baseline.restore()
            if self._baseline.streams != state_of_streams() or self._baseline.is_short_of_descriptors():
                self._reusable = False
            if must_detach:
                self._outputs.detach()
                self._baseline.streams, detached = state_of_streams(), True
        except (OSError, ValueError):
            self._reusable = False
        return code, error, self._cpu_time - before, own.ru_maxrss * 1024, self._reusable, detached, value

    def attach(self, pipes: list[int]) -> None:
        self._outputs.attach(pipes)
        self._baseline.streams = state_of_streams()

    def _run(self, target: str, item: object) -> Ending:
        runner = self._runner
        try:
            if item is None or target not in runner.functions:
                runner.load(target)
                self._environment.keep_changes()
                self._baseline = Baseline()
            if item is None:
                return 0, None, tuple(runner.functions)
            return runner.call(target, item, self._cwd)
        except BaseException as error:
            if self.terminated and isinstance(error, SystemExit):
                return None, None, None
            if is_shortage(error) or not runner.is_intact:
                self._reusable, self._room_for_a_traceback = False, b""
            return runner.describe(error)

    def _may_have_left_a_writer(self, children: resource.struct_rusage) -> bool:
        """Whether there is a thread or a child, or a child has ended that may have left children of its own."""
        before, self._page_faults_of_children = self._page_faults_of_children, children.ru_minflt
        if before != children.ru_minflt or threading.active_count() > 1:
            return True
        if libc.waitid(os.P_ALL, 0, None, _WITHOUT_REAPING) == 0:
            return True
        return bool(_signal.getsignal(_signal.SIGCHLD) == _signal.SIG_IGN)  # then children leave no trace

    def _terminate(self, _number: int, _frame: object) -> None:
        if not self.terminated:
            self.terminated = True
            raise Terminated(128 + signal.SIGTERM)

    def _after_fork(self) -> None:
        """`multiprocessing` counts on TERM to end its processes at once."""
        if signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def reply_in_marshal(reply: Reply) -> bytes:
    return marshal.dumps(reply, _MARSHAL_VERSION)


def reply_in_json() -> Callable[[Reply], bytes]:
    """For a worker of the first release, which reads a line that ends before `detached`, and has no pipes to give."""
    import json

    return lambda reply: json.dumps(reply[:_DETACHED]).encode() + b"\n"


def serve(
    callee: Callee, channel: socket.socket, requests: int, replies: int, encode: Callable[[Reply], bytes]
) -> None:
    with open(requests, "rb", closefd=False) as reader:
        while size := reader.read(4):
            reply = callee.answer(*marshal.loads(reader.read(int.from_bytes(size, "big"))))
            unsent = encode(reply)
            while unsent := unsent[os.write(replies, unsent) :]:
                pass
            if reply[_DETACHED] and (pipes := socket.recv_fds(channel, 1, 2)[1]):
                callee.attach(pipes)


def main(runner: Runner, is_first_release: bool) -> None:
    encode = reply_in_json() if is_first_release else reply_in_marshal
    channel = socket.socket(fileno=3)
    requests, replies = (3, 3) if is_first_release else (5, 6)
    for descriptor in (3, requests, replies):
        os.set_inheritable(descriptor, False)
    sys.argv = ["ptaskd"]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="surrogateescape", line_buffering=True)  # type: ignore[union-attr]
    callee = Callee(runner, may_detach=not is_first_release)
    try:
        with channel, suppress(ConnectionError):  # the worker has died
            serve(callee, channel, requests, replies, encode)
    finally:
        if callee.terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
