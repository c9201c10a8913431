"""Before a pool starts or reloads: can its shell, its handlers and its functions run at all?"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.errors import UsageError
from ptaskd.execution import command, diagnosis
from ptaskd.execution.attempt import run_to_end
from ptaskd.execution.capture import Capture
from ptaskd.execution.child import CannotSpawn
from ptaskd.execution.environment import TaskEnvironment
from ptaskd.execution.interpreters import python_for_targets
from ptaskd.execution.launcher import Launcher
from ptaskd.execution.output import delete
from ptaskd.model import handler
from ptaskd.model.task import Claim, Kind
from ptaskd.system.attempt_processes import AttemptProcesses
from ptaskd.system.descriptors import close_all, redirect_to_null
from ptaskd.system.fork import ForkedChild, signals_blocked
from ptaskd.system.process import TOKEN_VARIABLE

_SECONDS_TO_KILL = 5.0
_REMEDIES = {
    "shell": "for options, name a script that passes them on",
    "handler": "quote each word by itself, and set variables with 'env NAME=VALUE PROGRAM'",
}


def check_runners(paths: Paths, settings: Settings) -> list[str]:
    """Raises UsageError for what cannot run. Returns notices about what can, but may not do what was meant."""
    notices = []
    if settings.shell:
        _check_program("shell", os.fsencode(settings.shell), _task_environment(paths, settings, {}), paths)
    if settings.python:
        _check_python(python_for_targets(paths, settings))
    for queue in settings.queues.values():
        environment = _task_environment(paths, settings, {"env": queue.defaults.get("env", {})})
        if "handler" in queue.runner:
            _check_program("handler", handler.split(queue.runner["handler"])[0], environment, paths)
            if (notice := handler.warning(queue.runner["handler"])) and notice not in notices:
                notices.append(notice)
        if "call" in queue.runner:
            _check_call(queue.runner["call"], environment, paths, settings)
    return notices


def _task_environment(paths: Paths, settings: Settings, options: dict[str, object]) -> TaskEnvironment:
    return TaskEnvironment(paths, settings, Claim(0, 0, "", 0, "", Kind.DATA, b"", options, None, {}))


def _check_program(role: str, name: bytes, environment: TaskEnvironment, paths: Paths) -> None:
    found = command.find_program(name, environment.path, environment.cwd)
    path = os.path.join(paths.base, os.fsdecode(found or name))
    if not found and os.path.isfile(path):
        raise UsageError(f"the {role} {os.fsdecode(name)!r} is not on the PATH; write ./{os.fsdecode(name)}")
    if not found and (b"=" in name or b" " in name):
        raise UsageError(f"the {role} {os.fsdecode(name)!r} is not the name of a program; {_REMEDIES[role]}")
    if not os.path.isfile(path) and name.startswith((b"~", b"$")):
        raise UsageError(f"the {role} {os.fsdecode(name)!r} is not expanded by a shell; write its path in full")
    if not os.path.isfile(path):
        raise UsageError(f"the {role} {os.fsdecode(name)!r} was not found; check its name and the PATH")
    if not os.access(path, os.X_OK):
        raise UsageError(f"the {role} {path} is not executable; run 'chmod +x' on it")
    if cause := diagnosis.explain_program(name, environment.path, environment.cwd):
        raise UsageError(f"the {role} {os.fsdecode(name)!r} cannot run: {cause}")


def _check_python(path: str) -> None:
    if not os.path.isfile(path) or not os.access(path, os.X_OK):
        raise UsageError(f"the python {path} is not a program; give an interpreter's path, such as .venv/bin/python")


def _check_call(target: str, environment: TaskEnvironment, paths: Paths, settings: Settings) -> None:
    try:
        error = _try_import(target, environment, paths, settings)
    except CannotSpawn as failure:
        error = str(failure)
    except OSError as failure:
        error = f"cannot run {python_for_targets(paths, settings)}: {failure.strerror}"
    finally:
        delete(paths, [0])
    if error:
        raise UsageError(
            f"cannot load {target} from {paths.base}: {error}{_remedy_for_import(target, error, settings)}"
        )


def _remedy_for_import(target: str, error: str, settings: Settings) -> str:
    if ".py:" in target:
        return "; name the module without .py"
    if not error.startswith("ModuleNotFoundError"):
        return ""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if active and not settings.python and os.path.realpath(active) != os.path.realpath(sys.prefix):
        return f"; ptaskd does not run in the active environment {active}, so set python = '{active}/bin/python'"
    return "; put the module in that directory, or install it for that interpreter"


def _try_import(target: str, environment: TaskEnvironment, paths: Paths, settings: Settings) -> str | None:
    token = os.urandom(8).hex()
    with closing(Launcher(paths, settings)) as launcher:
        child = launcher.call(target, None, environment, [f"{TOKEN_VARIABLE}={token}".encode()])
        with _killed_if_abandoned(AttemptProcesses(token, child.leader)):
            return run_to_end(child, token, lambda stream: Capture(paths.attempt_output(0, "check"), stream, 0)).error


@contextmanager
def _killed_if_abandoned(processes: AttemptProcesses) -> Iterator[None]:
    """A forked guard kills `processes` unless the block runs to its end, so also if this process is killed."""
    reader, writer = os.pipe()
    guard = None
    try:
        with signals_blocked():
            guard = ForkedChild(lambda _report: _guard(processes, reader), keep=[reader])
            guard.close()
        yield
        os.write(writer, b"done")
    finally:
        close_all((writer, reader))
        if guard:
            with suppress(ChildProcessError):
                os.waitpid(guard.pid, 0)


def _guard(processes: AttemptProcesses, lifeline: int) -> None:
    """The guard keeps every signal blocked, and holds none of its parent's locks or pipes."""
    redirect_to_null(0, 1, 2)
    if not os.read(lifeline, 1):
        processes.send(signal.SIGSTOP)  # or a member could start a process after the last search for its children
        processes.kill(_SECONDS_TO_KILL)
