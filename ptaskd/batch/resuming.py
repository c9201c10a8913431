"""`--resume`: what succeeded before is known by its name and command, wherever it now stands in the input.

Tasks may share both and still do different work: lines with a `cwd` or `env` of their own, and calls of a
script, which see different variables. Their `variant` keeps one's success from excusing another.
"""

import os
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from ptaskd.task import Draft, Kind

_BY_POSITION = "a resumed batch numbers its tasks anew; have it follow a name instead of an id"


class Successes:
    """Each success excuses one task. They are kept as hashes, at 12 bytes each.

    `base` is the batch's directory, or None if its record does not stay, and so needs no variants.
    """

    def __init__(self, earlier: Iterable[Draft], base: str | None) -> None:
        self._base = base
        self._calls = Counter[int]()
        self._keys = array("q", sorted(map(_key, earlier)))
        self._used = array("I", [0]) * len(self._keys)
        self.skipped = 0

    def remaining(self, drafts: list[Draft]) -> list[Draft]:
        """The drafts that have yet to succeed."""
        if self._base is None:
            return drafts
        marked = (self._with_variant(draft, self._base) for draft in drafts)
        return [draft for draft in marked if not self._excuse(draft)]

    def _with_variant(self, draft: Draft, base: str) -> Draft:
        options = draft.options
        if draft.kind is Kind.SCRIPT:
            self._calls[key := _key(draft)] += 1
            variant = str(self._calls[key])
        elif options.get("cwd", base) != base or options.get("env"):
            variant = ascii((os.path.relpath(options.get("cwd", base), base), sorted(options.get("env", {}).items())))
        else:
            return draft
        return draft._replace(options={**options, "variant": variant})

    def _excuse(self, draft: Draft) -> bool:
        key = _key(draft)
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


def _key(draft: Draft) -> int:
    return hash((draft.options.get("name"), draft.command, draft.options.get("variant")))
