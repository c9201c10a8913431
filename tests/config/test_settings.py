"""ptaskd.toml: how it may be saved, what wins, and one clear sentence for each mistake."""

import pytest

from ptaskd import UsageError
from ptaskd.config import schema
from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings, read_settings_file
from ptaskd.daemon.preflight import StartOptions, for_start

CLEAN = """\
workers = 3  # café
grace = "1m30s"
max_output = "1.5M"

[queues.thumbs]
handler = '''
echo -- {}'''
rate = "10/s"
"""


def read(directory, content, **flags):
    (directory / "ptaskd.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_settings(paths := Paths(directory), read_settings_file(paths), flags)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n", 3).rstrip(),
        CLEAN.replace(" = ", "\t=").replace('"\n', '"  \n\n  '),
        CLEAN.replace("= 3", '= "3"').replace('"1m30s"', "90").replace("1.5M", "1536 kb"),
    ],
    ids=["bom", "notepad", "mixed", "spacing", "other-spellings"],
)
def test_a_file_as_people_save_it_gives_the_same_settings(tmp_path, saved):
    settings = read(tmp_path, saved)
    assert (settings.workers, settings.grace, settings.max_output) == (3, 90, 3 << 19)
    assert (settings.queues["thumbs"].runner, settings.queues["thumbs"].spacing) == ({"handler": "echo -- {}"}, 0.1)


def test_a_number_may_be_quoted(tmp_path):
    assert read(tmp_path, 'max_load = "2.5"').max_load == 2.5


def test_a_flag_beats_a_queue_which_beats_the_top(tmp_path):
    content = 'retries = 1\ntimeout = 1\ncall = "a:b"\n[queues.default]\nretries = 2\n[queues.own]\ntimeout = 5'
    queues = read(tmp_path, content, timeout="3", handler="cat").queues
    assert (queues["default"].policy, queues["default"].runner) == ({"retries": 2, "timeout": 3}, {"handler": "cat"})
    assert (queues["own"].policy, queues["own"].runner) == ({"retries": 1, "timeout": 5}, {})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8; save it"),
        (CLEAN.encode("utf-16-le").replace(b"\xe9", b"e"), "save it as UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8; save it"),
        (CLEAN.replace("\n", "\r"), "LF or CRLF"),
        ("grace = 10s", r"line 1.*straight quotes"),
        ("grace = \u201c10s\u201d", "straight quotes"),
        ("workers =\xa03", "no-break spaces"),
        ('handler = "echo\xa0{}"', "no-break space"),
        ("workers: 3", "key = value"),
        ("workers = 1\nworkers = 2", "line 2|end of document.*each key and each table once"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * ((1 << 20) + 1), "larger than 1 MiB"),
        ("max-output = 1", "did you mean 'max_output'"),
        ("Workers = 1", "did you mean 'workers'"),
        ("[queue.a]", "did you mean 'queues'"),
        ("[queues.a]\nworkers = 2", r"\[queues.a\] workers does not belong here; move it above"),
        ("limit = 2", r"move it under \[queues.default\]"),
        ("[queues]\nlimit = 2", "a table for each name"),
        ("[[queues.a]]", "a table for each name"),
        ('[queues."../a"]', "not a name of up to 64"),
        ("[queues.queue]", "two queues have the same FIFO"),
        ("[queues.a]\nlimit = 0", r"\[queues.a\] limit: 0 is not a whole number from 1"),
        ("[queues.a]\nrate = 10", "such as 10/s"),
        ("[queues.a]\nenv = 1", "env: needs an object"),
        ("[queues.a]\nneeds = {gpu = 1}", r"needs 1 of 'gpu', and the pool has 0.*\[resources.gpu\]"),
        ("workers = 2.5", "not a whole number"),
        ("workers = true", "not a whole number"),
        ("workers = 4097", "from 1 to 4096"),
        ("timeout = -1", "not a duration"),
        ('keep = "30 days"', "such as .*7d"),
        ('max_output = "1,5M"', "not a size"),
        ("max_load = nan", "above zero"),
        ('require_newline = "yes"', "neither true nor false"),
        ('on_interrupt = "retry"', "neither 'requeue' nor 'fail'"),
        ("lease = 0", "at least 1s"),
        ("fifo_mode = 620", 'quoted mode.*"0620"'),
        ('fifo_mode = "0622"', "at most a group"),
        ('fifo_group = "no-such-group"', "there is no group"),
        ('fifo = ""', "not empty"),
        ('fifo = "."', "not a FIFO"),
        ('fifo = "ptaskd.toml"', "regular file"),
        ('store = "mysql://u:hunter2@h/d"', "postgresql:// URL"),
        ('handler = ["cat"]', "needs text"),
        ('handler = "cat \'"', "no closing quotation"),
        ('handler = "{}"', "must begin with a program"),
        ('handler = "A=b cat"', "env NAME=VALUE"),
        ('handler = "~/bin/work"', "write its path in full"),
        ('handler = "ptaskd.toml"', r"write \./ptaskd.toml"),
        ('handler = "./ptaskd.toml"', r"chmod \+x"),
        ('shell = "bash -e"', "name a script"),
        ("[resources.gpu]", "either 'items' or 'amount'"),
        ("[resources.gpu]\nitems = [0, 0]", "different items"),
        ("[resources.gpu]\namount = 2\nshare = 2", "goes with 'items'"),
        ('[resources.gpu]\namount = 2\nenv = "A B"', "name of a variable"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_gets_one_sentence(tmp_path, content, words):
    (paths := Paths(tmp_path)).create()
    with pytest.raises(UsageError, match=words) as refusal:
        read(tmp_path, content)
        for_start(paths, StartOptions({}))
    assert "\n" not in (message := str(refusal.value)) and len(message) < 400 and "hunter2" not in message


def test_no_value_of_any_key_gives_a_traceback(tmp_path):
    values = [
        "''",
        "'\t'",
        "-1",
        "inf",
        "9" * 400,
        "true",
        "[]",
        "[[1]]",
        "{a = []}",
        "0001-01-01T00:00:00",
        "12:00:00",
    ]
    tables = {"": schema.TOP_KEYS, "[queues.a]": schema.QUEUE_KEYS, "[resources.a]": schema.RESOURCE_KEYS}
    for table, key, value in ((name, key, value) for name in tables for key in tables[name] for value in values):
        try:
            read(tmp_path, f"{table}\n{key} = {value}")
        except UsageError as refusal:
            assert key in str(refusal) or "items" in str(refusal)
