"""A value at the edge of its range is refused when it is given, or it works."""

import itertools

import pytest

import ptaskd
from ptaskd.client import submission


def test_an_endless_file_is_refused_under_a_memory_limit(pool):
    pool.configure("")
    said = pool.shell("ulimit -v 200000; yes \"echo $(seq -s ' ' 300)\" | ptaskd submit --file - 2>&1", code=2)
    assert "nothing was added" in said
    assert not pool.client.list()


@pytest.mark.parametrize("limit", ["MAX_SUBMITTED", "MAX_SUBMITTED_BYTES"])
def test_an_endless_submission_is_refused_at_the_limit(pool, monkeypatch, limit):
    pool.configure("")
    monkeypatch.setattr(submission, limit, 1000)
    with pytest.raises(ptaskd.UsageError, match="at most"):
        pool.client.submit_many(itertools.repeat("true"))
    assert not pool.client.list()


def test_the_latest_time_and_the_longest_durations_work(pool):
    pool.configure('grace = "36500d"\nkeep = "36500d"')
    pool.start()
    pool.submit("--at", "9999-12-31T23:59:59-23:59", "true")
    assert "delayed until 9999" in pool.run("show", 1, env={"TZ": "UTC-14"}).stdout
    pool.run("submit", "--wait", "--timeout", "36500d", "sleep 0.2")
    pool.run("wait", 2, "--timeout", "36500d")


@pytest.mark.parametrize(
    "setting", ['max_output = "999999999999999999T"', "max_load = nan", f'[queues.a]\nrate = "0.{"0" * 315}1/s"']
)
def test_a_setting_beyond_its_range_is_refused(pool, setting):
    pool.configure(setting)
    assert "ptaskd.toml: " in pool.start(code=2).stderr


@pytest.mark.parametrize("arguments", [["show", "9" * 5000], ["logs", "--pool", "--tail", "9" * 30]])
def test_a_huge_number_is_refused(pool, arguments):
    pool.configure("")
    assert "range" in pool.run(*arguments, code=2).stderr


@pytest.mark.parametrize("given", [{"name": "\ud800"}, {"env": {"A": "\ud800"}}, {"cwd": "\ud800"}])
def test_half_of_a_character_is_refused(pool, given):
    pool.configure("")
    with pytest.raises(ptaskd.UsageError, match="half of a character"):
        pool.client.submit("true", **given)


def test_a_directory_too_deep_for_sqlite_is_refused(pool):
    deep = pool.directory.joinpath(*["d" * 200] * 3)
    deep.mkdir(parents=True)
    assert "shorter" in pool.run("-C", deep, "start", code=1).stderr
