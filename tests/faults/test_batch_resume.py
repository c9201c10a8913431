"""`--resume` skips a task only if it would do the same again."""

import json

import pytest


def run(batch, *flags, lines="a\nb\n", record="r", **options):
    return batch.run("run", "-", "-k", "--record", record, *flags, input=lines, **options)


@pytest.mark.parametrize(
    ("first", "second", "lines", "output"),
    [
        (["--handler", "echo 64"], ["--handler", "echo 128"], "a\nb\n", "128 a\n128 b\n"),
        (["--call", "work:lower"], ["--call", "work:upper"], "a\n", "A\n"),
        (["--handler", "true"], [], "echo a\n", "a\n"),
        ([], ["--handler", "echo"], "true\n", "true\n"),
        ([], ["--shell", "sh"], "echo a\n", "a\n"),
        (["--shell", "sh"], [], "echo a\n", "a\n"),
    ],
)
def test_tasks_run_again_when_what_runs_them_changes(batch, first, second, lines, output):
    (batch / "work.py").write_text("def lower(item): print(item.lower())\ndef upper(item): print(item.upper())\n")
    run(batch, *first, lines=lines)
    assert run(batch, *second, "--resume", lines=lines).stdout == output
    for flags in (first, second):
        assert run(batch, *flags, "--resume", lines=lines).stdout == ""


def test_an_argv_is_not_the_shell_line_with_the_same_text(batch):
    run(batch, lines='{"command": ["echo"]}\n')
    assert run(batch, "--resume", lines="echo\n").stdout == "\n"


def test_flags_that_do_not_change_what_a_task_does_are_ignored(batch):
    run(batch, "--handler", "echo")
    assert run(batch, "--handler", "echo", "--resume", "-0", "--timeout", "1h", lines="a\0b\0c\0").stdout == "c\n"


def test_tasks_run_again_in_another_directory(batch):
    (other := batch / "other").mkdir()
    run(batch, lines="pwd\n")
    assert run(batch, "--resume", lines="pwd\n", record="../r", cwd=other).stdout == f"{other}\n"


def test_a_directory_that_moved_with_its_record_is_the_same(batch):
    (batch / "old/sub").mkdir(parents=True)
    lines = 'pwd\n{"command": "pwd", "cwd": "sub"}\n'
    run(batch, lines=lines, cwd=batch / "old")
    (batch / "old").rename(batch / "new")
    assert run(batch, "--resume", lines=lines, cwd=batch / "new").stdout == ""


def test_a_record_without_a_list_of_runs_has_the_shell_of_its_last_flags(batch):
    lines = "echo a\n" + json.dumps({"command": "echo b", "env": {"K": "v"}}) + "\n"
    run(batch, "--shell", "sh", lines=lines)
    (batch / "r/.ptaskd/runs.json").unlink()
    assert run(batch, "--resume", "--dry-run", lines=lines).stdout == "echo a\necho b\n"
    run(batch, "--resume", lines="true\n")
    assert run(batch, "--resume", "--shell", "sh", lines=lines).stdout == ""
