"""The Prometheus text format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.health import Check
from ptaskd.model.status import BUCKETS, Histogram, QueueStats, Status

_OWN_LABELS = ("queue", "state", "host", "health_check", "le", "quantile")


class Sample(NamedTuple):
    value: float
    labels: Mapping[str, str] = {}
    suffix: str = ""


class Metric(NamedTuple):
    name: str
    kind: str
    description: str
    samples: Sequence[Sample]


def parse_labels(given: Sequence[str]) -> dict[str, str]:
    """Labels for every sample, from the user's NAME=VALUE words."""
    labels = {}
    for word in given:
        name, _, value = word.partition("=")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or not value:
            raise UsageError(f"--label {word!r} needs the form NAME=VALUE, such as pool=thumbs")
        if name in _OWN_LABELS:
            raise UsageError(f"--label: the metrics use {name!r} themselves; choose another name")
        labels[name] = value
    return labels


def metric_lines(
    status: Status, queues: Sequence[QueueStats], respawns: int | None, common: Mapping[str, str]
) -> Iterator[str]:
    for name, kind, description, samples in (*_pool_metrics(status, respawns), *_queue_metrics(queues)):
        yield f"# HELP ptaskd_{name} {description}"
        yield f"# TYPE ptaskd_{name} {kind}"
        for value, labels, suffix in samples:
            pairs = ",".join(f'{label}="{_escape(content)}"' for label, content in {**common, **labels}.items())
            yield f"ptaskd_{name}{suffix}{f'{{{pairs}}}' if pairs else ''} {value}"


def _pool_metrics(status: Status, respawns: int | None) -> Iterator[Metric]:
    yield Metric("up", "gauge", "Whether the supervisor runs.", [Sample(int(status.running))])
    yield Metric("healthy", "gauge", "Whether the pool can do its work.", [Sample(int(status.health.ok))])
    failing = {problem.check for problem in status.health.problems}
    checks = [Sample(int(check in failing), {"health_check": check}) for check in Check]
    yield Metric("problem", "gauge", "Whether a check of the pool's health fails.", checks)
    yield Metric("workers_live", "gauge", "Workers that are alive.", [Sample(len(status.workers))])
    if status.workers_wanted is not None:
        yield Metric("workers_wanted", "gauge", "Workers that the pool should have.", [Sample(status.workers_wanted)])
    if respawns is not None:
        yield Metric("worker_respawns_total", "counter", "Workers that died and were replaced.", [Sample(respawns)])
    if hosts := [Sample(int(each.alive), {"host": each.name}) for each in status.hosts or ()]:
        yield Metric("host_up", "gauge", "Whether a host that shares the store holds its lease.", hosts)


def _queue_metrics(queues: Sequence[QueueStats]) -> Iterator[Metric]:
    stored = [Sample(n, {"queue": each.name, "state": state}) for each in queues for state, n in each.counts.items()]
    yield Metric("tasks", "gauge", "Tasks in the store.", stored)
    ended = [Sample(n, {"queue": each.name, "state": state}) for each in queues for state, n in each.ended.items()]
    yield Metric("tasks_ended_total", "counter", "Tasks that have ended, pruned ones too.", ended)
    paused = [Sample(int(each.paused), {"queue": each.name}) for each in queues]
    yield Metric("queue_paused", "gauge", "Whether a queue is paused.", paused)
    ages = [Sample(round(each.oldest_ready, 3), {"queue": each.name}) for each in queues]
    yield Metric("oldest_ready_task_age_seconds", "gauge", "The longest that a queued task has been ready.", ages)
    waits = [sample for each in queues for sample in _histogram(each.name, each.wait)]
    yield Metric("task_wait_seconds", "histogram", "From ready to started, for each attempt.", waits)
    runs = [sample for each in queues for sample in _histogram(each.name, each.run)]
    yield Metric("task_run_seconds", "histogram", "From started to ended, for each attempt.", runs)


def _histogram(queue: str, histogram: Histogram) -> Iterator[Sample]:
    for bound, count in zip([*map(str, BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True):
        yield Sample(count, {"queue": queue, "le": bound}, "_bucket")
    yield Sample(histogram.total, {"queue": queue}, "_sum")
    yield Sample(sum(histogram.counts), {"queue": queue}, "_count")


def _escape(value: str) -> str:
    valid = value.encode(errors="replace").decode()
    return valid.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
