"""A schedule in words, for `ptaskd schedules` and the dashboard."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ptaskd.config.timezone import machine_zone
from ptaskd.model.escaping import printable
from ptaskd.model.task import Reason
from ptaskd.report import text

Schedule = Mapping[str, Any]


def show_timing(schedule: Schedule) -> str:
    if schedule["every"]:
        return f"every {_period(schedule['every'])}"
    is_local = schedule["timezone"] == machine_zone()
    return printable(" ".join([*schedule["cron"].split(), *([] if is_local else [schedule["timezone"]])]))


def _period(seconds: float) -> str:
    """Exactly as one would write it, such as `15m` or `1d12h`. Other durations are rounded for reading."""
    shown = ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        count, seconds = divmod(seconds, length)
        if count:
            shown += f"{count:.0f}{unit}"
    return f"{shown}{seconds:g}s" if seconds else shown


def show_next(schedule: Schedule) -> str:
    if schedule["next_at"] is None:
        return "-"
    if (moment := datetime.fromisoformat(schedule["next_at"])) <= datetime.now(UTC):
        return "now" if schedule["active"] else "at the next start"
    return text.local(moment)


def show_command(schedule: Schedule) -> str:
    return text.show_command(schedule["command"])


def schedule_notes(found: Sequence[Schedule]) -> Iterator[str]:
    for each in found:
        name, task = each["name"], each["last_task"]
        if each["problem"]:
            yield f"the next time of {name} is unknown here: {each['problem']}"
        if task and task["reason"] == Reason.REJECTED:
            yield f"the last task of {name} was rejected: {task['error']}"
        if hosts := ", ".join(each["differing_hosts"]):
            yield f"{name} follows host {each['defined_by']}; its settings or its time zone differ on {hosts}"
    if inactive := [each["name"] for each in found if not each["active"]]:
        which = "these schedules" if len(inactive) == len(found) else ", ".join(inactive)
        yield f"no running pool has {which}; run 'ptaskd start'"
