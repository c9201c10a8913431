"""Ways to break ptaskd on purpose, to show that the checker can fail.

With this directory on PYTHONPATH, each Python process applies those that PTASKD_SABOTAGE names.
"""

import os
import pkgutil
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from ptaskd.execution.attempt import run_to_end
from ptaskd.execution.output import STREAMS
from ptaskd.model.task import Reason

Wrapper = Callable[..., Any]

SABOTAGES: dict[str, Callable[[], None]] = {}
"""Each is named for the violation that it should bring about."""


def sabotage(violation: str, target: str) -> Callable[[Wrapper], None]:
    """The decorated function is called in place of `target`, and gets the real one first."""

    def apply(wrapper: Wrapper) -> None:
        owner, _, name = target.rpartition(".")
        real = getattr(place := pkgutil.resolve_name(owner), name)
        setattr(place, name, wraps(real)(lambda *arguments, **named: wrapper(real, *arguments, **named)))

    return lambda wrapper: SABOTAGES.update({violation: partial(apply, wrapper)})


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
        run_to_end(real(self, claim), claim.token, [self.capture("unused", stream) for stream in STREAMS])
    return real(self, claim)


@sabotage("needless", "ptaskd.pool.worker.loop.Worker._keep_outcome")
def cut_for_no_reason(real, self, outcome):
    if self._claim.id % 20 == self._claim.attempt == 1:
        outcome = outcome._replace(reason=Reason.INTERRUPTED)
    return real(self, outcome)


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


@sabotage("limit", "ptaskd.model.schedule.Throttle.obstacle")
def ignore_limits(real, self, now):
    return real(self._replace(limit=None), now)


@sabotage("resources", "ptaskd.model.schedule.grant")
def forget_what_is_held(real, needs, resources, held):
    return real(needs, resources, {})


@sabotage("order", "ptaskd.store.after.ParentFinder.find")
def ignore_parents(real, self, options):
    return {}


@sabotage("descriptors", "ptaskd.pool.supervisor.worker_table.WorkerTable.add")
def keep_a_descriptor_of_each_worker(real, self, index, pidfd):
    os.dup(pidfd)
    return real(self, index, pidfd)


@sabotage("left-running", "ptaskd.pool.supervisor.loop.Supervisor.leave")
def leave_a_process(real, self):
    os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    return real(self)


for name in os.environ.get("PTASKD_SABOTAGE", "").split():
    SABOTAGES[name]()
