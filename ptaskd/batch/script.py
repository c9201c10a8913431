"""A task script as a source: the foreground's side of prelude.bash, whose opening comment describes the protocol.

The foreground hands out one permit at a time, which keeps the requests of concurrent callers apart. It withholds
the permit while enough calls are parked.
"""

import hashlib
import os
import resource
import select
import signal
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress

import psutil

from ptaskd.batch.console import Console
from ptaskd.batch.input import Input
from ptaskd.batch.source import Enqueue, Source
from ptaskd.batch.subshell import ORDER_PIPE_OPTION
from ptaskd.errors import UsageError
from ptaskd.execution.attempt import drain_in_background
from ptaskd.execution.child import outcome_of
from ptaskd.execution.command import default_shell
from ptaskd.intake.drafts import Drafter
from ptaskd.model import options
from ptaskd.model.task import MAX_LINE, Draft, Kind
from ptaskd.system import libc
from ptaskd.system.descriptors import is_readable
from ptaskd.system.process import TOKEN_VARIABLE, Process, all_pids

PARKED_AHEAD = 128
"""How many calls may be parked, beyond one for each worker."""

_PRELUDE = os.path.join(os.path.dirname(__file__), "prelude.bash")
_DRIVER = """source "${@:2}"; __ptaskd_script=$1; set --; source "$__ptaskd_script"
{ __ptaskd_was_read_whole || exit 2; __ptaskd_define; __ptaskd_delay_exit_trap; } 2>/dev/null
if { __ptaskd_has_registered; } 2>/dev/null; then { builtin :; } 2>/dev/null; else register_tasks; fi
{ __ptaskd_result=$?; builtin set +vx; } 2>/dev/null; __ptaskd_finish""".replace("\n", "; ")
_FILTER_GRACE = 1.0
"""How long a filter, as in `exec > >(tee log)`, has for its last output once the script has gone."""

_ABRIDGED_SIZE = 4096
_EXITED_EARLY = b"ptaskd: the task script exited before register_tasks was called, so no task ran\n"


