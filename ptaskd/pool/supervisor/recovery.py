"""Recovery: making a slot safe to fill after its worker has gone, however it went.

The task is queued again only after every process of the worker's attempt is gone. That order is why two
attempts of a task never run at once.
"""

from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.errors import PtaskdError
from ptaskd.execution.output import STREAMS, Reader
from ptaskd.ipc import slot_notes
from ptaskd.ipc.log import WARNING
from ptaskd.ipc.machine import INITIAL_PID_NAMESPACE
from ptaskd.ipc.slots import Slots
from ptaskd.model.calls import INLINE_LIMIT
from ptaskd.model.task import Claim, Outcome, Reason
from ptaskd.pool.pool import Pool
from ptaskd.pool.process_membership import runs_in_another_pool
from ptaskd.store import Store
from ptaskd.system import delegation
from ptaskd.system.attempt_processes import AttemptProcesses, processes_of
from ptaskd.system.cgroup import Cgroup

_KILL_TIMEOUT = 0.2
_CRASH = Outcome(Reason.INTERRUPTED, "its worker died", crashed=True)


def leftover_processes(paths: Paths, slots: Slots, index: int) -> AttemptProcesses | None:
    """The processes of the attempt that a vacated slot's note names, unless they are another pool's."""
    note = slot_notes.read(slots, index)
    if note is None or note.outcome or note.copied:
        return None
    if note.copied is None and runs_in_another_pool(paths, note.token, shared_store=False):
        return None
    return processes_of(note.token, note.leader, _cgroup_of_slot(index))


def _cgroup_of_slot(index: int) -> Cgroup | None:
    """Only the supervisor has the subtree. When that dies, systemd kills all that is in it."""
    return delegation.subtree.worker(index) if delegation.subtree else None


def end_processes(paths: Paths, slots: Slots, index: int) -> bool:
    """Kill a slot's leftover processes, without the store. False if one is, or may be, still there."""
    if _ran_outside_container(slots, index):
        return False
    return (tree := leftover_processes(paths, slots, index)) is None or tree.kill(_KILL_TIMEOUT)


def refuse_unseen_attempts(slots: Slots) -> None:
    """From inside a container we can neither end an attempt that runs outside it, nor see that it has ended."""
    if any(slots.holder(index) is None and _ran_outside_container(slots, index) for index in slots.indexes()):
        raise PtaskdError(
            "the pool died outside this container, and its tasks may still run there; run 'ptaskd stop' there first"
        )


def _ran_outside_container(slots: Slots, index: int) -> bool:
    """Only the initial PID namespace counts. Any other is taken to be a container that ended with its processes."""
    note = slot_notes.read(slots, index)
    return note is not None and not note.copied and note.other_namespace == INITIAL_PID_NAMESPACE


def recover(pool: Pool, store: Store, slots: Slots, index: int, claims: list[Claim]) -> bool:
    """Record the end of the `claims` that the store has for a vacated slot. False if a process of one is left."""
    note = slot_notes.read(slots, index)
    for claim in claims:
        known = note if note and note.token == claim.token else None
        if not known and not _end_by_token(pool, claim, index):
            return False
        outcome = _CRASH
        if known and known.outcome:
            outcome = _with_value(pool.paths, store, claim, _with_empty_streams(pool.paths, claim, known.outcome))
        with store.transaction():
            store.reservations.settle()  # the task may be next again, or its failure may stop a batch
            state = store.attempts.finish(claim, outcome)
        pool.observer.changed([claim.id])
        pool.log.write(
            f"task {claim.id} attempt {claim.attempt} was left by worker {index}; the task is now {state}",
            WARNING,
        )
    if delegation.subtree:
        delegation.subtree.worker(index).dissolve_into(delegation.subtree.pool)
    slots.set_note(index, {})
    slots.remove_pid_file(index)
    return True


def _with_empty_streams(paths: Paths, claim: Claim, outcome: Outcome) -> Outcome:
    """A note holds no output. A stream that has no file either was empty."""
    directory = paths.attempt_output(claim.id, claim.token)
    stdout, stderr = (None if Reader(directory, stream).has_files() else b"" for stream in STREAMS)
    return outcome._replace(stdout=stdout, stderr=stderr)


def _with_value(paths: Paths, store: Store, claim: Claim, outcome: Outcome) -> Outcome:
    """A note holds no value of a call either. That is in a file, which the worker may not have published."""
    with suppress(FileNotFoundError, NotADirectoryError):
        with open(paths.call_result(claim.id, claim.token), "rb") as file:
            if len(value := file.read(INLINE_LIMIT + 1)) <= INLINE_LIMIT:
                return outcome._replace(value=value)
        store.payloads.publish_result(claim.id, claim.token)
    return outcome


def _end_by_token(pool: Pool, claim: Claim, index: int) -> bool:
    """Kill an attempt that has no note: the note was lost or never written, or the store is a copy."""
    if runs_in_another_pool(pool.paths, claim.token, shared_store=pool.settings.store is not None):
        return True
    return processes_of(claim.token, None, _cgroup_of_slot(index)).kill(_KILL_TIMEOUT)


def reclaim_from_silent_hosts(pool: Pool, store: Store) -> None:
    """Queue again the tasks of hosts whose lease has ended. Those hosts have ended the attempts, if they could."""
    with store.transaction() as transaction:
        store.reservations.release_silent_hosts(transaction)
        lost = [
            (host, claim) for host, before in store.hosts.silent() for claim in store.attempts.running(host, before)
        ]
        store.attempts.finish_all(
            [
                (claim, Outcome(Reason.INTERRUPTED, f"host {host} was silent for its whole lease"))
                for host, claim in lost
            ]
        )
    for host, claim in lost:
        pool.log.write(f"task {claim.id} attempt {claim.attempt} is given up: host {host} is silent", WARNING)
