"""What users change: cancel, retry, edit and pause. Each is all or nothing, and returns the ids changed."""

import heapq
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ptaskd.errors import UsageError
from ptaskd.options import overlay
from ptaskd.store import arrivals, graph, lanes, records
from ptaskd.store.database import Database, Row, id_lists
from ptaskd.store.endings import Ended, Endings
from ptaskd.store.hosts import Hosts
from ptaskd.task import ENDED, OPEN, UNSUCCESSFUL, Draft, Kind, Reason, Selection, State

Redraft = Callable[[Draft], Draft]
"""Given a task's kind, command and options, its new kind and command, and its new queue's runner."""

_REOPEN = """UPDATE tasks SET state = 'queued', ending = 0, failures = 0, crashes = 0, cancel_requested = 0,
                 reason = NULL, error = NULL, exit_code = NULL, signal = NULL, finished_at = NULL, ready_at = ?
             WHERE id = ?"""
_TO_REOPEN = "SELECT queue, state, reason, error, unique_key FROM tasks WHERE id = ?"
_ENDED_CHILDREN = """SELECT child, (SELECT reason FROM tasks WHERE id = child) FROM edges
                     WHERE parent = ? AND (SELECT ending FROM tasks WHERE id = child) > 0"""
_COMMAND_GIVEN = "it was rejected, and has a new command since; retry it"


class _DryRun(Exception):
    """Rolls a transaction back."""


