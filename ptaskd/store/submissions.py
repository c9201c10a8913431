"""The tasks of each user's latest submission on each host, for which the word `last` stands.

They are kept as runs of consecutive ids, so a million new tasks take one pair of numbers. The row is in `meta`,
which every format has, so `last` also works beside a pool of the first release. No id is used twice, and so
the row stays true when tasks are pruned.
"""

import json
from collections.abc import Iterable

from ptaskd.errors import NoSuchTask
from ptaskd.store.transaction import Bookkeeping, Transaction

LAST = "last"

_RECORD = Bookkeeping(
    "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
)

Runs = list[tuple[int, int]]


def record(transaction: Transaction, submitter: str, ids: Iterable[int]) -> None:
    """A submission of no tasks counts too, or `cancel last` after it would hit the one before."""
    runs: list[list[int]] = []
    for task in sorted(ids):
        if runs and task <= runs[-1][1] + 1:
            runs[-1][1] = task
        else:
            runs.append([task, task])
    transaction.run(_RECORD, _key(submitter), json.dumps(runs))


def latest(transaction: Transaction, submitter: str) -> Runs | None:
    """The first and the last id of each run, or None if nothing was ever submitted."""
    stored = transaction.value("SELECT value FROM meta WHERE name = ?", _key(submitter))
    return None if stored is None else [(first, last) for first, last in json.loads(stored)]


def no_tasks(runs: Runs | None, prefix: str = "") -> NoSuchTask:
    """The error for a latest submission of which no task is stored."""
    if runs is None:
        cause = "you have submitted nothing to this pool from this host"
    else:
        cause = "its tasks have been pruned" if runs else "that added no task"
    return NoSuchTask(f"{prefix}'last' means your latest submit, but {cause}; 'ptaskd list' shows the ids")


def _key(submitter: str) -> str:
    return f"last {submitter}"
