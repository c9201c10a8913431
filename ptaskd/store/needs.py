"""Refusing needs that no host could ever meet."""

from collections.abc import Mapping, Sequence

from ptaskd.config.paths import SETTINGS
from ptaskd.errors import UsageError, suggestion


def check(needs: Mapping[str, int], capacities: Sequence[Mapping[str, int]]) -> None:
    """Raise unless one host has all of `needs`. `capacities` says how much of each resource each host has."""
    if any(all(count <= amounts.get(name, 0) for name, count in needs.items()) for amounts in capacities):
        return
    for name, count in needs.items():
        if not (most := max(amounts.get(name, 0) for amounts in capacities)):
            known = {each for amounts in capacities for each in amounts}
            raise UsageError(
                f"needs: there is no resource {name!r} ({suggestion(name, known)}); "
                f"to make one, add [resources.{name}] to {SETTINGS} and reload"
            )
        if count > most:
            raise UsageError(f"needs: {name}={count} is more than exists; ask for at most {most}")
    raise UsageError("needs: no one host has all of these resources; ask for less")
