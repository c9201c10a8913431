"""Fixtures for stores of either engine, and for pools that share one. A test process has one server."""

from contextlib import ExitStack
from itertools import count

import pytest
from harness import require
from postgres_server import Relay, Server, find_programs

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.model.options import parse_options
from ptaskd.model.task import Draft, Kind, Outcome, Reason, Selection
from ptaskd.store import Store
from ptaskd.store.dispatch import Request

SUCCESS = Outcome(exit_code=0)
FAILURE = Outcome(Reason.EXIT, "it exited with 1", 1)
STOPPED = Outcome(Reason.INTERRUPTED, "the pool was stopped")
CRASH = STOPPED._replace(crashed=True)


def draft(command=b"true", **options):
    return Draft(Kind.SHELL, command, parse_options(options))


def add(store, command=b"true", **options):
    return store.enqueue.submit([draft(command, **options)], durable=False)[0]


def only(*ids):
    return Selection(ids=ids)


def everything(store):
    return list(store.queries.tasks(store.queries.select(Selection())))


def show(store, task):
    return next(store.queries.tasks([task]))


def dispatch(store, **request):
    store.scoreboard.create()
    return store.dispatch.run(Request(**{"may_reserve": False} | request))


def claim_next(store, worker):
    claim = dispatch(store, own_worker=worker).own_claim
    return claim and store.attempts.to_claim(claim, worker)


def advance(store):
    """Release what is due. Returns whether a task could start, and the seconds until the next timer."""
    result = dispatch(store, for_host=True)
    return result.more_ready, result.next_timer


def run_next(store, outcome=SUCCESS):
    """The id of the task that ran, or None."""
    if claim := claim_next(store, 1):
        store.attempts.finish(claim, outcome)
    return claim and claim.id


def counts(store):
    return {state.value: number for state, number in store.stats.counts().items() if number}


def value(store, query):
    with store.snapshot() as transaction:
        return transaction.value(query)


def steps(store, operation):
    """How many steps SQLite's virtual machine takes for `operation(store)`."""
    taken = count()
    with store.snapshot():
        connection = store._database._connection
    connection.set_progress_handler(lambda: next(taken) < 0, 1)
    operation(store)
    connection.set_progress_handler(None, 0)
    return next(taken)


@pytest.fixture(scope="session")
def _server():
    require(find_programs(), "a PostgreSQL server (initdb)")
    # With the log writer slowed down, a crash loses every commit that did not wait for the log.
    with Server(fsync="off", wal_writer_delay="10s", autovacuum="off", shared_buffers="32MB") as made:
        yield made


@pytest.fixture
def server(_server):
    yield _server
    if not _server.running:
        _server.start()


@pytest.fixture
def url(server):
    return server.new_schema()


@pytest.fixture
def relay(server):
    with Relay(server) as made:
        yield made


@pytest.fixture
def open_store(tmp_path):
    """Opens a connection from the pool in a directory of that name, with these settings."""
    with ExitStack() as stores:

        def open_one(name="pool", timeout=None, **file):
            (tmp_path / name).mkdir(exist_ok=True)
            (paths := Paths(tmp_path / name)).create()
            return stores.enter_context(Store(paths, parse_settings(paths, file, {}), timeout))

        yield open_one


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, open_store):
    """Makes an empty store of each engine in turn. Its `again` opens one more connection to it."""
    server, numbers = request.getfixturevalue("server") if request.param == "postgres" else None, count()

    def make(**file):
        name, file = f"pool-{next(numbers)}", file | ({"store": server.new_schema()} if server else {})
        store = open_store(name, **file)
        store.again = lambda **more: open_store(name, **file | more)
        store.hosts.join()
        return store

    return make


@pytest.fixture
def store(new_store):
    return new_store(queues={"other": {}})


@pytest.fixture
def host(url, relay, make_pool):
    """Makes pools that share a store, each with a resource `on_NAME` that no other has."""

    def make(name, settings="", workers=1, lease=30, relayed=False):
        pool = make_pool(name)
        pool.configure(
            f'store = "{relay.reroute(url) if relayed else url}"\nhost = "{name}"\nlease = {lease}\n'
            f"{settings}\n[resources.on_{name}]\namount = 99\n"
        )
        if workers:
            pool.start(workers=workers)
        return pool

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def any_pool(request, pool):
    """A pool, not yet started, on each kind of store in turn. It has two of the resource `gpu`."""
    store = f'store = "{request.getfixturevalue("url")}"\n' if request.param == "postgres" else ""
    pool.configure(f"{store}[resources.gpu]\namount = 2\n")
    return pool
