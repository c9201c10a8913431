"""What is wrong with a pool: pure functions from facts to sentences.

Some problems show in one look. A *stall* shows only in two, as something that should have moved and has not.
"""

from collections.abc import Iterator

from ptaskd.model.health import Activity, Check, Facts, Health, Problem, StoreFacts
from ptaskd.model.units import show_duration
from ptaskd.report.text import plural
from ptaskd.system.flock import Holder

LONGEST_WAIT = 5.0
"""The seconds for which work may wait for no reason."""
LONGEST_HOOK_LAG = 60.0
HOOK_FAILURES = 3
LEAST_FREE_BYTES = 1 << 20

DOWN = "the pool is not running; run 'ptaskd start'"
BATCH_ENDED = "this is the record of a batch that is no longer running; 'ptaskd list' shows its tasks"
_READ_THE_LOG = "see 'ptaskd logs --pool'"
_MOST_PIDS = 8


def judge(first: Facts, last: Facts | None) -> Health:
    """`last` is a later look, if there is one. Without it, no stall is reported."""
    facts = last or first
    problems = [*_problems(facts), *(stalls(first, last) if last else ())]
    return Health(_is_running(facts), list(dict.fromkeys(problems)))


def stalls(first: Facts, last: Facts) -> list[Problem]:
    """What has not moved between two looks. Given one look twice, it says what is worth a second."""
    found = list(_stuck_lock_holders(first, last))
    if first.has_supervisor and last.has_supervisor and not _is_in_long_transaction(first, last):
        found += [*_silent_supervisor(first, last), *_missing_workers(first, last)]
        if isinstance(first.store, StoreFacts) and isinstance(last.store, StoreFacts):
            found += [*_waiting_task(first, first.store, last, last.store), *_backlogs(first.store, last, last.store)]
    return found


def _is_running(facts: Facts) -> bool:
    """An observer that cannot read the store does not know, and so does not say that the pool is down."""
    if facts.is_observer:
        return not isinstance(facts.store, StoreFacts) or facts.store.has_live_host
    return facts.has_supervisor


# One look


def _problems(facts: Facts) -> Iterator[Problem]:
    if not _is_running(facts):
        yield Problem(Check.SUPERVISOR, _why_down(facts))
    if facts.free_bytes < LEAST_FREE_BYTES or not facts.free_files:
        lack = "is full" if facts.free_files else "has no inodes left"
        yield Problem(Check.DISK, f"the disk of {facts.directory} {lack}; make room on it, or run 'ptaskd prune'")
    if facts.over_max_disk:
        yield Problem(Check.DISK, facts.over_max_disk)
    if not isinstance(facts.store, StoreFacts):
        yield Problem(Check.STORE, facts.store)
    else:
        if facts.trouble:
            yield _trouble(facts.trouble)
        if _is_running(facts):
            yield from _idle_session(facts.store)
            yield from _late_hooks(facts.store)
    for path, holder in facts.lock_holders:
        if holder.is_suspended:
            yield _held(path, holder)
    yield from _suspended(Check.SUPERVISOR, "the supervisor", [facts.supervisor])
    yield from _suspended(Check.WORKERS, "a worker", [worker.process for worker in facts.workers])
    for fifo in facts.lost_fifos:
        yield Problem(
            Check.INTAKE,
            f"{fifo} was deleted or replaced, so lines written to it do not arrive; "
            "move away any file in its place, and run 'ptaskd reload'",
        )


def _why_down(facts: Facts) -> str:
    if facts.is_observer:
        return "no host of this store is running; run 'ptaskd start' on one"
    if facts.workers:
        remedy = "then run the batch again" if facts.is_batch else "run 'ptaskd start'"
        return f"the supervisor is gone, and these workers leave after their tasks; {remedy}"
    return BATCH_ENDED if facts.is_batch else DOWN


def _trouble(message: str) -> Problem:
    """The supervisor publishes only the text of its error, as the first release does."""
    if any(sign in message for sign in ("No space left", "is full", "quota exceeded", "File too large")):
        return Problem(Check.DISK, message if ";" in message else f"{message}; make room on the disk")
    is_about_store = any(sign in message for sign in ("PostgreSQL", "tasks.db", " holds "))
    check = Check.STORE if is_about_store else Check.SUPERVISOR
    return Problem(check, message if ";" in message else f"{message}; the pool keeps trying, {_READ_THE_LOG}")


def _suspended(check: Check, role: str, processes: list[Activity | None]) -> Iterator[Problem]:
    pids = [str(process.pid) for process in processes if process and process.is_suspended]
    if len(pids) == 1:
        yield Problem(check, f"{role}, process {pids[0]}, is suspended; run 'kill -CONT {pids[0]}'")
    elif pids:
        first = " for the first of them" if len(pids) > _MOST_PIDS else ""
        yield Problem(
            check, f"{len(pids)} workers are suspended; run 'kill -CONT {' '.join(pids[:_MOST_PIDS])}'{first}"
        )


