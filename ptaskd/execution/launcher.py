"""Beginning an attempt: each kind of command becomes a Child."""

import errno
import os
from functools import partial

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution import command, diagnosis
from ptaskd.execution.call import Interpreter
from ptaskd.execution.child import CannotSpawn, Child, Program
from ptaskd.execution.environment import TaskEnvironment, attempt_variables, pool_variables
from ptaskd.execution.output import Capture
from ptaskd.model import handler
from ptaskd.model.task import Claim, Kind

_REMEDIES: dict[int | None, str] = {
    errno.E2BIG: "the kernel takes 128 KiB for one argument or variable, so use a file",
    errno.EMFILE: "its worker has run out of descriptors, so raise 'ulimit -n' and restart the pool",
    errno.EAGAIN: "no more processes may be started, so use fewer workers or raise 'ulimit -u'",
}


class Launcher:
    """One worker's. It keeps what attempts in a row have in common."""

    def __init__(self, paths: Paths, settings: Settings) -> None:
        self._paths = paths
        self._settings = settings
        self._pool_directory = paths.directory
        self._directory = os.fsencode(paths.base)
        self._shell = os.fsencode(settings.shell or command.default_shell())
        self._may_skip_shell = settings.shell is None and self._shell.endswith(b"/bash")
        self._null = os.open(os.devnull, os.O_RDWR)
        self._surroundings: TaskEnvironment | None = None
        self._interpreter: Interpreter | None = None

    def start(self, claim: Claim) -> Child:
        """Raises CannotSpawn."""
        self._follow_move()
        try:
            return self._start(claim)
        except CannotSpawn:
            if not self._follow_move():
                raise
            return self._start(claim)

    def _follow_move(self) -> bool:
        """Whether the pool's directory has moved since the last attempt."""
        if (directory := self._paths.directory) == self._pool_directory:
            return False
        self._pool_directory, self._directory, self._surroundings = directory, os.fsencode(self._paths.base), None
        self.drop_interpreter()
        return True

    def _start(self, claim: Claim) -> Child:
        if self._surroundings is None or not self._surroundings.suits(claim):
            self._surroundings = TaskEnvironment(self._paths, self._settings, claim)
        place, entries = self._surroundings, attempt_variables(claim)
        try:
            if claim.kind is Kind.SHELL:
                return self._shell_line(claim.command, place, entries)
            if claim.kind is Kind.ARGV:
                return self._argv(claim.command.split(b"\0"), place.cwd, place, entries)
            if claim.kind is Kind.SCRIPT:
                raise CannotSpawn("it is a call in a task script; run the script again, with --resume")
            if "call" in claim.options:
                return self.call(claim.options["call"], claim.command, place, entries)
            return self._argv(handler.fill(claim.options["handler"], claim.command), self._directory, place, entries)
        except OSError as error:
            raise _explain(error, place.cwd) from None

    def call(self, target: str, item: bytes | None, place: TaskEnvironment, entries: list[bytes]) -> Child:
        if place.cwd != self._directory and not os.path.isdir(place.cwd):
            raise FileNotFoundError
        if self._interpreter and not (self._interpreter.is_usable() and self._interpreter.granted == place.granted):
            self.drop_interpreter()
        if self._interpreter is None:
            self._interpreter = Interpreter(self._directory, pool_variables(self._paths), place.granted, self._null)
        self._interpreter.prepare(target, item, place, entries)
        return self._interpreter

    def capture(self, directory: str, stream: str) -> Capture:
        """What keeps one stream of an attempt."""
        return Capture(directory, stream, self._settings.max_output)

    def drop_interpreter(self) -> None:
        if self._interpreter:
            self._interpreter.close()
            self._interpreter = None

    def close(self) -> None:
        self.drop_interpreter()
        os.close(self._null)

    def _shell_line(self, line: bytes, place: TaskEnvironment, entries: list[bytes]) -> Child:
        words = command.plain_words(line)
        child = self._without_shell(words, place, entries) if words and self._may_skip_shell else None
        child = child or self._argv(command.shell_argv(self._shell, line), self._directory, place, entries)
        if words:
            child.diagnose = partial(diagnosis.after_failure, words, place.path, place.cwd)
        return child

    def _without_shell(self, words: list[bytes], place: TaskEnvironment, entries: list[bytes]) -> Program | None:
        environment = place.environment_after_bash
        if environment and (program := command.find_program(words[0], place.path, place.cwd)):
            environment.change([*entries, b"_=" + program])
            try:
                return Program(program, words, environment, place.cwd, (self._null,))
            except OSError:
                pass  # the shell runs a script that has no #! line, and has its own words for the rest
        return None

    def _argv(self, words: list[bytes], relative_to: bytes, place: TaskEnvironment, entries: list[bytes]) -> Program:
        program = command.find_program(words[0], place.path, place.cwd)
        if program is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such program on the PATH", os.fsdecode(words[0]))
        if b"/" in words[0] and relative_to != place.cwd:
            program = os.path.join(relative_to, program)
        place.environment.change(entries)
        try:
            child = Program(program, words, place.environment, place.cwd, (self._null,))
        except OSError as error:
            if cause := diagnosis.of_refusal(error, program, place.path, place.cwd):
                raise OSError(error.errno, cause, error.filename) from None
            if error.errno != errno.ENOEXEC:
                raise
            script = [b"/bin/sh", program, *words[1:]]  # as execvp does with a script that has no #! line
            return Program(script[0], script, place.environment, place.cwd, (self._null,))
        child.diagnose = partial(diagnosis.after_failure, [program, *words[1:]], place.path, place.cwd)
        return child


def _explain(error: OSError, cwd: bytes) -> CannotSpawn:
    if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
        return CannotSpawn(f"its directory {os.fsdecode(cwd)} is missing or closed; mend that or 'edit --cwd'")
    program = f" {error.filename}" if error.filename else " it"
    remedy = f"; {_REMEDIES[error.errno]}" if error.errno in _REMEDIES else ""
    return CannotSpawn(f"cannot run{program}: {error.strerror}{remedy}", 127 if error.errno == errno.ENOENT else 126)
