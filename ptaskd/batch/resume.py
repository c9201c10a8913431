"""`--resume`: deciding which tasks to skip, because they have succeeded in an earlier run.

A task is recognized by what it does, wherever it now stands in the input: by its name, its command, what runs the
command (a shell, a handler or a function), its directory, its own variables and the digest of its stdin. Equal calls of
a task script may see different variables, so their `variant` option numbers them.

A command with several items of `ptaskd map` counts as one success for each, as if that item had run alone. Its
`item_digests` option says which commands those would have been, so the items may be grouped differently next time.
"""

import json
import os
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.errors import UsageError
from ptaskd.model.task import Draft, Kind
from ptaskd.store import Store
from ptaskd.system.files import write_file

_DIGEST_SIZE = 8
_AFTER_BY_ID = "a resumed batch numbers its tasks anew; have it follow a name instead of an id"


class ResumeFilter:
    """Skips one task for each earlier success. The successes are kept as hashes, at 12 bytes each.

    `earlier` has each success with the `--shell` of its run, and `shell` is that of this run.
    A record that is `temporary` is never resumed, so it needs no variants.
    """

    def __init__(self, earlier: Iterable[tuple[Draft, str | None]], shell: str | None, temporary: bool) -> None:
        self._shell = shell
        self._temporary = temporary
        self._calls = Counter[int]()
        self._keys = _sort_compactly(key for each in earlier for key in _identify_items(*each))
        self._used = array("I", [0]) * len(self._keys)
        """At the first of some equal keys, how many of them have already made a task be skipped."""
        self.skipped = 0

    def remaining(self, drafts: list[Draft]) -> list[Draft]:
        """The drafts that have yet to succeed. One with `item_digests` was made of only those items that have."""
        if self._temporary:
            return drafts
        numbered = map(self._with_variant, drafts)
        return [draft for draft in numbered if "item_digests" in draft.options or not self.already_succeeded(draft)]

    def _with_variant(self, draft: Draft) -> Draft:
        if draft.kind is not Kind.SCRIPT:
            return draft
        key = _identify(draft, self._shell)
        self._calls[key] += 1
        return draft._replace(options={**draft.options, "variant": str(self._calls[key])})

    def already_succeeded(self, draft: Draft) -> bool:
        """If so, the draft counts as skipped, and that success is used up."""
        key = _identify(draft, self._shell)
        first = bisect_left(self._keys, key)
        if draft.rejection or first == len(self._keys):
            return False
        unused = first + self._used[first]
        if unused == len(self._keys) or self._keys[unused] != key:
            return False
        self._used[first] += 1
        self.skipped += 1
        return True


def reject_after_by_id(draft: Draft) -> Draft:
    """In a record that has tasks already, an id in `after` would name a task of an earlier run."""
    parents = (*draft.options.get("after", ()), *draft.options.get("after_any", ()))
    if all(isinstance(parent, str) for parent in parents):
        return draft
    kept = {key: value for key, value in draft.options.items() if not key.startswith("after")}
    return draft._replace(options=kept, rejection=f"line {draft.line}: {_AFTER_BY_ID}")


def with_item_digests(draft: Draft, commands: Iterable[bytes]) -> Draft:
    """Note in a draft of several items the command that each of them would have alone."""
    return draft._replace(options={**draft.options, "item_digests": b"".join(map(_digest, commands)).hex()})


def _sort_compactly(hashes: Iterable[int]) -> "array[int]":
    """A list takes five times the memory of an array, so only the hashes with the same top byte are sorted at once."""
    parts = defaultdict[int, "array[int]"](partial(array, "q"))
    for each in hashes:
        parts[each >> 56].append(each)
    return array("q", chain.from_iterable(sorted(parts.pop(top)) for top in sorted(parts)))


def _digest(command: bytes) -> bytes:
    return blake2b(command, digest_size=_DIGEST_SIZE).digest()


def _identify_items(draft: Draft, shell: str | None) -> list[int]:
    digests = bytes.fromhex(draft.options.get("item_digests", "")) or _digest(draft.command)
    starts = range(0, len(digests), _DIGEST_SIZE)
    return [_identify(draft, shell, digests[start : start + _DIGEST_SIZE]) for start in starts]


def _identify(draft: Draft, shell: str | None, command_digest: bytes | None = None) -> int:
    options = draft.options
    return hash(
        (
            draft.kind,
            command_digest or _digest(draft.command),
            *map(options.get, ("name", "handler", "call", "cwd")),
            frozenset(options.get("env", {}).items()),
            shell if draft.kind is Kind.SHELL else None,
            options.get("variant") if draft.kind is Kind.SCRIPT else None,
            options["block"]["digest"] if "block" in options else None,
        )
    )


class Run(NamedTuple):
    """One use of a record. Its tasks have the ids from `first_id` up to the `first_id` of the next run."""

    first_id: int
    shell: str | None
    directory: str | None = None
    """The working directory of the run."""
    record: str | None = None
    """The path of the record, relative to `directory`."""


class RunHistory:
    """The runs of a record. They hold what `--resume` must know about a task and the store does not keep."""

    def __init__(self, paths: Paths, latest: Launch | None) -> None:
        """A record of ptaskd 0.1.0 has no list of runs, but `latest` has the flags of its last run."""
        self._paths = paths
        try:
            with open(self._path, "rb") as file:
                self._runs = [Run(**each) for each in json.load(file)]
        except FileNotFoundError:
            self._runs = [Run(1, latest.flags.get("shell"))] if latest else []
        except (ValueError, TypeError):
            raise UsageError(f"{self._path} is damaged; delete it, and run the batch again") from None

    def add_run(self, first_id: int, shell: str | None) -> None:
        self._runs.append(Run(first_id, shell, self._paths.base, self._relative_record()))
        self.save()

    def save(self) -> None:
        write_file(self._path, json.dumps([run._asdict() for run in self._runs]).encode(), durable=True)

    def find_successes(self, store: Store, first_id: int) -> Iterator[tuple[Draft, str | None]]:
        """Each task from `first_id` on that has succeeded, with the shell of its run."""
        ends = [*(run.first_id for run in self._runs[1:]), store.queries.last_id() + 1]
        for run, end in zip(self._runs, ends, strict=False):
            moved_from = run.directory if self._has_moved_here(run) else None
            for draft in store.queries.successes(range(max(run.first_id, first_id), end)):
                if moved_from:
                    yield _relocate(draft, moved_from, self._paths.base), run.shell
                else:
                    yield draft, run.shell

    @property
    def _path(self) -> str:
        return f"{self._paths.state}/runs.json"

    def _relative_record(self) -> str:
        return os.path.relpath(self._paths.directory, self._paths.base)

    def _has_moved_here(self, run: Run) -> bool:
        """Whether the run's directory is gone, and the record has come along with it to the current one."""
        return bool(run.directory and not os.path.exists(run.directory) and run.record == self._relative_record())


def _relocate(draft: Draft, old: str, new: str) -> Draft:
    directory = draft.options.get("cwd", "")
    if not f"{directory}/".startswith(f"{old}/"):
        return draft
    return draft._replace(options={**draft.options, "cwd": new + directory.removeprefix(old)})
