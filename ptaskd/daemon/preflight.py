"""Before a start or a reload: choosing the settings, and refusing bad ones before anything has changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptaskd.config.paths import SETTINGS, Paths
from ptaskd.config.settings import Launch, Settings, parse_settings, read_settings_file
from ptaskd.errors import PtaskdError, UsageError
from ptaskd.execution.check import check_runners
from ptaskd.intake import Intake
from ptaskd.ipc.slots import SUPERVISOR, Slots
from ptaskd.model.next_task import Resource
from ptaskd.model.task import DEFAULT_QUEUE, OPEN
from ptaskd.pool import ingest
from ptaskd.pool.requirements import allow_descriptors
from ptaskd.pool.schedules import define_schedules
from ptaskd.store import Store


class Plan(NamedTuple):
    launch: Launch
    notices: list[str]


class StartOptions(NamedTuple):
    """What the user asked of `start`. `socket_activated` are FIFOs that systemd holds."""

    flags: Mapping[str, Any]
    no_handler: bool = False
    scale: int | None = None
    socket_activated: Sequence[int] = ()


def for_start(paths: Paths, start_options: StartOptions) -> Plan:
    """Check the settings for a start. This also makes tasks of the lines that the last pool left in its spools."""
    old, file = Launch.load(paths), read_settings_file(paths)
    settings = parse_settings(paths, file, start_options.flags)
    if old and old.batch:
        owner = "an Executor" if old.is_executor else "a batch"
        raise UsageError(f"{paths.directory} holds the record of {owner}; start a pool somewhere else")
    if old and old.settings(paths).store != settings.store:
        _refuse_to_strand(paths, old)
    elif old:
        ingest.ingest_all(paths, old)
    with Store(paths, settings) as store:
        remembered = {**(old.runners if old else {}), **store.hosts.runners()}
    if start_options.no_handler:
        if settings.queues[DEFAULT_QUEUE].runner:
            raise UsageError(f"--no-handler conflicts with the handler or call in the flags or {SETTINGS}; drop one")
        remembered.pop(DEFAULT_QUEUE, None)
    plan = _plan(paths, Launch(start_options.flags, file, remembered, start_options.scale), settings)
    plan.notices.extend(_check(paths, plan.launch.settings(paths), start_options.socket_activated))
    return plan


def for_reload(paths: Paths, socket_activated: Sequence[int]) -> Plan:
    """Check the settings for a reload. This runs in a child of the supervisor, on the code that is installed now."""
    old, file = Launch.load(paths), read_settings_file(paths)
    if old is None:
        raise PtaskdError(f"{paths.launch} is gone; stop the pool and start it again")
    before, after = parse_settings(paths, old.file, old.flags), parse_settings(paths, file, old.flags)
    moved = [name for name, queue in after.queues.items() if before.queues.get(name, queue).fifo != queue.fifo]
    for key, changed in (
        ("store", before.store != after.store),
        ("host", before.host != after.host),
        ("fifo", moved),
    ):
        if changed:
            raise UsageError(f"{SETTINGS}: {key} cannot change while the pool runs; use 'ptaskd restart'")
    departed = {name: old.file["queues"][name] for name in before.queues.keys() - after.queues.keys()}
    file["queues"] = {**departed, **file.get("queues", {})}
    launch = old._replace(file=file, scale=old.scale if before.chosen_workers == after.chosen_workers else None)
    plan = _plan(paths, launch, parse_settings(paths, file, old.flags))
    plan.notices.extend(f"queue {name} is gone from {SETTINGS}; it stays until the pool restarts" for name in departed)
    settings = plan.launch.settings(paths)
    plan.notices.extend(_check(paths, settings, socket_activated))
    with Store(paths, settings, create=False) as store:
        store.migrations.try_out()
    return plan


def _plan(paths: Paths, launch: Launch, stated: Settings) -> Plan:
    """Add a notice for each runner that a queue only remembers. `stated` are the settings without those runners."""
    runners = {name: queue.runner for name, queue in launch.settings(paths).queues.items() if queue.runner}
    notices = []
    for name, runner in runners.items():
        if not stated.queues[name].runner:
            remedy = "; --no-handler drops it" if name == DEFAULT_QUEUE else ""
            for kind, value in runner.items():
                notices.append(f"queue {name} takes data, so it keeps its {kind} {value!r}{remedy}")
    return Plan(launch._replace(runners={**launch.runners, **runners}), notices)


def _check(paths: Paths, settings: Settings, socket_activated: Sequence[int]) -> list[str]:
    """Refuses what cannot work, and returns notices about what may surprise."""
    _check_needs(settings)
    define_schedules(settings)
    allow_descriptors(settings.workers)
    slots = Slots(paths)
    Intake(paths, settings).check(socket_activated, ours_are_reading=bool(slots.workers() or slots.holder(SUPERVISOR)))
    return check_runners(paths, settings)


def options_by_table(settings: Settings) -> dict[str, Mapping[str, Any]]:
    """The options that each queue and each schedule gives its tasks."""
    tables = {f"queues.{name}": queue.defaults for name, queue in settings.queues.items()}
    return tables | {f"schedules.{name}": schedule.options for name, schedule in settings.schedules.items()}


def _check_needs(settings: Settings) -> None:
    """Refuse a queue or a schedule that needs more than the pool has, since all of its tasks would be rejected."""
    if settings.store is not None:  # another host may have enough
        return
    for table, options in options_by_table(settings).items():
        for name, count in options.get("needs", {}).items():
            if count > (most := settings.resources.get(name, Resource()).most):
                raise UsageError(
                    f"{SETTINGS}: [{table}] needs {count} of {name!r}, and the pool has {most}; "
                    f"ask for less, or give [resources.{name}] enough"
                )


def _refuse_to_strand(paths: Paths, old: Launch) -> None:
    """Refuse to leave open tasks behind in SQLite. Those in a shared store may stay, since other hosts run them."""
    settings = old.settings(paths)
    if settings.store is not None:
        return
    ingest.ingest_all(paths, old)
    with Store(paths, settings) as store:
        counts = store.stats.counts()
    if stranded := sum(counts[state] for state in OPEN):
        tasks = "tasks" if stranded > 1 else "task"
        raise UsageError(
            f"{paths.database} still has {stranded} open {tasks}, which the new store would "
            f"strand; take 'store' out of {SETTINGS} until they have ended, or run 'ptaskd cancel --all'"
        )
