"""Which code each host runs, and what that can do there."""

from ptaskd.store.schema.migration import Migration, Trigger

_TABLES = """
CREATE TABLE host_code (                       -- a host with no row here runs code that knows only the first migration
    host {text} PRIMARY KEY,
    supervisor {integer} NOT NULL,             -- how many migrations its supervisor knows
    workers {integer} NOT NULL,                -- and how many the oldest of its workers does
    cpu_refusal {text}                         -- why it cannot honour `max_cpus`; NULL if it can
)
"""
_FORGET_HOST_CODE = "DELETE FROM host_code WHERE host = NEW.name"

MIGRATION = Migration(
    _TABLES,
    (
        Trigger("host_joins", "INSERT ON hosts", _FORGET_HOST_CODE),
        Trigger("host_rejoins", "UPDATE OF resources ON hosts", _FORGET_HOST_CODE),
    ),
)
