"""What the user asks of a batch, and what comes of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptaskd.model.task import Task


class RunOptions(NamedTuple):
    """`flags` are settings, as for `start`, and `task_options` are the parsed options that every task gets.

    `pool_settings` take the place of a pool's settings file. `fail_fast_now` adds to `fail_fast`.
    `file` names the input. If `script` is None, the file's content decides what it is.
    """

    file: str
    flags: Mapping[str, Any]
    task_options: Mapping[str, Any]
    pool_settings: Mapping[str, Any]
    script: bool | None = None
    null: bool = False
    keep_order: bool = False
    stream: bool = False
    tag: bool = False
    fail_fast: bool = False
    fail_fast_now: bool = False
    dry_run: bool = False
    junit: str | None = None
    record: str | None = None
    resume: bool = False


class Result(NamedTuple):
    """`failures` are the first few failed tasks. `errors` are those of the batch itself, not of a task."""

    succeeded: int
    failed: int
    unfinished: int
    skipped: int
    failures: list[Task]
    errors: list[str]
    signal: int | None = None
    causes: Mapping[str, int] = {}
    """How many tasks failed for each cause."""

    @property
    def exit_code(self) -> int:
        if self.signal:
            return 128 + self.signal
        return 1 if self.failed or self.unfinished or self.errors else 0
