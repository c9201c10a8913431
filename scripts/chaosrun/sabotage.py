"""Ways to break ptaskd on purpose, to show that the checker can fail."""

import os
import signal
from collections.abc import Callable, Iterable

from chaosrun.probes import Wrapper, wrap
from ptaskd.execution.attempt import run_to_end
from ptaskd.ipc.journal import End, Start
from ptaskd.model.task import Outcome, Reason
from ptaskd.store import dispatch
from ptaskd.store.schedules import Handled

SABOTAGES: dict[str, list[tuple[str, Wrapper]]] = {}
"""Each is named for the violation that it should bring about."""


def sabotage(violation: str, target: str) -> Callable[[Wrapper], None]:
    """The decorated function is called in place of `target`, and gets the real one first."""
    return lambda wrapper: SABOTAGES.setdefault(violation, []).append((target, wrapper))


def apply(names: Iterable[str]) -> None:
    for name in names:
        for target, wrapper in SABOTAGES[name]:
            wrap(target, wrapper)


@sabotage("lost", "ptaskd.store.enqueue.Enqueuer.ingest")
def drop_lines(real, self, stream, position, drafts):
    return real(self, stream, position, [draft for draft in drafts if not draft.command.endswith(b"13 quick")])


@sabotage("doubled", "ptaskd.store.enqueue.Enqueuer.ingest")
def repeat_lines(real, self, stream, position, drafts):
    drafts = list(drafts)
    return real(self, stream, position, drafts + [draft for draft in drafts if draft.command.endswith(b"7 quick")])


@sabotage("unrecorded", "ptaskd.execution.launcher.Launcher.start")
def run_twice(real, self, claim):
    if claim.id % 50 == 0:
        run_to_end(real(self, claim), claim.token, lambda stream: self.capture("unused", stream))
    return real(self, claim)


@sabotage("needless", "ptaskd.pool.worker.loop.Worker._keep_outcome")
def cut_for_no_reason(real, self, claim, outcome):
    if claim.id % 20 == claim.attempt == 1:
        outcome = outcome._replace(reason=Reason.INTERRUPTED)
    return real(self, claim, outcome)


@sabotage("false-success", "ptaskd.execution.attempt.Attempt.outcome")
def overlook_exit_codes(real, self):
    outcome = real(self)
    return outcome._replace(reason=None) if outcome.reason in (Reason.EXIT, Reason.SIGNAL) else outcome


@sabotage("overlap", "ptaskd.system.attempt_processes.AttemptProcesses.kill")
def spare_the_tasks_of_dead_workers(real, self, timeout):
    return True


@sabotage("too-many", "ptaskd.pool.supervisor.loop.Supervisor.start")
def start_too_many_workers(real, self):
    self.wanted *= 2
    return real(self)


@sabotage("limit", "ptaskd.model.next_task.Throttle.obstacle")
def ignore_limits(real, self, now):
    return real(self._replace(limit=None), now)


@sabotage("resources", "ptaskd.model.next_task.grant")
def forget_what_is_held(real, needs, resources, held):
    return real(needs, resources, {})


@sabotage("order", "ptaskd.store.enqueue._NewTasks.add")
def put_children_first(real, self, transaction, draft):
    if "after" in draft.options:
        options = {name: value for name, value in draft.options.items() if name != "after"}
        draft = draft._replace(options=options | {"priority": 1})
    return real(self, transaction, draft)


@sabotage("descriptors", "ptaskd.pool.supervisor.worker_table.WorkerTable.add")
def keep_a_descriptor_of_each_worker(real, self, index, pidfd):
    os.dup(pidfd)
    return real(self, index, pidfd)


@sabotage("left-running", "ptaskd.pool.supervisor.loop.Supervisor.leave")
def leave_a_process(real, self):
    os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    return real(self)


@sabotage("pause", "ptaskd.store.changes.Changes.set_paused")
def pause_without_revoking(real, self, *arguments, **named):
    self._reservations.revoked = self._reservations._database.write
    self._reservations.settle = lambda: None
    return real(self, *arguments, **named)