class Changes:
    def __init__(self, database: Database, endings: Endings, hosts: Hosts) -> None:
        self._database = database
        self._endings = endings
        self._hosts = hosts

    def cancel(self, selection: Selection, dry_run: bool = False) -> list[int]:
        """Queued tasks end at once. Running ones are marked, for their workers to end."""
        return self._change(lambda: self._cancel(selection), dry_run)

    def retry(self, selection: Selection, dry_run: bool = False) -> list[int]:
        return self._change(lambda: self._retry(selection), dry_run)

    def edit(
        self, selection: Selection, options: Mapping[str, Any], redraft: Redraft, dry_run: bool = False
    ) -> list[int]:
        return self._change(lambda: self._edit(selection, options, redraft), dry_run)

    def set_paused(self, queues: list[str], paused: bool) -> None:
        database = self._database
        with database.write(durable=True):
            for name in queues:
                arrivals.add_queue(database, name)
                database.run("UPDATE queues SET paused = ? WHERE name = ?", int(paused), name)
            database.wake_worker = database.wake_supervisor = not paused

    def _change(self, work: Callable[[], list[int]], dry_run: bool) -> list[int]:
        """A dry run does the real thing and takes it back, so the two cannot differ."""
        try:
            with self._database.write(durable=True):
                changed = work()
                if dry_run:
                    raise _DryRun
                self._database.wake_worker = self._database.wake_supervisor = bool(changed)
        except _DryRun:
            pass
        return sorted(changed)

    def _rows(self, selection: Selection, states: tuple[State, ...], columns: str) -> Iterator[Row]:
        """The selected tasks that are in one of `states`."""
        allowed = tuple(state for state in states if state in (selection.states or states))
        ids = records.select(self._database, selection._replace(states=allowed or selection.states))
        for some in id_lists(ids if allowed else []):
            yield from self._database.rows(f"SELECT {columns} FROM tasks WHERE id IN {some} ORDER BY id")

    def _cancel(self, selection: Selection) -> list[int]:
        queued, running = [], []
        for task, queue, has_dependents, state in self._rows(selection, OPEN, "id, queue, has_dependents, state"):
            if state == State.QUEUED:
                queued.append(Ended(task, queue, has_dependents, State.CANCELLED.value))
            else:
                running.append(task)
        self._endings.end_queued(queued, None, None)
        for some in id_lists(running):
            self._database.run(f"UPDATE tasks SET cancel_requested = 1 WHERE id IN {some}")
        return [task.id for task in queued] + running

    def _retry(self, selection: Selection) -> list[int]:
        database, by_id = self._database, bool(selection.ids or selection.ranges)
        wanted = {task for (task,) in self._rows(selection, ENDED if by_id else UNSUCCESSFUL, "id")}
        waiting, reopened, refusals = sorted(wanted), [], {}
        while waiting:
            task = heapq.heappop(waiting)
            while waiting and waiting[0] == task:
                heapq.heappop(waiting)
            database.foresee(_TO_REOPEN, task)
            database.foresee(graph.PARENTS, task)
            children = database.rows(_ENDED_CHILDREN, task)
            if refusal := self._reopen(task):
                refusals[task] = refusal
                continue
            reopened.append(task)
            refusals.pop(task, None)
            wanted.discard(task)
            for child, reason in children:
                if reason == Reason.DEPENDENCY or child in wanted:
                    heapq.heappush(waiting, child)
        if refused := sorted(refusals.keys() & (selection.ids if reopened else wanted)):
            raise UsageError(f"cannot retry task {refused[0]}: {refusals[refused[0]]}")
        graph.shift_unmet(database, reopened, +1)
        return reopened

    def _reopen(self, task: int) -> str | None:
        """Queue an ended task again, or say why not."""
        database = self._database
        [(queue, state, reason, error, key)] = database.rows(_TO_REOPEN, task)
        if reason == Reason.REJECTED and error != _COMMAND_GIVEN:
            return f"it was rejected; give it a command first, with 'ptaskd edit {task} --command ...'"
        if fatal := graph.fatal(graph.parents_of(database, task)):
            return f"{fatal}; retry that one"
        if key is not None and (twin := arrivals.holder_of_key(database, key)):
            return f"task {twin} is open and has its unique key; wait for that one"
        database.run(_REOPEN, database.now, task)
        database.count(queue, state, -1)
        database.count(queue, "queued")
        return None

    def _edit(self, selection: Selection, given: Mapping[str, Any], redraft: Redraft) -> list[int]:
        database = self._database
        for (task,) in self._rows(selection, (State.RUNNING,), "id"):
            if task in selection.ids:
                raise UsageError(f"task {task} is running; cancel it, edit it, and retry it")
        if "needs" in given:
            self._hosts.check_needs(given["needs"])
        if "queue" in given:
            arrivals.add_queue(database, given["queue"])
        parents = graph.resolve(database, given)
        edited = [task for (task,) in self._rows(selection, (State.QUEUED, *ENDED), "id")]
        graph.refuse_circles(database, edited, parents)
        for task in edited:
            self._edit_one(task, given, redraft)
            if "after" in given or "after_any" in given:
                self._edit_parents(task, given, parents)
        return edited

    def _edit_one(self, task: int, given: Mapping[str, Any], redraft: Redraft) -> None:
        database = self._database
        [(state, queue, needs, kind, command, stored, reason, digest)] = database.rows(
            "SELECT state, queue, needs, kind, command, options, reason, environment FROM tasks WHERE id = ?",
            task,
        )
        draft = redraft(Draft(Kind(kind), command, json.loads(stored) | {"queue": queue}))
        options = overlay(draft.options, given)
        columns: dict[str, object] = {key: given[key] for key in ("name", "priority") if key in given}
        columns["queue"] = options["queue"]
        wanted = given.get("needs", lanes.parse_needs(needs))
        columns["lane"], columns["needs"] = lanes.columns(options["queue"], wanted)
        columns["kind"], columns["command"] = str(draft.kind), draft.command
        columns["options"] = json.dumps({key: options[key] for key in arrivals.KEPT_OPTIONS if key in options})
        if "at" in given or "delay" in given:
            columns["due_at"] = arrivals.due_at(database, given)
        if given.get("clean_env"):
            columns["environment"] = None
        if "unique" in given:
            if state in OPEN and (twin := arrivals.holder_of_key(database, given["unique"])) not in (
                None,
                task,
            ):
                raise UsageError(f"unique: task {twin} is open and has this key; choose another")
            columns["unique_key"] = given["unique"]
        if reason == Reason.REJECTED and "command" in given:
            columns["error"] = _COMMAND_GIVEN
        assignments = ", ".join(f"{column} = ?" for column in columns)
        database.run(f"UPDATE tasks SET {assignments} WHERE id = ?", *columns.values(), task)
        database.count(queue, state, -1)
        database.count(options["queue"], state)
        if digest is not None and given.get("clean_env"):
            forget_environment(database, digest)

    def _edit_parents(self, task: int, given: Mapping[str, Any], new: graph.Parents) -> None:
        """`after` replaces the parents that must succeed, and `after_any` the others."""
        database = self._database
        old = graph.parents_of(database, task).items()
        kept = {parent: edge for parent, edge in old if ("after" if edge[1] else "after_any") not in given}
        graph.relink(database, task, kept | new)
        parents = graph.parents_of(database, task)  # an earlier edit in this transaction may have ended some
        database.run("UPDATE tasks SET unmet = ? WHERE id = ?", graph.unmet(parents), task)
        [(queue, has_dependents, state)] = database.rows(
            "SELECT queue, has_dependents, state FROM tasks WHERE id = ?", task
        )
        if state == State.QUEUED and (error := graph.fatal(parents)):
            self._endings.end_queued([Ended(task, queue, has_dependents, "failed")], Reason.DEPENDENCY, error)


def forget_environment(database: Database, digest: int) -> None:
    """Delete a stored environment, unless a task still has it."""
    database.run(
        "DELETE FROM environments WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM tasks WHERE environment = ?)",
        digest,
        digest,
    )
