"""The command that a user probably meant by a wrong one. It is only ever printed, never run.

Most wrong commands are typing errors, or the habits of pueue and task-spooler.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from shutil import which

import click

from ptaskd.cli.main import COMMANDS, load_command

_OTHER_COMMANDS = {
    "add": "submit",
    "clean": "prune",
    "clear": "prune",
    "completions": "completion",
    "continue": "unsuspend",
    "delete": "cancel",
    "enqueue": "edit --delay 0",
    "follow": "logs -f",
    "info": "show",
    "jobs": "list",
    "kill": "cancel",
    "log": "logs",
    "output": "logs",
    "parallel": "scale",
    "remove": "cancel",
    "rerun": "retry",
    "reset": "cancel --all",
    "rm": "cancel",
    "shutdown": "stop",
    "stash": "edit --delay 365d",
    "switch": "edit --priority 1",
    "version": "--version",
}
_TASK_SPOOLER_ACTIONS = {
    "-C": "prune",
    "-D": "submit --after",
    "-K": "stop",
    "-L": "submit --name",
    "-S": "scale",
    "-U": "edit --priority 1",
    "-V": "--version",
    "-c": "logs -f",
    "-d": "submit --after last",
    "-f": "submit --wait",
    "-i": "show",
    "-k": "cancel",
    "-l": "list",
    "-nf": "submit --wait",
    "-o": "logs",
    "-p": "show",
    "-r": "cancel",
    "-s": "show",
    "-t": "logs -f --tail 10",
    "-w": "wait",
}
_DEFAULT_TASKS = {"-r": "last", "-w": "last", **dict.fromkeys(("-k", "-t", "follow", "kill"), "--state running")}
"""What those commands act on when they are given no id."""
_OTHER_OPTIONS: Mapping[str, Mapping[str, str]] = {
    "": {"-a": "--all", "-g": "--queue", "--group": "--queue", "-j": "--json", "--label": "--name"},
    "submit": {
        "-D": "--after",
        "-L": "--name",
        "-a": "--after",
        "-d": "--delay",
        "-e": "",
        "-f": "--wait",
        "-l": "--name",
        "-o": "--priority",
        "-p": "",
        "-w": "--cwd",
        "--escape": "",
        "--follow": "--wait",
        "--print-task-id": "",
        "--stashed": "--delay 365d",
        "-s": "--delay 365d",
        "--immediate": "--priority 1",
        "-i": "--priority 1",
        "--working-directory": "--cwd",
    },
    "logs": {"-l": "--tail", "-n": "--tail", "--lines": "--tail", "--full": ""},
    "pause": {"-g": "", "--group": "", "--queue": "", "-a": "", "--all": "", "-w": "", "--wait": ""},
    "resume": {"-g": "", "--group": "", "--queue": "", "-a": "", "--all": ""},
    "prune": {"-s": "--state succeeded", "--successful-only": "--state succeeded"},
    "retry": {"-a": "--state failed", "--all-failed": "--state failed", "-i": "", "--in-place": ""},
}
"""Our spelling of other programs' options, by command. Those under "" hold for all, and an empty one is not needed."""
_FOR_TASKS = {"start": "unsuspend", "stop": "cancel", "restart": "retry", "status": "show"}
_FOR_QUEUES = {"start": "resume", "stop": "pause", "restart": "retry --state failed --queue", "status": "list --queue"}
_WITHOUT_ARGUMENTS = {
    "": "list",
    "prune": "prune --all",
    "scale": "status",
    "completion": "completion bash",
    "backup": "backup pool.tar.gz",
}
_IDS = re.compile(r"[0-9]+(-[0-9]+)?|last")


def probably_meant(args: Sequence[str]) -> str | None:
    """A whole command line in place of the one with `args`, which was refused. None if there is no good guess."""
    pool, rest = _split_pool_options(args)
    if rest and rest[0] in COMMANDS:
        name, *arguments = rest
        misplaced, arguments = _take_pool_options(name, arguments)
        pool, words = pool + misplaced, _with_right_command(name, arguments)
    elif "-u" in pool and len(rest) == 1 and _IDS.fullmatch(rest[0]):
        words = ["edit", "--priority", "1", *rest]
    else:
        words = _translate(rest)
    if rest and not words:
        return None
    words = words and [words[0], *corrected_options(words[0], words[1:])]
    words = _WITHOUT_ARGUMENTS.get(" ".join(words), "").split() or words
    return None if [*pool, *words] == list(args) else shlex.join(["ptaskd", *pool, *words])


def corrected_options(name: str, arguments: Sequence[str]) -> list[str]:
    """`arguments` with each unknown option replaced by one that the command has, where one suggests itself."""
    if name not in COMMANDS:
        return list(arguments)
    known, others = _options(name), {**_OTHER_OPTIONS[""], **_OTHER_OPTIONS.get(name, {})}
    corrected: list[str] = []
    for index, word in enumerate(arguments):
        flag, equals, value = word.partition("=")
        if corrected and known.get(corrected[-1]):
            corrected.append(word)
        elif word == "--" or (name in ("submit", "map") and not word.startswith("-")):
            return [*corrected, *arguments[index:]]
        elif name == "submit" and word == "-d" and not "".join(arguments[index + 1 : index + 2])[:1].isdigit():
            corrected += ["--after", "last"]  # in pueue it is a delay, and in task-spooler this
        elif not word.startswith("-") or flag in known or (ours := _our_option(flag, known, others)) is None:
            corrected.append(word)
        else:
            corrected += [*ours.split(), value] if equals else ours.split()
    return corrected


