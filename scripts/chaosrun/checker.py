"""The verdict, from the journal that the tasks wrote. The store is asked only which attempts it admits to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from chaosrun.journal import Span
from chaosrun.workload import MEMORY, NARROW_LIMIT, WORKERS, Line


class Violation(NamedTuple):
    kind: str
    detail: str


def check(
    spans: list[Span], accepted: Iterable[Line], reasons: Mapping[int, list[str | None]], forfeited: Collection[str]
) -> Iterator[Violation]:
    """`reasons` has, for each task, why each attempt on record did not succeed.

    `forfeited` has the tokens of the attempts that need not be on record, because their host lost its lease.
    """
    by_line = defaultdict(list)
    for span in spans:
        by_line[span.line].append(span)
    lines = {line.number: line for line in accepted}
    for number in by_line.keys() - lines.keys():
        yield Violation("unrecorded", f"line {number} ran, though no write of it had returned")
    for line in lines.values():
        yield from _check_line(line, [span for span in by_line[line.number] if span.token not in forfeited], reasons)
        yield from _check_order(line, by_line)
    for running in _moments([span for span in spans if span.line in lines]):
        yield from _check_moment(running, lines)


def _check_line(line: Line, spans: list[Span], reasons: Mapping[int, list[str | None]]) -> Iterator[Violation]:
    if not any(span.events["end"] for span in spans):
        yield Violation("lost", f"line {line.number} was accepted, and never ran to its end")
    if len(tasks := {span.task for span in spans}) > 1:
        yield Violation("doubled", f"line {line.number} became the tasks {sorted(tasks)}")
    if line.behaviour == "outlasting" and len(spans) > 1:
        yield Violation("frozen", f"{spans[0]} was cut short while its supervisor was frozen")
    numbers = Counter((span.task, span.attempt) for span in spans)
    for span in spans:
        recorded = reasons.get(span.task, [])
        if span.events["start"] > 1 or numbers[span.task, span.attempt] > 1 or span.attempt > len(recorded):
            yield Violation("unrecorded", f"{span} ran without an attempt on record")
        elif not all(recorded[: span.attempt - 1]):
            yield Violation("needless", f"{span} ran after an attempt that succeeded")
        elif recorded[span.attempt - 1] is None and not span.events["end"]:
            yield Violation("false-success", f"{span} is on record as succeeded, and never ran to its end")
        if span.entries_while_suspended:
            yield Violation("suspend", f"{span} made {span.entries_while_suspended} entries after suspend had returned")
        if span.events["leak"]:
            yield Violation("descriptors", f"{span} had more than descriptors 0 to 2")
        if len(span.gpus) != line.gpu:
            yield Violation("resources", f"{span} asked for {line.gpu} GPUs and got {span.gpus}")


def _check_order(line: Line, by_line: Mapping[int, list[Span]]) -> Iterator[Violation]:
    for span in by_line[line.number][:1]:
        for parent in line.after:
            before = by_line[parent]
            if not any(each.events["end"] for each in before) or any(each.last > span.first for each in before):
                yield Violation("order", f"{span} began before line {parent} had succeeded")


def _moments(spans: list[Span]) -> Iterator[list[Span]]:
    """At the start of each attempt, those that run. The new one comes last."""
    running: list[Span] = []
    for span in spans:
        running = [*(each for each in running if each.last > span.first), span]
        yield running


def _check_moment(running: list[Span], lines: Mapping[int, Line]) -> Iterator[Violation]:
    *others, new = running
    line, here = lines[new.line], [each for each in running if each.host == new.host]
    for twin in (each for each in others if each.task == new.task):
        yield Violation("overlap", f"{new} ran at once with {twin}")
    if len(here) > WORKERS:
        yield Violation("too-many", f"{new} made {len(here)} at once on {new.host}")
    if line.queue == "narrow" and sum(lines[each.line].queue == "narrow" for each in running) > NARROW_LIMIT:
        yield Violation("limit", f"{new} went past the limit of its queue")
    if line.memory and sum(lines[each.line].memory for each in here) > MEMORY:
        yield Violation("resources", f"{new} took more memory than {new.host} had left")
    if any(gpu in each.gpus for each in here[:-1] for gpu in new.gpus):
        yield Violation("resources", f"{new} was given a GPU that was in use")
