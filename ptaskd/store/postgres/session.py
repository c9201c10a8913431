"""The store's place on a PostgreSQL server: its schema, its lock, and the settings of each session."""

from typing import NamedTuple
from zlib import crc32

from ptaskd.errors import StoreError
from ptaskd.store.postgres.pipeline import Pipeline, Statement

EXTRA_SCHEMA = (
    "CREATE TABLE receipts (token text PRIMARY KEY, made_at double precision NOT NULL)",
    "CREATE INDEX by_age ON receipts (made_at)",
    # Each claim leaves a dead entry in front of the next, so the size of the table must not put a vacuum off.
    """ALTER TABLE tasks SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
                              vacuum_index_cleanup = on)""",
)
"""What a new store gets beyond the tables that all engines have."""

FLUSH: Statement = "SELECT pg_logical_emit_message(true, 'ptaskd', '')::text", ()
"""The smallest transaction that waits until the server's log, up to here, is on disk."""
_MAY_FLUSH = f"{FLUSH[0]} LIMIT 0"

HAS_SCHEMA = "SELECT 1 FROM pg_namespace WHERE nspname = ?"
HAS_TABLES = """SELECT 1 FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
                WHERE nspname = ? AND relname = 'meta'"""

_SCHEMA = """
    SELECT name, set_config('search_path', quote_ident(name), false), current_setting('server_encoding')
    FROM (SELECT (parse_ident(split_part(coalesce(?, CASE source WHEN 'client' THEN setting END, 'ptaskd'), ',', 1)))[1]
          FROM pg_settings WHERE name = 'search_path') AS chosen (name)"""

# Every statement is written for one index, so the planner gets as little choice as can be.
_SETTINGS = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "plan_cache_mode": "force_generic_plan",
    "client_min_messages": "error",
    "statement_timeout": "0",
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}
_NEVER_ASYNCHRONOUS = """SELECT set_config('synchronous_commit', 'on', false)
                         WHERE current_setting('synchronous_commit') = 'off'"""


class Namespace(NamedTuple):
    schema: str
    quoted_schema: str
    key: int
    """The key of the writers' advisory lock."""

    @property
    def channel(self) -> str:
        return f"ptaskd_{self.key}"

    @property
    def channel_for_calls(self) -> str:
        return f"{self.channel}_calls"


NO_NAMESPACE = Namespace("", "", 0)


def configure_session(pipeline: Pipeline, longest_stall: float, search_path: str | None) -> Namespace:
    """Set a new session up. The schema is `ptaskd`, unless `search_path` or the connection's options name another."""
    settings = _SETTINGS | {
        "lock_timeout": "500",
        "idle_in_transaction_session_timeout": f"{min(longest_stall, 86400) * 1000:.0f}",
    }
    configure = "SELECT " + ", ".join(f"set_config('{name}', '{value}', false)" for name, value in settings.items())
    batch: list[Statement] = [(_SCHEMA, (search_path,)), (configure, ()), (_NEVER_ASYNCHRONOUS, ()), (_MAY_FLUSH, ())]
    [(schema, quoted, encoding)], *_ = pipeline.exchange(batch)
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(
            f"the PostgreSQL database has the encoding {encoding}, which cannot hold every name; "
            "use one made with 'createdb --encoding UTF8 --template template0'"
        )
    return Namespace(schema, quoted, lock_key(schema))


def lock_key(schema: str) -> int:
    return crc32(f"ptaskd {schema}".encode())