def _our_option(flag: str, known: Mapping[str, bool], others: Mapping[str, str]) -> str | None:
    if flag in others and (not others[flag] or others[flag].split()[0] in known):
        return others[flag]
    return _nearest(flag, known, 0.75) if len(flag) > 2 else None


def _options(name: str) -> dict[str, bool]:
    """The flags of a command, and whether each takes a value."""
    options = [each for each in load_command(name).params if isinstance(each, click.Option)]
    return {"-h": False, "--help": False} | {flag: not each.is_flag for each in options for flag in each.opts}


def _split_pool_options(args: Sequence[str]) -> tuple[list[str], list[str]]:
    count = 0
    while count < len(args):
        if args[count] in ("-u", "--user"):
            count += 1
        elif args[count] == "-C" and count + 1 < len(args):
            count += 2
        else:
            break
    return list(args[:count]), list(args[count:])


def _take_pool_options(name: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """Take out -u or -C DIR, which belong before the command."""
    known = _options(name)
    for index, word in enumerate(arguments):
        if index and known.get(arguments[index - 1]):
            continue
        if name in ("submit", "map") and (word == "--" or not word.startswith("-")):
            break
        pool, rest = _split_pool_options(arguments[index:])
        if pool and word not in known:
            return pool, arguments[:index] + rest
    return [], arguments


def _with_right_command(name: str, arguments: list[str]) -> list[str]:
    """`start`, `stop`, `restart` and `status` are about the pool here, and about tasks or groups in pueue."""
    if name == "cancel":
        return _with_signal(arguments)
    if name == "show" and _selects_several(arguments):
        return ["list", *arguments]
    if name == "web" and arguments and re.fullmatch(r"(\S+:)?[0-9]+", arguments[0]):
        return ["web", "--listen", *arguments]
    if name not in _FOR_TASKS or not arguments:
        return [name, *arguments]
    first = arguments[0]
    if _IDS.fullmatch(first) or (name == "restart" and first in _OTHER_OPTIONS["retry"]):
        return [_FOR_TASKS[name], *arguments]
    if first in ("-g", "--group", "--queue"):
        return [*_FOR_QUEUES[name].split(), *arguments[1:]]
    if name == "start" and first in ("-a", "--all"):
        return ["resume"]
    if name == "status" and first in [*_options("list"), "-a"] and first != "--json":
        return ["list", *arguments]
    return [name, *arguments] if first.startswith("-") else [*_FOR_QUEUES[name].split(), *arguments]


def _selects_several(arguments: list[str]) -> bool:
    filters = _options("list").keys() - _options("show").keys()
    return sum(not word.startswith("-") for word in arguments) > 1 or not filters.isdisjoint(arguments)


def _with_signal(arguments: list[str]) -> list[str]:
    match arguments:
        case ["-s" | "--signal", signal, *which] | [*which, "-s" | "--signal", signal]:
            return ["signal", signal, *which]
        case [flag, *which] if re.fullmatch(r"-([0-9]+|[A-Z]{3,}[12]?)", flag):
            return ["signal", flag[1:], *which]
    return ["cancel", *arguments]


def _translate(words: list[str]) -> list[str]:
    """Our command for `words`, which do not begin with one."""
    if not words:
        return []
    first, *arguments = words
    match words:
        case ["help", *_]:
            return [*arguments[:1], "--help"]
        case ["env", "set", task, name, value]:
            return ["edit", task, "--env", f"{name}={value}"]
        case ["group", "add", queue, *_]:  # its refusal says how to make a queue
            return ["submit", "--queue", queue, "COMMAND"]
        case ["group"]:
            return ["status"]
        case ["switch" | "-U", *_, pair]:  # the later of two tasks is to go first
            arguments = pair.split("-")[-1:]
    if ours := _OTHER_COMMANDS.get(first) or _TASK_SPOOLER_ACTIONS.get(first):
        arguments = arguments or _DEFAULT_TASKS.get(first, "").split()
        name, *flags = ours.split()
        return _with_right_command(name, flags + arguments)
    if first.startswith("-"):
        position = next((index for index, word in enumerate(words) if word in COMMANDS), None)
        return [] if position is None else [words[position], *words[:position], *words[position + 1 :]]
    if first in ("cat", "tail") and all(map(_IDS.fullmatch, arguments)):
        return ["logs", *arguments]
    if which(first) or " " in first:
        return ["submit", *words]
    nearest = _nearest(first, COMMANDS, 0.6)
    return [nearest, *arguments] if nearest else []


def _nearest(word: str, known: Iterable[str], likeness: float) -> str | None:
    return next(iter(get_close_matches(word, list(known), n=1, cutoff=likeness)), None)
