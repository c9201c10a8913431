"""A batch gives advice that works in a batch, and a report in which each case has a name of its own."""

import json
from xml.etree import ElementTree

import pytest


def cases(batch):
    found = ElementTree.parse(batch / "report.xml").iter("testcase")
    return [(case.get("name"), case.find("failure") is not None) for case in found]


def test_equal_calls_get_names_of_their_own(batch):
    (batch / "tasks.sh").write_text("register_tasks() { run_task lint true; run_task lint false; }")
    batch.run("run", "tasks.sh", "--junit", "report.xml", code=1)
    assert cases(batch) == [("lint", False), ("lint (2)", True)]


def test_numbers_follow_the_input_and_pass_over_given_names(batch):
    names = ["a", "a", "a (2)", "a (2)", "a", "日本語", "日本語"]
    named = [json.dumps({"name": name, "command": "true", "priority": rank}) for rank, name in enumerate(names)]
    batch.run("run", "-", "-n", 1, "--junit", "report.xml", input="\n".join([*named, "true", "true"]))
    expected = ["a", "a (3)", "a (2)", "a (2) (2)", "a (4)", "日本語", "日本語 (2)", "true", "true (2)"]
    assert [name for name, _ in cases(batch)] == expected


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ('{"command": "true", "needs": {"gpu": 1}}', 'line 1: a batch has no resources; remove "needs"'),
        ('{"command": "true", "queue": "slow"}', 'line 1: a batch has no queues; remove "queue"'),
        ("echo one\0echo two\0", "'ptaskd run -0'"),
        ('{"command": "true", "cwd": "missing"}', "missing or closed; mend that and run it again"),
        ('{"command": "true", "after": "nobody"}', "can only follow one that came before it"),
    ],
)
def test_advice_can_be_followed_in_a_batch(batch, line, advice):
    said = batch.run("run", "-", input=line, code=1).stderr
    assert advice in said
    assert not [word for word in ("ptaskd.toml", "reload", "edit", "ptaskd submit") if word in said]


def test_a_dry_run_refuses_needs_too(batch):
    done = batch.run("run", "-", "--dry-run", input='{"command": "true", "needs": {"gpu": 1}}', code=1)
    assert "no resources" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["--handler", "echo got", "a b.tmp", "c.tmp"], ["got a b.tmp", "got c.tmp"]),
        (["a b.tmp", "c.tmp"], ["first", "second"]),
        (["echo", "hello"], ["hello"]),
    ],
)
def test_several_files_get_the_command_to_type(batch, arguments, output):
    (batch / "a b.tmp").write_text("echo first\n")
    (batch / "c.tmp").write_text("echo second\n")
    command = batch.run("run", *arguments, code=2).stderr.partition("write: ")[2]
    assert sorted(batch.shell(command).splitlines()) == output


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_placeholder_of_gnu_parallel_gets_a_warning(batch, flags):
    assert "{#}" in batch.run("run", "-", "--handler", "echo {#}", *flags, input="a\n").stderr
