"""Forgetting a host that has left a shared store for good."""

from ptaskd.errors import PtaskdError, UsageError, suggestion
from ptaskd.store import Store, Transaction, schema
from ptaskd.store.audit import position_key
from ptaskd.store.schedules import Schedules
from ptaskd.store.transaction import POOL

_RELEASE_HOOKS = "UPDATE {} SET host = NULL, due_at = 0 WHERE host = ?"
_SUBMITTERS = "SELECT name FROM meta WHERE name > 'last ' AND name < 'last :'"
_FORGET_OWNER = "DELETE FROM meta WHERE name = (SELECT 'pool ' || name || ' ' || pool FROM hosts WHERE name = ?)"


def forget(store: Store, host: str, dry_run: bool = False) -> None:
    """Delete all that the store has about a host, except the record of what it ran. Raises if it is still in use."""
    if not store.is_shared:
        raise UsageError("a pool on SQLite has no other hosts to forget; to delete tasks, leave out --host")
    with store.transaction(durable=True) as transaction:
        transaction.rows("SELECT 1 FROM hosts WHERE name = ? FOR UPDATE", host)  # a renewal takes no other lock
        _check_retired(store, transaction, host)
        if dry_run:
            return
        Schedules(store, host).declare({}, False)
        last_submissions = [name for (name,) in transaction.rows(_SUBMITTERS) if name.partition("@")[2] == host]
        transaction.run_many(
            "DELETE FROM meta WHERE name = ?", [(name,) for name in (*last_submissions, position_key(host))]
        )
        transaction.run(_FORGET_OWNER, host)
        transaction.run("DELETE FROM hosts WHERE name = ?", host)
        transaction.run("DELETE FROM counters WHERE queue = ? AND name = ?", POOL, f"respawns {host}")
        transaction.run(_RELEASE_HOOKS.format("outbox"), host)
        for migration, statement in (
            (schema.HOST_CODE, "DELETE FROM host_code WHERE host = ?"),
            (schema.RESERVATIONS, "DELETE FROM reservations WHERE host = ?"),
            (schema.NEWER_OPTIONS, _RELEASE_HOOKS.format("task_outbox")),
        ):
            if transaction.has_migration(migration):
                transaction.run(statement, host)
        transaction.wake_supervisor = True


def _check_retired(store: Store, transaction: Transaction, name: str) -> None:
    hosts = {host.name: host for host in store.hosts.all()}
    if name not in hosts:
        raise UsageError(f"there is no host {name!r:.80} ({suggestion(name, hosts)}); 'ptaskd status' shows the hosts")
    if hosts[name].alive:
        raise PtaskdError(
            f"host {name!r} is up; run 'ptaskd stop' there, or, if it has died, try again when its lease has ended"
        )
    has_reserved = transaction.has_migration(schema.RESERVATIONS) and transaction.value(
        "SELECT 1 FROM reservations WHERE host = ? AND tasks <> '[]'", name
    )
    if hosts[name].running or has_reserved:
        raise PtaskdError(
            f"host {name!r} still has tasks; a pool that runs on any host takes them back within a lease, "
            "so start one if need be, and try again"
        )
