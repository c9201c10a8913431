"""The Python API: a method for each task command, of the same name and with its options as keywords."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from ptaskd.client.selection import Filters, Which, parse_id, parse_one, parse_selection, require_selection
from ptaskd.client.session import Session
from ptaskd.client.submission import collect, make_drafter
from ptaskd.config.paths import Paths, find_pool, working_directory
from ptaskd.errors import NoSuchTask, NotRunning, UsageError
from ptaskd.model import options, units
from ptaskd.model.options import Duration, TaskOptions
from ptaskd.model.requests import Action
from ptaskd.model.status import Status
from ptaskd.model.task import Attempt, Draft, Logs, Selection, State, Task

if TYPE_CHECKING:
    from ptaskd.client.executor.executor import Executor
    from ptaskd.client.executor.future import TaskFuture
    from ptaskd.client.executor.task_options import CallOptions
    from ptaskd.client.wait_result import WaitResult
    from ptaskd.intake.drafts import Drafter

Word = str | bytes | os.PathLike[str]
Command = Word | Sequence[Word]
"""A shell line, a data item, or an argv."""


class _RetryKeywords(Filters, TaskOptions, total=False):
    """Both have `name` and `queue`."""


class Client:
    """A pool, running or not. One client serves any number of threads, and survives a fork.

    Tasks are selected by ids, ranges such as `"3-9"`, exact names, `"last"` or Task objects, which add up. The
    keywords `state`, `reason`, `queue` and `name` (a glob) narrow that, and `all=True` selects all. Errors are
    subclasses of PtaskdError. A failed task is a result, not an error.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        """The default is the pool that PTASKD_DIR names, or else the nearest at or above the current directory."""
        directory = directory or os.environ.get("PTASKD_DIR")
        self._paths = Paths(directory) if directory else find_pool(working_directory())

    def __repr__(self) -> str:
        return f"Client({self._paths.directory!r})"

    def submit(self, command: Command, *, wait: bool = False, **given: Unpack[TaskOptions]) -> Task:
        """Add a task, which is on disk when this returns. With `wait`, return only when it has ended."""
        from ptaskd.client.wait import Waiter
        from ptaskd.store.waits import Waits

        with Session(self._paths, strict=True) as session:
            draft, waits = make_drafter(session, given).draft(command), Waits(session.store)
            with session.store.transaction(durable=True):  # or the task could end and be pruned before it is read
                totals = waits.totals()
                task = session.task(session.submit([draft])[0])
            if not wait:
                return task
            with Waiter(session) as waiter:
                waiter.track([task.id], totals)
                ended = _ended(waiter.until_ended())
        return ended[0] if ended else replace(task, state=State.SUCCEEDED, exit_code=0)

    def submit_many(
        self, commands: Iterable[Command | Mapping[str, Any]], **given: Unpack[TaskOptions]
    ) -> builtins.list[Task]:
        """Add all or none. A mapping is like a JSON line: it has `command`, and options that override the keywords."""
        if isinstance(commands, str | bytes):
            raise UsageError("submit_many takes several commands; for one, use submit")
        with Session(self._paths, strict=True) as session:
            drafter = make_drafter(session, given)
            ids = session.submit(collect(_draft(drafter, each, number) for number, each in enumerate(commands, 1)))
            tasks = {task.id: task for task in session.tasks(ids)}
        return [tasks[task] for task in ids if task in tasks]

    def executor(
        self,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        **given: Unpack[CallOptions],
    ) -> Executor:
        """An `Executor` whose calls are tasks of this pool, with these options. They go on if this process ends."""
        from ptaskd.client.executor.executor import Executor

        return Executor._on_running_pool(self._paths, initializer, initargs, max_tasks_per_child, given)

    def future(self, task: int | str | Task) -> TaskFuture[Any]:
        """The future of a call that any process has submitted. For a chunk of several items, its result is a list."""
        from ptaskd.client.executor.following import follow

        return follow(self._paths, parse_id(task))

    def list(self, *which: Which, since: Duration | None = None, **filters: Unpack[Filters]) -> builtins.list[Task]:
        """The selected tasks by id; with no selection, all. `since` leaves out those that ended longer ago."""
        chosen = parse_selection(which, filters, since=since) or Selection()
        with Session(self._paths) as session:
            return [*session.tasks(session.select(chosen))]

    def show(self, task: int | str | Task | None = None) -> Task:
        """One task, as it stands now. A name means its latest task, and the default is the pool's latest."""
        with Session(self._paths) as session:
            return _one(session, task)

    def attempts(self, task: int | str | Task) -> builtins.list[Attempt]:
        """Each run of a task, with its CPU time and peak memory."""
        with Session(self._paths) as session:
            return session.store.queries.attempts(_one(session, task))

    def obstacles(self, task: int | str | Task) -> builtins.list[str]:
        """Why a queued task is not running yet, in sentences."""
        with Session(self._paths) as session:
            return session.obstacles(_one(session, task))

    def logs(
        self,
        *which: Which,
        attempt: int | None = None,
        tail: int | None = None,
        tag: bool = False,
        **filters: Unpack[Filters],
    ) -> Logs:
        """What the selected tasks have printed so far, joined in order of id. `tag` labels each line.

        With no selection it takes the pool's latest task.
        """
        from ptaskd.client.logs import read_output
        from ptaskd.client.tagged_logs import read_tagged

        options.parse_keys({"attempt": attempt, "tail": tail}, {"attempt": options.whole(1), "tail": options.whole(0)})
        with Session(self._paths) as session:
            chosen = parse_selection(which, filters)
            ids = session.select(chosen) if chosen else [_one(session, None).id]
            found = [*(read_tagged if tag else read_output)(session, ids, attempt, tail)]
        return Logs(*(b"".join(data for stream, data in found if stream == each) for each in Logs._fields))

    def results(
        self, *which: Which, sort: str | Sequence[str] | None = None, **filters: Unpack[Filters]
    ) -> builtins.list[dict[str, Any]]:
        """A flat dict for each selected task, or for all: its params, and the JSON object that it printed last.

        `sort` is a key or several, each with `-` before it for the highest first. A line that is too large to be
        read gives a warning.
        """
        import warnings

        from ptaskd.client.results import read_results

        keys = options.parse_keys({"sort": sort}, {"sort": _sort_keys}).get("sort", [])
        notes: builtins.list[str] = []
        with Session(self._paths) as session:
            ids = session.select(parse_selection(which, filters) or Selection())
            found = read_results(session, ids, keys, notes.append)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return [*found.whole_rows()]

    def wait(self, *which: Which, timeout: Duration | None = None, **filters: Unpack[Filters]) -> builtins.list[Task]:
        """Return the selected tasks once they have ended. Raises WaitTimeout, or NotRunning if they cannot.

        With no selection: wait until nothing is open, and return all that ended since the last such wait.
        A task that is pruned meanwhile is left out if it succeeded, and otherwise raises NoSuchTask.
        """
        from ptaskd.client.wait import Waiter

        seconds = options.parse_keys({"timeout": timeout}, {"timeout": units.duration}).get("timeout")
        with Session(self._paths) as session, Waiter(session, seconds) as waiter:
            return _ended(waiter.wait(parse_selection(which, filters)))

    def cancel(self, *which: Which, dry_run: bool = False, **filters: Unpack[Filters]) -> builtins.list[Task]:
        """Queued tasks never start, and running ones are ended. Returns those that were open."""
        chosen = require_selection(parse_selection(which, filters), "cancel")
        with Session(self._paths) as session:
            return [*session.tasks(session.cancel(chosen, dry_run))]

    def suspend(self, *which: Which, dry_run: bool = False, **filters: Unpack[Filters]) -> builtins.list[Task]:
        """Stop every process of running tasks. They keep their workers and resources, and their timeouts pause."""
        return self._request(which, filters, Action.SUSPEND, None, dry_run)

    def unsuspend(self, *which: Which, dry_run: bool = False, **filters: Unpack[Filters]) -> builtins.list[Task]:
        """Let suspended tasks go on."""
        return self._request(which, filters, Action.UNSUSPEND, None, dry_run)

    def signal(
        self, signal: int | str, *which: Which, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> builtins.list[Task]:
        """Send a signal, given by its name or its number, to the process groups of running tasks."""
        from ptaskd.client.requests import parse_signal

        return self._request(which, filters, Action.SIGNAL, parse_signal(signal), dry_run)

    def send(self, task: int | str | Task, text: str | bytes) -> None:
        """Type a line to a running task that has `tty`."""
        from ptaskd.client.requests import send_line

        chosen = require_selection(parse_selection([task], {}), "send to")
        with Session(self._paths) as session:
            send_line(session, chosen, text)

    def retry(
        self,
        *which: Which,
        command: Command | None = None,
        set_name: str | None = None,
        set_queue: str | None = None,
        no_after: bool = False,
        fresh_env: bool = False,
        dry_run: bool = False,
        **given: Unpack[_RetryKeywords],
    ) -> builtins.list[Task]:
        """Queue ended tasks again, with those that failed for depending on them. Returns all of these.

        The options of `edit` change the selected tasks in the same step. `name` and `queue` select.
        """
        changes: dict[str, Any] = {**given, "command": command, "no_after": no_after, "fresh_env": fresh_env}
        filters: Any = {key: changes.pop(key) for key in Filters.__annotations__ if key in changes}
        chosen = require_selection(parse_selection(which, filters), "retry")
        changes |= {"name": set_name, "queue": set_queue}
        with Session(self._paths, strict=any(changes.values())) as session:
            return [*session.tasks(session.retry(chosen, dry_run, changes))]

    def edit(
        self,
        *which: Which,
        where: Filters | None = None,
        command: Command | None = None,
        no_after: bool = False,
        dry_run: bool = False,
        **given: Unpack[TaskOptions],
    ) -> builtins.list[Task]:
        """Change tasks. `name` and `queue` are new values; filters go in `where`.

        Of a running task, only `timeout` and `max_memory` can change.
        """
        chosen = require_selection(parse_selection(which, where or {}), "edit")
        with Session(self._paths, strict=True) as session:
            return [*session.tasks(session.edit(chosen, {**given, "command": command, "no_after": no_after}, dry_run))]

    def pause(self, queue: str | None = None) -> None:
        """Start no more attempts in a queue, or in any. Running tasks go on."""
        with Session(self._paths) as session:
            session.set_paused(queue, True)

    def resume(self, queue: str | None = None) -> None:
        """Go on starting attempts in a queue, or in all."""
        with Session(self._paths) as session:
            session.set_paused(queue, False)

    def prune(
        self,
        *which: Which,
        older_than: Duration | None = None,
        host: str | None = None,
        dry_run: bool = False,
        **filters: Unpack[Filters],
    ) -> builtins.list[int]:
        """Delete ended tasks and their output, except those that an open task depends on. Returns their ids.

        With `host`, forget that host instead, which must have stopped. No task is deleted then.
        """
        from ptaskd.client.pruning import prune_host

        chosen = parse_selection(which, filters, older_than)
        if host is not None:
            with Session(self._paths) as session:
                prune_host(session, host, chosen, dry_run)
            return []
        chosen = require_selection(chosen, "prune")
        with Session(self._paths) as session:
            return session.prune(chosen, dry_run)

    def status(self) -> dict[str, Any]:
        """The workers, the counts and the warnings, as `ptaskd status --json` prints them."""
        try:
            with Session(self._paths) as session:
                return session.status().to_json()
        except NotRunning as error:
            return Status.without_pool(str(error)).to_json()

    def health(self) -> dict[str, Any]:
        """Whether the pool can do its work, as `ptaskd health --json` prints it. Trouble is a result, not an error."""
        from ptaskd.client.health import read_health

        return read_health(self._paths).to_json()

    def schedules(self) -> builtins.list[dict[str, Any]]:
        """Each schedule, its last task and its next time, as `ptaskd schedules --json` prints them."""
        from ptaskd.client.schedules import read_schedules

        with Session(self._paths, strict=True) as session:
            return read_schedules(session)

    def scale(self, workers: int) -> None:
        """Change the number of workers of the running pool. Surplus ones leave after their task."""
        from ptaskd.config.schema import MAX_WORKERS
        from ptaskd.ipc import control

        wanted = options.parse_keys({"workers": workers}, {"workers": options.whole(1, MAX_WORKERS)})
        self._paths.check()
        control.ask(self._paths, {"do": "scale", **wanted})

    def _request(
        self, which: Iterable[Which], filters: Filters, action: Action, argument: object, dry_run: bool
    ) -> builtins.list[Task]:
        chosen = require_selection(parse_selection(which, filters), action)
        with Session(self._paths) as session:
            return [*session.tasks(session.request(chosen, action, argument, dry_run))]


def _one(session: Session, which: int | str | Task | None) -> Task:
    task, _ = session.select_one(None if which is None else parse_one(which))
    return session.task(task)


def _sort_keys(value: object) -> list[str]:
    return [options.text(key) for key in (value if isinstance(value, list | tuple) else [value])]


def _ended(result: WaitResult) -> list[Task]:
    if result.pruned:
        raise NoSuchTask(result.pruned_message)
    return result.tasks


def _draft(drafter: Drafter, command: Command | Mapping[str, Any], number: int) -> Draft:
    try:
        if not isinstance(command, Mapping):
            return drafter.draft(command, None, number)
        own = options.parse_options({key: value for key, value in command.items() if key != "command"})
        return drafter.draft(command.get("command"), own, number)
    except UsageError as error:
        raise UsageError(f"line {number}: {error}") from None
