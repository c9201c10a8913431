"""The errors that ptaskd raises. A message names the cause and the remedy; a failed task is not an error."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

TYPE_CHECKING = False  # not imported from typing, which a command may not need
if TYPE_CHECKING:
    from ptaskd.model.task import Task


class PtaskdError(Exception):
    """An operation failed. The base of every error that ptaskd raises."""

    exit_code = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(with_real_paths(each) if isinstance(each, str) else each for each in arguments))


class UsageError(PtaskdError):
    """An argument, an option or a setting is wrong. Nothing was changed."""

    exit_code = 2


class NoSuchTask(UsageError):
    """An id or a name matches no task."""


class UnknownName(NoSuchTask):
    """No task has `name`. `meant` are the arguments that should probably stand in its place, if there is a guess."""

    def __init__(self, name: str, meant: list[str]) -> None:
        from shlex import join

        self.name, self.meant = name, meant
        self.problem = f"no task is named {name!r:.80}"
        advice = f"did you mean {join(meant)}?" if meant else "'ptaskd list --all' shows the ids and names"
        super().__init__(f"{self.problem}; {advice}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self.meant)


class NotRunning(PtaskdError):
    """The operation needs a pool that exists, or one that runs."""

    exit_code = 3


class WaitTimeout(PtaskdError):
    """`wait` ran out of time. The tasks go on."""

    exit_code = 124


class TaskFailed(PtaskdError):
    """A call of an `Executor` neither returned nor raised: it timed out, was killed, or was cancelled from outside."""

    def __init__(self, message: str, task: "Task") -> None:
        super().__init__(message)
        self.task = task

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (*self.args, self.task), vars(self)


class StoreError(PtaskdError):
    """The store cannot be used: it is damaged, too new, out of reach or out of room."""


class StoreBusy(StoreError):
    """Another process kept the store or the FIFOs locked for longer than the caller can wait."""


class StoreHeld(StoreBusy):
    """A process that is suspended or stuck holds the lock. Waiting would not help."""


class StoreAway(StoreError):
    """The store's server cannot be reached now. It may come back."""


class CommitInDoubt(StoreAway):
    """The connection broke during a commit, which may or may not have taken effect."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    from difflib import get_close_matches

    words = sorted(known)
    if nearest := get_close_matches(wrong, words, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"known: {', '.join(words) or 'none'}"


def describe(error: Exception) -> str:
    """One sentence for an error of ours or of the operating system."""
    if isinstance(error, OSError) and error.strerror:
        return with_real_paths(f"{error.filename}: {error.strerror}") if error.filename else error.strerror
    return str(error)


def with_real_paths(message: str) -> str:
    """A pool reaches its files through a descriptor of its directory. Users know them by where that is now."""

    def resolve(link: re.Match[str]) -> str:
        with suppress(OSError):
            return os.readlink(link[0]).removesuffix(" (deleted)")
        return link[0]

    return re.sub(r"/proc/self/fd/\d+(?=/)", resolve, message) if "/proc/self/fd/" in message else message
