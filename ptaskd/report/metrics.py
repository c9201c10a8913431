"""The Prometheus text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from ptaskd.overview import BUCKETS, Histogram, QueueFigures, Status

Sample = tuple[str, Mapping[str, str], float]
"""A suffix to the metric's name, labels, and a value."""


def metrics(status: Status, queues: Sequence[QueueFigures], respawns: int) -> Iterator[str]:
    yield from _single("up", "gauge", "Whether the supervisor runs.", status.running)
    yield from _single("workers_live", "gauge", "Workers that are alive.", len(status.workers))
    yield from _single("workers_wanted", "gauge", "Workers that the pool should have.", status.workers_wanted)
    yield from _single("worker_respawns_total", "counter", "Workers that died and were replaced.", respawns)
    yield from _family(
        "tasks",
        "gauge",
        "Tasks in the store.",
        (("", {"queue": each.name, "state": state}, count) for each in queues for state, count in each.counts.items()),
    )
    yield from _family(
        "tasks_ended_total",
        "counter",
        "Tasks that have ended, pruned ones too.",
        (("", {"queue": each.name, "state": state}, count) for each in queues for state, count in each.ended.items()),
    )
    yield from _family(
        "queue_paused",
        "gauge",
        "Whether a queue is paused.",
        (("", {"queue": each.name}, each.paused) for each in queues),
    )
    yield from _family(
        "oldest_ready_task_age_seconds",
        "gauge",
        "How long the oldest task that waits for no time and no other task has waited.",
        (("", {"queue": each.name}, round(each.oldest_ready, 3)) for each in queues),
    )
    waits = (sample for each in queues for sample in _histogram(each.name, each.wait))
    yield from _family("task_wait_seconds", "histogram", "From ready to started, for each attempt.", waits)
    runs = (sample for each in queues for sample in _histogram(each.name, each.run))
    yield from _family("task_run_seconds", "histogram", "From started to ended, for each attempt.", runs)
    if status.hosts:
        hosts = (("", {"host": each.name}, each.alive) for each in status.hosts)
        yield from _family("host_up", "gauge", "Whether a host that shares the store holds its lease.", hosts)


def _single(name: str, kind: str, meaning: str, value: float) -> Iterator[str]:
    return _family(name, kind, meaning, [("", {}, value)])


def _family(name: str, kind: str, meaning: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP ptaskd_{name} {meaning}"
    yield f"# TYPE ptaskd_{name} {kind}"
    for suffix, labels, value in samples:
        pairs = ",".join(f'{label}="{_escape(content)}"' for label, content in labels.items())
        yield f"ptaskd_{name}{suffix}{f'{{{pairs}}}' if pairs else ''} {value + 0}"


def _histogram(queue: str, histogram: Histogram) -> Iterator[Sample]:
    for bound, count in zip([*map(str, BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True):
        yield "_bucket", {"queue": queue, "le": bound}, count
    yield "_sum", {"queue": queue}, histogram.total
    yield "_count", {"queue": queue}, sum(histogram.counts)


def _escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
