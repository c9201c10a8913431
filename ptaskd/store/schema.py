"""The tables, as a list of migrations. A released migration never changes: add the next one.

Workers of earlier releases go on using a migrated store, so a migration only adds tables, indexes and
triggers. `meta` holds two numbers: `migrations` counts those that were applied, and `version` names the
oldest format whose code may still use the store. Code refuses a store whose `version` is above its own.

A queue goes from empty to a million tasks between two samples of a planner. So each statement leaves
it one good index, and a subquery for each row stands where a join could be turned around.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ptaskd.errors import StoreError

READY = "state = 'queued' AND unmet = 0 AND due_at IS NULL"
OPEN = "state IN ('queued', 'running')"
DELAYED = "state = 'queued' AND due_at IS NOT NULL"
UNRESERVE = "unmet = CASE WHEN unmet > 0 THEN unmet - 1 ELSE 0 END"  # an edit by the first release may have reset it
STATE, ENDING, NAME = "state || ''", "ending + 0", "name || ''"
"""For conditions on rows that are found another way. No planner can be tempted to search by these instead."""
START_OF_CALL = '{"newer": true, "function": '
"""How the `options` of a task that calls a Python function begin."""

SQLITE = {
    "integer": "INTEGER",
    "real": "REAL",
    "text": "TEXT",
    "bytes": "BLOB",
    "clustered": "WITHOUT ROWID",
    "lead": "state, ",  # or it would prefer `by_state` to a partial index
    "trigger": "CREATE TRIGGER {name} AFTER {event} FOR EACH ROW {when} BEGIN {action}; END",
    "refusal": "SELECT RAISE(ABORT, '{message}') WHERE {condition}",
}
POSTGRES = {
    "integer": "bigint",
    "real": "double precision",
    "text": 'text COLLATE "C"',
    "bytes": "bytea",
    "clustered": "",
    "lead": "",  # it would not search by a column that the index's condition fixes, and so not by the next
    "trigger": """CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT
                      AS $$ BEGIN {action}; RETURN NULL; END $$;
                  CREATE TRIGGER {name} AFTER {event} FOR EACH ROW {when} EXECUTE FUNCTION {name}()""",
    "refusal": "IF {condition} THEN RAISE EXCEPTION '{message}'; END IF",
}


class Trigger(NamedTuple):
    """Keeps a new table right when code that does not know that table changes an old one."""

    name: str
    event: str
    action: str
    when: str = ""


class Guard(NamedTuple):
    """Undoes a transaction of earlier code that would lose what that code does not know, and says why."""

    name: str
    event: str
    condition: str
    message: str


class Migration(NamedTuple):
    tables: str = ""
    triggers: tuple[Trigger, ...] = ()
    guards: tuple[Guard, ...] = ()
    on_postgres: tuple[str, ...] = ()
    """Tuning of the tables that this migration makes."""

    def statements(self, dialect: Mapping[str, str]) -> list[str]:
        guards = [Trigger(each.name, each.event, dialect["refusal"].format_map(each._asdict())) for each in self.guards]
        triggers = [dialect["trigger"].format_map(trigger._asdict()) for trigger in (*self.triggers, *guards)]
        tuning = self.on_postgres if dialect is POSTGRES else ()
        return ";\n".join(filter(None, [self.tables.format_map(dialect), *triggers, *tuning])).split(";\n")


_FIRST = """
CREATE TABLE meta (name {text} PRIMARY KEY, value {text} NOT NULL);

CREATE TABLE tasks (
    id {integer} PRIMARY KEY,
    state {text} NOT NULL,
    queue {text} NOT NULL,
    lane {text} NOT NULL,                      -- the queue, then the names of the resources that it needs
    needs {text},
    priority {integer} NOT NULL,
    name {text},
    unique_key {text},
    unmet {integer} NOT NULL,                  -- how many of its parents are open
    has_dependents {integer} NOT NULL DEFAULT 0,
    cancel_requested {integer} NOT NULL DEFAULT 0,
    attempts {integer} NOT NULL DEFAULT 0,
    failures {integer} NOT NULL DEFAULT 0,
    crashes {integer} NOT NULL DEFAULT 0,
    ending {integer} NOT NULL DEFAULT 0,       -- rises with each transaction that ends tasks; 0 while open
    submitted_at {real} NOT NULL,
    due_at {real},                             -- set while it waits for a time
    ready_at {real},                           -- when it last became ready, if not at submitted_at
    started_at {real},
    finished_at {real},
    host {text},                               -- from here to `error`: the latest attempt
    worker {integer},
    token {text},
    grants {text},
    exit_code {integer},
    signal {integer},
    reason {text},
    error {text},
    environment {integer},
    kind {text} NOT NULL,
    options {text} NOT NULL,                   -- JSON: handler or call, cwd, env, timeout and retries
    command {bytes} NOT NULL
);
CREATE INDEX ready ON tasks ({lead}lane, priority DESC, id) WHERE state = 'queued' AND unmet = 0 AND due_at IS NULL;
CREATE INDEX ready_by_needs ON tasks ({lead}lane, needs, priority DESC, id)
    WHERE state = 'queued' AND unmet = 0 AND due_at IS NULL AND needs IS NOT NULL;
