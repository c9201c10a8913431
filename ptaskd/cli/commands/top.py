"""ptaskd top"""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    Duration,
)
from ptaskd.cli.output import write_lines
from ptaskd.cli.pool import open_session
from ptaskd.client.status import read_status_with
from ptaskd.client.usage import UsageMeter
from ptaskd.errors import PtaskdError, StoreError, UsageError, describe
from ptaskd.model.health import Check, Health, Problem
from ptaskd.model.status import Snapshot
from ptaskd.model.task import State
from ptaskd.report import text
from ptaskd.report.progress import MovingRate
from ptaskd.system.signals import Signals

_FAILURES_SHOWN = 5
_RATES_KEPT = 500
_EXIT_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


@click.command(cls=Command)
@click.option(
    "--interval",
    metavar="DURATION",
    type=Duration(),
    default="1s",
    help="The time between updates of the screen. [default: 1s]",
)
def top(interval: float) -> None:
    """Watch the workers, the queues and the latest failures live.

    \b
    Examples:
      ptaskd top
      ptaskd top --interval 5s

    Press q to quit. If stdout is not a terminal, it prints the screen once and exits.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.control import Control

    from ptaskd.report.top import frame

    if interval < 0.1:
        raise UsageError("--interval must be at least 100ms")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    cell_len("界")  # rich loads its tables late, and root may by then have become a user who cannot read them
    sampler = Sampler()
    snapshot = sampler.sample()
    if not text.is_screen(sys.stdout):
        rows = Console(width=100).render_lines(frame(snapshot, 100, None))
        write_lines("".join(piece.text for piece in row).rstrip() for row in rows)
        if snapshot.status.counts is None:
            raise StoreError(next(said for check, said in snapshot.status.health.problems if check is Check.STORE))
        return
    console, signals = Console(), Signals(signal.SIGWINCH, signal.SIGTSTP, *_EXIT_SIGNALS)
    caught = {int(signal.SIGTSTP)}
    while caught == {signal.SIGTSTP}:
        with _keyboard() as keys, console.screen() as screen:
            due = time.monotonic() + interval
            while not (caught := signals.take() - {signal.SIGWINCH}):
                if time.monotonic() >= due:
                    snapshot, due = sampler.resample(snapshot), time.monotonic() + interval
                columns, lines = os.get_terminal_size(sys.stdout.fileno())
                console.size = (columns or 80, lines or 24)
                with console:  # one write, so that nothing flickers
                    console.control(Control.home())
                    screen.update(frame(snapshot, *console.size))
                if _wait_for_quit_key(keys, signals, due):
                    return
        if caught == {signal.SIGTSTP}:
            signal.raise_signal(signal.SIGSTOP)
    sys.exit(128 + min(caught & _EXIT_SIGNALS))


class Sampler:
    """Opens the pool anew for each snapshot, so that it follows a reload or a restart. It remembers only rates."""

    def __init__(self) -> None:
        self._meter = UsageMeter()
        self._average = MovingRate()
        self._rates: deque[float] = deque(maxlen=_RATES_KEPT)
        self._last: tuple[float, int] | None = None

    def sample(self) -> Snapshot:
        with open_session() as session:
            store = session.store
            found, details = read_status_with(
                session.paths,
                session.settings,
                store,
                lambda: (store.stats.queues(), store.queries.next_and_latest(0, _FAILURES_SHOWN, [State.FAILED])),
            )
        queues, failures = details or ([], [])
        average = self._update_rates(sum(sum(queue.ended.values()) for queue in queues)) if details else 0.0
        usage = self._meter.read(found.workers)
        return Snapshot(
            datetime.now(UTC), session.paths.directory, found, usage, queues, failures, list(self._rates), average
        )

    def _update_rates(self, ended: int) -> float:
        """Returns the recent average."""
        now = time.monotonic()
        if self._last:
            then, ended_before = self._last
            self._rates.append(max(0, ended - ended_before) / (now - then))
        self._last = now, ended
        return max(0.0, self._average.update(ended, now))

    def resample(self, last: Snapshot) -> Snapshot:
        """While the pool cannot be opened, the frame gives the reason in place of the numbers that came from it."""
        try:
            return self.sample()
        except (PtaskdError, OSError) as error:
            workers = [worker._replace(task=None) for worker in last.status.workers]
            unknown = last.status._replace(
                workers=workers, counts=None, paused=None, hosts=None, resources=None, warnings=[describe(error)]
            )._replace(health=Health(last.status.running, [Problem(Check.STORE, describe(error))]))
            return last._replace(status=unknown, queues=[])


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """If stdin is a terminal, make it deliver keys at once and without echo. Yields the descriptors to watch."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _wait_for_quit_key(keys: list[int], signals: Signals, due: float) -> bool:
    """Sleep until a key, a signal or the time `due`. Returns whether the user has quit."""
    readable, _, _ = select.select([*keys, signals.fileno()], [], [], max(0.0, due - time.monotonic()))
    if 0 not in readable:
        return False
    typed = os.read(0, 64)
    return not typed or b"q" in typed.lower()
