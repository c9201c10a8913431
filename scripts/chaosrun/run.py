"""One run: set up the pools, feed them through the faults, let them settle, and gather the evidence."""

import io
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from queue import Queue
from random import Random
from threading import Timer
from typing import Self

import psutil

import ptaskd
from chaosrun import calls, checker, reserving, sabotage, schedule, workload
from chaosrun.calls import CallWriter
from chaosrun.checker import Violation
from chaosrun.faults import HOSTS, LEASE, Fault, Target
from chaosrun.host import WAIT_LIMIT, Host, Stranded, Stuck, kill, marked, until
from chaosrun.journal import Interval, Journal, Progress, read_journal
from chaosrun.probes import MARK
from chaosrun.workload import SETTINGS, WORKERS, Line
from chaosrun.writers import FifoWriter, Submitter, UrgentSubmitter, Writer
from ptaskd.system.process import Process

_HERE = Path(__file__).parent
_BACKLOG = 300
_IDLE_LIMIT = 5
"""The seconds for which tasks may stay queued while none runs. On PostgreSQL, a lease is added."""
_SLACK = 6
"""Descriptors that a process may open late and keep: the log, the queue lock, and four pipes for wake-ups."""
_ROUNDS_OF_DEATHS = 4
"""So that a leak of one descriptor for each death outgrows the slack, and any file that was open at the first count."""
_SECONDS_TO_CLOSE = 5


