"""`ptaskd map --submit` adds to a pool the tasks that would otherwise run in the foreground."""

import subprocess

import pytest

FUNCTION = {"BASH_FUNC_greet%%": '() { echo "hello [$1]"; }'}


def submit(pool, *arguments, **options):
    return [int(line) for line in pool.run("map", "--submit", *arguments, **options).stdout.splitlines()]


def refusal(pool, *arguments, **options):
    done = pool.run("map", "--submit", *arguments, code=2, **options)
    [line] = done.stderr.splitlines()
    assert done.stdout == "" and pool.client.list() == []
    return line


def test_each_input_becomes_an_ordinary_task(any_pool):
    any_pool.start()
    options = ("--name", "sweep", "--needs", "gpu=1", "--priority", 3)
    assert submit(any_pool, *options, "--grid", "n=1..2", "echo", "{2}-{n}", ":::", "a b") == [1, 2]
    first, second = any_pool.finish()
    assert (first.command, first.params, first.name) == (["echo", "a b-1"], {"n": "1"}, "sweep")
    assert (second.resources, second.priority, any_pool.stdout(second)) == ({"gpu": 1}, 3, "a b-2\n")


def test_tasks_get_the_directory_and_the_environment_of_the_caller(pool):
    pool.start()
    (pool / "below").mkdir()
    submit(pool, 'greet {}; echo "$K ${PWD##*/}"', input="a b\n", cwd=pool / "below", env={"K": "v"} | FUNCTION)
    assert pool.stdout(*pool.finish()) == "hello [a b]\nv below\n"


def test_a_task_can_be_edited_and_retried(pool):
    pool.start()
    submit(pool, "--grid", "code=0,3", "exit {code}")
    pool.finish()
    pool.run("edit", 2, "--command", "echo mended")
    pool.run("retry", "--state", "failed")
    assert [(task.state, task.params) for task in pool.finish()] == [("succeeded", {"code": code}) for code in "03"]


def test_full_commands_are_spread_over_the_workers_of_the_pool(pool):
    pool.start(workers=3)
    submit(pool, "-X", "echo", ":::", *"abcdef")
    assert [pool.stdout(task) for task in pool.finish()] == ["a b\n", "c d\n", "e f\n"]


def test_a_stopped_pool_keeps_the_tasks_and_says_so(pool):
    pool.configure("")
    done = pool.run("map", "--submit", "echo", ":::", "a")
    assert done.stdout == "1\n" and "the pool is stopped" in done.stderr


def test_no_input_adds_nothing(pool):
    pool.configure("")
    assert submit(pool, "echo", input="") == []


def test_a_dry_run_adds_nothing(pool):
    pool.configure("[queues.other]")
    done = pool.run("map", "--submit", "--dry-run", "--queue", "other", "--after", "x", "echo", ":::", "a b")
    assert done.stdout == "echo 'a b'\n" and pool.client.list() == []


def test_a_unique_key_holds_for_each_command_apart(pool):
    pool.configure("")
    assert submit(pool, "--unique", "key", "echo", ":::", *"ab") == [1, 2]
    assert submit(pool, "--unique", "key", "echo", ":::", *"bca") == [2, 3, 1]


@pytest.mark.parametrize(
    ("arguments", "lines", "cause"),
    [
        (["echo"], "a\nb\0c\n", "line 2"),
        (["--colsep", ",", "echo {2}"], "a,b\nc\n", "input 2 has no column 2"),
        (["--needs", "gpu=1", "echo"], "a\n", "gpu"),
        (["--after", "nothing", "echo"], "a\n", "nothing"),
        (["--queue", "data", "echo"], "a\n", "takes data"),
        (["--clean-env", "greet"], "a\n", "exported function greet"),
        (["--pipe", "cat"], "a\n", "--pipe"),
        (["--grid", "a=1..100000", "--grid", "b=1..100000", "echo"], "", "more than 1,000,000 inputs"),
    ],
)
def test_a_fault_anywhere_adds_nothing(pool, arguments, lines, cause):
    pool.configure('[queues.data]\nhandler = "echo"')
    pool.start(workers=1)
    assert cause in refusal(pool, *arguments, input=lines, env=FUNCTION)


def test_an_endless_input_is_refused(pool):
    pool.configure("")
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        assert "more than 1,000,000 inputs" in refusal(pool, "echo", stdin=endless.stdout)


@pytest.mark.parametrize("flag", ["-j 2", "--shell sh", "--keep-order", "--record r", "--grace 0", "--fail-fast"])
def test_flags_for_the_foreground_are_refused(pool, flag):
    pool.configure("")
    assert f"leave out {flag.split()[0]} or --submit" in refusal(pool, *flag.split(), "echo", ":::", "a")


def test_a_pool_whose_shell_would_misread_the_items_takes_only_an_argv(pool):
    pool.configure('shell = "python3"')
    assert "several words" in refusal(pool, "print({})", ":::", "a")
    assert submit(pool, "echo", "{}", ":::", "a") == [1]


def test_an_exported_function_is_refused_on_postgresql(pool, url):
    pool.configure(f'store = "{url}"')
    for template in (["greet", "{}"], ["echo {} | greet"]):
        assert "exported function greet" in refusal(pool, *template, ":::", "a", env=FUNCTION)
    assert submit(pool, "echo", "greet", ":::", "a", env=FUNCTION) == [1]
