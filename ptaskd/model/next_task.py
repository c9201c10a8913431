"""Which task starts next, and which resources it is granted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ptaskd.model.task import Grants

Holdings = Mapping[str, Sequence[int | list[str]]]
"""By resource, what each running task holds of it."""


class Resource(NamedTuple):
    """Either a counted `amount`, or named `items` that each serve `share` tasks at once."""

    amount: int = 0
    items: tuple[str, ...] = ()
    share: int = 1
    env: str | None = None

    @property
    def most(self) -> int:
        """The most that one task may ask for."""
        return len(self.items) or self.amount


class Throttle(NamedTuple):
    """What may hold a whole queue back."""

    paused: bool = False
    running: int = 0
    limit: int | None = None
    spacing: float | None = None
    last_start: float | None = None

    def rate_allows_at(self, now: float) -> float:
        """When the rate allows a start. A last start in the future means that the clock was set back."""
        if self.spacing is None or self.last_start is None or self.last_start > now:
            return now
        return max(now, self.last_start + self.spacing)

    def obstacle(self, now: float) -> str | None:
        if self.paused:
            return "pause"
        if self.limit is not None and self.running >= self.limit:
            return "limit"
        return "rate" if self.rate_allows_at(now) > now else None


class Head(NamedTuple):
    """The first ready task of a lane. The tasks of a lane share a queue, and need the same resources."""

    id: int
    priority: int
    needs: Mapping[str, int]
    throttle: Throttle


def choose(
    heads: Iterable[Head], resources: Mapping[str, Resource], held: Sequence[Grants], now: float
) -> tuple[Head, Grants] | None:
    """The task to start now and what it is granted, given what the running tasks hold.

    A task that is short of a resource reserves all that it needs against the tasks behind it.
    Otherwise a stream of small requests would starve a large one.
    """
    reserved: set[str] = set()
    taken = holdings(held)
    for head in sorted(heads, key=lambda head: (-head.priority, head.id)):
        if head.throttle.obstacle(now):
            continue
        if not head.needs:
            return head, {}
        if beyond(head.needs, resources):
            continue
        if reserved.isdisjoint(head.needs) and (grants := grant(head.needs, resources, taken)):
            return head, grants
        reserved.update(head.needs)
    return None


def beyond(needs: Mapping[str, int], resources: Mapping[str, Resource]) -> list[str]:
    """The resources of which `needs` asks for more than exists."""
    return [name for name, count in needs.items() if name not in resources or count > resources[name].most]


def holdings(held: Iterable[Grants]) -> Holdings:
    by_resource = defaultdict(list)
    for grants in held:
        for name, granted in grants.items():
            by_resource[name].append(granted)
    return by_resource


def grant(needs: Mapping[str, int], resources: Mapping[str, Resource], held: Holdings) -> Grants | None:
    """Grant all of `needs` from what is free, or return None. The least used items are granted first."""
    grants: dict[str, int | list[str]] = {}
    for name, count in needs.items():
        resource = resources[name]
        taken = held.get(name, ())
        if resource.items:
            users = Counter(item for items in taken if isinstance(items, list) for item in items)
            free = sorted((item for item in resource.items if users[item] < resource.share), key=users.__getitem__)
            grants[name], available = free[:count], len(free)
        else:
            in_use = sum(each if isinstance(each, int) else len(each) for each in taken)
            grants[name], available = count, resource.amount - in_use
        if available < count:
            return None
    return grants
