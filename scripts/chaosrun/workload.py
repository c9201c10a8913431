"""What the pools are given to do, from a seed: tasks of several behaviours, in batches."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

WORKERS = 4
NARROW_LIMIT = 2
MEMORY = 4
SETTINGS = f"""
workers = {WORKERS}
grace = "50ms"
retries = 2
retry_delay = "10ms"

[queues.narrow]
limit = {NARROW_LIMIT}

[resources.gpu]
items = ["a", "b"]
env = "GPU"

[resources.memory]
amount = {MEMORY}
"""
_BEHAVIOURS = {"quick": 979, "brief": 10, "slow": 3, "escaping": 2, "anonymous": 2, "failing": 2, "crashing": 2}
_RENUMBERING = 10**10


class Line(NamedTuple):
    """One task to be. Its `number` is the run's own, and has nothing to do with the id that it gets."""

    number: int
    behaviour: str
    queue: str = "default"
    gpu: int = 0
    memory: int = 0
    after: tuple[int, ...] = ()
    priority: int = 0
    is_call: bool = False

    def again(self) -> "Line":
        """The same work under a new number, for when it is unknown whether this line has become a task."""
        return self._replace(number=self.number + _RENUMBERING)

    @property
    def first_number(self) -> int:
        return self.number % _RENUMBERING

    @property
    def name(self) -> str:
        return f"line-{self.number}"

    def as_mapping(self, root: Path) -> dict[str, Any]:
        options = {
            "command": f". {shlex.quote(str(root / 'task.sh'))} {self.number} {self.behaviour}",
            "name": self.name,
            "queue": self.queue,
            "needs": {name: count for name in ("gpu", "memory") if (count := getattr(self, name))},
            "after": [f"line-{parent}" for parent in self.after],
            "priority": self.priority,
        }
        return {key: value for key, value in options.items() if value}

    def as_bytes(self, root: Path) -> bytes:
        """A shell line where that says it all, and otherwise JSON."""
        options = self.as_mapping(root)
        plain = self.behaviour != "brief" and not options.keys() & {"needs", "after"}
        return (options["command"] if plain else json.dumps(options)).encode() + b"\n"


def batches(seed: int, tasks: int) -> Iterator[list[Line]]:
    """Each batch is for one queue, depends on no other, and fits in one atomic write.

    Nearly all tasks are quick and plain, because a slow one or one with a constraint interrupts reserving.
    """
    random, first = Random(seed), 1
    sizes = {_plain: (12, 24), _calls: (1, 24), _single: (1, 1), _narrow: (4, 8), _needy: (4, 8), _graph: (4, 8)}
    while first <= tasks:
        [make] = random.choices(list(sizes), [58, 12, 24, 2, 2, 2])
        batch = make(random, range(first, min(first + random.randint(*sizes[make]), tasks + 1)))
        first += len(batch)
        yield batch


def _plain(random: Random, numbers: range) -> list[Line]:
    behaviours = random.choices(list(_BEHAVIOURS), list(_BEHAVIOURS.values()), k=len(numbers))
    return [Line(*pair) for pair in zip(numbers, behaviours, strict=True)]


def _calls(random: Random, numbers: range) -> list[Line]:
    return [line._replace(is_call=True) for line in _plain(random, numbers)]


def _single(random: Random, numbers: range) -> list[Line]:
    return _plain(random, numbers[:1])


def _narrow(_random: Random, numbers: range) -> list[Line]:
    return [Line(number, "brief", "narrow") for number in numbers]


def _needy(random: Random, numbers: range) -> list[Line]:
    return [Line(number, "brief", gpu=random.randint(0, 2), memory=random.randint(0, 3)) for number in numbers]


def _graph(random: Random, numbers: range) -> list[Line]:
    return [
        Line(number, "brief", after=tuple(random.sample(numbers[:index], min(index, random.randint(0, 2)))))
        for index, number in enumerate(numbers)
    ]
