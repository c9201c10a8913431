"""What the store knows about a pool's health. No statement here takes a lock, or grows with the number of tasks."""

from ptaskd.config.settings import Settings
from ptaskd.model import next_task
from ptaskd.model.health import HookFacts, Startable
from ptaskd.store import schema
from ptaskd.store.attempts import Attempts
from ptaskd.store.transaction import Transaction

_READY_AT = "SELECT coalesce(ready_at, submitted_at) FROM tasks WHERE id = ?"
# An event is due at 0 for the moment after the host that was running its hook has started again.
_FIRST_DUE = "SELECT due_at FROM {table} WHERE due_at > 0 ORDER BY due_at, task LIMIT 1"
_MOST_TRIES = "SELECT max(tries) FROM (SELECT tries FROM outbox ORDER BY due_at DESC, task DESC LIMIT 100) AS latest"
_IDLE_LOCK_HOLDER = """SELECT pid, date_part('epoch', state_change) FROM pg_locks JOIN pg_stat_activity USING (pid)
                       WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = ?
                         AND datname = current_database() AND state LIKE 'idle%'"""


def startable(transaction: Transaction, settings: Settings, attempts: Attempts) -> Startable | None:
    """The scheduler's own choice, so a pause, a limit, a rate or a lack of resources never looks like a stall."""
    heads = attempts.lanes.heads(transaction)
    held = attempts.held(transaction) if any(head.needs for head in heads) else []
    if (choice := next_task.choose(heads, settings.resources, held, transaction.now)) is None:
        return None
    head, _ = choice
    since, throttle = transaction.value(_READY_AT, head.id), head.throttle
    if throttle.spacing is not None and throttle.last_start is not None:
        since = max(since, throttle.last_start + throttle.spacing)
    return Startable(head.id, since)


def busy_slots(transaction: Transaction, host: str) -> set[int]:
    return {slot for (slot,) in transaction.rows("SELECT worker FROM tasks WHERE state = 'running' AND host = ?", host)}


def hook_facts(transaction: Transaction, settings: Settings) -> HookFacts:
    facts = HookFacts()
    if transaction.has_migration(schema.NEWER_OPTIONS):
        facts = facts._replace(task_due_at=transaction.value(_FIRST_DUE.format(table="task_outbox")))
    if settings.on_finish is None:
        return facts
    due_at = transaction.value(_FIRST_DUE.format(table="outbox"))
    return facts._replace(pool_due_at=due_at, most_failures=transaction.value(_MOST_TRIES) or 0)


def idle_lock_holder(transaction: Transaction) -> tuple[int, float] | None:
    """Only for PostgreSQL, which hides the state of other roles' sessions from a role without `pg_read_all_stats`."""
    from ptaskd.store.postgres.session import lock_key

    key = lock_key(transaction.value("SELECT current_schema()::text"))
    return next(((backend, since) for backend, since in transaction.rows(_IDLE_LOCK_HOLDER, key)), None)
