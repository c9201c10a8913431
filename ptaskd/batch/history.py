"""The runs that a record has seen. They have what `--resume` must know of a task and the store does not keep."""

import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.errors import UsageError
from ptaskd.model.task import Draft
from ptaskd.store import Store
from ptaskd.system.files import write_file


class Run(NamedTuple):
    """Its tasks have the ids from `first_id` up to that of the next run."""

    first_id: int
    shell: str | None
    directory: str | None = None
    """Where it was started."""
    record: str | None = None
    """The way from there to the record."""


class History:
    def __init__(self, paths: Paths, latest: Launch | None) -> None:
        """A record of ptaskd 0.1.0 has no list of runs, but `latest` has the flags of its last one."""
        self._paths = paths
        try:
            with open(self._path, "rb") as file:
                self._runs = [Run(**each) for each in json.load(file)]
        except FileNotFoundError:
            self._runs = [Run(1, latest.flags.get("shell"))] if latest else []
        except (ValueError, TypeError):
            raise UsageError(f"{self._path} is damaged; delete it, and run the batch again") from None

    def add_run(self, first_id: int, shell: str | None) -> None:
        self._runs.append(Run(first_id, shell, self._paths.base, self._way_to_record()))
        self.save()

    def save(self) -> None:
        write_file(self._path, json.dumps([run._asdict() for run in self._runs]).encode(), durable=True)

    def successes(self, store: Store, first_id: int) -> Iterator[tuple[Draft, str | None]]:
        """Each task from `first_id` on that has succeeded, with the shell of its run."""
        ends = [*(run.first_id for run in self._runs[1:]), store.queries.last_id() + 1]
        for run, end in zip(self._runs, ends, strict=False):
            old = run.directory if self._has_moved_here(run) else None
            for draft in store.queries.successes(range(max(run.first_id, first_id), end)):
                yield _relocated(draft, old, self._paths.base) if old else draft, run.shell

    @property
    def _path(self) -> str:
        return f"{self._paths.state}/runs.json"

    def _way_to_record(self) -> str:
        return os.path.relpath(self._paths.directory, self._paths.base)

    def _has_moved_here(self, run: Run) -> bool:
        """Whether the run's directory is gone, and the record has come along with it to the current one."""
        return bool(run.directory and not os.path.exists(run.directory) and run.record == self._way_to_record())


def _relocated(draft: Draft, old: str, new: str) -> Draft:
    directory = draft.options.get("cwd", "")
    if not f"{directory}/".startswith(f"{old}/"):
        return draft
    return draft._replace(options={**draft.options, "cwd": new + directory.removeprefix(old)})
