"""The verdict on reserving: whether handing tasks out ahead, and recording them later, has broken a promise.

An attempt starts when it is handed out: a worker takes it from the ready list, or a transaction claims it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sized
from typing import NamedTuple

from chaosrun.checker import Violation
from chaosrun.journal import Action, Journal, Span, Step

_HAND_OUTS = ("taken", "claimed")


class _Silence(NamedTuple):
    at_risk: set[str]
    """The tokens that the host has taken. The set grows until the host is restored."""
    forfeited: set[str]


def reserved_share(journal: Journal) -> float:
    """The part of the attempts that ran which came from a ready list. Those of the schedule are left out."""
    spans = [span for span in journal.spans if span.line > 0]
    taken = {note.token for note in journal.notes if isinstance(note, Step) and note.event == "taken"}
    return sum(span.token in taken for span in spans) / max(1, len(spans))


def forfeited_attempts(journal: Journal) -> set[str]:
    """The tokens of attempts that a host had taken and not recorded when a fault silenced it for its whole lease.

    To the store, those tasks were only reserved. So another host runs them with the same attempt number.
    """
    latest: dict[tuple[int, int], Step] = {}
    taken: defaultdict[str, set[str]] = defaultdict(set)
    silences: list[_Silence] = []
    for note in journal.notes:
        if isinstance(note, Action):
            if note.event == "silenced":
                silences.append(_Silence(taken[note.host], set()))
            elif note.event == "restored":
                taken[note.host] = set()
            elif note.event == "back-in-time":
                silences.pop()
        elif note.event in _HAND_OUTS:
            if earlier := latest.get((note.task, note.attempt)):
                for silence in silences:
                    silence.forfeited.update({earlier.token} & silence.at_risk)
            latest[note.task, note.attempt] = note
            if note.event == "taken":
                taken[note.host].add(note.token)
    return {token for silence in silences for token in silence.forfeited}


def check(
    journal: Journal, attempts: Mapping[int, Sized], given_up: Collection[tuple[int, int]]
) -> Iterator[Violation]:
    """`attempts` has those on record for each task. `given_up` names those of hosts that were silent for a lease."""
    steps = [note for note in journal.notes if isinstance(note, Step)]
    handed_out = {(step.task, step.attempt) for step in steps if step.event in _HAND_OUTS}
    for task, recorded in attempts.items():
        for attempt in range(1, len(recorded) + 1):
            if (task, attempt) not in handed_out:
                yield Violation("charged", f"task {task} was charged attempt {attempt}, which no worker was given")
    journalled = {step.token for step in steps if step.event == "journalled"} - forfeited_attempts(journal)
    succeeded: dict[int, Span] = {}
    for span in journal.spans:
        if span.task in succeeded:
            yield Violation("rerun", f"{span} ran after the success of {succeeded[span.task]} was journalled")
        elif span.token in journalled and (span.task, span.attempt) not in given_up:
            succeeded[span.task] = span
    ran = {span.token: span for span in journal.spans}
    yield from _check_held_back(journal, ran)
    yield from _check_priorities(journal, ran)


def _check_held_back(journal: Journal, ran: Mapping[str, Span]) -> Iterator[Violation]:
    is_paused, cancelled = False, frozenset[int]()
    for note in journal.notes:
        if isinstance(note, Action):
            is_paused = note.event == "paused"
            cancelled = note.tasks if note.event == "cancelled" else frozenset()
        elif note.event in _HAND_OUTS and note.token in ran:
            if is_paused:
                yield Violation("pause", f"{ran[note.token]} was {note.event} after pause had returned")
            if note.task in cancelled:
                yield Violation("cancel", f"{ran[note.token]} was {note.event} after cancel had returned")


def _check_priorities(journal: Journal, ran: Mapping[str, Span]) -> Iterator[Violation]:
    """An urgent task is next on the host that it was submitted on, unless another host has chosen it.

    A cancel is noted only after it has taken effect, so a task that was cancelled before its turn is left out.
    """
    urgent = {task for note in journal.notes if note.event == "submitted" for task in note.tasks}
    urgent -= _cancelled_before_their_turn(journal)
    next_on: dict[int, str] = {}
    chosen_by: dict[int, set[str]] = {task: set() for task in urgent}
    started = set()
    for note in journal.notes:
        if isinstance(note, Action):
            if note.event == "submitted":
                next_on |= dict.fromkeys((note.tasks & urgent) - started, note.host)
        elif note.task in urgent:
            chosen_by[note.task].add(note.host)
            if note.event in _HAND_OUTS:
                started.add(note.task)
                next_on.pop(note.task, None)
        elif note.event in _HAND_OUTS and note.token in ran:
            for task, host in next_on.items():
                if host == note.host and chosen_by[task] <= {host}:
                    yield Violation("priority", f"{ran[note.token]} was {note.event} before the urgent task {task}")


def _cancelled_before_their_turn(journal: Journal) -> set[int]:
    handed_out, cancelled = set[int](), set[int]()
    for note in journal.notes:
        if isinstance(note, Action):
            if note.event == "cancelled":
                cancelled |= note.tasks - handed_out
        elif note.event in _HAND_OUTS:
            handed_out.add(note.task)
    return cancelled
