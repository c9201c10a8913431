"""The generated reference is current, complete and true, and scripts/reference.py notices when it is not."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

from ptaskd.cli.main import COMMANDS, load_command
from ptaskd.config import descriptions, schema
from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/reference"


def generate(*arguments, root=ROOT, **variables):
    command = [sys.executable, root / "scripts/reference.py", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def section(page, title):
    return re.search(rf"(?ms)^#+ {title}\n(.*?)(?=^##|\Z)", (REFERENCE / page).read_text())[1]


def test_the_pages_are_current_whatever_the_terminal_and_the_home(tmp_path):
    done = generate("--check", COLUMNS="40", HOME=str(tmp_path), LC_ALL="C", TZ="Asia/Tokyo")
    assert (done.returncode, done.stderr) == (0, "")


def test_check_names_a_stale_page_and_leaves_it_to_be_written(tmp_path):
    shutil.copy(REFERENCE / "settings.md", tmp_path)
    (stale := tmp_path / "commands.md").write_text("old")
    done = generate("--check", "--directory", tmp_path)
    assert (done.returncode, stale.read_text()) == (1, "old")
    assert f"out of date: {stale};" in done.stderr
    assert generate("--directory", tmp_path).stdout == f"wrote {stale}\n"
    assert stale.read_text() == (REFERENCE / "commands.md").read_text()


def test_a_key_without_a_description_is_refused(tmp_path):
    shutil.copytree(ROOT / "ptaskd", tmp_path / "ptaskd")
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/reference.py", tmp_path / "scripts")
    with open(tmp_path / "ptaskd/config/schema.py", "a") as file:
        file.write('TOP_KEYS["colour"] = options.text\n')
    done = generate(root=tmp_path)
    assert done.returncode == 1
    assert "differ in colour" in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_each_option_in_its_section_or_in_one_that_it_links_to(name):
    text = section("commands.md", name)
    text += "".join(section("commands.md", title) for title in re.findall(r"under \[(.*?)\]", text))
    flags = [flag for each in load_command(name).params if is_shown(each) for flag in each.opts]
    assert [flag for flag in flags if not re.search(rf"(?m)^\| [^|]*`{flag}[` ]", text)] == []


def is_shown(parameter):
    return isinstance(parameter, click.Option) and not parameter.hidden


def test_every_key_has_a_row():
    keys = {*schema.TOP_KEYS, *schema.QUEUE_KEYS, *schema.RESOURCE_KEYS, *schema.SCHEDULE_KEYS}
    rows = re.findall(r"(?m)^\| `(\w+)` \|", (REFERENCE / "settings.md").read_text())
    assert keys - set(rows) == {"queues", "resources", "schedules"}


@pytest.mark.parametrize(
    ("described", "table"),
    [
        (descriptions.POOL, ""),
        (descriptions.QUEUE, "[queues.a]"),
        (descriptions.RESOURCE, '[resources.a]\nitems = ["0"]'),
        (descriptions.SCHEDULE, '[schedules.a]\ncommand = "true"\nevery = "1h"'),
    ],
    ids=["pool", "queue", "resource", "schedule"],
)
def test_writing_the_described_defaults_changes_nothing(tmp_path, described, table):
    lines = [f"{key} = {each.default.strip('`')}" for key, each in described.items() if each.default.startswith("`")]
    assert lines
    written, left_out = tomllib.loads("\n".join([table, *lines])), tomllib.loads(table)
    assert parse_settings(Paths(tmp_path), written, {}) == parse_settings(Paths(tmp_path), left_out, {})


def test_the_example_of_settings_is_accepted(tmp_path):
    example = re.search(r"(?s)```toml\n(.*?)```", (REFERENCE / "settings.md").read_text())[1]
    assert parse_settings(Paths(tmp_path), tomllib.loads(example), {}).queues["sums"].limit == 2
