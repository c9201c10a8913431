"""A PostgreSQL server on this machine, on a Unix socket, and the pools that use it."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmark.pools import Pool, started
from benchmark.workspace import WORKERS, Skipped, Workspace


@contextmanager
def running_server(**settings: str) -> Iterator[Any]:
    """The server of the tests, with PostgreSQL's own defaults apart from `settings`."""
    sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
    try:
        from postgres_server import Server, find_programs
    except ImportError:
        raise Skipped("install ptaskd with its `postgres` extra") from None
    if not find_programs():
        raise Skipped("install the PostgreSQL server")
    with Server(**settings) as server:
        yield server


def connected(url: str) -> Any:
    """A lasting connection of the benchmark's own."""
    import psycopg

    return psycopg.connect(url, autocommit=True)


def host(workspace: Workspace, url: str, name: str, workers: int = WORKERS) -> AbstractContextManager[Pool]:
    return started(workspace, workers=workers, settings=f'store = "{url}"\nhost = "{name}"\ngrace = 0\n')


def database_name(url: str) -> str:
    return urlsplit(url).path[1:]


def transactions(server: Any, url: str) -> int:
    """A busy session reports its transactions within a second, and one that has gone idle within 10 s."""
    query = f"SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = '{database_name(url)}'"
    return int(server.sql(query)[0][0])