CREATE INDEX delayed ON tasks ({lead}due_at) WHERE state = 'queued' AND due_at IS NOT NULL;
-- In this order the latest success, the running tasks and the next queued one are neighbours, and share a page.
CREATE INDEX by_state ON tasks (state DESC, ending, id);
CREATE INDEX by_name ON tasks (name, state, id) WHERE name IS NOT NULL;
CREATE INDEX by_environment ON tasks (environment) WHERE environment IS NOT NULL;
CREATE UNIQUE INDEX by_key ON tasks (unique_key) WHERE unique_key IS NOT NULL AND state IN ('queued', 'running');

CREATE TABLE attempts (                        -- those that have ended
    task {integer} NOT NULL,
    number {integer} NOT NULL,
    host {text} NOT NULL,
    worker {integer} NOT NULL,
    token {text} NOT NULL,
    started_at {real} NOT NULL,
    finished_at {real} NOT NULL,
    reason {text},
    error {text},
    exit_code {integer},
    signal {integer},
    cpu_time {real},
    peak_memory {integer},
    stdout {bytes},                            -- output that is in no file, or an excerpt for other hosts
    stderr {bytes},
    PRIMARY KEY (task, number)
);

CREATE TABLE edges (
    parent {integer} NOT NULL,
    child {integer} NOT NULL,
    needs_success {integer} NOT NULL,
    PRIMARY KEY (parent, child)
) {clustered};
CREATE INDEX by_child ON edges (child, parent);

CREATE TABLE environments (digest {integer} PRIMARY KEY, content {bytes} NOT NULL);

CREATE TABLE queues (
    name {text} PRIMARY KEY,
    runner {text} NOT NULL DEFAULT '{{}}',
    paused {integer} NOT NULL DEFAULT 0,
    most_running {integer},
    spacing {real},
    last_start {real}
) {clustered};

CREATE TABLE counters (
    queue {text} NOT NULL,
    name {text} NOT NULL,
    value {integer} NOT NULL,
    PRIMARY KEY (queue, name)
) {clustered};

CREATE TABLE cursors (stream {text} PRIMARY KEY, position {integer} NOT NULL) {clustered};

CREATE TABLE outbox (
    task {integer} NOT NULL,
    ending {integer} NOT NULL,
    due_at {real} NOT NULL,
    tries {integer} NOT NULL DEFAULT 0,
    host {text},                               -- set while a host runs the hook
    payload {text} NOT NULL,
    PRIMARY KEY (task, ending)
);
CREATE INDEX outbox_due ON outbox (due_at, task);

CREATE TABLE hosts (
    name {text} PRIMARY KEY,
    pool {text} NOT NULL,                      -- tells apart two pools that take one name
    workers {integer} NOT NULL,
    resources {text} NOT NULL,
    lease {real} NOT NULL,
    seen_at {real}                             -- null once the pool has stopped, or its lease has ended
)
"""

_HOST_CODE = """
CREATE TABLE host_code (                       -- a host with no row here runs code that knows only the first migration
    host {text} PRIMARY KEY,
    supervisor {integer} NOT NULL,             -- how many migrations its supervisor knows
    workers {integer} NOT NULL                 -- and how many the oldest of its workers does
)
"""
_FORGET_HOST_CODE = "DELETE FROM host_code WHERE host = NEW.name"

_RESERVATIONS = """
CREATE TABLE reservations (                    -- a row for each host that has a ready list and a journal
    host {text} PRIMARY KEY,
    stream {text} NOT NULL,                    -- names the host's journal
    position {integer} NOT NULL,               -- the journal is recorded up to here
    tasks {text} NOT NULL,                     -- JSON: the ids that are reserved, each of which has one more `unmet`
    revoked_until {real} NOT NULL DEFAULT 0    -- until then the host reserves nothing, since a change waits for it
)
"""

_KEEP_NEWER_OPTIONS = Guard(  # see `stored_options`
    "keep_newer_options",
    "UPDATE OF options ON tasks",
    """substr(OLD.options, 2, 7) = '"newer"' AND substr(NEW.options, 2, 7) <> '"newer"'""",
    "a task has options that this release of ptaskd would lose; edit it with a newer release",
)

LONGEST_USE = 100
"""A row of `payload_uses` spans at most this many tasks, so that the trigger has few rows to look at."""
PRUNED_ENDING = "pruned ending"
"""The counter that holds the latest `ending` of any deleted call. It tells a caller that it may have missed one."""

_CALLS = """
CREATE TABLE payloads (
    digest {text} PRIMARY KEY,
    blob {text},                               -- set for a large one
    content {bytes}
);

