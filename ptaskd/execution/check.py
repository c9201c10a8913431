"""Before a pool starts or reloads: can its shell, its handlers and its functions run at all?"""

import os
from contextlib import closing

from ptaskd import handler
from ptaskd.config import Settings
from ptaskd.errors import UsageError
from ptaskd.execution import command
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.launcher import Launcher
from ptaskd.execution.output import STREAMS, Capture, delete, directory_of
from ptaskd.execution.surroundings import Surroundings
from ptaskd.paths import Paths
from ptaskd.task import Claim, Kind

_REMEDIES = {
    "shell": "for options, name a script that passes them on",
    "handler": "quote each word by itself, and set variables with 'env NAME=VALUE PROGRAM'",
}


def check_runners(paths: Paths, settings: Settings) -> None:
    if settings.shell:
        _check_program("shell", os.fsencode(settings.shell), _surroundings(paths, settings, {}), paths)
    for queue in settings.queues.values():
        place = _surroundings(paths, settings, {"env": queue.defaults.get("env", {})})
        if "handler" in queue.runner:
            _check_program("handler", handler.split(queue.runner["handler"])[0], place, paths)
        if "call" in queue.runner:
            _check_call(queue.runner["call"], place, paths, settings)


def _surroundings(paths: Paths, settings: Settings, options: dict[str, object]) -> Surroundings:
    return Surroundings(paths, settings, Claim(0, 0, "", 0, "", Kind.DATA, b"", options, None, {}))


def _check_program(role: str, name: bytes, place: Surroundings, paths: Paths) -> None:
    found = command.find_program(name, place.path, place.cwd)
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


def _check_call(target: str, place: Surroundings, paths: Paths, settings: Settings) -> None:
    with closing(Launcher(paths, settings)) as launcher:
        captures = [Capture(directory_of(paths, 0, "check"), stream, 0) for stream in STREAMS]
        attempt = Attempt(launcher.call(target, None, place, []), "check", captures)
        while not attempt.ended:
            attempt.wait()
        error = attempt.outcome().error
    delete(paths, [0])
    if error:
        remedy = "; name the module without .py" * (".py:" in target)
        raise UsageError(f"cannot load {target} from {paths.base}: {error}{remedy}")
