"""The tasks that each host has reserved, and how far its journal is recorded."""

from ptaskd.store.schema.migration import Migration

_TABLES = """
CREATE TABLE reservations (                    -- a row for each host that has a ready list and a journal
    host {text} PRIMARY KEY,
    stream {text} NOT NULL,                    -- names the host's journal
    position {integer} NOT NULL,               -- the journal is recorded up to here
    tasks {text} NOT NULL,                     -- JSON: the ids that are reserved, each of which has one more `unmet`
    revoked_until {real} NOT NULL DEFAULT 0    -- until then the host reserves nothing, since a change waits for it
)
"""

MIGRATION = Migration(_TABLES)
