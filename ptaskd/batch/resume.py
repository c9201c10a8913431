"""`--resume`: a task that succeeded before is known by what it does, wherever it now stands in the input.

That is its name, its command, what runs the command (a shell, a handler or a function), its directory and its own
variables. Equal calls of a script may see different variables, so their `variant` numbers them.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from ptaskd.model.task import Draft, Kind

_BY_POSITION = "a resumed batch numbers its tasks anew; have it follow a name instead of an id"


class Successes:
    """Each success excuses one task. They are kept as hashes, at 12 bytes each.

    `earlier` has each success with the `--shell` of its run, and `shell` is that of this run.
    A record that is `temporary` is never resumed, so it needs no variants.
    """

    def __init__(self, earlier: Iterable[tuple[Draft, str | None]], shell: str | None, temporary: bool) -> None:
        self._shell = shell
        self._temporary = temporary
        self._calls = Counter[int]()
        self._keys = array("q", sorted(_key(*each) for each in earlier))
        self._used = array("I", [0]) * len(self._keys)
        self.skipped = 0

    def remaining(self, drafts: list[Draft]) -> list[Draft]:
        """The drafts that have yet to succeed."""
        if self._temporary:
            return drafts
        return [draft for draft in map(self._with_variant, drafts) if not self._already_succeeded(draft)]

    def _with_variant(self, draft: Draft) -> Draft:
        if draft.kind is not Kind.SCRIPT:
            return draft
        self._calls[key := _key(draft, self._shell)] += 1
        return draft._replace(options={**draft.options, "variant": str(self._calls[key])})

    def _already_succeeded(self, draft: Draft) -> bool:
        key = _key(draft, self._shell)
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


def _key(draft: Draft, shell: str | None) -> int:
    options = draft.options
    return hash(
        (
            draft.kind,
            draft.command,
            *map(options.get, ("name", "handler", "call", "cwd")),
            frozenset(options.get("env", {}).items()),
            shell if draft.kind is Kind.SHELL else None,
            options.get("variant") if draft.kind is Kind.SCRIPT else None,
        )
    )
