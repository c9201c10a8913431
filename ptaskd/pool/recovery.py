"""Recovery: making a slot safe to fill after its worker has gone, however it went.

The order is the promise. First every process of the worker's attempt is gone; only then is the task
queued again. So two attempts of a task never run at once.
"""

from ptaskd.pool import notes
from ptaskd.pool.context import Pool
from ptaskd.pool.log import WARNING
from ptaskd.process import Tree
from ptaskd.slots import Slots
from ptaskd.store import Store
from ptaskd.task import Claim, Outcome, Reason

_PATIENCE = 0.2
_CRASH = Outcome(Reason.INTERRUPTED, "its worker died", crashed=True)


def remains(slots: Slots, index: int) -> Tree | None:
    """The processes of the attempt that a vacated slot's note tells of."""
    note = notes.read(slots, index)
    return Tree(note.token, note.leader) if note and note.leader and not note.worker_lives else None


def end_processes(slots: Slots, index: int) -> bool:
    """Kill a slot's remains, which needs no store. False if something is still there."""
    return (tree := remains(slots, index)) is None or tree.kill(_PATIENCE)


def recover(pool: Pool, store: Store, slots: Slots, index: int, claims: list[Claim]) -> bool:
    """Settle the `claims` that the store has for a free slot. False if a process of one is still there."""
    note = notes.read(slots, index)
    for claim in claims:
        known = note if note and note.token == claim.token else None
        if not known and not Tree(claim.token, None).kill(_PATIENCE):  # the note is lost, or was never left
            return False
        outcome = (known and known.outcome) or _CRASH
        with store.turn():
            state = store.attempts.finish(claim, outcome)
            pool.observer.recording(store, state)
        pool.observer.recorded(claim)
        pool.log.write(
            f"task {claim.id} attempt {claim.attempt} was left by worker {index}; the task is now {state}",
            WARNING,
        )
    slots.set_note(index, {})
    slots.remove_pid_file(index)
    return True


def reclaim_from_silent_hosts(pool: Pool, store: Store) -> None:
    """Queue again what other hosts ran until their lease ended. They have ended it, if they could."""
    with store.turn():
        lost = [
            (host, claim) for host, before in store.hosts.silent() for claim in store.attempts.running(host, before)
        ]
        for host, claim in lost:
            store.attempts.finish(claim, Outcome(Reason.INTERRUPTED, f"host {host} was silent for its whole lease"))
    for host, claim in lost:
        pool.log.write(f"task {claim.id} attempt {claim.attempt} is given up: host {host} is silent", WARNING)
