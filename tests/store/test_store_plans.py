"""Cost follows the work: no frequent operation reads more when the store is larger. Steps are counted, not timed."""

from contextlib import suppress

import pytest
from stores import FAILURE, STOPPED, SUCCESS, add, advance, claim_next, draft, only, run_next, show

from ptaskd.model.task import ENDED, Selection, State
from ptaskd.store.retention import TASKS_PER_LOOK

ROOT, BLOCKED, RUNNING, FAILED, DOOMED, DONE, DUE = range(1, 8)
SETTINGS = {"queues": {"paused": {}}, "resources": {"gpu": {"amount": 9}}, "on_finish": "true"}
SMALL, LARGE = 260, 3000


def finish(outcome):
    return lambda store: store.attempts.finish(store.attempts.running()[0], outcome)


def edit(**given):
    return lambda store: store.changes.edit(only(BLOCKED), draft(**given).options, lambda old: old)


OPERATIONS = {
    "claim": lambda store: claim_next(store, 2),
    "succeed": finish(SUCCESS),
    "fail": finish(FAILURE),
    "requeue": finish(STOPPED),
    "renewal": lambda store: (store.hosts.renew(), store.attempts.running(), store.requests.pending()),
    "timers": lambda store: advance(store),
    "submit": lambda store: add(store, unique="key", name="new", needs={"gpu": 1}),
    "submit after": lambda store: add(store, after=[RUNNING, "2-3"], after_any=["old", "ol*", "block*"]),
    "ingest": lambda store: store.enqueue.ingest("s", store.enqueue.position("s") + 1, [draft()]),
    "status": lambda store: (store.stats.counts(), store.queries.running(), store.hosts.all()),
    "metrics": lambda store: store.stats.queues(),
    "show": lambda store: (store.obstacles(show(store, BLOCKED)), store.queries.attempts(show(store, DONE))),
    "logs": lambda store: list(store.queries.outputs([FAILED, DONE])),
    "list": lambda store: store.queries.next_and_latest(5, 5),
    "select by id": lambda store: store.queries.select(Selection((ROOT,), ((2, 5),), (State.QUEUED,), name="*")),
    "select by name": lambda store: store.queries.select(Selection(name="blocked", states=(State.QUEUED,))),
    "select running": lambda store: store.queries.select(Selection(states=(State.RUNNING,), queue="default")),
    "wait": lambda store: (store.queries.still_open([ROOT, DONE]), store.queries.unsuccessful([FAILED, DONE])),
    "bare wait": lambda store: store.queries.ended_since(store.queries.mark()[1], ENDED),
    "wait inside a task": lambda store: store.queries.waits_for([DONE], RUNNING),
    "cancel": lambda store: store.changes.cancel(only(BLOCKED, RUNNING)),
    "retry": lambda store: store.changes.retry(only(FAILED)),
    "edit": edit(priority=3, after=DONE, unique="other"),
    "prune": lambda store: store.pruning.delete([FAILED, DOOMED, DONE]),
    "expire": lambda store: store.pruning.expired(3600),
    "outbox": lambda store: store.outbox.discard(store.outbox.take(1)),
    "silent hosts": lambda store: store.hosts.silent(),
}
READS_OF_POSTGRES = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_blocks_fetched(oid))::bigint
    FROM pg_class WHERE relnamespace = current_schema()::regnamespace"""


def seed(store):
    store.changes.set_paused(["paused"], True)
    store.enqueue.submit(
        [
            draft(queue="paused"),
            draft(name="blocked", delay="1h", needs={"gpu": 1}),
            draft(needs={"gpu": 1}),
            draft(),
            draft(after=FAILED),
            draft(name="old"),
            draft(delay="1ms", queue="paused"),
        ],
        b"A=1",
    )
    store.changes.edit(only(BLOCKED), draft(after=RUNNING).options, lambda old: old)
    assert (claim_next(store, 1).id, run_next(store, FAILURE), run_next(store)) == (RUNNING, FAILED, DONE)


def grow(store, count, kinds):
    """Add `count` tasks of each kind. They are written in SQL, which is far quicker than living their pasts."""
    for kind in kinds:
        with store.transaction() as transaction:
            first, now, ended = store.queries.last_id() + 1, transaction.now, kind in ENDED
            last, queue = first + count - 1, "paused" if kind == "paused" else "default"
            transaction.count("", "ids", count)
            transaction.run(
                f"""WITH RECURSIVE ids (id) AS (VALUES ({first}) UNION ALL SELECT id + 1 FROM ids WHERE id < {last})
                    INSERT INTO tasks (id, state, queue, lane, name, unmet, ending, due_at, submitted_at, finished_at,
                                       unique_key, priority, has_dependents, environment, kind, options, command)
                    SELECT id, ?, ?, ?, ?, ?, ?, ?, ?, ?, '' || id, 0, 1, 1, 'shell', '{{}}', ? FROM ids""",
                *(kind if ended else "queued", queue, queue, "old" if ended else "open", int(kind == "blocked")),
                *(int(ended), now + 3600 if kind == "delayed" else None, now, now if ended else None, b"true"),
            )
            these = f"FROM tasks WHERE id >= {first}"
            if kind == "blocked":
                transaction.run(f"INSERT INTO edges SELECT {ROOT}, id, 1 {these}")
            if ended:
                transaction.run(f"INSERT INTO edges SELECT id - 1, id, 0 {these} + 1")
                transaction.run(f"INSERT INTO outbox SELECT id, 1, submitted_at + 99, 0, NULL, '' {these}")
                columns = "task, number, host, worker, token, started_at, finished_at"
                transaction.run(f"INSERT INTO attempts ({columns}) SELECT id, 1, '', 1, '', 0, 0 {these}")


def cost(store, operation):
    """Steps of SQLite's virtual machine, or rows and pages read by PostgreSQL. The operation is taken back."""
    database, steps = store._database, []
    with suppress(KeyboardInterrupt), store.transaction() as transaction:
        if database.shared:
            before = transaction.value(READS_OF_POSTGRES)
            operation(store)
            spent = transaction.value(READS_OF_POSTGRES) - before
        else:
            database._connection.set_progress_handler(lambda: steps.append(1), 1)
            operation(store)
            database._connection.set_progress_handler(None, 0)
            spent = len(steps)
        raise KeyboardInterrupt
    return spent


