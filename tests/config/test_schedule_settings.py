"""A schedule that cannot work is refused with one sentence, and the machine's zone is found by name."""

import pytest

from ptaskd import UsageError
from ptaskd.config.paths import Paths
from ptaskd.config.schema import MAX_SCHEDULES
from ptaskd.config.timezone import machine_zone
from ptaskd.daemon.preflight import StartOptions, for_start

HOURLY = "every = '1h'\ncommand = 'true'\n"


def check(directory, table):
    (paths := Paths(directory)).create()
    (directory / "ptaskd.toml").write_text(f"[schedules.a]\n{table}")
    for_start(paths, StartOptions({}))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("command = 'true'", "either 'cron' or 'every'"),
        (HOURLY + "cron = '* * * * *'", "either 'cron' or 'every'"),
        ("every = '1h'", "needs a 'command'"),
        ("every = '1h'\ncommand = ''", "the command is empty"),
        ("every = '1h'\ncommand = [1]", "a list of words"),
        ("every = 0\ncommand = 'true'", "at least 100ms"),
        ("cron = '61 * * * *'\ncommand = 'true'", "bad minute"),
        ("cron = '@reboot'\ncommand = 'true'", "wrong number of fields"),
        ("cron = '0 0 30 2 *'\ncommand = 'true'", "bad day-of-month"),
        ("cron = '0 0 */20 * 1#2'\ncommand = 'true'", "never matches"),
        *[(f"{HOURLY}timezone = '{zone}'", "knows no zone") for zone in ("Berlin", "Europe", "../x", "zone.tab")],
        (HOURLY + "queue = 'other'", "there is no queue 'other'"),
        (HOURLY + "needs = {gpu = 1}", "needs 1 of 'gpu'"),
        (HOURLY + "at = '02:30'", "write cron ="),
        (HOURLY + "catchup = false", "did you mean 'catch_up'"),
        (HOURLY + "workers = 2", "move it above"),
    ],
)
def test_a_mistake_gets_one_sentence(tmp_path, table, words):
    with pytest.raises(UsageError, match=rf"^ptaskd.toml: \[schedules.a\] .*{words}"):
        check(tmp_path, table)


def test_too_many_schedules_are_refused(tmp_path):
    with pytest.raises(UsageError, match="at most 1,000"):
        check(tmp_path, HOURLY + "".join(f"[schedules.s{number}]\n{HOURLY}" for number in range(MAX_SCHEDULES)))


@pytest.mark.parametrize("variable", ["Asia/Tokyo", ":Asia/Tokyo", "/usr/share/zoneinfo/Asia/Tokyo"])
def test_machine_zone_follows_the_variable(monkeypatch, variable):
    monkeypatch.setenv("TZ", variable)
    assert machine_zone() == "Asia/Tokyo"


def test_machine_zone_that_is_no_name_asks_for_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    with pytest.raises(UsageError, match="give the schedule one"):
        check(tmp_path, "cron = '@daily'\ncommand = 'true'")
