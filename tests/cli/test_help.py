"""Each `--help` begins with the command's most common use, and its examples are accepted as they are written."""

import re
import shlex
import subprocess

import click
import pytest
from click.testing import CliRunner

from ptaskd import UsageError
from ptaskd.cli.main import COMMANDS, load_command, ptaskd
from ptaskd.model.options import OPTIONS, parse_options

CALL = re.compile(r"""\bptaskd ((?:'[^']*'|"[^"]*"|[^|&<>)#'"\n])*)""")


def help_of(*words):
    done = CliRunner().invoke(ptaskd, [*words, "--help"], prog_name="ptaskd", terminal_width=78, catch_exceptions=False)
    return done.output


def example_lines(shown):
    blocks = re.findall(r"(?m)^  (?:Examples?|More examples):\n((?:    .*\n)+)", shown)
    return [line.strip() for block in blocks for line in block.splitlines()]


def parse(arguments):
    """Check the words after `ptaskd` as far as is possible without a pool, and return the command's name."""
    root = click.Context(ptaskd, **ptaskd.context_settings)
    name, *rest = ptaskd.make_parser(root).parse_args(shlex.split(arguments))[1]
    with load_command(name).make_context(name, rest, parent=root) as context:
        parse_options({key: value for key, value in context.params.items() if key in OPTIONS and value})
        assert context.args == []
    return name


@pytest.mark.parametrize("name", COMMANDS)
def test_help_begins_with_one_sentence_and_one_or_two_examples(name):
    _usage, sentence, examples, *_ = help_of(name).split("\n\n")
    assert re.fullmatch(r"  [A-Z](?:(?!\. ).)*\.", sentence)
    assert re.fullmatch(r"  Example:\n    .+|  Examples:\n    .+\n    .+", examples)
    for line in examples.splitlines()[1:]:
        assert re.search(rf"\bptaskd .*\b{name}\b", line)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_every_example_parses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "commands.txt").touch()
    (tmp_path / "pool.tar.gz").touch()
    lines = example_lines(help_of(*name.split()))
    subprocess.run(["bash", "-n", "-c", "\n".join(lines)], check=True)
    called = {parse(arguments) for line in lines for arguments in CALL.findall(line)}
    assert called >= ({name} if name else {"start", "submit", "map"})


@pytest.mark.parametrize("arguments", ["stop --gently", "stop --grace soon", "submit --retries x true", "run a b"])
def test_a_wrong_example_would_be_noticed(arguments):
    with pytest.raises((click.UsageError, UsageError, AssertionError)):
        parse(arguments)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_and_option_is_explained(name):
    explanation = help_of(name).partition("\n\n")[2]
    for each in load_command(name).params:
        if isinstance(each, click.Option):
            assert each.hidden or re.fullmatch(r"[A-Z].*\.( \[default: .*\])?", each.help)
            assert each.hidden or each.is_flag or each.metavar
        else:
            words = getattr(each.type, "choices", None) or re.findall("[A-Z]+", each.metavar or each.name.upper())
            assert [word for word in words if not re.search(rf"\b{word}\b", explanation)] == []


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_fits_in_80_columns(name):
    assert [line for line in help_of(*name.split()).splitlines() if len(line) > 80] == []


def test_the_overview_has_each_commands_whole_sentence_on_one_line():
    rows = dict(re.findall(r"(?m)^  ([a-z]+)  +(.*)", help_of()))
    assert rows == {name: load_command(name).help.partition("\n")[0] for name in COMMANDS}
