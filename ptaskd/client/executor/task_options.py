"""Checking what an executor is constructed with, before any process starts."""

import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, TypedDict

from ptaskd.errors import UsageError
from ptaskd.model.options import Duration, Parents, parse_options


class CallOptions(TypedDict, total=False):
    """The options of a task that make sense for a call."""

    name: str | None
    queue: str | None
    priority: int | None
    after: Parents | None
    after_any: Parents | None
    delay: Duration | None
    at: datetime | str | None
    timeout: Duration | None
    retries: int | None
    retry_delay: Duration | None
    needs: Mapping[str, int] | None
    env: Mapping[str, str] | None
    clean_env: bool | None
    cwd: str | os.PathLike[str] | None
    on_interrupt: Literal["requeue", "fail"] | None
    params: Mapping[str, str | float] | None
    max_memory: int | str | None
    max_cpus: float | None
    nice: int | None
    idle_timeout: Duration | None
    on_finish: str | None


_REFUSED = {
    "unique": "all calls would share one key, and so one result; for that, submit once and keep the future",
    "tty": "its calls share a process, and so cannot each have a terminal; print with flush=True instead",
    "ok_exit": "a call returns or raises, and has no exit code; catch the exception in the function",
}
_NEED_RUNNING_POOL = ("queue", "after", "after_any")


def parse_call_options(given: Mapping[str, Any], is_private: bool) -> dict[str, Any]:
    options = parse_options(given)
    for key in options:
        if key in _REFUSED:
            raise UsageError(f"an Executor does not take {key}=, since {_REFUSED[key]}")
        if is_private and key in _NEED_RUNNING_POOL:
            raise UsageError(
                f"an Executor's own pool has no other queues or tasks; for {key}=, use Client().executor()"
            )
    if is_private and options.get("max_cpus"):
        raise UsageError(
            "max_cpus= needs a delegated cgroup, and an Executor's own pool has none; "
            "use nice=, or Client().executor() on a pool that runs under its systemd unit"
        )
    return options


def check_arguments(max_workers: int | None, initializer: object, max_tasks_per_child: object) -> None:
    """These errors are those of ProcessPoolExecutor."""
    if max_workers is not None and max_workers <= 0:
        raise ValueError("max_workers must be greater than 0")
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
    if max_tasks_per_child is not None:
        if not isinstance(max_tasks_per_child, int):
            raise TypeError("max_tasks_per_child must be an integer")
        if max_tasks_per_child <= 0:
            raise ValueError("max_tasks_per_child must be >= 1")
