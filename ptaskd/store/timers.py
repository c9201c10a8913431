"""The passing of time: delayed tasks come due, and rates allow the next start."""

from ptaskd.store import lanes
from ptaskd.store.attempts import Attempts
from ptaskd.store.database import Database
from ptaskd.store.schema import DELAYED

_RELEASE_DUE = f"""UPDATE tasks SET ready_at = due_at, due_at = NULL
                   WHERE id IN (SELECT id FROM tasks WHERE {DELAYED} AND due_at <= ? ORDER BY due_at LIMIT 2000)"""
_NEXT_DUE = f"SELECT due_at FROM tasks WHERE {DELAYED} ORDER BY due_at LIMIT 1"


def advance(database: Database, attempts: Attempts) -> tuple[bool, float | None]:
    """Release what is due. Returns whether a task can be claimed, and the seconds until the next timer."""
    with database.write() as transaction:
        attempts.lanes.prefetch_heads(transaction)
        due, now = transaction.value(_NEXT_DUE), transaction.now
        if due is not None and due <= now:
            transaction.run(_RELEASE_DUE, now)
            lanes.note_ready(transaction)
            due = transaction.value(_NEXT_DUE)
        heads = attempts.lanes.heads(transaction)
        times = [head.throttle.rate_allows_at(now) for head in heads if head.throttle.obstacle(now) == "rate"]
        if due is not None:
            times.append(due)
        return attempts.choose(transaction, heads) is not None, max(0.0, min(times) - now) if times else None
