"""Each time of a schedule gives one task, whatever happens to the clock, the settings or the pool."""

import json
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from datetime import date, datetime, timedelta
from pathlib import Path

import pytest
from crash_injection import CrashInjector
from harness import is_alive, until
from pool_processes import descriptors_of, supervisor_of

from ptaskd import Client, Executor, PtaskdError
from ptaskd.config.paths import Paths
from ptaskd.ipc import control

FIRST_DAY = date(2027, 1, 1)
NIGHTLY = "[schedules.job]\ncron = '30 2 * * *'\ntimezone = 'Europe/Berlin'\ncommand = 'true'\noverlap = true\n"


def unix(text):
    return datetime.fromisoformat(text).timestamp()


def step_supervisor(pool):
    """Return after a whole step of the supervisor. The kernel would wake it for a real step of the clock."""
    control.ask(Paths(pool.directory), {"do": "sync"})


def logged_times(pool):
    return re.findall(r"gives task \d+ for (.*)", pool.log())


@pytest.fixture
def go_to(pool, set_clock):
    """Sets the pool's clock, and returns how many tasks there are once a running pool has seen that."""
    pool.env["TZ"] = "UTC"

    def go(moment):
        set_clock(round(unix(moment) - time.time() + 0.5))
        if (pool / ".ptaskd").exists() and supervisor_of(pool):
            step_supervisor(pool)
            return len(pool.client.list())
        return None

    return go


def test_daylight_saving(pool, go_to):
    pool.configure(NIGHTLY)
    go_to("2027-03-28T01:50+01:00")
    pool.start(workers=1)
    spring = ["28T01:59+01:00", "28T03:00+02:00", "28T03:31+02:00", "29T02:29+02:00", "29T02:30+02:00"]
    assert [go_to(f"2027-03-{each}") for each in spring] == [0, 1, 1, 1, 2]
    autumn = ["02:29+02:00", "02:30+02:00", "02:10+01:00", "02:30+01:00", "23:00+01:00"]
    assert [go_to(f"2027-10-31T{each}") for each in autumn] == [3, 4, 4, 4, 4]
    assert logged_times(pool) == [
        "2027-03-28 01:00:00",
        "2027-03-29 00:30:00",
        "2027-03-30 00:30:00",
        "2027-10-31 00:30:00",
    ]


def test_steps_of_the_clock(pool, go_to):
    pool.configure(NIGHTLY.replace("30 2", "0 *"))
    go_to("2027-01-10T10:30Z")
    pool.start(workers=1)
    assert [go_to(f"2027-01-10T{each}Z") for each in ("13:30", "11:30", "12:00", "13:00", "14:00")] == [1, 1, 1, 1, 2]
    assert go_to("2036-01-01T00:30Z") == 3
    assert [go_to(f"2027-01-10T{each}Z") for each in ("15:30", "16:00")] == [3, 4]
    assert pool.log().count("the clock has gone far back") == 1


def test_downtime_gives_one_task_or_none(pool, go_to):
    pool.configure(NIGHTLY + NIGHTLY.replace("job", "punctual") + "catch_up = false")
    go_to("2027-01-10T12:00Z")
    pool.start(workers=1)
    pool.run("stop")
    go_to("2027-01-20T02:30:05+01:00")
    pool.start(workers=1)
    assert go_to("2027-01-20T12:00Z") == 1
    assert go_to("2027-01-21T09:00Z") == 2, "as after a suspend"
    assert go_to("2027-01-22T02:30+01:00") == 4
    assert [task.name for task in pool.client.list()] == ["job", "job", "job", "punctual"]
    assert "punctual skips 2027-01-21 01:30:00, which was missed" in pool.log()


def test_reload_changes_and_removes_a_schedule(pool, go_to):
    def reload(settings, code=0):
        pool.configure(settings)
        return pool.run("reload", code=code).stderr

    pool.configure(NIGHTLY)
    go_to("2027-01-10T02:00+01:00")
    pool.start(workers=1)
    assert "bad hour" in reload(NIGHTLY.replace("30 2", "30 24"), code=2)
    assert go_to("2027-01-10T02:30+01:00") == 1
    go_to("2027-01-10T12:00Z")
    reload(NIGHTLY.replace("30 2", "0 4").replace("'true'", "'echo new'"))
    assert [go_to(f"2027-01-11T{each}+01:00") for each in ("02:30", "04:00")] == [1, 2]
    reload("")
    assert (go_to("2027-01-15T12:00Z"), pool.client.schedules()) == (2, [])
    reload(NIGHTLY)
    assert go_to("2027-01-15T13:00Z") == 2
    assert [task.command for task in pool.client.list()] == ["true", "echo new"]


