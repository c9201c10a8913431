"""What a measure yields: a figure, the readings behind it, and the target that it is held to."""

from typing import NamedTuple


class Target(NamedTuple):
    bound: float
    is_floor: bool

    def holds_for(self, value: float) -> bool:
        return value >= self.bound if self.is_floor else value <= self.bound


def at_least(bound: float) -> Target:
    return Target(bound, True)


def at_most(bound: float) -> Target:
    return Target(bound, False)


class Figure(NamedTuple):
    """`unit` follows the number as it is, so most begin with a space."""

    what: str
    value: float
    unit: str
    target: Target | None = None
    readings: str = ""

    @property
    def missed(self) -> bool:
        return self.target is not None and not self.target.holds_for(self.value)


def number(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:#.3g}"


def compare_rates(what: str, count: int, ours: float, theirs: float, target: Target | None) -> Figure:
    """How many times as fast, given the seconds that each took for `count` tasks."""
    return Figure(what, theirs / ours, "x", target, f"{number(count / ours)} against {number(count / theirs)} tasks/s")


def compare_times(what: str, ours: float, theirs: float, target: Target | None) -> Figure:
    """How many times as long."""
    return Figure(what, ours / theirs, "x", target, f"{number(ours * 1000)} against {number(theirs * 1000)} ms")
