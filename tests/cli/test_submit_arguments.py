import shlex
from contextlib import closing

import pytest
from terminal import Terminal

from ptaskd.cli.commands.submit import submit
from ptaskd.cli.main import ptaskd
from ptaskd.errors import UsageError


def parsed(line):
    """The shell line or the argv, and the task's name."""
    with ptaskd.make_context("ptaskd", ["submit"]) as root:
        context = submit.make_context("submit", shlex.split(line), root)
    return context.obj or context.params["line"][0], context.params["name"]


@pytest.mark.parametrize(
    ("line", "command", "name"),
    [
        ("true", "true", None),
        ("no-such-program --name a", "no-such-program", "a"),
        ("'sleep 2' --name=a --tty", "sleep 2", "a"),
        ("--name a -- true", ["true"], "a"),
        ("-- no-such-program --name a", ["no-such-program", "--name", "a"], None),
        ("sleep 2", ["sleep", "2"], None),
        ("--name sleep cp -a a b", ["cp", "-a", "a", "b"], "sleep"),
        ("ls -l", ["ls", "-l"], None),
        ("du -h .", ["du", "-h", "."], None),
        ("echo --name a b", ["echo", "--name", "a", "b"], None),
        ("echo a --timeout", ["echo", "a", "--timeout"], None),
        ("rm --name a -- b", ["rm", "--name", "a", "--", "b"], None),
        ("--cwd /bin ./sh x", ["./sh", "x"], None),
    ],
)
def test_where_the_command_begins(line, command, name):
    assert parsed(line) == (command, name)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--name a cd src '&&' make", "ptaskd submit --name a 'cd src && make'"),
        ("A='b c' env", shlex.quote("A='b c' env")),
        ("'make all' --retires 3", "ptaskd submit --retries 3 'make all'"),
        ("--env PATH=/nowhere sleep 2", "not a program"),
        ("rsnyc -a a b", "'rsnyc' is not a program in PATH; check its name, and that it is installed"),
        ("./missing 1", "'./missing' is not a program; check its name"),
        ("tool 1", "ptaskd submit ./tool 1"),
        ("./data 1", "chmod +x ./data"),
    ],
)
def test_a_first_word_that_is_no_program_is_refused(pool, line, advice):
    (pool / "tool").touch(0o755)
    (pool / "data").touch(0o644)
    with pytest.raises(UsageError) as refused:
        parsed(line)
    assert advice in str(refused.value)


def test_a_bad_value_is_never_an_argument(pool):
    pool.configure("")
    assert "'soon'" in pool.run("submit", "sleep", "--timeout", "soon", code=2).stderr
    assert "requires an argument" in pool.run("submit", "sleep", "--timeout", code=2).stderr
    assert pool.client.list() == []


def test_only_a_terminal_is_told_of_options_taken_after_a_bare_word(pool):
    pool.configure("")
    assert "took" not in pool.run("submit", "curl", "--retries", "3").stderr
    with closing(Terminal(pool)) as terminal:
        terminal.type("ptaskd submit 'a b' --name c; ptaskd submit curl --retries 3", "Enter")
        assert terminal.expect("took --retries 3 as options of submit", "\n3\n").count("took") == 1
