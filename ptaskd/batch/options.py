"""What the user asks of a batch, and what comes of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptaskd.model.task import Task


class RunOptions(NamedTuple):
    """`flags` are settings, as for `start`. With `script` None, the file decides."""

    file: str
    flags: Mapping[str, Any]
    script: bool | None = None
    null: bool = False
    keep_order: bool = False
    stream: bool = False
    fail_fast: bool = False
    dry_run: bool = False
    junit: str | None = None
    record: str | None = None
    resume: bool = False


class Result(NamedTuple):
    """`failures` are the first few of the `failed`. `complaints` are what went wrong apart from tasks."""

    succeeded: int
    failed: int
    unfinished: int
    skipped: int
    failures: list[Task]
    complaints: list[str]
    signal: int | None

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else int(bool(self.failed or self.unfinished or self.complaints))