def costs(store):
    """For a worker, whose plans may be old, and for a command, which makes new ones."""
    return {
        (name, age): cost(connection, operation)
        for age, connection in [("old", store), ("new", store.again())]
        for name, operation in OPERATIONS.items()
    }


@pytest.mark.parametrize(
    ("new_store", "sampled"),
    [("sqlite", "never"), *(("postgres", each) for each in ["never", "when tiny", "with only history", "when full"])],
    indirect=["new_store"],
)
def test_frequent_operations_do_not_scan(new_store, sampled, request):
    """The server's statistics may be from any earlier moment. Nothing ever samples a SQLite store."""

    def sample(moment):
        if moment == sampled:
            request.getfixturevalue("server").sql(
                "VACUUM ANALYZE tasks, attempts, edges, outbox, counters, queues, hosts", store._settings.store
            )

    store, waiting = new_store(**SETTINGS), ["blocked", "delayed", "paused", "ready"]
    seed(store)
    sample("when tiny")
    costs(store)
    grow(store, TASKS_PER_LOOK + 10, ENDED)
    sample("with only history")
    grow(store, SMALL, waiting)
    sample("when full")
    small = costs(store)
    grow(store, LARGE, [*ENDED, *waiting])
    large = costs(store)
    assert all(small.values())
    grown = {key: (small[key], large[key]) for key in small if large[key] > 1.5 * small[key] + 20}
    assert not grown, str(grown)


def test_a_claim_costs_no_more_with_many_different_amounts(new_store):
    store, costs = new_store(resources={"memory": {"amount": 1000}}), []
    for amounts in (range(1, 3), range(3, 1000)):
        store.enqueue.submit([draft(needs={"memory": amount}) for amount in amounts])
        costs.append(cost(store, OPERATIONS["claim"]))
    assert costs[1] <= 1.5 * costs[0] + 20


def test_a_claim_passes_tasks_that_need_more_than_the_host_has_without_a_scan(new_store):
    large, costs = new_store(resources={"gpu": {"amount": 8}}), []
    small = large.again(resources={"gpu": {"amount": 2}})
    fits = add(large, needs={"gpu": 2}, priority=-1)
    for count in (SMALL, LARGE):
        large.enqueue.submit([draft(needs={"gpu": 8})] * count)
        costs.append(cost(small, OPERATIONS["claim"]))
    assert costs[1] <= 1.5 * costs[0] + 20
    assert (claim_next(small, 1).id, claim_next(small, 2)) == (fits, None)


@pytest.mark.parametrize("new_store", ["postgres"], indirect=True)
def test_a_chain_is_walked_without_a_scan_after_the_server_has_sampled_a_fan(new_store, server):
    store = new_store()
    store.enqueue.submit([draft(), *[draft(after=1)] * 1000])
    server.sql("ANALYZE tasks, edges", store._settings.store)
    first = add(store)
    store.enqueue.submit([draft(after=first + step) for step in range(100)])
    assert cost(store, lambda each: each.queries.waits_for([first + 100], first)) < 100 * 100
