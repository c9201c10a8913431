"""What every database engine does: it begins transactions, lets inner blocks join them, and ends them."""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ptaskd.config.paths import Paths
from ptaskd.ipc.wakeup import Broadcast, WakeupPipe
from ptaskd.store.transaction import Access, Transaction

ACTIVITY_INTERVAL = 0.4
"""A process that commits tells the supervisor at most this often, in seconds, so that it syncs."""

_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


class Database(ABC):
    """Use as `with database.read() as transaction:`, or likewise with `write` or `unlocked_write`.

    An inner block joins the outer transaction, and raises RuntimeError if it needs more access than that has.
    The exception is a durable write inside a plain one, which makes the whole transaction durable.
    """

    shared: bool
    """Whether pools on other hosts may use the same database."""

    def __init__(self, paths: Paths) -> None:
        self._worker_wakeup = WakeupPipe(paths.worker_wakeup)
        self._supervisor_wakeup = WakeupPipe(paths.supervisor_wakeup)
        self._caller_wakeup = Broadcast(paths.caller_wakeup)
        self._reported_activity_at = 0.0
        self._transaction: Transaction | None = None
        self._deadline: float | None = None
        self._known_migrations = 0

    def read(self) -> AbstractContextManager[Transaction]:
        return self._begin_or_join(Access.READ)

    def write(self, durable: bool = False) -> AbstractContextManager[Transaction]:
        return self._begin_or_join(Access.DURABLE_WRITE if durable else Access.WRITE)

    def unlocked_write(self) -> AbstractContextManager[Transaction]:
        return self._begin_or_join(Access.UNLOCKED_WRITE)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Inside the block, a server that has not answered when `seconds` are up counts as away.

        An inner block cannot outlast an outer one.
        """
        outer, deadline = self._deadline, time.monotonic() + seconds
        self._deadline = deadline if outer is None else min(outer, deadline)
        try:
            yield
        finally:
            self._deadline = outer

    @abstractmethod
    def sync(self, idle: bool = False) -> None:
        """Make every commit so far survive a power cut. With `idle`, also give back scratch space."""

    @abstractmethod
    def shrink(self) -> bool:
        """Give back some space of deleted rows, holding the lock only briefly. Returns whether there is more."""

    def listen(self) -> int | None:
        """A descriptor that turns readable when another host sends a notification. Each call clears it."""
        return None

    def listen_for_calls(self) -> int | None:
        """A descriptor that turns readable when a call starts or ends. None if one may have since the last time."""
        return self._caller_wakeup.listen()

    def stop_listening_for_calls(self) -> None:
        """`close` leaves this undone, since a fork calls it from another thread than the one that listens."""
        self._caller_wakeup.stop_listening()

    def close(self) -> None:
        self._caller_wakeup.stop_sending()
        self._worker_wakeup.close()
        self._supervisor_wakeup.close()

    @abstractmethod
    def _begin(self, access: Access) -> Transaction: ...

    def _begin_or_join(self, access: Access) -> AbstractContextManager[Transaction]:
        if (outer := self._transaction) is None:
            return self._outermost(access)
        if access > outer.access:
            if outer.access is not Access.WRITE:
                raise RuntimeError(f"a {access.name} block cannot join a {outer.access.name} transaction")
            outer.access = access
        return nullcontext(outer)

    @contextmanager
    def _outermost(self, access: Access) -> Iterator[Transaction]:
        blocked = set()
        if access is not Access.READ:  # Ctrl-Z must wait until the write ends, or the whole pool would wait for `fg`
            blocked = _SUSPENDING - signal.pthread_sigmask(signal.SIG_BLOCK, _SUSPENDING)
        try:
            self._transaction = transaction = self._begin(access)
            transaction.known_migrations = self._known_migrations
            try:
                yield transaction
                transaction.prepare_commit()
                self._send_wakeups(transaction)
                transaction.commit()
                self._known_migrations = transaction.known_migrations
            except BaseException:
                transaction.rollback()
                raise
            finally:
                self._transaction = None
        finally:
            if blocked:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _send_wakeups(self, transaction: Transaction) -> None:
        """Wake-ups are sent before the commit, so that no crash can fall between the two.

        The process that wakes has to wait for the store's lock, and so it sees the commit.
        """
        if transaction.wake_callers and not self.shared:  # a caller only reads, so it would not wait for the commit
            transaction.on_commit(self._caller_wakeup.send)
        has_work = transaction.wake_worker if transaction.work_left is None else transaction.work_left
        if has_work:
            self._worker_wakeup.wake()
        now = time.monotonic()
        is_report_due = transaction.counter_changes and now > self._reported_activity_at + ACTIVITY_INTERVAL
        if transaction.wake_supervisor or is_report_due:
            self._reported_activity_at = now
            self._supervisor_wakeup.wake()
