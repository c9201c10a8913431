"""Beginning an attempt: each kind of command becomes a Child."""

import errno
import os
from functools import partial

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution import command, diagnosis
from ptaskd.execution.capture import Capture
from ptaskd.execution.child import CannotSpawn, Child, Program
from ptaskd.execution.environment import TaskEnvironment, attempt_variables
from ptaskd.execution.interpreters import Interpreters, PayloadPath
from ptaskd.execution.process_options import ProcessOptions, Refused
from ptaskd.execution.stdin import BLOCK_OPTION, Block, FedProgram
from ptaskd.model import handler
from ptaskd.model.task import Claim, Kind
from ptaskd.system import libc

_REMEDIES: dict[int | None, str] = {
    errno.E2BIG: "the kernel takes 128 KiB for one argument or variable, so use a file",
    errno.EMFILE: "its worker has run out of descriptors, so raise 'ulimit -n' and restart the pool",
    errno.EAGAIN: "no more processes may be started, so use fewer workers or raise 'ulimit -u'",
}


class Launcher:
    """Starts one worker's attempts, and keeps the environment and the interpreters that they can share."""

    is_private = False
    """Whether the pool serves one Executor alone."""
    takes_input = True
    """Whether someone can type to a task's terminal. If not, its stdin is /dev/null, so that it waits for nobody."""
    payload_path: PayloadPath
    """Whoever starts an Executor's calls sets this first."""

    def __init__(self, paths: Paths, settings: Settings) -> None:
        self._paths = paths
        self._settings = settings
        self._pool_directory = paths.directory
        self._directory = os.fsencode(paths.base)
        self._shell = os.fsencode(settings.shell or command.default_shell())
        self._may_skip_shell = settings.shell is None and self._shell.endswith(b"/bash")
        self._null = os.open(os.devnull, os.O_RDWR)
        self._environment: TaskEnvironment | None = None
        self.interpreters = Interpreters(paths, settings, self._null, self.is_private)
        self._block: Block | None = None
        """The stdin of the attempt that is being started. Without one it has /dev/null."""
        self._options: ProcessOptions | None = None
        """Those of the attempt that is being started."""

    def start(self, claim: Claim) -> Child:
        """Raises CannotSpawn."""
        if not self.is_private:  # its calls run in the caller's directory, so they can spare this look
            self._follow_move()
        try:
            return self._start(claim)
        except CannotSpawn:
            if not self._follow_move():
                raise
            return self._start(claim)

    def _follow_move(self) -> bool:
        """If the pool's directory has moved since the last attempt, use its new path and return True."""
        if (directory := self._paths.directory) == self._pool_directory:
            return False
        self._pool_directory, self._directory, self._environment = directory, os.fsencode(self._paths.base), None
        self.interpreters.drop_all()
        return True

    def _start(self, claim: Claim) -> Child:
        if self._environment is None or not self._environment.matches(claim):
            self._environment = TaskEnvironment(self._paths, self._settings, claim)
        environment, entries = self._environment, attempt_variables(claim)
        self._block = Block(**claim.options[BLOCK_OPTION]) if BLOCK_OPTION in claim.options else None
        self._options = ProcessOptions.of(claim.options, self.takes_input and self._block is None)
        try:
            if claim.kind is Kind.SHELL:
                return self._start_shell_line(claim.command, environment, entries)
            if claim.kind is Kind.ARGV:
                return self._start_argv(claim.command.split(b"\0"), environment.cwd, environment, entries)
            if claim.kind is Kind.SCRIPT:
                raise CannotSpawn("it is a call in a task script; run the script again, with --resume")
            if "function" in claim.options:
                return self._call_function(claim, environment, entries)
            if "call" in claim.options:
                return self.call(claim.options["call"], claim.command, environment, entries)
            return self._start_argv(
                handler.fill(claim.options["handler"], claim.command), self._directory, environment, entries
            )
        except OSError as error:
            raise _explain(error, environment.cwd) from None
        except Refused as refusal:
            raise CannotSpawn(str(refusal), 126) from None

    def call(self, target: str, item: bytes | None, environment: TaskEnvironment, entries: list[bytes]) -> Child:
        if environment.cwd != self._directory and not os.path.isdir(environment.cwd):
            raise FileNotFoundError
        return self.interpreters.call_target(target, item, environment, entries, self._options)

    def capture(self, directory: str, stream: str) -> Capture:
        """What keeps one stream of an attempt."""
        return Capture(directory, stream, self._settings.max_output)

    def close(self) -> None:
        self.interpreters.drop_all()
        os.close(self._null)

    def _call_function(self, claim: Claim, environment: TaskEnvironment, entries: list[bytes]) -> Child:
        try:
            return self.interpreters.call_function(claim, environment, entries, self.payload_path, self._options)
        except FileNotFoundError as error:
            if os.path.exists(python := claim.options["function"]["python"]) or not os.path.isdir(environment.cwd):
                raise
            cause = f"the caller's interpreter {python} is not on this host; install it at that path, and retry"
            raise CannotSpawn(cause, 127) from error

    def _start_shell_line(self, line: bytes, environment: TaskEnvironment, entries: list[bytes]) -> Child:
        words = command.plain_words(line)
        child = self._start_without_shell(words, environment, entries) if words and self._may_skip_shell else None
        child = child or self._start_argv(command.shell_argv(self._shell, line), self._directory, environment, entries)
        if words:
            child.diagnose = partial(diagnosis.explain_failure, words, environment.path, environment.cwd)
        return child

    def _start_without_shell(
        self, words: list[bytes], environment: TaskEnvironment, entries: list[bytes]
    ) -> Program | None:
        variables = environment.c_variables_after_bash
        if variables and (program := command.find_program(words[0], environment.path, environment.cwd)):
            variables.change([*entries, b"_=" + program])
            try:
                return self._spawn(program, words, variables, environment.cwd)
            except OSError:
                pass  # the shell runs a script that has no #! line, and reports any other error itself
        return None

    def _start_argv(
        self, words: list[bytes], relative_to: bytes, environment: TaskEnvironment, entries: list[bytes]
    ) -> Program:
        program = command.find_program(words[0], environment.path, environment.cwd)
        if program is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such program on the PATH", os.fsdecode(words[0]))
        if b"/" in words[0] and relative_to != environment.cwd:
            program = os.path.join(relative_to, program)
        environment.c_variables.change(entries)
        try:
            child = self._spawn(program, words, environment.c_variables, environment.cwd)
        except OSError as error:
            if cause := diagnosis.explain_exec_error(error, program, environment.path, environment.cwd):
                raise OSError(error.errno, cause, error.filename) from None
            if error.errno != errno.ENOEXEC:
                raise
            script = [b"/bin/sh", program, *words[1:]]  # as execvp does with a script that has no #! line
            return self._spawn(script[0], script, environment.c_variables, environment.cwd)
        child.diagnose = partial(diagnosis.explain_failure, [program, *words[1:]], environment.path, environment.cwd)
        return child

    def _spawn(self, program: bytes, argv: list[bytes], variables: libc.Environment, cwd: bytes) -> Program:
        if self._block is None:
            return Program(program, argv, variables, cwd, (self._null,), self._options)
        return FedProgram(program, argv, variables, cwd, self._block, self._options)


def _explain(error: OSError, cwd: bytes) -> CannotSpawn:
    if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
        return CannotSpawn(f"its directory {os.fsdecode(cwd)} is missing or closed; mend that or 'edit --cwd'")
    program = f" {error.filename}" if error.filename else " it"
    remedy = f"; {_REMEDIES[error.errno]}" if error.errno in _REMEDIES else ""
    return CannotSpawn(f"cannot run{program}: {error.strerror}{remedy}", 127 if error.errno == errno.ENOENT else 126)
