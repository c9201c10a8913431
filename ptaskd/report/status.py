"""What `status` prints."""

from collections.abc import Iterator

from ptaskd.model.status import Status
from ptaskd.model.task import printable
from ptaskd.report import text


def status_lines(status: Status, width: int | None, colour: bool) -> Iterator[str]:
    for slot, pid, task in status.workers:
        line = f"Worker {slot} active, PID {pid or 'unknown'}"
        yield text.clip(f"{line}, task {task.id}: {text.label_of(task)}" if task else line, width)
    for host in status.hosts or ():
        how = f"{host.running} of {text.plural(host.workers, 'worker')} busy" if host.alive else "down"
        yield f"Host {printable(host.name)}: {how}"
    if status.paused:
        yield f"Paused: {', '.join(status.paused)}"
    if status.counts is None:
        yield "Tasks: unknown"
    else:
        yield "Tasks: " + ", ".join(f"{count} {state}" for state, count in status.counts.items())
    verdict = f"OK: {len(status.workers)}/{status.workers_wanted}" if status.running else "NOK"
    yield text.paint(verdict, ("32" if status.running else "31") if colour else None)
