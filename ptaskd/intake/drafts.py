"""A command and its options become a Draft: the one way in for `submit`, `edit` and every line."""

import os
from collections.abc import Mapping
from typing import Any

from ptaskd.config.settings import Queue, Settings
from ptaskd.errors import UsageError
from ptaskd.model.options import overlay
from ptaskd.model.task import DEFAULT_QUEUE, MAX_LINE, Draft, Kind

TOO_LONG = "it is longer than 1 MiB; put the data in a file and name the file"


class Drafter:
    """Makes drafts. A task's own options override `given`, which overrides the defaults of its queue.

    `caller` is the directory of whoever submits. Without one, tasks run in the pool's.
    """

    def __init__(self, settings: Settings, given: Mapping[str, Any], caller: str | None = None) -> None:
        self._settings = settings
        self._caller = caller
        self._given = {**given, "cwd": os.path.join(caller, given["cwd"])} if caller and "cwd" in given else given
        self.queue = settings.queue(given.get("queue", DEFAULT_QUEUE))
        self.options = self._options(self.queue, {})

    def draft(self, command: object, own: Mapping[str, Any] | None = None, line: int | None = None) -> Draft:
        """`command` is a shell line, an argv or a data item. `own` are the options of this task alone."""
        queue = self._settings.queue(own["queue"]) if own and "queue" in own else self.queue
        return Draft(*encode(command, queue), self._options(queue, own) if own else self.options, None, line)

    def _options(self, queue: Queue, own: Mapping[str, Any]) -> dict[str, Any]:
        chosen = overlay(self._given, own)
        if self._caller and ("cwd" in chosen or "cwd" not in queue.defaults):
            chosen["cwd"] = portable_path(os.path.join(self._caller, chosen.get("cwd", "")))
        return {**overlay(queue.defaults, chosen), **queue.runner, "queue": queue.name}


def portable_path(path: str) -> str:
    """An absolute path as the pool, which uses UTF-8, must spell it. A Client may have any other encoding."""
    try:
        return os.fsencode(os.path.abspath(path)).decode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise UsageError(f"cwd: {error.encoding} cannot encode {path!a}; run Python with -X utf8") from None


def encode(command: object, queue: Queue) -> tuple[Kind, bytes]:
    """The kind and the bytes of a command in `queue`."""
    is_argv = isinstance(command, list | tuple)
    try:
        words = [os.fsencode(word) for word in (command if isinstance(command, list | tuple) else [command])]  # type: ignore[arg-type]
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise UsageError(f"the command has {character!a}, which {error.encoding} cannot encode; remove it") from None
    except (TypeError, ValueError):
        raise UsageError("the command must be text, or a list of words that are each text") from None
    content = b"\0".join(words)
    if not words or not (words[0] if is_argv or queue.runner else content.strip()):
        raise UsageError("the command is empty; give one, such as 'echo hello'")
    if content.count(b"\0") >= len(words):
        raise UsageError("the command has a NUL byte, which no program can take; remove it")
    if len(content) > MAX_LINE:
        raise UsageError(f"the command is refused: {TOO_LONG}")
    if queue.runner and len(words) > 1:
        raise UsageError(f"queue {queue.name!r} takes data, one item a task; quote the item as one word")
    if queue.runner:
        return Kind.DATA, content
    return (Kind.ARGV if is_argv else Kind.SHELL), content


def redraft(settings: Settings, old: Draft, queue_name: str | None, command: object) -> Draft:
    """A stored task with another queue or another command. Data never turns into a shell line."""
    if queue_name is None and command is None:
        return old
    queue = settings.queue(queue_name or old.options["queue"])
    if "function" in old.options:
        if command is not None:
            raise UsageError("a task that calls a Python function takes no command; cancel it, and submit another")
        if queue_name is not None and queue.runner:
            raise UsageError(f"queue {queue.name!r} takes data, and this task calls a Python function; choose another")
        return old._replace(options={**old.options, "queue": queue.name})
    if queue_name is None and old.kind is Kind.DATA:
        queue = queue._replace(runner={key: old.options[key] for key in ("handler", "call") if key in old.options})
    options = {key: value for key, value in old.options.items() if key not in ("handler", "call")}
    if command is not None:
        return Draft(*encode(command, queue), {**options, **queue.runner})
    if bool(queue.runner) != (old.kind is Kind.DATA):
        takes = "data" if queue.runner else "commands"
        raise UsageError(f"queue {queue.name!r} takes {takes}, unlike this task's; give it a new command too")
    return old._replace(options={**options, **queue.runner})
