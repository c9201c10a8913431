"""What users have asked of running attempts, and what format 1 cannot say about an attempt."""

from ptaskd.store.schema.migration import Migration, Trigger

_TABLES = """
CREATE TABLE requests (                        -- see `store.requests`
    task {integer} NOT NULL,
    number {integer} NOT NULL,
    token {text} NOT NULL,
    host {text} NOT NULL,
    action {text} NOT NULL,
    argument {text},                           -- JSON; it is erased with the answer, since it may be a password
    answer {text},                             -- empty if it took effect, and otherwise why not
    PRIMARY KEY (task, number)
) {clustered};
CREATE INDEX unanswered ON requests (host) WHERE answer IS NULL;

CREATE TABLE suspensions (                     -- a row counts only while the attempt with its token runs
    task {integer} PRIMARY KEY,
    token {text} NOT NULL
);

CREATE TABLE newer_reasons (                   -- see `store.reasons`
    task {integer} NOT NULL,
    attempt {integer} NOT NULL,
    reason {text} NOT NULL,
    PRIMARY KEY (task, attempt)
) {clustered}
"""
_FORGET = "; ".join(
    f"DELETE FROM {table} WHERE task = OLD.id" for table in ("requests", "suspensions", "newer_reasons")
)

MIGRATION = Migration(_TABLES, (Trigger("attempts_go", "DELETE ON tasks", _FORGET, "WHEN (OLD.attempts > 0)"),))
