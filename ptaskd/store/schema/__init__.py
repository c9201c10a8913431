"""The tables, as a list of migrations, each in a module of its own.

A released migration never changes: add the next one.

Workers of earlier releases go on using a migrated store, so a migration only adds tables, indexes and
triggers. `meta` holds two numbers: `migrations` counts those that were applied, and `version` names the
oldest format whose code may still use the store. Code refuses a store whose `version` is above its own.

A queue goes from empty to a million tasks between two samples of a planner. So each statement leaves
it one good index, and a subquery for each row stands where a join could be turned around.
"""

import os
from collections.abc import Mapping

from ptaskd.errors import StoreError
from ptaskd.store.schema import calls, first, host_code, newer_options, requests, reservations, schedules
from ptaskd.store.schema.calls import LONGEST_USE as LONGEST_USE
from ptaskd.store.schema.calls import PRUNED_ENDING as PRUNED_ENDING
from ptaskd.store.schema.calls import START_OF_CALL as START_OF_CALL
from ptaskd.store.schema.migration import POSTGRES as POSTGRES
from ptaskd.store.schema.migration import SQLITE as SQLITE

READY = "state = 'queued' AND unmet = 0 AND due_at IS NULL"
OPEN = "state IN ('queued', 'running')"
DELAYED = "state = 'queued' AND due_at IS NOT NULL"
UNRESERVE = "unmet = CASE WHEN unmet > 0 THEN unmet - 1 ELSE 0 END"  # an edit by the first release may have reset it
STATE, ENDING, NAME = "state || ''", "ending + 0", "name || ''"
"""For conditions on rows that are found another way. No planner can be tempted to search by these instead."""

MIGRATIONS = tuple(
    module.MIGRATION for module in (first, host_code, reservations, newer_options, calls, requests, schedules)
)
HOST_CODE, RESERVATIONS, NEWER_OPTIONS, CALLS, REQUESTS, SCHEDULES = range(2, 8)
"""A feature names the migration that it needs by its number, counted from 1."""

VERSION = 1
STORED_VERSION = "SELECT value FROM meta WHERE name = 'version'"
APPLIED = "SELECT coalesce((SELECT value FROM meta WHERE name = 'migrations'), '1')"


def check_version(version: int, where: str) -> None:
    """Refuse a store from a newer release."""
    if version > VERSION:
        raise StoreError(
            f"{where} is from a newer release of ptaskd (format {version}; this one reads up to {VERSION}); "
            "upgrade ptaskd to open it"
        )


def statements(applied: int, dialect: Mapping[str, str]) -> list[str]:
    """What to run, in one transaction, on a store that has had `applied` migrations. With 0 they make the store."""
    if applied >= len(MIGRATIONS):
        return []
    found = [each for migration in MIGRATIONS[applied:] for each in migration.statements(dialect)]
    if applied == 0:
        found.append(f"INSERT INTO meta VALUES ('version', '{VERSION}'), ('identity', '{os.urandom(8).hex()}')")
    count = f"""INSERT INTO meta VALUES ('migrations', '{len(MIGRATIONS)}')
                ON CONFLICT (name) DO UPDATE SET value = excluded.value"""
    return [*found, count]