class ScriptSource(Source):
    """Starts bash at once, in a session of its own. All its processes carry `token`, except those of tasks.

    Parked subshells lose their parents, so the calling process must adopt orphans. This class reaps them.
    """

    def __init__(self, given: Input, drafter: Drafter, console: Console, workers: int, pool: str, token: str) -> None:
        self._drafter = drafter
        self._console = console
        self._most_parked = workers + PARKED_AHEAD
        self._files, self._writers = ExitStack(), ExitStack()
        self._order_pipes: dict[int, int] = {}
        """For each open task, the pipe on which its subshell is parked."""
        self._waiters: list[int] = []
        """The pipes of the shells that wait for all tasks to end. Closing one lets its shell go on."""
        self._parked_pids: set[int] = set()
        self._buffer = b""
        self._permit_is_out = False
        self._reached_registration = False
        """Whether the script has called run_task, or has been sourced to its end."""
        self._registered = False
        """Whether a call has come from inside register_tasks."""
        self._script_at_end = False
        self._stopped = False
        self._status: int | None = None
        self._background_subshell: Process | None = None
        permits, self._permits = os.pipe()
        self._files.callback(os.close, permits)
        self._next_order_pipe = _open_pipe_to_write()
        self._requests = self._open_pipe_to_read()
        self._outputs = {self._open_pipe_to_read(): "stdout", self._open_pipe_to_read(): "stderr"}
        self._files.callback(os.close, self._next_order_pipe)
        self._files.callback(os.close, scratch := libc.memfd_create("trap"))
        channels = (permits, self._requests, self._next_order_pipe, *self._outputs, scratch)
        self._bash = self._start_bash(given, [pool, *map(_path_to, channels)], token)
        self._pidfd = libc.pidfd_open(self._bash.pid)
        self._files.callback(os.close, self._pidfd)
        self.process_groups = (self._bash.pid,)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # each parked call takes a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._offer_permit()

    def descriptors(self, queued: int) -> list[int]:
        descriptors = [self._requests, *self._outputs]
        if self._status is None:
            descriptors.append(self._pidfd)
        return descriptors

    def read(self, readable: Collection[int], enqueue: Enqueue) -> None:
        self._forward_output()
        if self._requests in readable:
            self._buffer += os.read(self._requests, 1 << 20)
            count, _, rest = self._buffer.partition(b"\0")
            if rest.count(b"\0") >= int(count):
                *words, _ = rest.split(b"\0")
                self._buffer = b""
                self._handle_request(words, enqueue)
        self._reap()
        if self._status is not None and not self.done:
            self.done = not self._could_still_call()
            self.timeout = None if self.done else 0.05
            if self.done and not (self._reached_registration or self._stopped or self._status):
                self._console.write("stderr", _EXITED_EARLY, author=_EXITED_EARLY)

    def estimate_unread(self) -> int | None:
        return 0 if self._script_at_end else super().estimate_unread()

    def tasks_ended(self, ids: Sequence[int]) -> None:
        for task in ids:
            if task in self._order_pipes:
                os.close(self._order_pipes.pop(task))
        self._let_script_go_on()

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        """Close the pipes. The script then exits at its next call, and the parked subshells exit at once."""
        self.stop()
        self.tasks_ended(list(self._order_pipes))
        os.close(self._permits)
        self._release_waiters()
        while self._status is None:
            readable, _, _ = select.select(self.descriptors(queued=0), [], [], 0.1)
            self.read(readable, lambda _: ())
            self._release_waiters()
        self._forward_last_output()
        self._files.close()
        for pid in self._parked_pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def terminate(self) -> None:
        if self._status is None or (self._background_subshell and self._background_subshell.is_alive()):
            with suppress(ProcessLookupError):
                os.killpg(self._bash.pid, signal.SIGTERM)

    def _start_bash(self, given: Input, arguments: list[str], token: str) -> "subprocess.Popen[bytes]":
        """$0 and BASH_SOURCE spell the path differently, so that a script which compares them knows it is sourced."""
        path = given.path or _path_to(given.file.fileno())
        sourced = f"/.{path}" if os.path.isabs(path) else f"./{path}"
        with ExitStack() as ends:
            stdout, stderr = (ends.enter_context(open(_path_to(each), "wb")) for each in self._outputs)
            return subprocess.Popen(
                [default_shell(), "-c", _DRIVER, os.path.abspath(path), sourced, _PRELUDE, *arguments],
                stdout=stdout,
                stderr=stderr,
                env=os.environ | {TOKEN_VARIABLE: token},
                close_fds=False,
                start_new_session=True,
            )

    def _handle_request(self, request: list[bytes], enqueue: Enqueue) -> None:
        verb, *arguments = request
        self._permit_is_out = False
        self._reached_registration |= verb in (b"pass", b"call")
        if verb in (b"wait", b"leave"):
            self._script_at_end |= verb == b"leave"
            self._waiters.append(self._take_order_pipe())
        elif verb == b"call":
            pid, callers, *words = arguments
            self._parked_pids.add(int(pid))
            self._registered |= b"register_tasks" in callers
            order_pipe = self._take_order_pipe()
            self._offer_permit()
            if not self._stopped and (ids := enqueue([self._make_draft(words, order_pipe)])):
                self._order_pipes[ids[0]] = order_pipe
            else:
                os.close(order_pipe)
        self._let_script_go_on()

    def _let_script_go_on(self) -> None:
        if not (self._order_pipes or self._stopped):
            self._release_waiters()
        self._offer_permit()

    def _take_order_pipe(self) -> int:
        """Take the pipe that the last requester has opened, and put a new one under the same descriptor number."""
        order_pipe = os.dup(self._next_order_pipe)
        new_pipe = _open_pipe_to_write()
        os.dup2(new_pipe, self._next_order_pipe, inheritable=False)
        os.close(new_pipe)
        return order_pipe

    def _release_waiters(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop()
            if not (self.any_task_failed or self._stopped):
                with suppress(BrokenPipeError):
                    os.write(waiter, b"succeeded")
            os.close(waiter)

    def _make_draft(self, words: list[bytes], order_pipe: int) -> Draft:
        name, *command = words or [b""]
        own = {"name": options.label(os.fsdecode(name[: options.MAX_KEY]))} if name else {}
        try:
            if not command:
                raise UsageError("the call has no command; write run_task NAME CMD ARG...")
            draft = self._drafter.draft(
                _abridge(command), own | {ORDER_PIPE_OPTION: [_path_to(order_pipe), os.fstat(order_pipe).st_ino]}
            )
        except UsageError as error:
            return Draft(Kind.SCRIPT, b"", own, str(error))
        return draft._replace(kind=Kind.SCRIPT)

    def _offer_permit(self) -> None:
        if not (self._permit_is_out or self._stopped or len(self._order_pipes) >= self._most_parked):
            os.write(self._permits, b"registered\0" if self._registered else b"granted\0")
            self._permit_is_out = True

    def _forward_output(self) -> None:
        for descriptor, stream in self._outputs.items():
            with suppress(BlockingIOError):
                self._console.write(stream, os.read(descriptor, 1 << 16), author=self)

    def _forward_last_output(self) -> None:
        """What the script left in the background stays, as under a shell, and may go on writing."""
        self._writers.close()
        held, deadline = list(self._outputs), time.monotonic() + _FILTER_GRACE
        while held and (timeout := deadline - time.monotonic()) > 0:
            readable, _, _ = select.select(held, [], [], timeout)
            for descriptor in readable:
                data = os.read(descriptor, 1 << 16)
                self._console.write(self._outputs[descriptor], data, author=self)
                if not data:
                    held.remove(descriptor)
        for descriptor in held:
            os.set_blocking(descriptor, True)
            drain_in_background(descriptor)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                self._parked_pids.discard(pid)
                if pid == self._bash.pid:
                    self._bash.returncode = self._status = os.waitstatus_to_exitcode(wait_status)
                    if (error := outcome_of(self._status).error) and not self._stopped:
                        self.error = f"the task script failed: {error}"

    def _could_still_call(self) -> bool:
        """Whether a subshell that the script put in the background, as with `run_task ... &`, is still there."""
        if not (self._background_subshell and _is_subshell(self._background_subshell.pid, self._bash.pid)):
            self._background_subshell = _find_subshell(self._bash.pid)
        return self._background_subshell is not None or is_readable(self._requests)

    def _open_pipe_to_read(self) -> int:
        """The writing end stays open too, so the pipe never reads as ended."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._files.callback(os.close, reader)
        self._writers.callback(os.close, writer)
        return reader


def _find_subshell(group: int) -> Process | None:
    """The search is made twice, since a process that forks and exits during one would hide its child."""
    with suppress(ProcessLookupError, PermissionError):
        for _ in range(2):
            os.killpg(group, 0)  # this raises if the group is empty, which saves the search
            for pid in all_pids():
                if _is_subshell(pid, group) and (process := Process.find(pid)):
                    return process
    return None


def _is_subshell(pid: int, group: int) -> bool:
    """Whether a process is in the script's group, and is still a fork of its bash rather than another program."""
    with suppress(psutil.Error, OSError):
        return os.getpgid(pid) == group and _PRELUDE in psutil.Process(pid).cmdline()
    return False


def _abridge(command: list[bytes]) -> list[bytes]:
    """Shorten a huge call. The parked subshell has the words that run, so the store only needs to identify it."""
    if len(whole := b"\0".join(command)) <= MAX_LINE:
        return command
    return [*whole[:_ABRIDGED_SIZE].split(b"\0"), b"...", hashlib.sha256(whole).hexdigest().encode()]


def _open_pipe_to_write() -> int:
    """The reading end is closed here, since readers open the pipe through /proc."""
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def _path_to(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
