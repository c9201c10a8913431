"""A task script as a source: the front's side of prelude.bash.

The front hands out one turn at a time, which keeps the requests of concurrent callers apart. It keeps
the turn back while enough calls are parked.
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

from ptaskd.batch.console import Console
from ptaskd.batch.family import find_in_group, is_in_group
from ptaskd.batch.input import Input
from ptaskd.batch.source import Admit, Source
from ptaskd.errors import UsageError
from ptaskd.execution.attempt import drain_in_background
from ptaskd.execution.child import outcome_of
from ptaskd.execution.command import default_shell
from ptaskd.intake.drafts import Drafter
from ptaskd.model import options
from ptaskd.model.task import MAX_LINE, Draft, Kind
from ptaskd.system import libc
from ptaskd.system.process import TOKEN_VARIABLE, Process

PARKED_AHEAD = 128
"""How many calls may be parked, beyond one for each worker."""

_PRELUDE = os.path.join(os.path.dirname(__file__), "prelude.bash")
_DRIVER = """source "${@:2}"; __ptaskd_script=$1; set --; source "$__ptaskd_script"
{ __ptaskd_was_read_whole || exit 2; __ptaskd_define; __ptaskd_hold_exit_trap; } 2>/dev/null
if { __ptaskd_has_registered; } 2>/dev/null; then { builtin :; } 2>/dev/null; else register_tasks; fi
{ __ptaskd_result=$?; builtin set +vx; } 2>/dev/null; __ptaskd_finish""".replace("\n", "; ")
_LINGER = 1.0
"""How long a filter, as in `exec > >(tee log)`, has for its last output once the script has gone."""

_RECORDED_OF_A_HUGE_CALL = 4096
_LEFT_EARLY = b"ptaskd: the task script exited before register_tasks was called, so no task ran\n"


class Script(Source):
    """Starts bash at once, in a session of its own. All its processes carry `token`, except those of tasks.

    Parked subshells lose their parents, so this process must adopt orphans. They are reaped here.
    """

    def __init__(self, given: Input, drafter: Drafter, console: Console, workers: int, pool: str, token: str) -> None:
        self._drafter = drafter
        self._console = console
        self._room = workers + PARKED_AHEAD
        self._files, self._writers = ExitStack(), ExitStack()
        self._berths: dict[int, int] = {}
        self._waiters: list[int] = []
        self._parked: set[int] = set()
        self._buffer = b""
        self._turn_is_out = self._got_going = self._leaving = self._registered = self._stopped = False
        self._status: int | None = None
        self._caller: Process | None = None
        turns, self._turns = os.pipe()
        self._files.callback(os.close, turns)
        self._next_berth = _pipe_to_write()
        self._requests = self._pipe_to_read()
        self._outputs = {self._pipe_to_read(): "stdout", self._pipe_to_read(): "stderr"}
        self._files.callback(os.close, self._next_berth)
        self._files.callback(os.close, scratch := libc.memfd_create("trap"))
        channels = (turns, self._requests, self._next_berth, *self._outputs, scratch)
        self._bash = self._start(given, [pool, *map(_path_to, channels)], token)
        self._files.callback(os.close, pidfd := libc.pidfd_open(self._bash.pid))
        self._pidfd = pidfd
        self.groups = (self._bash.pid,)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._offer_turn()

    def descriptors(self, queued: int) -> list[int]:
        return [self._requests, *self._outputs] + [self._pidfd] * (self._status is None)

    def attend(self, readable: Collection[int], admit: Admit) -> None:
        self._pass_output_on()
        if self._requests in readable:
            self._buffer += os.read(self._requests, 1 << 20)
            count = self._buffer.partition(b"\0")[0]
            if self._buffer.count(b"\0") > int(count):
                words, self._buffer = self._buffer.split(b"\0")[1:-1], b""
                self._serve(words, admit)
        self._reap()
        if self._status is not None and not self.done:
            self.done = not self._could_still_call()
            self.timeout = None if self.done else 0.05
            if self.done and not (self._got_going or self._stopped or self._status):
                self._console.write("stderr", _LEFT_EARLY, author=_LEFT_EARLY)

    def unread(self) -> int | None:
        return 0 if self._leaving else super().unread()

    def ended(self, ids: Sequence[int]) -> None:
        for task in ids:
            if task in self._berths:
                os.close(self._berths.pop(task))
        if not (self._berths or self._stopped):
            self._release_waiters()
        self._offer_turn()

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        """Without turns the script leaves at its next call, and without berths the parked subshells do."""
        self.stop()
        self.ended(list(self._berths))
        os.close(self._turns)
        self._release_waiters()
        while self._status is None:
            self.attend(select.select(self.descriptors(0), [], [], 0.1)[0], lambda _: ())
            self._release_waiters()
        self._pass_last_output_on()
        self._files.close()
        for pid in self._parked:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def terminate(self) -> None:
        if self._status is None or (self._caller and self._caller.is_alive()):
            with suppress(ProcessLookupError):
                os.killpg(self._bash.pid, signal.SIGTERM)

    def _start(self, given: Input, arguments: list[str], token: str) -> "subprocess.Popen[bytes]":
        """$0 names the script, but not as BASH_SOURCE does, so that the script knows that it is sourced."""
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

    def _serve(self, request: list[bytes], admit: Admit) -> None:
        self._turn_is_out, self._got_going = False, self._got_going or request[0] in (b"pass", b"call")
        if request[0] in (b"wait", b"leave"):
            self._leaving |= request[0] == b"leave"
            self._waiters.append(self._take_berth())
        elif request[0] == b"call":
            _, pid, callers, *words = request
            self._parked.add(int(pid))
            self._registered |= b"register_tasks" in callers
            berth = self._take_berth()
            self._offer_turn()
            if not self._stopped and (ids := admit([self._draft(words, berth)])):
                self._berths[ids[0]] = berth
            else:
                os.close(berth)
        self.ended(())

    def _take_berth(self) -> int:
        """The pipe that the last request came with. A fresh one takes its number."""
        berth = os.dup(self._next_berth)
        os.dup2(fresh := _pipe_to_write(), self._next_berth, inheritable=False)
        os.close(fresh)
        return berth

    def _release_waiters(self) -> None:
        while self._waiters:
            os.close(self._waiters.pop())

    def _draft(self, words: list[bytes], berth: int) -> Draft:
        name, *command = words or [b""]
        own = {"name": options.label(os.fsdecode(name[: options.MAX_KEY]))} if name else {}
        try:
            if not command:
                raise UsageError("the call has no command; write run_task NAME CMD ARG...")
            draft = self._drafter.draft(
                _for_the_record(command), own | {"berth": [_path_to(berth), os.fstat(berth).st_ino]}
            )
        except UsageError as error:
            return Draft(Kind.SCRIPT, b"", own, str(error))
        return draft._replace(kind=Kind.SCRIPT)

    def _offer_turn(self) -> None:
        if not (self._turn_is_out or self._stopped or len(self._berths) >= self._room):
            os.write(self._turns, b"registered\0" if self._registered else b"yours\0")
            self._turn_is_out = True

    def _pass_output_on(self) -> None:
        for descriptor, stream in self._outputs.items():
            with suppress(BlockingIOError):
                self._console.write(stream, os.read(descriptor, 1 << 16), author=self)

    def _pass_last_output_on(self) -> None:
        """What the script left in the background stays, as under a shell, and may go on writing."""
        self._writers.close()
        held, deadline = list(self._outputs), time.monotonic() + _LINGER
        while held and (timeout := deadline - time.monotonic()) > 0:
            for descriptor in select.select(held, [], [], timeout)[0]:
                self._console.write(self._outputs[descriptor], data := os.read(descriptor, 1 << 16), author=self)
                if not data:
                    held.remove(descriptor)
        for descriptor in held:
            os.set_blocking(descriptor, True)
            drain_in_background(descriptor)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                self._parked.discard(found[0])
                if found[0] == self._bash.pid:
                    self._bash.returncode = self._status = os.waitstatus_to_exitcode(found[1])
                    if (error := outcome_of(self._status).error) and not self._stopped:
                        self.complaint = f"the task script failed: {error}"

    def _could_still_call(self) -> bool:
        """Whether a subshell that the script put in the background, as with `run_task ... &`, is still there."""
        if not (self._caller and is_in_group(self._caller.pid, self._bash.pid, _PRELUDE)):
            self._caller = find_in_group(self._bash.pid, _PRELUDE)
        return bool(self._caller or select.select([self._requests], [], [], 0)[0])

    def _pipe_to_read(self) -> int:
        """The writing end stays open too, so the pipe never reads as ended."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._files.callback(os.close, reader)
        self._writers.callback(os.close, writer)
        return reader


def _for_the_record(command: list[bytes]) -> list[bytes]:
    """The parked subshell has the words that run, so of a huge call the store needs only enough to know it by."""
    if len(whole := b"\0".join(command)) <= MAX_LINE:
        return command
    return [*whole[:_RECORDED_OF_A_HUGE_CALL].split(b"\0"), b"...", hashlib.sha256(whole).hexdigest().encode()]


def _pipe_to_write() -> int:
    """Its readers come through /proc."""
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def _path_to(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