CREATE TABLE payload_uses (                    -- each task from `first` to `last` names the payload
    last {integer} NOT NULL,
    digest {text} NOT NULL,
    first {integer} NOT NULL,
    PRIMARY KEY (last, digest)
) {clustered};
CREATE INDEX by_digest ON payload_uses (digest);

CREATE TABLE blobs (                           -- see `blobs`
    name {text} PRIMARY KEY,                   -- for a result, the token of its attempt
    size {integer} NOT NULL,
    task {integer},                            -- set for a result
    expires_at {real}
) {clustered};
CREATE INDEX blobs_by_task ON blobs (task) WHERE task IS NOT NULL;
CREATE INDEX blobs_by_expiry ON blobs (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE chunks (blob {text} NOT NULL, number {integer} NOT NULL, content {bytes} NOT NULL,
                     PRIMARY KEY (blob, number));

CREATE TABLE call_values (                     -- what a function returned or raised, if that is small
    task {integer} NOT NULL,
    attempt {integer} NOT NULL,
    value {bytes} NOT NULL,
    PRIMARY KEY (task, attempt)
) {clustered};

CREATE TABLE call_keys (task {integer} PRIMARY KEY, keys {bytes} NOT NULL)
"""
_FORGET_CALL = (
    "DELETE FROM call_values WHERE task = OLD.id",
    "DELETE FROM call_keys WHERE task = OLD.id",
    "UPDATE blobs SET expires_at = 0 WHERE task = OLD.id",
    f"""DELETE FROM payload_uses WHERE last >= OLD.id AND last < OLD.id + {LONGEST_USE} AND first <= OLD.id
        AND (SELECT id FROM tasks WHERE id >= first AND id <= last ORDER BY id LIMIT 1) IS NULL""",
    f"""INSERT INTO counters (queue, name, value) VALUES ('', '{PRUNED_ENDING}', OLD.ending)
        ON CONFLICT (queue, name) DO UPDATE SET value = excluded.value WHERE counters.value < excluded.value""",
)
_FORGET_UNUSED_PAYLOAD = """DELETE FROM payloads WHERE digest = OLD.digest
                            AND NOT EXISTS (SELECT 1 FROM payload_uses WHERE digest = OLD.digest)"""
_IS_CALL = f"substr(OLD.options, 1, {len(START_OF_CALL)}) = '{START_OF_CALL}'"

MIGRATIONS = (
    Migration(_FIRST),
    Migration(
        _HOST_CODE,
        (
            Trigger("host_joins", "INSERT ON hosts", _FORGET_HOST_CODE),
            Trigger("host_rejoins", "UPDATE OF resources ON hosts", _FORGET_HOST_CODE),
        ),
    ),
    Migration(_RESERVATIONS),
    Migration(guards=(_KEEP_NEWER_OPTIONS,)),
    Migration(
        _CALLS,
        (
            Trigger("call_goes", "DELETE ON tasks", "; ".join(_FORGET_CALL), f"WHEN ({_IS_CALL})"),
            Trigger("use_goes", "DELETE ON payload_uses", _FORGET_UNUSED_PAYLOAD),
            Trigger("payload_goes", "DELETE ON payloads", "UPDATE blobs SET expires_at = 0 WHERE name = OLD.blob"),
        ),
        on_postgres=("ALTER TABLE chunks ALTER content SET STORAGE EXTERNAL",),  # compressing them is very slow
    ),
)
HOST_CODE, RESERVATIONS, NEWER_OPTIONS, CALLS = 2, 3, 4, 5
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
