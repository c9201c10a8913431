"""Calls of an Executor: the writer that has a caller make them, and the verdict on their futures."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Queue
from typing import NamedTuple

import ptaskd
from chaosrun.caller import describe_outcome, describe_value
from chaosrun.checker import Violation
from chaosrun.function import argument_of
from chaosrun.workload import Line
from chaosrun.writers import Writer

_SECONDS_TO_RESOLVE = 5
"""How long a future may stay open after its task has ended."""


class Outcome(NamedTuple):
    """What the future of a task gave in the process `pid`."""

    pid: int
    task: int
    text: str


def read_outcomes(root: Path) -> list[Outcome]:
    *entries, _ = (root / "futures").read_text().split("\n")
    return [Outcome(int(pid), int(task), text) for pid, task, text in (entry.split(" ", 2) for entry in entries)]


class CallWriter(Writer):
    """A call is accepted once its `task_id` has returned. Any other is `in_doubt`, and is made again as a new line.

    A caller that was killed is replaced, and the new one asks `Client.future` for the values that are missing.
    """

    def __init__(self, batches: Queue[list[Line]], directory: Path, environment: dict[str, str]) -> None:
        super().__init__(batches, directory.parent)
        self._directory = directory
        self._environment = environment
        self._caller: subprocess.Popen[bytes] | None = None
        self._followed: set[int] = set()
        """The tasks for which the present caller has a future."""
        self.lines_by_task: dict[int, Line] = {}
        self.in_doubt: list[Line] = []
        self.crashes: list[int] = []
        """The exit codes of the callers that ended without being killed."""

    def write(self, batch: list[Line]) -> None:
        """Leaves in `batch` the lines that were accepted."""
        waiting = batch.copy()
        batch.clear()
        while waiting:
            caller, unconfirmed = self._send(waiting), []
            for line in waiting:
                if (answer := caller.stdout.readline()).strip().isdigit():
                    self.lines_by_task[int(answer)] = line
                    self._followed.add(int(answer))
                    batch.append(line)
                else:
                    unconfirmed.append(line)
            if not answer:
                caller.wait()
            self.in_doubt += unconfirmed
            waiting = [line.again() for line in unconfirmed]

    def kill_caller(self) -> None:
        if caller := self._caller:
            caller.kill()
            caller.wait()

    def open_futures(self) -> set[int]:
        """The tasks whose futures a living caller still waits for."""
        if not self._caller or self._caller.poll() is not None:
            return set()
        return self._followed - {each.task for each in read_outcomes(self._root) if each.pid == self._caller.pid}

    def _send(self, lines: list[Line]) -> subprocess.Popen[bytes]:
        follow = []
        if not self._caller or self._caller.poll() is not None:
            self._replace_caller()
            self._followed = self.lines_by_task.keys() - _returned(read_outcomes(self._root))
            follow = sorted(self._followed)
        order = {"calls": [(line.number, line.behaviour) for line in lines], "follow": follow}
        with suppress(BrokenPipeError):
            self._caller.stdin.write(json.dumps(order).encode() + b"\n")
        return self._caller

    def _replace_caller(self) -> None:
        if self._caller:
            self._caller.communicate()
            if self._caller.returncode != -signal.SIGKILL:
                self.crashes.append(self._caller.returncode)
        with open(self._root / "callers.log", "ab") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            command = [sys.executable, "-m", "chaosrun.caller"]
            self._caller = subprocess.Popen(command, cwd=self._directory, env=self._environment, **streams)


def check_callers(writer: CallWriter, client: ptaskd.Client) -> Iterator[Violation]:
    """For when every task has ended, and before the caller is ended."""
    for code in writer.crashes:
        yield Violation("stuck", f"a caller exited with {code}; see callers.log")
    if not (tasks := writer.open_futures()):
        return
    deadline = max(task.finished_at.timestamp() for task in client.list(*tasks)) + _SECONDS_TO_RESOLVE
    while (tasks := writer.open_futures()) and time.time() < deadline:
        time.sleep(0.05)
    for task in sorted(tasks):
        yield Violation("hung", f"the future of task {task} was open {_SECONDS_TO_RESOLVE} s after the task had ended")


def check_values(
    root: Path, client: ptaskd.Client, lines_by_task: Mapping[int, Line], may_fail: Collection[int]
) -> Iterator[Violation]:
    """A task in `may_fail` was cancelled or saw three crashes, so a future from before its retry may say that."""
    outcomes = [each for each in read_outcomes(root) if each.task in lines_by_task]
    for task in lines_by_task.keys() - _returned(outcomes):
        if (future := client.future(task)).done():  # a task that never ended is reported as lost
            outcomes.append(Outcome(0, task, describe_outcome(future)))
    for pid, task, text in outcomes:
        is_excused = pid and task in may_fail and text.startswith("raised TaskFailed")
        if text != (expected := describe_value(argument_of(lines_by_task[task].number)[::-1])) and not is_excused:
            yield Violation("wrong-value", f"the future of task {task} {text}, and should have {expected}")


def _returned(outcomes: list[Outcome]) -> set[int]:
    return {each.task for each in outcomes if each.text.startswith("returned")}
