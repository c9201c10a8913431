"""Pools as the store knows them: their queues, their resources and, in a shared store, their leases."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ptaskd.config.paths import SETTINGS
from ptaskd.config.settings import Runner, Settings
from ptaskd.errors import UsageError, suggestion
from ptaskd.model.escaping import printable
from ptaskd.model.status import Host
from ptaskd.store.database import Database
from ptaskd.store.transaction import POOL, Transaction
from ptaskd.system.process import machine_id

FRESH_PART_OF_LEASE = 0.7
"""For this part of a lease after its renewal, a host may reserve and run tasks. Then its workers end theirs."""

_REGISTER = """INSERT INTO hosts (name, pool, workers, resources, lease, seen_at) VALUES (?, ?, ?, ?, ?, ?)
           ON CONFLICT (name) DO UPDATE SET pool = excluded.pool, workers = excluded.workers,
               resources = excluded.resources, lease = excluded.lease, seen_at = excluded.seen_at"""
_OWNER = """SELECT pool, (SELECT value FROM meta WHERE meta.name = 'pool ' || hosts.name || ' ' || hosts.pool),
                   seen_at + lease FROM hosts WHERE name = ?"""
_SET_OWNER = "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
_LEASE_IN_USE = """SELECT lease FROM hosts
                   WHERE name = ? AND EXISTS (SELECT 1 FROM tasks WHERE state = 'running' AND host = ?)"""
_CPU_REFUSALS = """SELECT name, seen_at + lease, cpu_refusal FROM hosts JOIN host_code ON host = name
                   WHERE seen_at IS NOT NULL ORDER BY name"""
_DECLARE_QUEUE = """INSERT INTO queues (name, runner, most_running, spacing) VALUES (?, ?, ?, ?)
                    ON CONFLICT (name) DO UPDATE SET runner = excluded.runner,
                        most_running = excluded.most_running, spacing = excluded.spacing"""


class _Owner(NamedTuple):
    """The pool that last joined under a host's name.

    Its `label` is its machine and the path at which it first joined. That is all that the first release knows
    a pool by, so it never changes under a running pool. Its `identity` is None if that release joined last.
    """

    label: str
    identity: str | None
    lease_ends: float | None


class Hosts:
    def __init__(self, database: Database, settings: Settings, directory: str) -> None:
        self._database = database
        self._directory = directory
        self._inode = _inode_of(directory) if database.shared else ""
        self._settings = settings
        self._amounts = {name: resource.most for name, resource in settings.resources.items()}
        self.lease = settings.lease if database.shared else None
        """How long this host keeps its tasks without a renewal. None where no one could take them."""

    @property
    def submitter(self) -> str:
        """This user on this host. A pool on SQLite has one host, which may get a new name at any start."""
        return f"{os.geteuid()}@{self._settings.host if self._database.shared else ''}"

    def runners(self) -> dict[str, Runner]:
        """What each queue that takes data last had for a handler."""
        with self._database.read() as transaction:
            rows = transaction.rows("SELECT name, runner FROM queues WHERE runner <> '{}'")
        return {name: json.loads(runner) for name, runner in rows}

    def join(self) -> None:
        """Put this host and its queues on record. Its lease gets no shorter while tasks rely on the old one."""
        settings, host = self._settings, self._settings.host
        with self._database.write(durable=True) as transaction:
            if not self._database.shared:  # the directory may have moved, or the host may have a new name
                transaction.run("DELETE FROM hosts")
                transaction.run("UPDATE tasks SET host = ? WHERE state = 'running'", host)
            pool = self._take_name(transaction) if self._database.shared else self._label
            lease = max(settings.lease, transaction.value(_LEASE_IN_USE, host, host) or 0)
            transaction.run(_REGISTER, host, pool, settings.workers, json.dumps(self._amounts), lease, transaction.now)
            transaction.run("UPDATE outbox SET host = NULL, due_at = ? WHERE host = ?", transaction.now, host)
            for name, queue in settings.queues.items():
                transaction.run(_DECLARE_QUEUE, name, json.dumps(queue.runner), queue.limit, queue.spacing)

    def renew(self, workers: int | None = None) -> None:
        """Extend the lease. It waits for no other writer, so a long transaction ends nobody's lease."""
        host = self._settings.host
        if not self._database.shared:
            return
        with self._database.unlocked_write() as transaction:
            if (owner := self._owner()) is None:
                raise UsageError(f"host {host!r} was forgotten with 'prune --host'; run 'ptaskd restart' to join again")
            if not self._is_this_pool(owner):
                raise self._name_taken()
            renewal = "UPDATE hosts SET seen_at = greatest(seen_at, ?), workers = coalesce(?, workers) WHERE name = ?"
            transaction.run(renewal, transaction.now, workers, host)

    def leave(self) -> None:
        with self._database.unlocked_write() as transaction:
            if (owner := self._owner()) and self._is_this_pool(owner):
                leaving = "UPDATE hosts SET seen_at = NULL WHERE name = ? AND pool = ?"
                transaction.run(leaving, self._settings.host, owner.label)

    def is_name_taken(self) -> bool:
        """Whether what the store has under this host's name is another pool's."""
        return (owner := self._owner()) is not None and not self._is_this_pool(owner)

    def running_tokens(self) -> set[str]:
        """The attempts that this host has on record as running."""
        with self._database.read() as transaction:
            rows = transaction.rows("SELECT token FROM tasks WHERE state = 'running' AND host = ?", self._settings.host)
        return {token for (token,) in rows}

    def silent(self) -> list[tuple[str, float]]:
        """Other hosts whose lease has ended, each with the time before which its claims have too."""
        with self._database.read() as transaction:
            rows = transaction.rows(
                """SELECT name, lease FROM hosts WHERE name <> ? AND (seen_at IS NULL OR seen_at + lease < ?)
                   AND name IN (SELECT host FROM tasks WHERE state = 'running'
                                UNION ALL SELECT host FROM reservations WHERE tasks <> '[]')""",
                self._settings.host,
                transaction.now,
            )
            return [(name, transaction.now - lease) for name, lease in rows]

    def all(self) -> list[Host]:
        """The hosts that share the store. Empty if it is not shared."""
        if not self._database.shared:
            return []
        with self._database.read() as transaction:
            busy: dict[str, int] = dict(
                transaction.rows("SELECT host, count(*) FROM tasks WHERE state = 'running' GROUP BY host")
            )
            rows = transaction.rows("SELECT name, workers, lease, seen_at FROM hosts ORDER BY name")
            return [
                Host(name, seen_at is not None and seen_at + lease > transaction.now, workers, busy.get(name, 0))
                for name, workers, lease, seen_at in rows
            ]

    def count_respawns(self, count: int) -> None:
        with self._database.write() as transaction:
            transaction.count(POOL, f"respawns {self._settings.host}", count)

    def capacities(self) -> list[Mapping[str, int]]:
        """How much of each resource this host has, and each other host that shares the store."""
        others = []
        if self._database.shared:
            with self._database.read() as transaction:
                others = transaction.rows("SELECT resources FROM hosts")
        return [self._amounts, *(json.loads(resources) for (resources,) in others)]

    def check_cpu_limit(self) -> None:
        """Raise if hosts are live, and none of them can keep a task to a number of CPUs."""
        with self._database.read() as transaction:
            rows, now = transaction.rows(_CPU_REFUSALS), transaction.now
        live = [(name, refusal) for name, until, refusal in rows if not self._database.shared or until > now]
        if live and all(refusal for _, refusal in live):
            name, refusal = live[0]
            raise UsageError(f"no live host can limit CPUs; host {name}: {refusal}" if self.lease else refusal)

    def _take_name(self, transaction: Transaction) -> str:
        """Make this pool the owner of its host's name, unless another holds its lease. Returns the pool's label."""
        label = self._label
        if owner := self._owner():
            if self._is_this_pool(owner):
                label = owner.label
            elif owner.lease_ends is not None and owner.lease_ends > transaction.now:
                raise self._name_taken()
            transaction.run("DELETE FROM meta WHERE name = ?", f"pool {self._settings.host} {owner.label}")
        transaction.run(_SET_OWNER, f"pool {self._settings.host} {label}", self._identity)
        return label

    def _owner(self) -> _Owner | None:
        with self._database.read() as transaction:
            rows = transaction.rows(_OWNER, self._settings.host)
        return _Owner(*rows[0]) if rows else None

    def _is_this_pool(self, owner: _Owner) -> bool:
        if not self._database.shared:
            return True
        return owner.label == self._label if owner.identity is None else owner.identity == self._identity

    @cached_property
    def _label(self) -> str:
        return printable(f"{machine_id()}:{self._directory}")

    @cached_property
    def _identity(self) -> str:
        """It stays the same when the directory is renamed, and differs for a copy, or a new one at the same path."""
        return printable(f"{machine_id()}:{self._inode}")

    def _name_taken(self) -> UsageError:
        return UsageError(
            f"another pool uses this store as host {self._settings.host!r}; set a different 'host' in {SETTINGS}, "
            "or, if that pool has died, start again when its lease has ended"
        )


def check_needs(needs: Mapping[str, int], capacities: Sequence[Mapping[str, int]]) -> None:
    """Raise unless one host has all of `needs`. `capacities` says how much of each resource each host has."""
    if any(all(count <= amounts.get(name, 0) for name, count in needs.items()) for amounts in capacities):
        return
    for name, count in needs.items():
        if not (most := max(amounts.get(name, 0) for amounts in capacities)):
            known = {each for amounts in capacities for each in amounts}
            raise UsageError(
                f"needs: there is no resource {name!r} ({suggestion(name, known)}); "
                f"to make one, add [resources.{name}] to {SETTINGS} and reload"
            )
        if count > most:
            raise UsageError(f"needs: {name}={count} is more than exists; ask for at most {most}")
    raise UsageError("needs: no one host has all of these resources; ask for less")


def _inode_of(directory: str) -> str:
    """Unlike a device number, the filesystem's id lasts across reboots on most filesystems."""
    with suppress(OSError):
        return f"{os.statvfs(directory).f_fsid:x}:{os.stat(directory).st_ino}"
    return directory