def test_alarm_follows_the_wall_clock(pool):
    """A test can neither suspend the machine nor set its clock, so it checks what the kernel was asked for."""
    pool.configure("[schedules.job]\nevery = '1h'\ncommand = 'true'")
    pool.start(workers=1)
    step_supervisor(pool)
    supervisor = supervisor_of(pool)
    [timer] = [number for number, target in descriptors_of(supervisor).items() if "timerfd" in target.name]
    fields = dict(line.split(":") for line in Path(f"/proc/{supervisor}/fdinfo/{timer}").read_text().splitlines())
    assert (int(fields["clockid"]), int(fields["settime flags"])) == (time.CLOCK_REALTIME, 3)  # absolute, cancel on set
    seconds_left = int(fields["it_value"].strip(" ()").split(",")[0])
    assert time.time() + seconds_left == pytest.approx(unix(pool.client.schedules()[0]["next_at"]), abs=10)


def test_rejected_task_is_told_and_the_pool_goes_on(pool):
    pool.configure("[schedules.job]\nevery = '200ms'\ncommand = 'true'\nafter = 'first'")
    pool.start(workers=1)
    assert pool.reach(1, "failed").reason == "rejected"
    until(lambda: re.search("schedule job: task 1 for .* is rejected: .*no task named 'first'", pool.log()))
    assert "the last task of job was rejected" in pool.run("schedules").stderr
    pool.client.submit("true", name="first")
    until(lambda: pool.client.list(name="job", state="succeeded"))


def test_command_shows_a_running_and_a_stopped_pool(pool, gate):
    pool.configure(f"{NIGHTLY}[schedules.often]\nevery = '100ms'\ncommand = {json.dumps(gate.command)}")
    assert [(each["name"], each["active"]) for each in pool.client.schedules()] == [("job", False), ("often", False)]
    pool.start(workers=1)
    until(lambda: "since task 1 is still open" in pool.log())
    gate.wait_until_reached()
    job, often = map(json.loads, pool.run("schedules", "--json").stdout.splitlines())
    assert job == pool.client.schedules()[0]
    assert (job["active"], job["last_task"], often["last_task"]["state"]) == (True, None, "running")
    pool.run("stop", "--grace", "0")
    shown = pool.run("schedules")
    assert re.search("often +every 0.1s +1 queued +at the next start", shown.stdout)
    assert "run 'ptaskd start'" in shown.stderr


def test_neither_a_batch_nor_an_executor_runs_a_schedule(batch):
    """Each lasts for two of its times."""
    batch.configure("[schedules.job]\nevery = '100ms'\ncommand = 'touch ran'")
    batch.run("run", "-j", "2", "-", input="sleep 0.2\n")
    assert Path.cwd().samefile(batch.directory)
    with Executor(2, record=batch / "record") as executor:
        executor.submit(time.sleep, 0.2).result()
    assert len(Client(batch / "record").list()) == 1
    assert not (batch / "ran").exists()


@pytest.mark.parametrize(
    ("words", "advice"),
    [("add job --cron x", "shows an example"), ("rm job", "delete the table"), ("ls", "meant: ptaskd schedules")],
)
def test_a_verb_after_the_command_gets_advice(pool, words, advice):
    assert advice in pool.run("schedules", *words.split(), code=2).stderr


@pytest.mark.parametrize(("settings", "expected"), [("", []), (NIGHTLY, ["cronsim", "zoneinfo"])])
def test_only_a_pool_with_a_schedule_imports_cronsim(pool, settings, expected):
    pool.configure(settings)
    script = """if True:
        import sys
        from ptaskd.config.paths import Paths
        from ptaskd.daemon import preflight, service
        (paths := Paths(".")).create()
        service.Service(paths, preflight.for_start(paths, preflight.StartOptions({})).launch, False, [])
        print(*sorted({"cronsim", "zoneinfo"} & sys.modules.keys()))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == expected


def test_crash_at_each_step(pool, go_to, tmp_path):
    """Each day, the supervisor dies one step later after the time has come, and another is started.

    Steps vary a little, so this goes on until deaths have come just before the commit, at it and after it.
    """
    pool.configure(f"workers = 1\n{NIGHTLY}")
    go_to(f"{FIRST_DAY}T12:00Z")
    missing, step = {"write in WakeupPipe", "execute in SQLite", "write in Log"}, 0
    with closing(CrashInjector(pool, tmp_path / "injector")) as injector:
        injector.run("start")
        for day in range(1, 100):
            step_supervisor(pool)
            injector.arm(victim := supervisor_of(pool), step := step + 1)
            with suppress(PtaskdError):
                go_to(f"{FIRST_DAY + timedelta(day)}T12:00Z")
            injector.arm(victim, 0)
            until(lambda: not (injector.crashed and is_alive(victim)))
            death = injector.take_last_step()
            injector.run("start")
            step_supervisor(pool)
            assert len(pool.finish()) == day, death
            if death:
                missing.discard(death.partition(".")[0])
            elif missing:
                step = 0
            else:
                break
    assert not missing
    assert {task.state for task in pool.client.list()} == {"succeeded"}
