"""A process dies after each step of what it does, one step after another. The promises must hold every time."""

import os
import signal
from contextlib import closing, suppress

import psutil
import pytest
from crash_injection import CrashInjector
from harness import WAIT_LIMIT, is_alive, kill, until
from pool_processes import holder, slots_of

from ptaskd.config.paths import Paths
from ptaskd.ipc.journal import End
from ptaskd.ipc.scoreboard import Scoreboard
from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.system.flock import Flock

# An attempt fails if another has the lock. It stays for good if told to, or if its worker has died.
# It kills the processes that it finds in its file of victims. If it has a FIFO, it first waits for a line.
TASK = """#!/bin/bash
exec 9>> lock
flock -n 9 || exit 9
read -r _ _ _ _ _ worker _ < /proc/$$/stat
[ -e "stay-$1" ] && rm "stay-$1" && stay=yes
echo >> "ran-$1"
[ -p "hold-$1" ] && read -r _ < "hold-$1" && rm "hold-$1"
[ -e "victims-$1" ] && read -r victims < "victims-$1" && rm "victims-$1" && kill -9 $victims && stay=yes
[ -e "hurry" ] || sleep 0.01
[ -e /proc/$worker/exe ] && [ -z "$stay" ] || exec sleep 600
"""


class Stage:
    """A pool of one worker. The FIFO stays open, so its bytes outlive even the last reader."""

    def __init__(self, pool, injector):
        self.pool, self.injector, self.lines = pool, injector, 0
        self.ends_checked = self.entries_checked = 0
        (pool / "task").write_text(TASK)
        (pool / "task").chmod(0o755)
        pool.configure("workers = 1\ngrace = 0")
        injector.run("start")
        self._writer = os.open(pool.fifo, os.O_RDWR)

    def supervisor(self):
        return until(lambda: holder(self.pool, SUPERVISOR))

    def worker(self):
        return until(lambda: not slots_of(self.pool).order(1) and holder(self.pool, 1))

    def write(self, count=1):
        """Tasks that clear their environment, and so are the hardest to find."""
        first, self.lines = self.lines + 1, self.lines + count
        os.write(self._writer, b"".join(b"env -i ./task %d\n" % line for line in range(first, self.lines + 1)))

    def occupy(self, followers=0):
        """Have the worker run an attempt that only a signal ends, with so many tasks behind it."""
        (self.pool / f"stay-{(line := self.lines + 1)}").touch()
        self.write(1 + followers)
        until(lambda: self.runs(line))

    def kill_among_reserved_tasks(self, *victims):
        """The second of three tasks kills them, so the journal has an end and a start, and the list an entry.

        The store is locked from before the first ends, or a dispatch might empty the journal in time.
        """
        paths = Paths(self.pool.directory)
        os.mkfifo(hold := self.pool / f"hold-{self.lines + 1}")
        (self.pool / f"victims-{self.lines + 2}").write_text(" ".join(map(str, victims)) + "\n")
        self.write(3)
        with closing(Scoreboard(paths)) as scoreboard:
            scoreboard.require()
            until(scoreboard.has_entries)
        with closing(Flock(paths.store_lock)) as store_lock, store_lock:
            hold.write_text("go\n")
            until(lambda: not any(map(is_alive, victims)))

    def runs(self, line=None):
        ran = self.pool / f"ran-{line or self.lines}"
        return ran.stat().st_size if ran.exists() else 0

    def await_crash_or(self, done):
        until(lambda: self.injector.crashed or done())

    def spare(self, victim):
        """Let the victim off, unless it is too late for that."""
        self.injector.arm(victim, 0)
        until(lambda: not (self.injector.crashed and is_alive(victim)))

    def at_each_step(self, scene, *calls):
        """Play a scene with a death after each step. Steps vary a little, so go on until each of `calls` had one."""
        missing = set(calls)
        for _ in range(5):
            step = survived = 0
            while survived < 2:
                first, step = self.lines + 1, step + 1
                scene(step)
                last_words = self.injector.take_last_step()
                self.injector.run("start")
                tasks = self._check(first, last_words)
                if last_words:
                    self._check_scoreboard({task.id: task for task in tasks}, last_words)
                survived = 0 if last_words else survived + 1
                missing -= {last_words and last_words.split()[0]}
            if not missing:
                return
        pytest.fail(f"no process died after {missing}")

    def _check(self, first, step):
        tasks = self.pool.client.wait(timeout=WAIT_LIMIT)
        expected = [(f"env -i ./task {line}", "succeeded") for line in range(first, self.lines + 1)]
        assert [(task.command, task.state) for task in tasks] == expected, step
        for line, task in enumerate(tasks, first):
            *earlier, _ = attempts = self.pool.client.attempts(task)
            assert 1 <= self.runs(line) <= len(attempts), step
            assert all(attempt.reason == "interrupted" for attempt in earlier), step
        return tasks

    def _check_scoreboard(self, tasks, step):
        """A success that was journalled is its task's last attempt, and a task in the ready list was charged none."""
        contents = self.injector.scoreboard_at_death()
        for end in contents.records:
            if type(end) is End and end.outcome.reason is None and end.task in tasks:
                assert tasks[end.task].started_at.timestamp() <= end.at, step
                self.ends_checked += 1
        for entry in contents.listed:
            assert tasks[entry.id].attempts == entry.attempt, step
            self.entries_checked += 1

    def close(self):
        os.close(self._writer)


