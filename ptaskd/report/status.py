"""What `status` prints."""

from collections.abc import Iterator

from ptaskd.model.escaping import printable
from ptaskd.model.status import Status
from ptaskd.report import text


def status_lines(status: Status, width: int | None, colour: bool) -> Iterator[str]:
    for slot, pid, task in status.workers:
        line = f"Worker {slot} active, PID {pid or 'unknown'}"
        if task:
            line += f", task {task.id}{' (suspended)' if task.suspended else ''}: {text.label_of(task)}"
        yield text.clip(line, width)
    for host in status.hosts or ():
        how = f"{host.running} of {text.plural(host.workers, 'worker')} busy" if host.alive else "down"
        yield f"Host {printable(host.name)}: {how}"
    if status.paused:
        yield f"Paused: {', '.join(status.paused)}"
    if status.suspended:
        ids = " ".join(map(str, status.suspended))
        yield f"Suspended: {'task' if len(status.suspended) == 1 else 'tasks'} {ids}"
    if status.running:
        yield f"Process tracking: {_tracking(status.cgroup)}"
    if status.counts is None:
        yield "Tasks: unknown"
    else:
        yield "Tasks: " + ", ".join(f"{count} {state}" for state, count in status.counts.items())
    yield text.paint(summary(status), (text.GREEN if is_well(status) else text.RED) if colour else None)


def is_well(status: Status) -> bool:
    return status.running and status.health.ok


def summary(status: Status) -> str:
    if not status.running:
        return "NOK"
    return f"{'OK' if status.health.ok else 'FAILING'}: {len(status.workers)}/{status.workers_wanted}"


def _tracking(controllers: list[str] | None) -> str:
    if controllers is None:
        return "process tree"
    return f"cgroup ({', '.join(controllers) or 'no controllers'})"
