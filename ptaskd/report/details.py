"""What `show` prints: one task, why it waits, and each of its attempts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ptaskd.model.escaping import printable
from ptaskd.model.task import Attempt, State, Task
from ptaskd.model.units import show_duration, show_size
from ptaskd.report import text

_MOST_PARENTS = 20
_OPTIONS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "timeout": ("Timeout", show_duration),
    "idle_timeout": ("Idle limit", lambda seconds: f"{show_duration(seconds)} without output"),
    "max_memory": ("Max memory", show_size),
    "max_cpus": ("Max CPUs", "{:g}".format),
    "nice": ("Nice", str),
    "retries": ("Retries", str),
    "ok_exit": ("OK exit", lambda codes: ",".join(map(str, codes))),
    "tty": ("Terminal", lambda _: "yes"),
    "on_finish": ("On finish", str),
}


def details(
    task: Task, attempts: Sequence[Attempt], obstacles: Sequence[str], colour: bool, options: Mapping[str, Any] = {}
) -> Iterator[str]:
    state = text.paint(task.state, text.COLOURS.get(task.state) if colour else None)
    why = "suspended" if task.suspended else task.reason
    yield f"Task {task.id}: {state}" + (f" ({why})" if why else "")
    more = f" and {len(task.after) - _MOST_PARENTS} more" if len(task.after) > _MOST_PARENTS else ""
    fields = [
        ("Error", task.error),
        *(("Waiting", obstacle) for obstacle in obstacles),
        ("Name", task.name),
        ("Command", text.command_of(task)),
        *(("Param", f"{name}={value}") for name, value in task.params.items()),
        ("Directory", task.cwd),
        ("Queue", task.queue),
        ("Priority", str(task.priority) if task.priority else None),
        ("After", ", ".join(map(str, task.after[:_MOST_PARENTS])) + more),
        ("Needs", ", ".join(f"{name}={count}" for name, count in task.resources.items())),
        ("Holds" if task.state is State.RUNNING else "Last held", text.show_grants(task.grants)),
        *describe_options(options),
        ("Submitted", text.local(task.submitted_at)),
        ("Finished", text.local(task.finished_at) if task.finished_at else None),
    ]
    yield from (f"  {title:<10} {printable(value)}" for title, value in fields if value)
    for attempt in attempts:
        yield ""
        yield from _attempt(attempt, task.suspended)


def describe_options(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A title and a value for each option that is worth showing. The environment is never one of them."""
    return [(title, show(options[key])) for key, (title, show) in _OPTIONS.items() if options.get(key)]


def describe_outcome(attempt: Attempt, is_suspended: bool) -> str:
    how = "suspended" if is_suspended else "running"
    if attempt.finished_at:
        how = attempt.error or "succeeded"
    if attempt.exit_code and not attempt.reason:
        how += f", with exit code {attempt.exit_code}"
    return how


def _attempt(attempt: Attempt, is_suspended: bool) -> Iterator[str]:
    yield f"Attempt {attempt.number}: {describe_outcome(attempt, is_suspended)}"
    yield f"  {'Started':<10} {text.local(attempt.started_at)}, on worker {attempt.worker} of {printable(attempt.host)}"
    if attempt.finished_at:
        used = [show_duration((attempt.finished_at - attempt.started_at).total_seconds())]
        if attempt.cpu_time is not None:
            used.append(f"CPU time {show_duration(attempt.cpu_time)}")
        if attempt.peak_memory is not None:
            used.append(f"peak memory {show_size(attempt.peak_memory)}")
        yield f"  {'Took':<10} {', '.join(used)}"
