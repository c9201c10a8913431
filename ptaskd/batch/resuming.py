"""`--resume`: what succeeded before is known by its name and command, wherever it now stands in the input."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable

from ptaskd.task import Draft, State, Task, decode_command

_BY_POSITION = "a resumed batch numbers its tasks anew; have it follow a name instead of an id"


class Successes:
    """Each success excuses one task. They are kept as hashes, at 12 bytes each."""

    def __init__(self, earlier: Iterable[Task]) -> None:
        succeeded = (task for task in earlier if task.state is State.SUCCEEDED)
        self._keys = array("q", sorted(_key(task.name, task.command) for task in succeeded))
        self._used = array("I", [0]) * len(self._keys)
        self.skipped = 0

    def remaining(self, drafts: list[Draft]) -> list[Draft]:
        """The drafts that have yet to succeed."""
        return [draft for draft in drafts if not self._excuse(draft)] if self._keys else drafts

    def _excuse(self, draft: Draft) -> bool:
        key = _key(draft.options.get("name"), decode_command(draft.kind, draft.command))
        first = bisect_left(self._keys, key)
        if draft.rejection or first == len(self._keys):
            return False
        unused = first + self._used[first]
        if unused == len(self._keys) or self._keys[unused] != key:
            return False
        self._used[first] += 1
        self.skipped += 1
        return True


def without_positions(draft: Draft) -> Draft:
    """In a record that has tasks already, an id in `after` would name a task of an earlier run."""
    parents = (*draft.options.get("after", ()), *draft.options.get("after_any", ()))
    if all(isinstance(parent, str) for parent in parents):
        return draft
    kept = {key: value for key, value in draft.options.items() if not key.startswith("after")}
    return draft._replace(options=kept, rejection=f"line {draft.line}: {_BY_POSITION}")


def _key(name: str | None, command: str | list[str]) -> int:
    return hash(ascii((name, command)))
