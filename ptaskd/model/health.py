"""Whether a pool can do its work."""

from enum import StrEnum
from typing import Any, NamedTuple


class Check(StrEnum):
    """The kinds of problem. They are public, as `check` in JSON and as a label of a metric."""

    SUPERVISOR = "supervisor"
    WORKERS = "workers"
    DISPATCH = "dispatch"
    STORE = "store"
    DISK = "disk"
    INTAKE = "intake"
    HOOKS = "hooks"


class Problem(NamedTuple):
    """`message` is a sentence with the cause and the remedy. It may name paths and PIDs, but has no task's text."""

    check: Check
    message: str


class Health(NamedTuple):
    """A pool that is not `running` has a problem that says so."""

    running: bool
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def state(self) -> str:
        return "ok" if self.ok else "failing" if self.running else "down"

    def to_json(self) -> dict[str, Any]:
        """The object that `health --json` prints."""
        problems = [{"check": str(check), "message": message} for check, message in self.problems]
        return {"ok": self.ok, "state": self.state, "problems": problems}