class Run:
    def __init__(self, root: Path, seed: int, postgres: bool, sabotages: list[str], least_reserved: float) -> None:
        self._root = root
        self._seed = seed
        self._random = Random(seed)
        self._postgres = postgres
        self._sabotages = sabotages
        self._least_reserved = least_reserved
        self._hosts_by_name: dict[str, Host] = {}
        self._urgent = UrgentSubmitter(root)
        self._cleanup = ExitStack()
        self._batches: Queue[list[Line]] = Queue()
        self._calls: Queue[list[Line]] = Queue()
        self._writers: list[Writer] = []
        self._call_writers: list[CallWriter] = []
        self._thaws: list[Timer] = []
        self._progress = Progress(root / "journal")
        self._faults: list[Interval] = []
        self._first_time = 0.0
        self._times: schedule.Times | None = None
        self._lines = self._may_cut = 0
        self._violations: list[Violation] = []
        self.done: Counter[str] = Counter()
        self.stats: dict[str, int] = {}

    def __enter__(self) -> Self:
        shutil.copy(_HERE / "task.sh", self._root)
        os.mkfifo(self._root / "silence")
        (self._root / "journal").touch()
        (self._root / "futures").touch()
        os.environ[MARK] = f"{self._root}/"  # submitted tasks get this process's environment
        environment = {name: value for name, value in os.environ.items() if name != "PTASKD_DIR"}
        environment["PYTHONPATH"] = f"{_HERE / 'startup'}:{_HERE.parent}"
        environment["PTASKD_SABOTAGE"] = " ".join(self._sabotages)
        sabotage.apply(self._sabotages)  # the faults call the client in this process
        if self._postgres:
            self._targets, client_host = self._three_pools(environment)
        else:
            self._targets = [self._target(client_host := Host(self._root / "pool", SETTINGS, environment))]
        self._hosts = [target.host for target in self._targets]
        for host in self._hosts:
            host.settings.write_text(host.settings.read_text() + schedule.settings(self._root))
        for directory in dict.fromkeys([self._hosts[0].directory, client_host.directory]):
            self._call_writers.append(CallWriter(self._calls, directory, environment))
        self._client = ptaskd.Client(client_host.directory)
        self._cleanup.callback(lambda: kill(marked(f"{self._root}/")))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def perform(self, tasks: int, plan: list[Fault]) -> list[Violation]:
        try:
            self._start()
            self._inject_faults(tasks, plan)
            self._settle()
            self._end_schedule()
            self._look_for_leaks()
            self._end_callers()
            self._stop()
        except Stuck as error:
            self._violations.append(Violation(error.violation, str(error)))
        self._check_results(tasks, sum(each.kills for each in plan[: self.done.total()]))
        return self._violations

    def _target(self, host: Host, server: object = None, relay: object = None) -> Target:
        self._hosts_by_name[host.directory.name] = host
        return Target(
            host, self._random, self._hosts_by_name, self._urgent, self._call_writers, self._thaws, server, relay
        )

    def _three_pools(self, environment: dict[str, str]) -> tuple[list[Target], Host]:
        """Each host reaches the server through a relay of its own. The client has no pool and no relay."""
        sys.path.append(str(_HERE.parents[1] / "tests/support"))
        from postgres_server import Relay, Server

        server = self._cleanup.enter_context(Server())
        url, targets = server.new_database(), []
        for name in (f"host-{number}" for number in range(1, HOSTS + 1)):
            relay = self._cleanup.enter_context(Relay(server))
            settings = f'store = "{relay.reroute(url)}"\nhost = "{name}"\nlease = {LEASE}\n{SETTINGS}'
            targets.append(self._target(Host(self._root / name, settings, environment), server, relay))
        return targets, Host(self._root / "client", f'store = "{url}"\nhost = "client"\n{SETTINGS}', environment)

    def _start(self) -> None:
        for host, command in [(host, host.spawn("start")) for host in self._hosts]:
            host.finish(command)
            ways = (True, False) if self._postgres else (True, True, False, False)
            self._writers += [FifoWriter(self._batches, self._root, host, stays) for stays in ways]
        self._writers.append(Submitter(self._batches, self._root, self._client))
        self._writers += self._call_writers
        self._first_time = datetime.fromisoformat(self._client.schedules()[0]["next_at"]).timestamp()
        for writer in self._writers:
            writer.start()

    def _inject_faults(self, tasks: int, plan: list[Fault]) -> None:
        """Before each fault the writers get their next share, so it finds them and the workers busy."""
        batches = list(workload.batches(self._seed, tasks))
        upcoming, given = iter(batches), 0
        for step, fault in enumerate(plan, 1):
            for batch in islice(upcoming, (due := len(batches) * step // len(plan)) - given):
                self._enqueue(batch)
            given, target = due, self._random.choice(self._targets)
            target.sleep_up_to(0.05)
            self._may_cut += fault.cuts
            began = time.time()
            fault.inject(target)
            self._faults.append(Interval(began, time.time()))
            self.done[fault.name] += 1
            until(self._keeps_up, f"the pools to go on after {fault.name}, which was fault {step}", self._progress)
            if sys.stderr.isatty():
                print(f"fault {step} of {len(plan)}", end="\r", file=sys.stderr)
        for batch in upcoming:
            self._enqueue(batch)

    def _enqueue(self, batch: list[Line]) -> None:
        self._lines += len(batch)
        (self._calls if batch[0].is_call else self._batches).put(batch)

    def _keeps_up(self) -> bool:
        with suppress(ptaskd.StoreError):
            unwritten = self._batches.qsize() + self._calls.qsize()
            if unwritten < _BACKLOG / 5 and len(self._client.list(state="queued")) < _BACKLOG:
                return True
        time.sleep(0.03)
        return False

    def _settle(self) -> None:
        """A task that was unlucky enough to see three crashes has failed by right, and is tried again.

        So is one whose cancellation took effect only after the fault had queued the others again.
        """
        self._wait_for_all()
        self._client.retry(state="cancelled")
        self._wait_for_all()
        unlucky = [task for task in self._client.list(state="failed") if task.reason == "interrupted"]
        for task in unlucky:
            if sum(each.reason == "interrupted" for each in self._client.attempts(task)) < 3:
                self._violations.append(Violation("lost", f"task {task.id} was given up before its third crash"))
            self._client.retry(task)
        self._wait_for_all()

    def _end_schedule(self) -> None:
        """The rest of the run needs pools that nothing else wakes."""
        self._times = schedule.Times(self._first_time, time.time())
        for host in self._hosts:
            host.settings.write_text(host.settings.read_text().removesuffix(schedule.settings(self._root)))
        for host, command in [(host, host.spawn("reload")) for host in self._hosts]:
            host.finish(command)
        self._wait_for_all()

    def _end_callers(self) -> None:
        for writer in self._call_writers:
            self._violations += calls.check_callers(writer, self._client)
            writer.kill_caller()

    def _wait_for_all(self) -> None:
        until(
            lambda: not (self._batches.unfinished_tasks or self._calls.unfinished_tasks), "the writers", self._progress
        )
        try:
            for host in self._hosts:
                self._wait_for(ptaskd.Client(host.directory))
        except ptaskd.PtaskdError as error:
            raise Stuck(str(error)) from None

    def _wait_for(self, client: ptaskd.Client) -> None:
        idle_limit, deadline = _IDLE_LIMIT + (LEASE if self._postgres else 0), time.monotonic() + WAIT_LIMIT
        while time.monotonic() < deadline:
            before = self._progress()
            with suppress(ptaskd.WaitTimeout):
                client.wait(timeout=idle_limit)
                return
            queued = [task.id for task in client.list(state="queued") if task.name != schedule.NAME]
            if queued and not client.list(state="running") and self._progress() == before:
                raise Stranded(f"nothing ran for {idle_limit:.0f} s, while the tasks {queued[:10]} were queued")
        raise Stuck("gave up waiting for the last tasks")

    def _look_for_leaks(self) -> None:
        """More tasks must cost a worker no descriptor, and more deaths a supervisor neither that nor a slot."""
        for host in self._hosts:
            ptaskd.Client(host.directory).scale(WORKERS)
            until(lambda host=host: len(host.workers()) == len(host.staying_workers()) == WORKERS, "all workers")
        self._fill_every_slot()
        workers = [worker for host in self._hosts for worker in host.workers()]
        before = {each: _descriptors(each) for each in (*workers, *(host.supervisor() for host in self._hosts))}
        for _ in range(3 * len(workers)):
            self._enqueue([Line(self._lines + 1 + offset, "quick") for offset in range(4)])
        self._wait_for_all()
        self._compare_descriptors({worker: before.pop(worker) for worker in workers})
        for _ in range(_ROUNDS_OF_DEATHS):
            kill([worker for host in self._hosts for worker in host.workers()])
            self._fill_every_slot()
        self._compare_descriptors(before)

    def _fill_every_slot(self) -> None:
        """Every slot must still be able to run a task, all at one moment."""
        count = WORKERS * len(self._hosts)
        with open(self._root / "journal") as journal:
            journal.seek(0, os.SEEK_END)
            for _ in range(count):
                self._enqueue([Line(self._lines + 1, "gathering")])
            entries = io.StringIO()

            def all_have_started() -> bool:
                entries.write(journal.read())
                return entries.getvalue().count("start ") >= count

            until(all_have_started, f"{count} tasks at once")
        (self._root / "dismissed").touch()
        self._wait_for_all()
        (self._root / "dismissed").unlink()

    def _compare_descriptors(self, before: dict[Process, int]) -> None:
        """A process may be in the middle of a sync, so only descriptors that stay open count."""
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process, had in before.items():
            while (has := _descriptors(process)) > had + _SLACK and time.monotonic() < deadline:
                time.sleep(0.01)
            if has > had + _SLACK:
                self._violations.append(Violation("descriptors", f"process {process.pid} had {had}, and has {has}"))

    def _stop(self) -> None:
        for host in self._hosts:
            host.run("stop")
        for process in marked(f"{self._root}/"):
            with suppress(psutil.Error):
                self._violations.append(Violation("left-running", " ".join(psutil.Process(process.pid).cmdline())))

    def _check_results(self, tasks: int, kills: int) -> None:
        journal = read_journal(self._root / "journal")
        stored = self._client.list()
        reasons = {task.id: self._reasons(task) for task in stored}
        scheduled = [task for task in stored if task.name == schedule.NAME]
        accepted = [line for writer in (*self._writers, self._urgent) for line in writer.accepted]
        forfeited = reserving.forfeited_attempts(journal)
        lines = [*accepted, *self._doubtful_calls_that_ran(journal), *(Line(-task.id, "quick") for task in scheduled)]
        self._violations += checker.check(journal.spans, lines, reasons, forfeited)
        self._violations += [Violation("stopped", f"process {each} stayed stopped") for each in journal.stopped]
        self._check_values(journal, reasons)
        if self._times:
            self._violations += schedule.check(self._times, scheduled, journal.looks, self._faults)
        self._violations += reserving.check(journal, reasons, self._given_up(reasons))
        if (share := reserving.reserved_share(journal)) < self._least_reserved:
            self._violations.append(Violation("unreserved", f"only {share:.0%} of the attempts had been reserved"))
        if (cut := sum(each.count("interrupted") for each in reasons.values())) > self._may_cut:
            self._violations.append(Violation("needless", f"{cut} attempts were cut, by faults worth {self._may_cut}"))
        self.stats = {
            "tasks accepted": sum(line.first_number <= tasks for line in accepted),
            "of them calls": sum(line.is_call for line in accepted),
            "calls in doubt": sum(len(writer.in_doubt) for writer in self._call_writers),
            "scheduled tasks": len(scheduled),
            "percent of the attempts reserved": round(100 * share),
            "kills": kills,
            "attempts cut short": cut,
            "attempts forfeited with a lease": len(forfeited),
            "writes refused with EPIPE": sum(writer.refusals for writer in self._writers),
        }

    def _doubtful_calls_that_ran(self, journal: Journal) -> list[Line]:
        """Such a call need not run. If it does, the promises hold for it too."""
        ran = {span.line for span in journal.spans}
        return [line for writer in self._call_writers for line in writer.in_doubt if line.number in ran]

    def _check_values(self, journal: Journal, reasons: dict[int, list[str | None]]) -> None:
        may_fail = {task for note in journal.notes if note.event == "cancelled" for task in note.tasks}
        may_fail |= {task for task, recorded in reasons.items() if recorded.count("interrupted") >= 3}
        for writer in self._call_writers:
            self._violations += calls.check_values(self._root, self._client, writer.lines_by_task, may_fail)

    def _given_up(self, reasons: dict[int, list[str | None]]) -> set[tuple[int, int]]:
        """The attempts that another host has queued again, because theirs was silent for its whole lease."""
        return {
            (task, attempt.number)
            for task, recorded in reasons.items()
            if self._postgres and "interrupted" in recorded
            for attempt in self._client.attempts(task)
            if "was silent" in (attempt.error or "")
        }

    def _reasons(self, task: ptaskd.Task) -> list[str | None]:
        if task.attempts > 1:
            recorded = {attempt.number: attempt.reason for attempt in self._client.attempts(task)}
            return [recorded.get(number, "open") for number in range(1, task.attempts + 1)]
        return [None if task.state == "succeeded" else task.reason or "open"] * task.attempts


def _descriptors(process: Process) -> int:
    if not process.is_alive():
        raise Stuck(f"process {process.pid} of a pool died unprovoked")
    return psutil.Process(process.pid).num_fds()
