"""Tasks so short that a pool on SQLite reserves them, and ways to see that it did."""

import json
import sqlite3
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from harness import WAIT_LIMIT, until

from ptaskd.config.paths import Paths
from ptaskd.ipc.scoreboard import Scoreboard
from ptaskd.system.flock import Flock

CALL = 'call = "short:run"\n'
_MODULE = """
import os, time

def note(name):
    with open(name, "a") as file:
        file.write(os.environ["PTASKD_TASK_ID"] + "\\n")

def run(item):
    note("started")
    if os.path.exists("hold"):
        note("held")
        while os.path.exists("hold"):
            time.sleep(0.005)
    if item == "nap":
        time.sleep(0.001)
    elif item == "fail" or (item == "flaky" and os.environ["PTASKD_ATTEMPT"] == "1"):
        raise ValueError(item)
    elif item.startswith("sh "):
        os.system(item[3:])
"""
_WATCH = """
CREATE TABLE reserved_lists (tasks TEXT);
CREATE TRIGGER watch AFTER UPDATE OF tasks ON reservations BEGIN INSERT INTO reserved_lists VALUES (NEW.tasks); END;
"""


class Moment(NamedTuple):
    """What has become of the tasks that the store still has as reserved, and of those that workers are running."""

    journalled: set[int]
    running: set[int]
    untaken: set[int]


class ShortTasks:
    """A task's item is `quick`, `nap` (a millisecond), `fail`, `flaky` (it fails once) or `sh COMMAND`."""

    def __init__(self, pool, store_in="."):
        self.pool = pool
        self.paths = Paths(pool / store_in)
        self.workers = 0
        (pool / "short.py").write_text(_MODULE)

    def start(self, workers, settings=""):
        self.workers = workers
        self.pool.configure(f"[queues.default]\n{CALL}{settings}")
        self.pool.start(workers=workers)
        self.watch()

    def watch(self):
        """From now on, the store keeps every list of reserved tasks."""
        with self._connect() as connection:
            connection.executescript(_WATCH)

    def submit(self, items):
        """Each item is a string, or a mapping with `command` and options."""
        return [task.id for task in self.pool.client.submit_many(items, cwd=self.pool.directory, clean_env=True)]

    def sql(self, statement):
        with self._connect() as connection:
            return connection.execute(statement).fetchall()

    def reserved(self):
        return {task for (tasks,) in self.sql("SELECT tasks FROM reservations") for task in json.loads(tasks)}

    def ever_reserved(self):
        return {task for (tasks,) in self.sql("SELECT tasks FROM reserved_lists") for task in json.loads(tasks)}

    def ids(self):
        return [task for (task,) in self.sql("SELECT id FROM tasks ORDER BY id")]

    def started(self):
        """The task of each attempt that has begun, in order."""
        return self._ids_in("started")

    def finish(self):
        until(lambda: not self.sql("SELECT 1 FROM tasks WHERE state IN ('queued', 'running') LIMIT 1"), "all to end")

    def charged(self):
        """The attempts and the crashes of each task that did not simply succeed in one attempt."""
        rows = self.sql("SELECT id, attempts, crashes FROM tasks WHERE state <> 'succeeded' OR attempts + crashes <> 1")
        return {task: (attempts, crashes) for task, attempts, crashes in rows}

    @contextmanager
    def caught(self):
        """During the block, no transaction can begin, and each worker is held in a task. No part of Moment is empty."""
        with closing(Flock(self.paths.store_lock)) as lock, closing(Scoreboard(self.paths)) as scoreboard:
            while True:
                self.until_reserved()
                with lock:
                    (self.pool / "held").write_text("")
                    (self.pool / "hold").touch()
                    try:
                        until(lambda: len(self._ids_in("held")) >= self.workers or not scoreboard.has_entries())
                        reserved, started, held = self.reserved(), set(self.started()), set(self._ids_in("held"))
                        moment = Moment((reserved & started) - held, held, reserved - started)
                        if scoreboard.has_entries() and len(moment.journalled) > 1 and len(moment.untaken) > 1:
                            yield moment
                            return
                    finally:
                        (self.pool / "hold").unlink()
                self._until_busy(partial(self._has_gone_on, len(started)), "the pool to go on")

    def until_reserved(self):
        """The reserved tasks, once there are some."""
        return self._until_busy(self.reserved, "tasks to be reserved")

    def _until_busy(self, condition, what):
        """A test that is slow to catch the pool may outlast its tasks, so this adds more."""

        def holds():
            if not self.sql("SELECT 1 FROM tasks WHERE state = 'queued' LIMIT 1"):
                self.submit(["nap"] * 1000)
            return condition()

        return until(holds, what)

    def _has_gone_on(self, started):
        """A task that has slept through the end of one hold would not tell of the next."""
        held = ", ".join(map(str, self._ids_in("held")))
        is_held = self.sql(f"SELECT 1 FROM tasks WHERE id IN ({held}) AND state IN ('queued', 'running')")
        return len(self.started()) > started + 10 and not is_held

    def _ids_in(self, name):
        path = self.pool / name
        return [int(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def _connect(self):
        return closing(sqlite3.connect(self.paths.database, isolation_level=None, timeout=WAIT_LIMIT))
