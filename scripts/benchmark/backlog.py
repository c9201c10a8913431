"""A million tasks: taking them in, and what they cost everything else."""

from collections.abc import Iterator

from benchmark.figures import Figure, at_least, at_most, compare_rates, compare_times, number
from benchmark.pools import EMPTY_FUNCTION, Pool, started
from benchmark.response import command_trial
from benchmark.throughput import PLAIN
from benchmark.timing import clock, expect, medians, until
from benchmark.workspace import WORKERS, Workspace, numbered
from ptaskd import Client

BULK = f'[queues.bulk]\ncall = "{EMPTY_FUNCTION}"\n'

_COMMANDS = {
    ("status",): b"OK: 4/4",
    ("submit", "true"): b"\n",
    ("show", "1"): b"sleep 1000",
    ("list",): b"true",
    ("metrics",): b"ptaskd_",
    ("top",): b"bulk",  # into a pipe, it prints one frame
}


def million(workspace: Workspace) -> Iterator[Figure]:
    """A million lines into a busy pool; commands while they wait, and after they have ended."""
    count = workspace.million
    with started(workspace, settings=BULK) as pool, started(workspace, settings=BULK) as empty:
        for each in (pool, empty):
            each.write(b"sleep 1000\n" * WORKERS)
            until(lambda each=each: each.counts()["running"] == WORKERS, "the workers to be busy")
        seconds = pool.fill(numbered("item {}", count), "bulk.fifo")
        rate = f"{number(count / seconds)} lines/s"
        yield Figure(f"{count:,} lines into a busy pool, until all are queued", seconds, " s", at_most(20), rate)

        pool.run("pause", "bulk")
        for each in (pool, empty):
            each.run("cancel", "--state", "running")
            each.work_through(b"true\n", by_id=True)
        yield from _commands(workspace, pool, empty, f"{count:,} tasks queued")

        seconds, _ = clock(lambda: pool.run("cancel", "--queue", "bulk"))
        expect(pool.counts()["cancelled"], count + WORKERS, "cancelled tasks")
        yield Figure("Cancelling them all", seconds, " s")
        yield from _commands(workspace, pool, empty, f"{count:,} tasks ended")


def blocked(workspace: Workspace) -> Iterator[Figure]:
    """One queue's speed beside a million tasks that are paused, delayed or short of a resource."""
    count, resource = workspace.size(3000, 10), "[resources.gpu]\namount = 1\n"
    lines, backlog = numbered(PLAIN, count), numbered("item {}", workspace.million)
    causes = {"paused": "", "delayed": 'delay = "1d"\n', "short of a resource": "needs = { gpu = 1 }\n"}
    for cause, default in causes.items():
        settings = f"{resource}{BULK}{default}[queues.holder]\n"
        with started(workspace, workers=WORKERS + 1, settings=settings) as pool:
            with started(workspace, workers=WORKERS + 1, settings=settings) as empty:
                for each in (pool, empty):
                    each.run("submit", "--queue", "holder", "--needs", "gpu=1", "sleep 1000")
                if cause == "paused":
                    pool.run("pause", "bulk")
                pool.fill(backlog, "bulk.fifo")
                seconds = medians(workspace.few_rounds, *(each.trial(lines, by_id=True) for each in (pool, empty)))
            expect(pool.counts()["queued"], workspace.million, "tasks that are still blocked")
        what = f"Plain commands beside {workspace.million:,} tasks {cause}, against none"
        yield compare_rates(what, count, *seconds, at_least(0.8))


def submit(workspace: Workspace) -> Iterator[Figure]:
    """Client.submit_many."""
    count = workspace.size(100_000, 50)
    commands = numbered(PLAIN, count).decode().splitlines()

    def trial() -> float:
        with started(workspace) as pool:
            pool.run("pause")
            seconds, tasks = clock(lambda: Client(pool.directory).submit_many(commands))
            expect(([task.command for task in tasks], pool.counts()["queued"]), (commands, count), "submitted tasks")
        return seconds

    [seconds] = medians(workspace.few_rounds, trial)
    yield Figure(f"`Client.submit_many` of {count:,} commands", count / seconds, " tasks/s", at_least(20_000))


def _commands(workspace: Workspace, pool: Pool, empty: Pool, state: str) -> Iterator[Figure]:
    for arguments, printing in _COMMANDS.items():
        seconds = medians(
            workspace.size(9, 1), *(command_trial(each, *arguments, printing=printing) for each in (pool, empty))
        )
        yield compare_times(f"`{arguments[0]}` with {state}, against an empty pool", *seconds, at_most(1.5))
