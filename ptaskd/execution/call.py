"""`--call`: a long-lived Python process beside a worker, which imports the user's module once.

A timeout, a crash or a leak in the user's code costs that process only. The other end is `callee`.
"""

import marshal
import os
import select
import signal
import socket
import sys
from contextlib import ExitStack, suppress

from ptaskd.execution.attempt import discard_rest
from ptaskd.execution.child import Child, Program, open_two_pipes, outcome_of
from ptaskd.execution.environment import TaskEnvironment
from ptaskd.model.task import Outcome, Reason
from ptaskd.system import libc
from ptaskd.system.descriptors import close_all

with open(os.path.join(os.path.dirname(__file__), "callee.py"), "rb") as _file:
    _CALLEE = _file.read()  # read now, since an upgrade may replace the file while this process lives
_RUN_CALLEE = b"with open(4, 'rb') as file: source = file.read()\nexec(compile(source, '<ptaskd>', 'exec'))"
_MARSHAL_VERSION = 4
_LONGEST_REPLY = select.PIPE_BUF
_SECONDS_TO_EXIT = 2.0
_CLOSED = -1


class Interpreter(Child):
    """Each `prepare` begins an attempt. `granted` are variables that libraries read once, at import."""

    owns_outputs = False

    def __init__(self, directory: bytes, variables: dict[bytes, bytes], granted: dict[bytes, bytes], null: int) -> None:
        self.granted = granted
        python = os.fsencode(sys.executable)
        encoding = b"-Xutf8=%d" % (sys.getfilesystemencoding() == "utf-8")
        argv = [python, b"-P", encoding, b"-c", _RUN_CALLEE, b"ptaskd-call"]
        environment = libc.Environment([b"%s=%s" % pair for pair in (variables | granted).items()], 0)
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, their_socket = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(their_socket)
            source = theirs.enter_context(open(libc.memfd_create("callee"), "w+b"))
            source.write(_CALLEE)
            source.seek(0)
            (their_requests, self._replies), (self._requests, their_replies) = open_two_pipes()
            ours.callback(close_all, (self._requests, self._replies))
            theirs.callback(close_all, (their_requests, their_replies))
            files = (null, their_socket.fileno(), source.fileno(), their_requests, their_replies)
            self._program = Program(python, argv, environment, directory, files)
            ours.pop_all()
        os.set_blocking(self._replies, False)
        self._program.close_writing_ends()
        self._pidfd = self._program.ends[0]
        self._exit = select.poll()  # made once, because it is polled before every call
        self._exit.register(self._pidfd, select.POLLIN)
        self._imported: set[str] = set()
        self._sent_environment: TaskEnvironment | None = None
        self._alive = self._reusable = True
        self._outcome: Outcome | None = None
        self.leader, self.outputs = self._program.leader, self._program.outputs
        self.ends = (self._replies, self._pidfd)

    def is_usable(self) -> bool:
        """False once it has ended, or a call has left it unfit for the next."""
        return self._alive and self._reusable and not self._exit.poll(0)

    def prepare(self, target: str, item: bytes | None, environment: TaskEnvironment, entries: list[bytes]) -> None:
        """On `release`, call `target` on `item`, or only import it."""
        if self.owns_outputs:
            self._give_new_outputs()
        self._target, self._item, self._environment, self._entries = target, item, environment, entries
        self.importing = target not in self._imported

    def release(self) -> None:
        """Send the request. An import gets a request of its own, so that the timeout can begin when it is done."""
        place = None
        if self._environment is not self._sent_environment:
            place = (self._environment.cwd, self._environment.variables)
        self._sent_environment, self._outcome = self._environment, None
        item = None if self.importing else self._item
        request = marshal.dumps((self._target, item, place, self._entries), _MARSHAL_VERSION)
        request = len(request).to_bytes(4) + request
        try:
            while request := request[os.write(self._requests, request) :]:
                pass
        except OSError:  # it has died, and `collect` says how
            self._reusable = False

    def has_ended(self) -> bool:
        try:
            reply = marshal.loads(os.read(self._replies, _LONGEST_REPLY))
            code, error, cpu_time, peak_memory, reusable, self.owns_outputs = reply
        except (OSError, EOFError, ValueError, TypeError):
            return True
        self._reusable &= reusable
        if self.importing and error is None and self._item is not None:
            self._imported.add(self._target)
            self.importing = False
            self.release()
            return False
        if error is None:
            self._outcome = outcome_of(code, cpu_time, peak_memory)
        else:
            self._outcome = Outcome(Reason.EXCEPTION, error, None, None, cpu_time, peak_memory, False, b"", b"")
        return True

    def expect_end(self) -> None:
        """Send no more requests, so that the process exits after this call even if the module handles TERM itself."""
        self._reusable = False
        if self._requests != _CLOSED:
            os.close(self._requests)
            self._requests = _CLOSED

    def collect(self) -> Outcome:
        if self._outcome:
            return self._outcome
        outcome, self.owns_outputs = self._reap(), True
        return outcome if outcome.reason else outcome._replace(reason=Reason.EXIT, error="it exited in mid-call")

    def close(self) -> None:
        """Let it run its exit handlers, briefly, and then end it."""
        self.expect_end()
        self._socket.close()
        if self._alive:
            self._reap()
        os.close(self._replies)
        if not self.owns_outputs:
            discard_rest(self.outputs)

    def _give_new_outputs(self) -> None:
        """The last attempt took the old pipes with it, because its call may have left a process that writes to them."""
        readers, writers = open_two_pipes()
        with suppress(OSError):  # it has died, and `collect` says how
            socket.send_fds(self._socket, [b"\0"], writers)
        close_all(writers)
        self.outputs, self.owns_outputs = readers, False

    def _reap(self) -> Outcome:
        self._alive = False
        if not self._exit.poll(_SECONDS_TO_EXIT * 1000):
            libc.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        return self._program.collect()
