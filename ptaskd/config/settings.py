"""A pool's settings: `ptaskd.toml`, overridden by flags and validated once. A Launch keeps what it started with."""

import json
import os
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from ptaskd.config.paths import SETTINGS, Paths, check_trusted
from ptaskd.config.schema import INHERITED, QUEUE_KEYS, RESOURCE_KEYS, RUNNERS, SCHEDULE_KEYS, TOP_KEYS
from ptaskd.errors import UsageError, suggestion
from ptaskd.model import options
from ptaskd.model.next_task import Resource
from ptaskd.model.options import POLICY, Parser, parse_keys
from ptaskd.model.task import DEFAULT_QUEUE
from ptaskd.system.files import open_private, write_file

MAX_SETTINGS = 1 << 20

Runner = Mapping[str, str]
"""What takes a queue's data: `{"handler": CMD}` or `{"call": "MOD:FUNC"}`. Empty for shell lines."""


class Queue(NamedTuple):
    name: str
    fifo: str
    runner: Runner
    defaults: Mapping[str, Any]
    policy: Mapping[str, Any]
    limit: int | None
    spacing: float | None
    fifo_mode: int
    fifo_group: str | None
    allow_shared_shell: bool
    require_newline: bool


class Schedule(NamedTuple):
    """A schedule as it is written. `pool/schedules.py` checks its expression and zone, which takes further imports."""

    command: str | list[str]
    options: Mapping[str, Any]
    cron: str | None = None
    every: float | None = None
    timezone: str | None = None
    overlap: bool = False
    catch_up: bool = True


class Settings(NamedTuple):
    queues: Mapping[str, Queue]
    resources: Mapping[str, Resource]
    host: str
    chosen_workers: int | None = None
    shell: str | None = None
    grace: float = 10.0
    on_finish: str | None = None
    max_load: float | None = None
    min_free_memory: int | None = None
    max_output: int | None = 64 << 20
    keep: float | None = None
    keep_failed: float | None = None
    max_disk: int | None = None
    log_format: str = "text"
    store: str | None = None
    lease: float = 30.0
    python: str | None = None
    max_calls: int | None = None
    schedules: Mapping[str, Schedule] = {}
    fail_fast: bool = False
    """Pause every queue as soon as a task ends without success. Only a batch sets this."""
    durable: bool = True
    """False for a temporary record, which nobody reads after a crash, so nothing is synced."""

    @property
    def workers(self) -> int:
        """The default is found only when it is needed, because that reads cgroup files."""
        if self.chosen_workers is not None:
            return self.chosen_workers
        from ptaskd.system.cpus import usable_cpus

        return usable_cpus()

    def queue(self, name: str) -> Queue:
        if name not in self.queues:
            raise UsageError(
                f"there is no queue {name!r} ({suggestion(name, self.queues)}); "
                f"to make one, add [queues.{name}] to {SETTINGS} and reload"
            )
        return self.queues[name]

    def policy(self, queue: str, own: Mapping[str, Any]) -> Mapping[str, Any]:
        """A task's `own` options, filled in with its queue's current defaults for timeouts and retries."""
        defaults = (self.queues.get(queue) or self.queues[DEFAULT_QUEUE]).policy
        return {**defaults, **own} if defaults else own

    def with_runners(self, remembered: Mapping[str, Runner]) -> "Settings":
        """These settings, where each queue that names no handler keeps the one it had."""
        queues = {
            name: queue._replace(runner=queue.runner or remembered.get(name, {})) for name, queue in self.queues.items()
        }
        return self._replace(queues=queues)


class Launch(NamedTuple):
    """The flags and the settings file that a pool last accepted, and the runners that it ended up with.

    Commands read this while the pool runs, so a half-edited `ptaskd.toml` does not affect them.
    """

    flags: Mapping[str, Any] = {}
    file: Mapping[str, Any] = {}
    runners: Mapping[str, Runner] = {}
    scale: int | None = None
    batch: bool | Mapping[str, Any] = False
    """False for a pool. A batch keeps its own settings here, since ptaskd 0.1.0 refuses any further key."""

    @property
    def is_executor(self) -> bool:
        return isinstance(self.batch, Mapping) and bool(self.batch.get("executor"))

    @property
    def _is_durable(self) -> bool:
        return not (isinstance(self.batch, Mapping) and self.batch.get("temporary"))

    def settings(self, paths: Paths) -> Settings:
        settings = parse_settings(paths, self.file, self.flags).with_runners(self.runners)
        if isinstance(self.batch, Mapping):
            settings = settings._replace(fail_fast=bool(self.batch.get("fail_fast")), durable=self._is_durable)
        return settings._replace(chosen_workers=self.scale or settings.chosen_workers)

    def save(self, paths: Paths) -> None:
        write_file(paths.launch, json.dumps(self._asdict(), default=str).encode(), durable=self._is_durable)

    @classmethod
    def load(cls, paths: Paths) -> "Launch | None":
        try:
            with open(paths.launch, "rb", opener=open_private) as file:
                launch = cls(**json.load(file))
            if not all(isinstance(each, dict) for each in (launch.flags, launch.file, launch.runners)):
                raise TypeError
            return launch
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise UsageError(f"{paths.launch} is damaged; delete it, then start with your flags") from None


