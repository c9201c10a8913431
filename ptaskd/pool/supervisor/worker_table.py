"""The workers as their supervisor sees them: which slots are held, and which need recovery or filling."""

import os
import select
import signal
import time
from contextlib import suppress
from typing import Any

from ptaskd.ipc.log import WARNING
from ptaskd.ipc.slots import ORDER_SIGNAL, SUPERVISOR, Slots, signal_pidfd
from ptaskd.pool.pool import Pool
from ptaskd.pool.supervisor import recovery
from ptaskd.store import Store
from ptaskd.system.descriptors import close_all, is_readable

LEAVE = {"leave": True}
"""The order to finish the running task and leave. With a `grace` instead, the task is ended."""

_TERM_AFTER, _KILL_AFTER = 3.0, 5.0
"""How long after the grace a worker that is still there gets each signal."""


class WorkerTable:
    """A slot is live, vacated (its worker has gone, and may have left an attempt behind) or free.

    Workers of an earlier supervisor count like any other, so the pool never has more than it should.
    """

    def __init__(self, pool: Pool, slots: Slots, poller: select.epoll) -> None:
        self._pool = pool
        self._slots = slots
        self._poller = poller
        self._by_pidfd: dict[int, int] = {}
        self.live: dict[int, dict[str, Any]] = {}
        """The order of each live worker, by slot. It is empty if the worker has none."""
        self._pids: dict[int, int | None] = {}
        self.vacated = set(slots.indexes())
        self.has_checked_store = False
        self._signal_at: dict[int, float] = {}

    def add(self, index: int, pidfd: int) -> None:
        self._poller.register(pidfd, select.EPOLLIN)
        self._by_pidfd[pidfd] = index
        self.live[index] = {}
        self._pids[index] = self._slots.holder(index)
        self.vacated.discard(index)

    def handle_exit(self, descriptor: int) -> int | None:
        """If `descriptor` is a worker's pidfd, vacate its slot. Returns the slot if it had no order to leave."""
        if (index := self._by_pidfd.pop(descriptor, None)) is None:
            return None
        self._poller.unregister(descriptor)
        os.close(descriptor)
        self.vacated.add(index)
        return None if self.live.pop(index) else index

    def find_workers(self) -> None:
        """A vacated slot may turn out to have a worker that another supervisor forked."""
        for index in list(self.vacated):
            if (pidfd := self._slots.pidfd(index)) is not None:
                self.add(index, pidfd)
                self.live[index] = self._slots.order(index)
                signal_pidfd(pidfd, ORDER_SIGNAL)  # the writer of the order may have died before it sent this signal

    def recover(self, store: Store) -> None:
        """Free each vacated slot whose processes are all gone. The processes are killed even if the store fails."""
        if self.has_checked_store and not self.vacated:
            return
        self.find_workers()
        paths, slots = self._pool.paths, self._slots
        clear = [each for each in self.vacated if slots.is_free(each) and recovery.end_processes(paths, slots, each)]
        if SUPERVISOR in slots.held and not self.has_checked_store:
            store.reservations.take_over(is_in_use=bool(slots.workers()))
        store.scoreboard.withdraw(clear)
        with store.transaction():
            store.reservations.settle()
            claims = store.attempts.running()
        if claims and store.hosts.is_name_taken():  # they are the attempts of another pool with our host's name
            claims = []
        if not self.has_checked_store:  # the store may know of slots whose files are gone
            unknown = {claim.worker for claim in claims} - self.vacated - self.live.keys()
            self.vacated |= unknown
            self.has_checked_store, clear = True, [*clear, *unknown]
        for index in clear:
            if recovery.recover(self._pool, store, slots, index, [each for each in claims if each.worker == index]):
                self.vacated.remove(index)

    def has_leftover_processes(self, index: int) -> bool:
        """Whether a process of a vacated slot's attempt is still there."""
        if not self._slots.is_free(index):
            return True
        tree = recovery.leftover_processes(self._pool.paths, self._slots, index)
        return tree is not None and tree.send(0)

    def exclude(self, index: int) -> None:
        """Ignore a slot from now on: its worker gets no order, and nobody waits for it."""
        for pidfd in [pidfd for pidfd, each in self._by_pidfd.items() if each == index]:
            self.handle_exit(pidfd)
        self.vacated.discard(index)

    def is_changing(self) -> bool:
        """Whether a slot awaits recovery, or an idle worker has yet to obey its order."""
        return bool(self.vacated) or any(order and not self._slots.note(index) for index, order in self.live.items())

    def free_slots(self, wanted: int) -> list[int]:
        """The slots to fill now. Surplus workers that are still finishing count against `wanted`."""
        if not self.has_checked_store or (room := wanted - len(self.live) - len(self.vacated)) <= 0:
            return []
        return [index for index in range(1, wanted + 1) if index not in self.live and index not in self.vacated][:room]

    def order(self, order: dict[str, Any], above: int = 0) -> None:
        """Give an order to each worker above a slot, unless its present order ends its task at least as soon."""
        for pidfd, index in self._by_pidfd.items():
            current = self.live[index]
            if index > above and (not current or order.get("grace", float("inf")) < current.get("grace", float("inf"))):
                self._slots.set_order(index, order)
                self.live[index] = order
                signal_pidfd(pidfd, ORDER_SIGNAL, signal.SIGCONT)

    def restore_slot(self, index: int) -> None:
        """Make a slot's file anew, and have its worker take it."""
        self._slots.prepare(index)
        self._slots.set_order(index, self.live.get(index, {}))
        for pidfd, its_index in self._by_pidfd.items():
            if its_index == index:
                signal_pidfd(pidfd, ORDER_SIGNAL)

    def terminate(self) -> None:
        """Send TERM to all workers. This is for when the slot files are gone, so that no order can reach them."""
        for pidfd in self._by_pidfd:
            signal_pidfd(pidfd, signal.SIGTERM, signal.SIGCONT)

    def kill_with_attempts(self) -> None:
        """KILL all workers and then their attempts, without using any path of the pool.

        The slot files that name the attempts were deleted, so they are read through the workers' own descriptors.
        """
        deleted = Slots(self._pool.paths)
        for pidfd, index in self._by_pidfd.items():
            if not is_readable(pidfd) and (slot := _open_slot_of(self._pids[index], index)) is not None:
                deleted.held[index] = slot
            signal_pidfd(pidfd, signal.SIGKILL)
        for pidfd in self._by_pidfd:
            is_readable(pidfd, _KILL_AFTER)
        for index in deleted.held:
            if processes := recovery.leftover_processes(self._pool.paths, deleted, index):
                processes.kill(_KILL_AFTER)
        close_all(deleted.held.values())

    def stop(self, grace: float | None) -> float | None:
        """Order all workers to leave. Call it until none is live. Returns the seconds until the next call is due."""
        self.order(LEAVE if grace is None else {"grace": grace})
        if grace is None:
            return None
        now = time.monotonic()
        for number, after in ((signal.SIGTERM, _TERM_AFTER), (signal.SIGKILL, _KILL_AFTER)):
            self._signal_at[number] = min(self._signal_at.get(number, float("inf")), now + grace + after)
            if now < self._signal_at[number]:
                continue
            for pidfd, index in self._by_pidfd.items():
                self._pool.log.write(f"worker {index} has not left; it gets {number.name}", WARNING)
                signal_pidfd(pidfd, number, signal.SIGCONT)
        return 0.5


def _open_slot_of(worker: int | None, index: int) -> int | None:
    """A descriptor of the slot file that a worker holds, even if that file has lost its name."""
    with suppress(OSError), os.scandir(f"/proc/{worker}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor).removesuffix(" (deleted)").endswith(f"/slots/{index}"):
                    return os.open(descriptor, os.O_RDONLY)
    return None
