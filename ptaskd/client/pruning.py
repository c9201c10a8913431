"""`prune` for the command and for `Client`: deleting tasks, or forgetting a host."""

from functools import partial
from typing import TYPE_CHECKING

from ptaskd.client import audit
from ptaskd.errors import UsageError
from ptaskd.model import options
from ptaskd.model.task import Selection
from ptaskd.pool import retention
from ptaskd.store import retired_hosts

if TYPE_CHECKING:
    from ptaskd.client.session import Session


def prune_tasks(session: "Session", selection: Selection, dry_run: bool) -> list[int]:
    ids = session.select(selection)
    if dry_run:
        return session.store.pruning.prunable(ids)
    return retention.prune(session.paths, session.store, ids, partial(audit.log_tasks, session, "pruned"))


def prune_host(session: "Session", host: str, selection: Selection | None, dry_run: bool) -> None:
    if selection:
        raise UsageError("--host forgets a host and deletes no task; prune the host and the tasks in two commands")
    options.parse_keys({"host": host}, {"host": options.label})
    retired_hosts.forget(session.store, host, dry_run)
    if not dry_run:
        audit.log_change(session, "pruned", f"host {host}", pruned_host=host)