def read_settings_file(paths: Paths) -> dict[str, Any]:
    """The content of `ptaskd.toml`, not yet validated. No file is as good as an empty one."""
    if not os.path.lexists(paths.settings):
        return {}
    import tomllib

    if os.path.islink(paths.settings) or not os.path.isfile(paths.settings):
        raise UsageError(f"{paths.settings} is not a regular file; put the file itself there, not a link")
    with open(paths.settings, "rb", opener=open_private) as file:
        check_trusted(paths.settings, os.fstat(file.fileno()))
        content = file.read(MAX_SETTINGS + 1)
    if len(content) > MAX_SETTINGS:
        raise UsageError(f"{paths.settings} is larger than 1 MiB; is it the right file?")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{paths.settings} is not UTF-8; save it with that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{paths.settings} is not valid TOML: {error}; {_toml_remedy(content, error)}") from None


def _toml_remedy(content: bytes, error: Exception) -> str:
    if b"\0" in content:
        return "it has NUL bytes, as UTF-16 text does; save it as UTF-8"
    if re.search(rb"\r(?!\n)", content):
        return "save it with LF or CRLF line ends"
    if "\N{NO-BREAK SPACE}".encode() in content:
        return "it has no-break spaces, as pasted text may; type plain ones"
    if "overwrite" in str(error) or "twice" in str(error):
        return "give each key and each table once"
    return """write key = value, with text in straight quotes, as in grace = "10s" or handler = 'grep \\w'"""


def default_fifo(queue: str) -> str:
    return "queue.fifo" if queue == DEFAULT_QUEUE else f"{queue}.fifo"


def parse_settings(paths: Paths, file: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    _refuse_misplaced(file, TOP_KEYS, QUEUE_KEYS, f"{SETTINGS}: ", "under [queues.default] or another queue")
    top = parse_keys(file, TOP_KEYS, f"{SETTINGS}: ")
    flagged = parse_keys(flags, TOP_KEYS, "--")
    tables = {DEFAULT_QUEUE: {}} | top.pop("queues", {})
    top = _override(top, flagged)
    for_default = {key: top[key] for key in top if key != "on_finish"}  # there it is the pool's hook, not a task's
    queues = {}
    for name, table in tables.items():
        own = _parse_table(table, QUEUE_KEYS, f"{SETTINGS}: [queues.{name}] ")
        if name == DEFAULT_QUEUE:
            queues[name] = _make_queue(paths, name, _override(_override(for_default, own), flagged))
        else:
            queues[name] = _make_queue(paths, name, {key: top[key] for key in INHERITED if key in top} | own)
    if len({os.path.realpath(queue.fifo) for queue in queues.values()}) < len(queues):
        raise UsageError(f"{SETTINGS}: two queues have the same FIFO; give one of them another 'fifo'")
    top["resources"] = {name: _parse_resource(name, table) for name, table in top.get("resources", {}).items()}
    top["schedules"] = {name: _parse_schedule(name, table) for name, table in top.get("schedules", {}).items()}
    top["chosen_workers"] = top.get("workers")
    top.setdefault("host", os.uname().nodename)
    return Settings(queues=queues, **{key: top[key] for key in Settings._fields if key in top})


def _parse_table(table: Mapping[str, Any], keys: Mapping[str, Parser], where: str) -> dict[str, Any]:
    _refuse_misplaced(table, keys, TOP_KEYS, where, "above the first table")
    return parse_keys(table, keys, where)


def _refuse_misplaced(
    table: Mapping[str, Any], here: Container[str], elsewhere: Container[str], where: str, place: str
) -> None:
    for key in table:
        if key not in here and key in elsewhere:
            raise UsageError(f"{where}{key} does not belong here; move it {place}")


def _override(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`base` with the keys of `overrides`. A handler in those also replaces a call, and a call replaces a handler."""
    replaced = RUNNERS if overrides.keys() & RUNNERS else ()
    return {key: value for key, value in base.items() if key not in replaced} | overrides


def _make_queue(paths: Paths, name: str, given: Mapping[str, Any]) -> Queue:
    runner = {key: given[key] for key in RUNNERS if key in given}
    if len(runner) > 1:
        raise UsageError(f"queue {name!r} has both a handler and a call; give one of them")
    fifo = given.get("fifo", default_fifo(name))
    return Queue(
        name=name,
        fifo=os.path.normpath(os.path.join(paths.directory, fifo)),
        runner=runner,
        defaults={key: given[key] for key in options.OPTIONS if key in given and key not in POLICY},
        policy={key: given[key] for key in POLICY if key in given},
        limit=given.get("limit"),
        spacing=given.get("rate"),
        fifo_mode=given.get("fifo_mode", 0o600),
        fifo_group=given.get("fifo_group"),
        allow_shared_shell=given.get("allow_shared_shell", False),
        require_newline=given.get("require_newline", False),
    )


def _parse_resource(name: str, table: Mapping[str, Any]) -> Resource:
    where = f"{SETTINGS}: [resources.{name}] "
    given = _parse_table(table, RESOURCE_KEYS, where)
    if ("items" in given) == ("amount" in given):
        raise UsageError(f"{where}needs either 'items' or 'amount'")
    if "share" in given and "amount" in given:
        raise UsageError(f"{where}'share' goes with 'items'; raise 'amount' instead")
    return Resource(**given)


def _parse_schedule(name: str, table: Mapping[str, Any]) -> Schedule:
    where = f"{SETTINGS}: [schedules.{name}] "
    given = _parse_table(table, SCHEDULE_KEYS, where)
    if ("cron" in given) == ("every" in given):
        raise UsageError(f"""{where}needs either 'cron' or 'every', such as cron = "30 2 * * *" or every = "15m\"""")
    if "command" not in given:
        raise UsageError(f"""{where}needs a 'command', such as command = "./backup.sh\"""")
    task_options = {key: given.pop(key) for key in options.OPTIONS if key in given}
    return Schedule(options=task_options, **given)
