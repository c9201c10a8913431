"""Pools as the store knows them: their queues, their resources and, in a shared store, their leases."""

import json
from collections.abc import Mapping
from functools import cached_property

from ptaskd.config import Runner, Settings
from ptaskd.errors import UsageError, suggestion
from ptaskd.overview import Host
from ptaskd.paths import SETTINGS
from ptaskd.store.database import POOL, Database
from ptaskd.task import printable

_JOIN = """INSERT INTO hosts (name, pool, workers, resources, lease, seen_at) VALUES (?, ?, ?, ?, ?, ?)
           ON CONFLICT (name) DO UPDATE SET pool = excluded.pool, workers = excluded.workers,
               resources = excluded.resources, lease = excluded.lease, seen_at = excluded.seen_at"""
_LEASE_IN_USE = """SELECT lease FROM hosts
                   WHERE name = ? AND EXISTS (SELECT 1 FROM tasks WHERE state = 'running' AND host = ?)"""
_DECLARE_QUEUE = """INSERT INTO queues (name, runner, most_running, spacing) VALUES (?, ?, ?, ?)
                    ON CONFLICT (name) DO UPDATE SET runner = excluded.runner,
                        most_running = excluded.most_running, spacing = excluded.spacing"""


class Hosts:
    def __init__(self, database: Database, settings: Settings, directory: str) -> None:
        self._database = database
        self._directory = directory
        self._settings = settings
        self._amounts = {name: resource.most for name, resource in settings.resources.items()}
        self.lease = settings.lease if database.shared else None
        """How long this host keeps its tasks without a renewal. None where no one could take them."""

    def runners(self) -> dict[str, Runner]:
        """What each queue that takes data last had for a handler."""
        with self._database.read():
            rows = self._database.rows("SELECT name, runner FROM queues WHERE runner <> '{}'")
        return {name: json.loads(runner) for name, runner in rows}

    def join(self) -> None:
        """Put this host and its queues on record. Its lease gets no shorter while tasks rely on the old one."""
        database, settings, host, pool = self._database, self._settings, self._settings.host, self._pool
        with database.write(durable=True):
            if not database.shared:  # the directory may have moved, or the host may have a new name
                database.run("DELETE FROM hosts")
                database.run("UPDATE tasks SET host = ? WHERE state = 'running'", host)
            taken = "SELECT 1 FROM hosts WHERE name = ? AND pool <> ? AND seen_at + lease > ?"
            if database.rows(taken, host, pool, database.now):
                raise self._name_taken()
            lease = max(settings.lease, database.value(_LEASE_IN_USE, host, host) or 0)
            database.run(_JOIN, host, pool, settings.workers, json.dumps(self._amounts), lease, database.now)
            database.run("UPDATE outbox SET host = NULL, due_at = ? WHERE host = ?", database.now, host)
            for name, queue in settings.queues.items():
                database.run(_DECLARE_QUEUE, name, json.dumps(queue.runner), queue.limit, queue.spacing)

    def renew(self, workers: int | None = None) -> None:
        """Extend the lease. It waits for no other writer, so a long transaction ends nobody's lease."""
        database, host = self._database, self._settings.host
        if not database.shared:
            return
        with database.aside():
            if database.rows("SELECT 1 FROM hosts WHERE name = ? AND pool <> ?", host, self._pool):
                raise self._name_taken()
            renewal = "UPDATE hosts SET seen_at = greatest(seen_at, ?), workers = coalesce(?, workers) WHERE name = ?"
            database.run(renewal, database.now, workers, host)

    def leave(self) -> None:
        with self._database.aside():
            self._database.run(
                "UPDATE hosts SET seen_at = NULL WHERE name = ? AND pool = ?", self._settings.host, self._pool
            )

    def silent(self) -> list[tuple[str, float]]:
        """Other hosts whose lease has ended, each with the time before which its claims have too."""
        database = self._database
        with database.read():
            rows = database.rows(
                """SELECT name, lease FROM hosts WHERE name <> ? AND (seen_at IS NULL OR seen_at + lease < ?)
                   AND name IN (SELECT host FROM tasks WHERE state = 'running')""",
                self._settings.host,
                database.now,
            )
            return [(name, database.now - lease) for name, lease in rows]

    def all(self) -> list[Host]:
        """The hosts that share the store. Empty if it is not shared."""
        database = self._database
        if not database.shared:
            return []
        with database.read():
            busy: dict[str, int] = dict(
                database.rows("SELECT host, count(*) FROM tasks WHERE state = 'running' GROUP BY host")
            )
            rows = database.rows("SELECT name, workers, lease, seen_at FROM hosts ORDER BY name")
            return [
                Host(name, seen_at is not None and seen_at + lease > database.now, workers, busy.get(name, 0))
                for name, workers, lease, seen_at in rows
            ]

    def count_respawns(self, count: int) -> None:
        with self._database.write():
            self._database.count(POOL, f"respawns {self._settings.host}", count)

    def check_needs(self, needs: Mapping[str, int]) -> None:
        """Refuse needs that no host could ever meet."""
        if _meets(self._amounts, needs):
            return
        others = self._database.rows("SELECT resources FROM hosts") if self._database.shared else []
        everywhere = [self._amounts, *(json.loads(resources) for (resources,) in others)]
        if any(_meets(amounts, needs) for amounts in everywhere):
            return
        for name, count in needs.items():
            if not (most := max(amounts.get(name, 0) for amounts in everywhere)):
                known = {each for amounts in everywhere for each in amounts}
                raise UsageError(
                    f"needs: there is no resource {name!r} ({suggestion(name, known)}); "
                    f"to make one, add [resources.{name}] to {SETTINGS} and reload"
                )
            if count > most:
                raise UsageError(f"needs: {name}={count} is more than exists; ask for at most {most}")
        raise UsageError("needs: no one host has all of these resources; ask for less")

    @cached_property
    def _pool(self) -> str:
        """Tells this pool from another that takes its name."""
        from ptaskd.process import machine_id

        return printable(f"{machine_id()}:{self._directory}")

    def _name_taken(self) -> UsageError:
        return UsageError(
            f"another pool uses this store as host {self._settings.host!r}; set a different 'host' in {SETTINGS}"
        )


def _meets(amounts: Mapping[str, int], needs: Mapping[str, int]) -> bool:
    return all(count <= amounts.get(name, 0) for name, count in needs.items())