@pytest.fixture
def stage(pool, tmp_path):
    with closing(CrashInjector(pool, tmp_path / "injector")) as injector, closing(Stage(pool, injector)) as made:
        yield made


@pytest.fixture
def reserving_stage(pool, tmp_path):
    (pool / "hurry").touch()
    injector = CrashInjector(pool, tmp_path / "injector", reserves=True)
    with closing(injector), closing(Stage(pool, injector)) as made:
        yield made


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_worker_dies_on_the_way_from_line_to_result(stage, with_supervisor):
    def scene(step):
        stage.injector.arm(worker := stage.worker(), step, ["close", "flock", "read"], with_supervisor)
        with suppress(psutil.NoSuchProcess):  # if it is not waiting, the line goes to the supervisor
            until(lambda: psutil.Process(worker).status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE))
        stage.write()
        stage.await_crash_or(lambda: stage.pool.state(stage.lines) == "succeeded")
        stage.spare(worker)

    stage.at_each_step(scene, "splice", "execute", "close", "pwrite", "wait4")
    assert any(stage.runs(line) == 2 for line in range(1, stage.lines + 1))


def test_supervisor_dies_as_it_reads_for_a_busy_worker(stage):
    def scene(step):
        stage.occupy()
        stage.injector.arm(supervisor := stage.supervisor(), step)
        stage.write()
        stage.await_crash_or(lambda: stage.pool.state(stage.lines))
        stage.spare(supervisor)
        stage.injector.run("stop")

    stage.at_each_step(scene, "splice", "execute")


def test_supervisor_dies_as_it_recovers_from_a_dead_worker(stage):
    def scene(step):
        stage.occupy()
        stage.injector.arm(supervisor := stage.supervisor(), step)
        kill(stage.worker())
        stage.await_crash_or(lambda: stage.runs() == 2)
        stage.spare(supervisor)

    stage.at_each_step(scene, "pidfd_send_signal", "execute", "fork")


def test_supervisor_dies_as_it_stops(stage):
    def scene(step):
        stage.occupy()
        stage.write()
        stage.injector.arm(supervisor := stage.supervisor(), step)
        with suppress(ProcessLookupError):
            os.kill(supervisor, signal.SIGTERM)
        until(lambda: not is_alive(supervisor))
        stage.injector.run("stop")

    stage.at_each_step(scene, "pidfd_send_signal", "link", "rename")


@pytest.mark.long
def test_supervisor_dies_as_it_starts_after_a_crash(stage):
    def scene(step):
        stage.occupy()
        stage.write()
        kill(stage.supervisor(), stage.worker())
        stage.injector.arm(None, step)
        stage.injector.run("start", code=None)
        if supervisor := holder(stage.pool, SUPERVISOR):
            stage.spare(supervisor)

    stage.at_each_step(scene, "lockf", "pidfd_send_signal", "execute", "fork")


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_worker_dies_as_it_reserves_takes_and_journals(reserving_stage, with_supervisor):
    stage = reserving_stage

    def scene(step):
        stage.injector.arm(worker := stage.worker(), step, ["posix_spawn"], with_supervisor)
        stage.write(2)
        stage.await_crash_or(lambda: stage.pool.state(stage.lines) == "succeeded")
        stage.spare(worker)

    stage.at_each_step(scene, "read", "execute", "publish", "_append", "report_and_take", "_free_journal")
    assert stage.ends_checked and stage.entries_checked


def test_supervisor_dies_as_it_adds_to_the_ready_list(reserving_stage):
    stage = reserving_stage

    def scene(step):
        stage.occupy(followers=1)
        stage.injector.arm(supervisor := stage.supervisor(), step)
        stage.write()
        stage.await_crash_or(lambda: stage.pool.state(stage.lines))
        stage.spare(supervisor)
        stage.injector.run("stop")

    stage.at_each_step(scene, "read", "execute", "publish")
    assert stage.entries_checked


@pytest.mark.long
def test_supervisor_dies_as_it_settles_after_a_dead_worker(reserving_stage):
    stage = reserving_stage

    def scene(step):
        stage.occupy(followers=1)
        stage.injector.arm(supervisor := stage.supervisor(), step)
        kill(stage.worker())
        stage.await_crash_or(lambda: stage.runs())
        stage.spare(supervisor)

    stage.at_each_step(scene, "read", "_close_list", "execute", "pidfd_send_signal")
    assert stage.entries_checked


def test_supervisor_dies_as_it_takes_over_a_journal_and_a_ready_list(reserving_stage):
    stage = reserving_stage

    def scene(step):
        stage.kill_among_reserved_tasks(stage.supervisor(), stage.worker())
        stage.injector.arm(None, step)
        stage.injector.run("start", code=None)
        if supervisor := holder(stage.pool, SUPERVISOR):
            stage.spare(supervisor)

    stage.at_each_step(scene, "read", "_close_list", "execute", "reset")
    assert stage.ends_checked and stage.entries_checked
