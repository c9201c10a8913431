"""From the schedules of the settings to the definitions that the store keeps, refusing those that cannot work."""

import json
import time

from ptaskd.config.paths import SETTINGS
from ptaskd.config.settings import Schedule, Settings
from ptaskd.config.timezone import machine_zone
from ptaskd.errors import UsageError
from ptaskd.intake.drafts import Drafter
from ptaskd.model import cron
from ptaskd.model.cron import Progress, Timing
from ptaskd.store.schedules import Definition


def define_schedules(settings: Settings) -> dict[str, Definition]:
    """Raises UsageError for a bad expression, zone, queue or command."""
    definitions = {}
    for name, schedule in settings.schedules.items():
        try:
            definitions[name] = _define(settings, name, schedule)
        except (UsageError, ValueError) as error:
            raise UsageError(f"{SETTINGS}: [schedules.{name}] {error}") from None
    return definitions


def _define(settings: Settings, name: str, schedule: Schedule) -> Definition:
    if schedule.timezone:
        cron.load_zone(schedule.timezone)
    zone = (schedule.timezone or _default_zone(settings)) if schedule.cron else None
    timing, now = Timing(schedule.cron, schedule.every, zone), time.time()
    cron.next_time(timing, Progress(now, now))
    draft = Drafter(settings, {"name": name, **schedule.options}).draft(schedule.command)
    written = json.dumps(schedule, sort_keys=True)
    return Definition(written, timing, schedule.overlap, schedule.catch_up, draft)


def _default_zone(settings: Settings) -> str:
    remedy = 'give the schedule one, such as timezone = "Europe/Berlin"'
    if (zone := machine_zone()) == cron.LOCAL_ZONE_FILE and settings.store is not None:
        raise ValueError(f"this machine's time zone has no name that other hosts could use; {remedy}")
    try:
        cron.load_zone(zone)
    except ValueError:
        raise ValueError(f"this machine's time zone, {zone!r:.80}, is not a known name; {remedy}") from None
    return zone