@sabotage("pause", "ptaskd.store.dispatch.Dispatch.run")
def keep_the_list_of_a_paused_queue(real, self, request):
    dispatch._PAUSED = "SELECT name FROM queues WHERE 0 = 1"
    return real(self, request)


@sabotage("cancel", "ptaskd.store.changes.Changes.cancel")
def cancel_without_revoking(real, self, *arguments, **named):
    self._reservations.revoked = self._reservations._database.write
    return real(self, *arguments, **named)


@sabotage("priority", "ptaskd.store.enqueue.Enqueuer.submit")
def submit_without_closing_the_list(real, self, *arguments, **named):
    self._reservations.settle = lambda: None
    return real(self, *arguments, **named)


@sabotage("priority", "ptaskd.store.dispatch._place")
def keep_the_list_ahead_of_every_task(real, found):
    return 1, 0


@sabotage("cancel", "ptaskd.model.reserving.list_length")
def reserve_far_ahead(real, *arguments):
    """A list of the usual length may be used up before a slow command has returned, which would hide the fault."""
    return 300


@sabotage("cancel", "ptaskd.model.reserving.has_waited_too_long")
def never_give_the_list_back(real, *arguments):
    return False


@sabotage("charged", "ptaskd.store.reservations._release")
def charge_an_attempt_for_a_reservation(real, transaction, ids):
    for task in ids:
        if task % 10 == 0:
            transaction.run("UPDATE tasks SET attempts = attempts + 1 WHERE id = ?", task)
    return real(transaction, ids)


@sabotage("stranded", "ptaskd.store.reservations._release")
def keep_some_reservations(real, transaction, ids):
    return real(transaction, [task for task in ids if task % 25 != 1])


@sabotage("rerun", "ptaskd.store.recording.Recording.add")
def take_journalled_ends_for_crashes(real, self, records, reserved):
    doomed = {each.token for each in records if type(each) is Start and each.task % 100 == each.attempt == 1}
    crash = Outcome(Reason.INTERRUPTED, "its worker died", crashed=True)
    records = [each._replace(outcome=crash) if type(each) is End and each.token in doomed else each for each in records]
    return real(self, records, reserved)


@sabotage("frozen", "ptaskd.pool.worker.lease.Lease.should_renew")
def leave_renewals_to_the_supervisor(real, self, attempted_at):
    real(self, attempted_at)
    return False


@sabotage("unreserved", "ptaskd.model.reserving.list_length")
def reserve_nothing(real, *arguments):
    return 0


@sabotage("wrong-value", "ptaskd.client.executor.outcomes.read_outcome")
def mix_up_results(real, session, ending):
    outcome = real(session, ending)
    return [b"of another call"] if ending.task % 10 == 0 else outcome


@sabotage("hung", "ptaskd.client.executor.collector.Collector._resolve")
def overlook_the_first_ending(real, self, ending):
    if ending.task != vars(self).setdefault("overlooked", ending.task):
        real(self, ending)


@sabotage("suspend", "ptaskd.system.attempt_processes.AttemptProcesses.suspend")
def suspend_only_the_first_process(real, self):
    for member in self.members()[:1]:
        member.send(signal.SIGSTOP)


@sabotage("stopped", "ptaskd.system.attempt_processes.AttemptProcesses.unsuspend")
def wake_all_but_the_first_process(real, self):
    for member in self.members()[1:]:
        member.send(signal.SIGCONT)


@sabotage("repeated", "ptaskd.store.schedules.Schedules._handle_time")
def add_two_tasks_for_a_time(real, self, *arguments):
    real(self, *arguments)
    return real(self, *arguments)


@sabotage("missed", "ptaskd.store.schedules.Schedules._handle_time")
def record_some_times_without_a_task(real, self, entry, definition, now):
    return Handled(entry.name, now) if int(now) % 2 else real(self, entry, definition, now)
