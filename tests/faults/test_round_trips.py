"""No operation waits for a PostgreSQL server once for each task. Round trips are counted, not timed."""

from types import SimpleNamespace

import pytest
from harness import until
from stores import CRASH, FAILURE, SUCCESS, add, advance, claim_next, counts, dispatch, draft, only, run_next, show

from ptaskd.ipc import journal
from ptaskd.model.task import Selection
from ptaskd.pool.supervisor.recovery import reclaim_from_silent_hosts
from ptaskd.system.process import boot_time

MANY = 300
MOST_ROUND_TRIPS = 14
ALL = Selection()


@pytest.fixture
def far(open_store, url, relay):
    """A store with a hook, behind the relay. Another host has the resource `gpu`."""
    open_store("other", store=url, host="other", resources={"gpu": {"amount": MANY}}).hosts.join()
    store = open_store(store=relay.reroute(url), on_finish="true")
    store.hosts.join()
    return store


@pytest.fixture
def few_trips(relay):
    def call(operation, *arguments):
        before = relay.round_trips
        result = operation(*arguments)
        assert 0 < relay.round_trips - before <= MOST_ROUND_TRIPS
        return result

    return call


LINES = {
    "chain": lambda number: draft(after=number),
    "fan": lambda number: draft(after=1),
    "ranges": lambda number: draft(after=f"{max(1, number - 3)}-{number}"),
    "names": lambda number: draft(name=f"n-{number + 1}-x", after=f"n-{number}-x"),
    "globs": lambda number: draft(name=f"n-{number + 1}-x", after=f"*-{number}-x"),
    "keys": lambda number: draft(after=1, unique=f"key {number}"),
    "needs": lambda number: draft(after=1, needs={"gpu": number}),
}


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_submit_failure_retry_cancel_and_prune(far, few_trips, line):
    add(far, name="n-1-x")
    for numbers in (range(1, MANY // 2), range(MANY // 2, MANY)):
        few_trips(far.enqueue.submit, [line(number) for number in numbers])
    few_trips(far.attempts.finish, claim_next(far, 1), FAILURE)
    assert counts(far) == {"failed": MANY}
    assert len(few_trips(far.changes.retry, only(1))) == MANY
    assert few_trips(far.queries.waits_for, [MANY], 1)
    assert few_trips(far.changes.cancel, only(1)) == [1]
    assert len(few_trips(far.changes.retry, ALL)) == MANY
    singles = Selection(ranges=tuple((task, task) for task in range(1, MANY + 1)))
    assert len(few_trips(far.changes.cancel, singles)) == MANY
    assert len(few_trips(far.pruning.delete, range(1, MANY + 1))) == MANY


def test_lines_that_follow_stored_tasks(far, few_trips):
    far.enqueue.submit([draft(name=f"n-{number}-x", unique=str(number)) for number in range(MANY)])
    lines = [draft(after=[number + 1, f"n-{number}-*", f"n-{number}-x"]) for number in range(MANY)]
    lines += [draft(unique=str(number)) for number in range(MANY)]
    few_trips(far.enqueue.ingest, "stream", 1, lines)
    assert (counts(far), show(far, 2 * MANY).after) == ({"queued": 2 * MANY}, [MANY])


def test_lines_that_fail_on_arrival(far, few_trips):
    add(far)
    run_next(far, FAILURE)
    kinds = [draft(after=1, unique="key"), draft(after="none"), draft(needs={"none": 1})]
    few_trips(far.enqueue.ingest, "stream", 1, [*kinds, draft()._replace(rejection="it is bad")] * MANY)
    assert counts(far) == {"failed": 1 + 4 * MANY}


@pytest.mark.parametrize(
    ("given", "failed"),
    [({"priority": 1, "clean_env": True}, 0), ({"needs": {"gpu": 1}}, 0), ({"after_any": 1}, 0), ({"after": 1}, MANY)],
)
def test_edit(far, few_trips, given, failed):
    add(far)
    run_next(far, FAILURE)
    far.enqueue.submit([draft(name="x"), *(draft(name="x", after=task) for task in range(2, MANY + 1))])
    assert len(few_trips(far.changes.edit, Selection(name="x*"), draft(**given).options, lambda old: old)) == MANY
    assert counts(far)["failed"] == 1 + failed


def test_many_queues_and_timers(far, few_trips):
    queues = [f"q{number}" for number in range(MANY)]
    few_trips(far.enqueue.submit, [draft(queue=queue, delay=delay) for queue in queues for delay in (0, "1ms")])
    few_trips(far.changes.set_paused, queues, True)
    assert few_trips(claim_next, far, 1) is None
    few_trips(far.changes.set_paused, queues, False)
    assert few_trips(advance, far) == (True, None)
    assert len(few_trips(far.stats.queues)) == MANY + 1
    assert [few_trips(claim_next, far, 1).id for _ in range(3)] == [1, 2, 3]


def test_many_amounts_that_are_too_large_for_this_host(far, few_trips, open_store, relay, url):
    small = open_store("small", store=relay.reroute(url), host="small", resources={"gpu": {"amount": 1}})
    small.hosts.join()
    far.enqueue.submit([draft(needs={"gpu": amount}) for amount in range(MANY, 0, -1)])
    assert few_trips(claim_next, small, 1).id == MANY


def test_recording_many_attempts(far, few_trips):
    far.enqueue.submit([draft(on_interrupt="fail"), draft()] * 20 + [draft(after=task) for task in range(1, 41)])
    claims = [claim_next(far, worker) for worker in range(40)]
    states = few_trips(far.attempts.finish_all, [(claim, CRASH) for claim in [*claims, claims[0]]])
    assert states == ["failed", "queued"] * 20 + [None]
    assert counts(far) == {"failed": 40, "queued": 40}


def test_reclaiming_from_a_silent_host(far, few_trips, open_store, url):
    silent, logged = open_store("silent", store=url, host="silent", lease=1), []
    silent.hosts.join()
    silent.enqueue.submit([draft()] * 40)
    assert all(claim_next(silent, worker) for worker in range(40))
    until(lambda: any(len(far.attempts.running(*each)) == 40 for each in far.hosts.silent()))
    pool = SimpleNamespace(log=SimpleNamespace(write=lambda message, level: logged.append(message)))
    few_trips(reclaim_from_silent_hosts, pool, far)
    assert (counts(far), len(logged)) == ({"queued": 40}, 40)


def test_recording_and_refilling_a_ready_list_takes_four_round_trips(open_store, relay, url):
    far = open_store(store=relay.reroute(url))
    far.join()
    far.reservations.take_over(is_in_use=False)
    far.enqueue.submit([draft()] * 10 * MANY)
    far.scoreboard.note_dispatch(boot_time() + 3600, rate=MANY, duration=0.5)
    reserved = dispatch(far, own_worker=1, may_reserve=True).reserved
    for _ in range(reserved - 1):
        entry = far.scoreboard.report_and_take(2, None, close=False, take=True)
        far.scoreboard.report_and_take(2, journal.encode_end(entry.id, entry.token, SUCCESS), close=False, take=False)
    far.scoreboard.note_dispatch(boot_time() + 3600, rate=MANY, duration=3600)  # as if no time had passed
    before = relay.round_trips
    result = dispatch(far, for_host=True, may_reserve=True)
    assert min(len(result.recording.ended), result.reserved) >= MANY
    assert relay.round_trips - before == 4
