"""The options that `edit` and `retry` share: checking them, and turning them into a change of the store."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ptaskd.client import audit
from ptaskd.client.requests import change_limits
from ptaskd.client.submission import current_environment
from ptaskd.errors import UsageError
from ptaskd.intake.drafts import portable_path, redraft
from ptaskd.model import options
from ptaskd.model.task import DEFAULT_QUEUE, Selection
from ptaskd.store.changes import Edit

if TYPE_CHECKING:
    from ptaskd.client.session import Session

_PARSERS: dict[str, options.Parser] = {
    **options.PARSERS,
    "command": lambda command: command,
    "no_after": options.switch,
    "fresh_env": options.switch,
}


def edit(
    session: "Session", selection: Selection, given: Mapping[str, Any], dry_run: bool, warn: Callable[[str], object]
) -> list[int]:
    if given.get("fresh_env"):
        raise UsageError("only retry takes a fresh environment; to set one variable, edit the task's env")
    if (change := _prepare(session, given)) is None:
        raise UsageError("there is nothing to change; give a command or an option, such as a priority")
    ids = session.store.changes.edit(selection, change.options, change.redraft, dry_run)
    if not dry_run:
        audit.log_tasks(session, "edited", ids)  # the edit stands even if it then misses a running attempt
        if note := change_limits(session, ids, change.options, selection.ids):
            warn(note)
    return ids


def retry(session: "Session", selection: Selection, given: Mapping[str, Any], dry_run: bool) -> list[int]:
    return session.store.changes.retry(selection, dry_run, _prepare(session, given))


def _prepare(session: "Session", given: Mapping[str, Any]) -> Edit | None:
    """Returns None if `given` changes nothing."""
    changes = options.parse_keys(given, _PARSERS)
    if changes.pop("no_after", False):
        changes = {"after": [], "after_any": [], **changes}
    environment = _fresh_environment(session, changes) if changes.pop("fresh_env", False) else None
    if not changes and environment is None:
        return None
    if "cwd" in changes:
        changes["cwd"] = portable_path(changes["cwd"])
    settings, queue, command = session.settings_for_new_tasks(), changes.get("queue"), changes.get("command")
    settings.queue(queue or DEFAULT_QUEUE)
    session.require_support([changes])
    return Edit(changes, lambda old: redraft(settings, old, queue, command), environment)


def _fresh_environment(session: "Session", changes: Mapping[str, Any]) -> bytes:
    if changes.get("clean_env"):
        raise UsageError("--fresh-env stores your environment and --clean-env stores none; give one of them")
    if session.store.is_shared:
        raise UsageError(
            "with PostgreSQL a task gets the environment of the pool that runs it, so --fresh-env cannot apply; "
            "set what it needs with --env K=V"
        )
    return current_environment()
