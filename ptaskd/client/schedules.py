"""Reading the schedules of a pool, as the plain data that `ptaskd schedules --json` prints."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ptaskd.client.session import Session
from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.model import cron
from ptaskd.model.task import Task, decode_command
from ptaskd.pool.schedules import define_schedules
from ptaskd.store.schedules import Definition, Entry, Schedules


def read_schedules(session: Session) -> list[dict[str, Any]]:
    """The schedules by name. For a stopped pool, they are those that it would start with.

    A shared store has the schedules of all hosts, and a stopped pool's file adds only names that the store lacks.
    """
    store = session.store
    schedules = Schedules(store, session.settings.host)
    is_running = session.slots.holder(SUPERVISOR) is not None
    own = {} if is_running else define_schedules(session.settings_for_new_tasks())
    with store.snapshot() as transaction:
        entries, definitions, now = schedules.entries(), schedules.definitions(), transaction.now
        if not is_running:
            coming_entries, coming_definitions = schedules.after_declaring(own, is_start=True)
            entries = coming_entries | (entries if store.is_shared else {})
            definitions = coming_definitions | (definitions if store.is_shared else {})
        live = {host.name for host in store.hosts.all() if host.alive} | ({schedules.host} if is_running else set())
        last_ids = [entry.progress.last_task for entry in entries.values() if entry.progress.last_task]
        tasks = {task.id: task for task in session.tasks(last_ids)}
    return [
        _describe(entry, definitions[name], tasks.get(entry.progress.last_task or 0), live, now)
        for name, entry in sorted(entries.items())
    ]


def _describe(
    entry: Entry, by_host: Mapping[str, Definition], last: Task | None, live: set[str], now: float
) -> dict[str, Any]:
    definition, next_time, problem = by_host[entry.host], None, None
    try:
        next_time = _next_time(entry, definition.catch_up, now)
    except ValueError as error:
        problem = str(error)
    return {
        "name": entry.name,
        **entry.timing._asdict(),
        "command": decode_command(definition.draft.kind, definition.draft.command),
        "queue": definition.draft.options["queue"],
        "overlap": definition.overlap,
        "catch_up": definition.catch_up,
        "next_at": _iso(next_time),
        "last_at": _iso(entry.progress.last_time),
        "last_task_id": entry.progress.last_task,
        "last_task": last.to_json() if last else None,
        "active": not live.isdisjoint(by_host),
        "defined_by": entry.host or None,
        "differing_hosts": [host for host, each in by_host.items() if not each.agrees_with(definition)],
        "problem": problem,
    }


def _next_time(entry: Entry, catch_up: bool, now: float) -> float:
    """It lies in the past only if a task is still owed for it."""
    progress = entry.progress
    if progress.is_ahead_of(now) or (progress.handled_until < now and not catch_up):
        progress = progress._replace(handled_until=now)
    return cron.next_time(entry.timing, progress)


def _iso(unix_time: float | None) -> str | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="microseconds")