def _idle_session(store: StoreFacts) -> Iterator[Problem]:
    if store.idle_lock_holder and store.now - store.idle_lock_holder[1] > LONGEST_WAIT:
        backend, _ = store.idle_lock_holder
        yield Problem(
            Check.STORE,
            "a session of PostgreSQL holds the store's lock and does nothing, so the pool stands still; "
            f"end it with 'SELECT pg_terminate_backend({backend})'",
        )


def _late_hooks(store: StoreFacts) -> Iterator[Problem]:
    hooks = store.hooks
    for due_at, subject in (
        (hooks.pool_due_at, "on_finish is"),
        (hooks.task_due_at, "the tasks' --on-finish hooks are"),
    ):
        if due_at is not None and store.now - due_at > LONGEST_HOOK_LAG:
            yield Problem(
                Check.HOOKS,
                f"{subject} {_time(store.now - due_at)} behind; hooks run one at a time, so make them quicker, "
                f"and for one that hangs {_READ_THE_LOG}",
            )
    if hooks.most_failures >= HOOK_FAILURES:
        yield Problem(
            Check.HOOKS,
            f"on_finish has failed {hooks.most_failures} times for one task; for its error, {_READ_THE_LOG}",
        )


# Two looks


def _held(path: str, holder: Activity) -> Problem:
    """The words are those of the supervisor's own error, so that the two count as one problem."""
    return Problem(Check.STORE, Holder(holder.pid, holder.name, holder.is_suspended).describe(path))


def _stuck_lock_holders(first: Facts, last: Facts) -> Iterator[Problem]:
    for path, holder in last.lock_holders:
        if (path, holder) in first.lock_holders and not (holder.is_working or holder.is_suspended):
            yield _held(path, holder)


def _is_in_long_transaction(first: Facts, last: Facts) -> bool:
    """All wait while one process adds a million tasks, say. That is work, and it ends by itself."""
    ticks = {(path, holder.pid): holder.cpu_ticks for path, holder in first.lock_holders}
    return any(
        (path, holder.pid) in ticks and (holder.is_working or holder.cpu_ticks > ticks[path, holder.pid] + 1)
        for path, holder in last.lock_holders
    )


def _silent_supervisor(first: Facts, last: Facts) -> Iterator[Problem]:
    """It is frozen in a way that /proc does not show, or is blocked, or is in another PID namespace."""
    process = last.supervisor
    if process != first.supervisor or (process and (process.is_suspended or process.state == "R")):
        return
    if first.has_unread_wakeups and last.has_unread_wakeups and last.seconds_since_dispatch > LONGEST_WAIT:
        yield Problem(
            Check.SUPERVISOR,
            f"the supervisor{f', process {process.pid},' if process else ''} does not respond; "
            "see whether it is frozen or waits for its disk or its stderr, or else run 'ptaskd restart'",
        )


def _missing_workers(first: Facts, last: Facts) -> Iterator[Problem]:
    """While a reload or a scale replaces workers, their PIDs keep changing."""
    before, now = (
        [(each.slot, each.process and each.process.pid) for each in facts.workers] for facts in (first, last)
    )
    if before == now and len(now) < last.workers_wanted and not (first.is_changing or last.is_changing):
        yield Problem(
            Check.WORKERS,
            f"the pool has {len(now)} of its {plural(last.workers_wanted, 'worker')}; for the cause, {_READ_THE_LOG}",
        )


def _waiting_task(first: Facts, before: StoreFacts, last: Facts, store: StoreFacts) -> Iterator[Problem]:
    task = store.startable
    if task is None or task != before.startable or store.now - task.since <= LONGEST_WAIT:
        return
    if any(facts.is_changing or facts.is_gate_closed for facts in (first, last)):
        return
    if last.has_gates and last.seconds_since_commit <= LONGEST_WAIT:  # the pool looks at a closed gate once a second
        return
    if idle := set.intersection(*({each.slot for each in facts.workers if each.is_idle} for facts in (first, last))):
        yield Problem(
            Check.DISPATCH,
            f"task {task.task} has been ready for {_time(store.now - task.since)} beside "
            f"{plural(len(idle), 'idle worker')}; if no other problem explains that, run 'ptaskd reload'",
        )


def _backlogs(before: StoreFacts, last: Facts, store: StoreFacts) -> Iterator[Problem]:
    """A long spool is no problem as long as it moves."""
    positions = {(each.stream, each.position) for each in before.backlogs}
    for queue, stream, position, written_at in store.backlogs:
        if (stream, position) in positions and min(store.now - written_at, last.seconds_since_commit) > LONGEST_WAIT:
            yield Problem(
                Check.INTAKE,
                f"lines for the queue {queue} have waited in the spool for {_time(store.now - written_at)} without "
                "becoming tasks; they are safe, and if no other problem explains that, run 'ptaskd reload'",
            )


def _time(seconds: float) -> str:
    return show_duration(round(seconds))
