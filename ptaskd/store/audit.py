"""The latest changes that users have made, on their way to the logs of other hosts and to a supervisor's stderr.

The rows are in `meta`, which every format has, so a command can add one beside a pool of the first release.
"""

import json
import os
from typing import Any, NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.store.database import Database
from ptaskd.store.transaction import POOL
from ptaskd.system.process import machine_id

_KEPT = 1000
_COUNTER = "changes"
_ROW = "change {:019d}"
_AFTER = "SELECT value FROM meta WHERE name > ? AND name < 'change :' ORDER BY name"
_SET = "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"


class Change(NamedTuple):
    message: str
    fields: dict[str, Any]
    logged_in: str
    """The `directory_identity` of the pool in whose log the command itself has written the line."""
    time: float = 0.0


def directory_identity(paths: Paths) -> str:
    return f"{machine_id()}:{os.path.realpath(paths.state)}"


def position_key(host: str) -> str:
    return f"changes logged by {host}"


class Audit:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._position_key = position_key(host if database.shared else "")

    def add(self, change: Change) -> None:
        with self._database.write() as transaction:
            transaction.count(POOL, _COUNTER)
            number = transaction.counter(POOL, _COUNTER)
            transaction.run(_SET, _ROW.format(number), json.dumps(change._replace(time=transaction.now)))
            transaction.run("DELETE FROM meta WHERE name = ?", _ROW.format(number - _KEPT))
            transaction.wake_supervisor = True

    def unlogged(self) -> tuple[list[Change], int | None]:
        """The changes that this host has not logged, and the position for `mark_logged`, if it has moved.

        A host that is new to the store begins with the next change.
        """
        with self._database.read() as transaction:
            transaction.prefetch("SELECT value FROM meta WHERE name = ?", self._position_key)
            latest = transaction.counter(POOL, _COUNTER)
            position = transaction.value("SELECT value FROM meta WHERE name = ?", self._position_key)
            if position is None:
                return [], latest
            if int(position) == latest:
                return [], None
            rows = transaction.rows(_AFTER, _ROW.format(int(position)))
        return [Change(*json.loads(value)[: len(Change._fields)]) for (value,) in rows], latest

    def mark_logged(self, position: int) -> None:
        with self._database.unlocked_write() as transaction:
            transaction.run(_SET, self._position_key, str(position))
