"""The functions, arguments and results of Python calls."""

from ptaskd.store.schema.migration import Migration, Trigger

START_OF_CALL = '{"newer": true, "function": '
"""How the `options` of a task that calls a Python function begin."""
LONGEST_USE = 100
"""A row of `payload_uses` spans at most this many tasks, so that the trigger has few rows to look at."""
PRUNED_ENDING = "pruned ending"
"""The counter that holds the latest `ending` of any deleted call. It tells a caller that it may have missed one."""

_TABLES = """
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

MIGRATION = Migration(
    _TABLES,
    (
        Trigger("call_goes", "DELETE ON tasks", "; ".join(_FORGET_CALL), f"WHEN ({_IS_CALL})"),
        Trigger("use_goes", "DELETE ON payload_uses", _FORGET_UNUSED_PAYLOAD),
        Trigger("payload_goes", "DELETE ON payloads", "UPDATE blobs SET expires_at = 0 WHERE name = OLD.blob"),
    ),
    on_postgres=("ALTER TABLE chunks ALTER content SET STORAGE EXTERNAL",),  # compressing them is very slow
)
