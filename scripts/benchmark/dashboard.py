"""The dashboard's pages, with a million tasks in each state and each store."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

from benchmark.figures import Figure, at_most, number
from benchmark.pools import PTASKD, Pool, started
from benchmark.servers import running_server
from benchmark.timing import clock, expect, medians
from benchmark.workspace import WORKERS, Skipped, Workspace
from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.store.transaction import POOL

_PAGES = (
    *("./", "./?range=30d", "timeline", "timeline?range=7d", "timeline?range=10s&until={middle}"),
    *("tasks", "tasks?state={state}", "tasks?name=sweep-3", "tasks?queue=other", "tasks?host=other"),
    *("tasks?state=failed&reason=timeout", "tasks/{last}", "results", "results?name=sweep-3&sort=id&order=descending"),
    *("tasks?state={state}&host=other", "tasks?name=*other", "tasks?name=sweep-3&after=1000"),
    *("/metrics", "/healthz"),
)
"""They are relative to the token. The filters that match nothing have to search the longest."""
_MOST_NAMED = 5
_SETTINGS = "[queues.other]\n"
_RATE, _PER_ENDING = 2000, 50
_TASKS = f"""
    WITH RECURSIVE numbers (id) AS (SELECT {{first}} UNION ALL SELECT id + 1 FROM numbers WHERE id < {{last}})
    INSERT INTO tasks (id, state, queue, lane, priority, unmet, submitted_at, kind, options, command, name, {{columns}})
    SELECT id, '{{state}}', 'default', 'default', 0, 0, {{began}}, 'shell', '{{{{}}}}', ?,
           'sweep-' || (id % 10), {{values}}
    FROM (SELECT id, {{began}} + (id - {{first}}) / {_RATE}.0 AS at FROM numbers) AS timed"""
_ATTEMPTS = """
    INSERT INTO attempts (task, number, host, worker, token, started_at, finished_at, reason, exit_code, stdout, stderr)
    SELECT id, 1, host, worker, token, started_at, finished_at, reason, exit_code, ?, ? FROM tasks WHERE id >= ?"""


def dashboard(workspace: Workspace) -> Iterator[Figure]:
    """Each page of `ptaskd web` with a million tasks that are queued, have succeeded or have failed."""
    if not find_spec("starlette"):
        raise Skipped("install ptaskd with its `web` extra")
    states = ("queued", "succeeded", "failed")
    for state in states:
        with started(workspace, settings=_SETTINGS) as pool:
            _fill(workspace, pool, state)
            yield _slowest_page(workspace, pool, state, "SQLite")
    with running_server() as server:
        for state in states:
            url = server.new_database()
            with started(workspace, settings=f'store = "{url}"\n{_SETTINGS}') as pool:
                _fill(workspace, pool, state)
                server.sql("VACUUM ANALYZE", url)  # autovacuum would have, in the time that the tasks take
                yield _slowest_page(workspace, pool, state, "PostgreSQL")


def add_tasks(directory: Path, state: str, count: int) -> None:
    """Write the rows of `count` short tasks straight into the store, since running them would take many minutes."""
    with Session(Paths(directory)) as session, session.store.transaction() as transaction:
        first, endings = transaction.counter(POOL, "ids") + 1, transaction.counter(POOL, "endings")
        columns = {"attempts": "0"}
        if state != "queued":
            columns = {
                "attempts": "1",
                "ending": f"{endings + 1} + (id - {first}) / {_PER_ENDING}",
                "host": f"'{session.settings.host}'",
                "worker": f"1 + id % {WORKERS}",
                "token": "'token' || id",
                "started_at": f"at - {0.9 * WORKERS / _RATE}",
                "finished_at": "at",
                "exit_code": "0" if state == "succeeded" else "1 + id % 3",
                "reason": "NULL" if state == "succeeded" else "'exit'",
            }
            transaction.count(POOL, "endings", count // _PER_ENDING + 1)
            transaction.count("default", f"ended {state}", count)
        statement = _TASKS.format(
            first=first,
            last=first + count - 1,
            state=state,
            began=transaction.now - count / _RATE,
            columns=", ".join(columns),
            values=", ".join(columns.values()),
        )
        transaction.run(statement, b"./simulate --steps 1000")
        if state != "queued":
            transaction.run(_ATTEMPTS, b'{"loss": 0.25}\n', b"", first)
        transaction.count(POOL, "ids", count)
        transaction.count("default", state, count)


def _fill(workspace: Workspace, pool: Pool, state: str) -> None:
    pool.run("pause")
    add_tasks(pool.directory, state, workspace.million)
    expect(pool.counts()[state], workspace.million, f"{state} tasks")


def _slowest_page(workspace: Workspace, pool: Pool, state: str, engine: str) -> Figure:
    count = workspace.million
    pages = [page.format(state=state, last=count, middle=_middle(pool, count)) for page in _PAGES]
    browser = build_opener(ProxyHandler({}))
    with _serving(pool) as url:
        trials = [lambda page=page: clock(lambda: browser.open(urljoin(url, page)).read())[0] for page in pages]
        seconds = medians(workspace.rounds, *trials)
    slowest = sorted(zip(seconds, pages, strict=True), reverse=True)[:_MOST_NAMED]
    readings = ", ".join(f"`{page}` {number(each * 1000)} ms" for each, page in slowest)
    what = f"The dashboard's slowest page with {count:,} tasks {state}, on {engine}"
    return Figure(what, max(seconds) * 1000, " ms", at_most(300), readings)


def _middle(pool: Pool, count: int) -> str:
    """The local time at which half of the tasks had ended, if they have."""
    with Session(Paths(pool.directory)) as session:
        [task] = session.tasks([count // 2])
    return f"{(task.finished_at or task.submitted_at).astimezone():%Y-%m-%dT%H:%M:%S}"


@contextmanager
def _serving(pool: Pool) -> Iterator[str]:
    """The dashboard's URL with its token."""
    with subprocess.Popen(
        [PTASKD, "web", "--listen", "127.0.0.1:0"], cwd=pool.directory, stdout=subprocess.PIPE
    ) as web:
        try:
            assert web.stdout
            yield web.stdout.readline().decode().strip()
        finally:
            web.terminate()
