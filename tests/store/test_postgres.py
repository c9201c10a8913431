"""What only the PostgreSQL engine has: connections, round trips, and commits that may be lost."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import psutil
import pytest
from harness import WAIT_LIMIT, until
from stores import SUCCESS, add, advance, claim_next, counts, dispatch, draft, only, run_next, show, value

from ptaskd.errors import CommitInDoubt, StoreAway, StoreError, UsageError
from ptaskd.ipc import journal

COMMAND = b"a command to look for"
SHORT_LEASE = pytest.mark.parametrize("lease", [1])


@pytest.fixture
def lease():
    """It also sets how soon either end gives the other up, so it is long unless a test waits for that."""
    return 3600


@pytest.fixture
def near(open_store, url, lease):
    return open_store("near", store=url, host="near", lease=lease)


@pytest.fixture
def far(open_store, url, relay, lease):
    return open_store("far", store=relay.reroute(url), host="far", lease=lease)


def end_leases(server, url):
    server.sql("UPDATE hosts SET seen_at = seen_at - lease - 1", url)


def has_backend(server, user):
    """Unlike pg_stat_activity, this sees one that was refused. That counts towards a limit until it has exited."""
    for child in psutil.Process(server.pid).children():
        with suppress(psutil.NoSuchProcess):
            if user in " ".join(child.cmdline()):
                return True
    return False


def test_many_hosts_make_the_schema_at_once(open_store, server):
    url, together = server.new_database(), Barrier(8)

    def first_use(store):
        together.wait()
        return add(store)

    with ThreadPoolExecutor(8) as threads:
        ids = threads.map(first_use, [open_store(f"host-{number}", store=url) for number in range(8)])
    assert sorted(ids) == list(range(1, 9))
    assert server.sql("SELECT count(*) FROM ptaskd.meta", url) == [(3,)]


def test_a_finish_and_a_claim_are_two_round_trips_however_many_lanes(far, relay):
    far.enqueue.submit([draft(queue=queue) for queue in "abc" for _ in range(3)])
    claim, before = claim_next(far, 1), relay.round_trips
    far.scoreboard.report_and_take(1, journal.encode_end(claim.id, claim.token, SUCCESS), close=False, take=False)
    result = dispatch(far, own_worker=1, for_host=True)
    assert (len(result.recording.ended), result.own_claim.id, relay.round_trips - before) == (1, 2, 2)


def test_every_commit_that_returned_survives_a_crash_of_the_server(near, server):
    add(near)
    near.enqueue.ingest("stream", 1, [draft()])
    run_next(near)
    claim = claim_next(near, 1)
    server.restart("immediate")
    assert (counts(near), near.attempts.running()) == ({"succeeded": 1, "running": 1}, [claim])


@pytest.mark.parametrize(("fault", "made"), [("lose reply", 1), ("lose request", 0)])
def test_submit_tells_the_truth_about_a_broken_commit(near, far, relay, fault, made):
    relay.trap(COMMAND, fault)
    ids = []
    with suppress(StoreAway):
        ids = far.enqueue.submit([draft(COMMAND)])
    assert relay.triggered.wait(WAIT_LIMIT)
    assert len(ids) == sum(counts(near).values()) == made


@SHORT_LEASE
def test_submit_says_so_when_it_cannot_learn_the_truth(near, far, relay):
    relay.trap(COMMAND, "cut")
    with pytest.raises(CommitInDoubt, match="ptaskd list"):
        far.enqueue.submit([draft(COMMAND)])
    assert relay.triggered.wait(WAIT_LIMIT)
    assert counts(near) == {"queued": 1}


@SHORT_LEASE
@pytest.mark.parametrize("fault", ["freeze", "freeze midway"])
def test_a_host_that_freezes_in_a_transaction_loses_the_lock(near, far, relay, fault):
    relay.trap(COMMAND, fault)
    with pytest.raises(StoreAway), far.transaction():
        add(far, COMMAND)
        with far.within(0.2):
            counts(far)
    assert add(near) == 1
    relay.heal()
    assert add(far) == 2


@SHORT_LEASE
def test_a_slow_statement_is_not_taken_for_a_dead_server(near):
    assert value(near, "SELECT 7 FROM pg_sleep(1.3)") == 7


def test_a_lease_is_renewed_while_another_writer_has_the_lock(near, far, server, url):
    far.hosts.join()
    add(far)
    claim_next(far, 1)
    end_leases(server, url)
    assert near.hosts.silent()
    with near.transaction():
        add(near)
        far.hosts.renew()
    assert near.hosts.silent() == []


def test_a_pool_whose_name_was_taken_while_it_was_away_is_told(near, open_store, server, url):
    near.hosts.join()
    usurper = open_store("usurper", store=url, host="near")
    with pytest.raises(UsageError, match="different 'host'"):
        usurper.hosts.join()
    end_leases(server, url)
    assert not near.hosts.all()[0].alive
    usurper.hosts.join()
    with pytest.raises(UsageError, match="different 'host'"):
        near.hosts.renew()
    near.hosts.leave()
    assert near.hosts.all()[0].alive


def test_a_lease_gets_no_shorter_while_a_task_relies_on_it(open_store, server, url):
    before, after = (open_store(store=url, lease=lease) for lease in (3600, 1))
    before.hosts.join()
    add(before)
    claim = claim_next(before, 1)
    after.hosts.join()
    assert server.sql("SELECT lease FROM hosts", url) == [(3600,)]
    before.attempts.finish(claim, SUCCESS)
    after.hosts.join()
    assert server.sql("SELECT lease FROM hosts", url) == [(1,)]


def test_the_clock_is_the_servers(near, monkeypatch):
    real = time.time()
    monkeypatch.setattr(time, "time", lambda: real + 86400)
    task = add(near, delay="1h")
    assert abs(show(near, task).submitted_at.timestamp() - real) < 600
    assert not advance(near)[0]


def test_stores_in_two_schemas_share_nothing(near, open_store, server):
    other = open_store("other", timeout=1, store=server.new_schema())
    with near.transaction():
        add(near)
        assert add(other) == 1
    other.changes.cancel(only(1))
    assert counts(near) == {"queued": 1}


def test_a_database_that_cannot_hold_every_name_is_refused(open_store, server):
    with pytest.raises(StoreError, match=r"LATIN1.*createdb"):
        counts(open_store(store=server.new_database("ENCODING 'LATIN1' TEMPLATE template0")))


def test_a_user_needs_only_a_schema_of_its_own(open_store, server):
    server.sql("CREATE ROLE tenant LOGIN PASSWORD 'open'")
    url = server.url(login="tenant:open")
    with pytest.raises(StoreError, match=r"permission denied.*grant"):
        counts(open_store(store=url))
    server.sql("CREATE SCHEMA ptaskd AUTHORIZATION tenant")
    store = open_store(store=url)
    assert store.enqueue.submit([draft()]) == [run_next(store)]


def test_a_user_who_could_commit_but_not_flush_is_refused_before_any_commit(open_store, server):
    url = server.new_database()
    server.sql("CREATE ROLE hobbled LOGIN PASSWORD 'open'; CREATE SCHEMA ptaskd AUTHORIZATION hobbled", url)
    for (function,) in server.sql("SELECT oid::regprocedure::text FROM pg_proc WHERE proname ~ 'emit_message'"):
        server.sql(f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC", url)
    with pytest.raises(StoreError, match=r"pg_logical_emit_message.*grant"):
        add(open_store(store=url.replace("//ptaskd@", "//hobbled:open@")))
    assert server.sql("SELECT to_regclass('ptaskd.tasks')", url) == [(None,)]


def test_a_server_with_no_connection_to_spare_is_away_for_now(open_store, server):
    server.sql("CREATE ROLE rationed LOGIN PASSWORD 'open' CONNECTION LIMIT 1")
    url = server.new_database("OWNER rationed").replace("//ptaskd@", "//rationed:open@")
    first, second = open_store(store=url), open_store(store=url)
    add(first)
    assert has_backend(server, "rationed")
    with pytest.raises(StoreAway, match="too many connections"):
        add(second)
    first.close()
    until(lambda: not has_backend(server, "rationed"))
    assert add(second) == 2


def test_a_worker_gets_no_claim_before_its_last_result_is_read(near):
    near.enqueue.submit([draft(), draft()])
    claim = claim_next(near, 1)

    def end_during_the_dispatch():
        near.scoreboard.report_and_take(1, journal.encode_end(claim.id, claim.token, SUCCESS), close=False, take=False)
        near.scoreboard.take_delivery_or_wait(1)
        return False

    assert not dispatch(near, for_host=True, ingest=end_during_the_dispatch).promised
    result = dispatch(near, for_host=True)
    assert (len(result.recording.ended), result.promised[1].id) == (1, 2)
