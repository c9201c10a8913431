#!/usr/bin/env python3
"""Writes the reference of commands and of settings in docs/reference/, from the code of this checkout.

The pages are made from the declared text alone, and never from click's own formatting, so that they are the same
with every terminal and every version of click.
"""

import argparse
import inspect
import re
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import click  # noqa: E402

from ptaskd.cli.help import options_by_group  # noqa: E402
from ptaskd.cli.main import COMMANDS, SECTIONS, load_command, ptaskd  # noqa: E402
from ptaskd.config import descriptions, schema  # noqa: E402
from ptaskd.config.descriptions import AT_ONCE, FOR_NEW_TASKS, Description  # noqa: E402
from ptaskd.model.options import OPTIONS, POLICY  # noqa: E402

WIDTH = 120
NOTICE = "<!-- scripts/reference.py writes this page from {}. Change the text there, and run the script. -->"
CODE_IN_HELP = re.compile(
    r"""
      (?<!\w)'(?P<quoted>[^']+)'(?!\w)                       # 'ptaskd start'
    | (?<![\w-])--?[a-zA-Z0][\w-]*                           # --dry-run
    | \{[^}]*\} | :::[:+]?                                   # {1}, :::+
    | \b[a-zA-Z]+_\w+ | \b\w+\.(?:toml|fifo|py)\b            # PTASKD_DIR, ptaskd.toml
    | \b\w+=[\w.,]*\w                                        # n=1..9
    """,
    re.VERBOSE,
)
DEFAULT_IN_HELP = re.compile(r" \[default: (.*)\]")

COMMANDS_INTRODUCTION = """\
This page has the text of `ptaskd --help`, and of `ptaskd COMMAND --help` for every command. The options that several
commands share stand once, under [shared options](#shared-options). Every command also takes `-h` or `--help`."""

SETTINGS_INTRODUCTION = """\
This page lists every key of `ptaskd.toml`. A pool needs none of them. To set some, write the file in the pool's
directory, and run `ptaskd start` or `ptaskd reload`:

```toml
workers = 4
timeout = "10m"

[queues.sums]
handler = "sha256sum --"
limit = 2

[resources.gpu]
items = ["0", "1"]
env = "CUDA_VISIBLE_DEVICES"

[schedules.backup]
cron = "30 2 * * *"
command = "./backup.sh"
```

In the tables, "Flag" is the option of [`ptaskd start`](commands.md#start) that overrides a key. "Reload" says whether
`ptaskd reload` applies a change. If it does not, use `ptaskd restart`. An attempt, which is one run of a task, keeps
the settings with which it began. [Configuring a pool](configuration.md) says which value wins, and what happens to a
file with a mistake.

## Types

| Type | Examples |
|---|---|
| duration | `90` or `0.5` for seconds, `"200ms"`, `"10s"`, `"1h30m"`, `"7d"` |
| size | `4096` for bytes, `"512K"`, `"64M"`, `"2G"`. The units are powers of 1,024. |
| rate | `"10/s"`, `"30/m"`, `"100/h"` |
| time | `"14:30"` for the next such time, or ISO 8601 such as `"2027-01-31T09:00"`, which is local unless it has an offset |
| path | `"/bin/zsh"`, `".venv/bin/python"`. A relative path starts from the pool's directory. |
| boolean | `true`, `false` |"""  # noqa: E501


def paragraph(text):
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)


def table(titles, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def listed(words):
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def listed_code(words):
    return listed([f"`{word}`" for word in words])


def link(title, text=None):
    return f"[{text or title}](#{title.lower().replace(' ', '-')})"


def markdown(text):
    """A paragraph of `--help`, with its commands, flags and placeholders as code."""
    text = DEFAULT_IN_HELP.sub(r" Default: \1.", " ".join(text.split()))
    return CODE_IN_HELP.sub(lambda match: f"`{match['quoted'] or match[0]}`", text)


def help_blocks(command):
    """A paragraph that begins with click's mark \\b is a block of code, and may have a title."""
    for text in inspect.cleandoc(command.help).split("\n\n"):
        if not text.startswith("\b\n"):
            yield paragraph(markdown(text))
            continue
        lines = text.splitlines()[1:]
        if lines[0].endswith(":"):
            yield lines.pop(0)
        code = textwrap.dedent("\n".join(lines))
        yield f"```{'bash' if 'ptaskd ' in code else 'text'}\n{code}\n```"


def argument_usage(argument):
    if argument.metavar:
        return argument.metavar
    name = "|".join(argument.type.choices) if isinstance(argument.type, click.Choice) else argument.name.upper()
    return name if argument.required else f"[{name}]"


def usage(command):
    arguments = [argument_usage(each) for each in command.params if isinstance(each, click.Argument)]
    return " ".join(["ptaskd", command.name, "[OPTIONS]", *arguments])


def option_table(options):
    def row(option):
        flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
        if not option.is_flag:
            flags = f"{flags.removesuffix('`')} {option.metavar}`"
        return flags, markdown(option.help)

    return table(("Option", "Meaning"), map(row, options))


def shared_options(commands):
    """Each group with all of its options, which is what the command that takes the most of them has."""
    groups = {}
    for command in commands:
        for group, options in options_by_group(command.params).items():
            if group and len(options) > len(groups.get(group, ())):
                groups[group] = options
    return groups


def share_of_group(group, taken, options):
    """Which of a group's `options` a command takes, in the fewest words."""
    flags = [option.opts[-1] for option in taken]
    missing = [option.opts[-1] for option in options if option.opts[-1] not in flags]
    if not missing:
        return f"All options under {link(group.title)}."
    if len(missing) < len(flags):
        return f"All options under {link(group.title)} but {listed_code(missing)}."
    return f"{listed_code(flags)}, under {link(group.title)}."


def command_section(command, shared):
    groups = options_by_group(command.params)
    yield f"### {command.name}"
    yield f"```text\n{usage(command)}\n```"
    yield from help_blocks(command)
    if own := groups.pop(None):
        yield option_table(own)
    if groups:
        yield "It also takes:" if own else "It takes:"
        yield "\n".join(f"- {share_of_group(group, taken, shared[group])}" for group, taken in groups.items())


def commands_page():
    commands = {name: load_command(name) for name in COMMANDS}
    shared = shared_options(commands.values())
    yield "# Commands"
    yield NOTICE.format("the help in ptaskd/cli/ and ptaskd/model/options.py")
    yield COMMANDS_INTRODUCTION
    yield table(
        ("Group", "Commands"),
        [(title, ", ".join(link(name, f"`{name}`") for name in names)) for title, names in SECTIONS.items()],
    )
    yield "## ptaskd"
    yield "```text\nptaskd [OPTIONS] COMMAND [ARGS]...\n```"
    yield from help_blocks(ptaskd)
    yield option_table(options_by_group(ptaskd.params)[None])
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names:
            yield from command_section(commands[name], shared)
    yield "## Shared options"
    for group, options in shared.items():
        takers = [link(name, f"`{name}`") for name, each in commands.items() if group in options_by_group(each.params)]
        yield f"### {group.title}"
        yield paragraph(markdown(group.introduction))
        yield option_table(options)
        yield paragraph(f"Commands that take some or all of these: {listed(takers)}.")


def require_descriptions(keys, described, name):
    """The page must have every key that the schema accepts, and no other."""
    if differing := set(keys) ^ set(described):
        sys.exit(f"{name} in ptaskd/config/descriptions.py and the schema differ in {', '.join(sorted(differing))}")


def task_descriptions():
    require_descriptions(OPTIONS, descriptions.TASK_OPTIONS, "TASK_OPTIONS")
    return {
        key: Description(
            *descriptions.TASK_OPTIONS[key],
            meaning=markdown(DEFAULT_IN_HELP.sub("", option.help)),
            reload=AT_ONCE if key in POLICY else FOR_NEW_TASKS,
        )
        for key, option in OPTIONS.items()
    }


def key_table(described):
    rows = [(f"`{key}`", each.type, each.default, each.meaning) for key, each in described.items()]
    return table(("Key", "Type", "Default", "Meaning"), rows)


def key_table_with_flags(described):
    flags = {each.name: ", ".join(f"`{flag}`" for flag in each.opts) for each in load_command("start").params}
    rows = [
        (f"`{key}`", each.type, each.default, flags.get(key, ""), each.reload, each.meaning)
        for key, each in described.items()
    ]
    return table(("Key", "Type", "Default", "Flag", "Reload", "Meaning"), rows)


def settings_page():
    queue_keys = [key for key in schema.QUEUE_KEYS if key not in OPTIONS]
    pool_keys = schema.TOP_KEYS.keys() - {*queue_keys, *POLICY, "queues", "resources", "schedules"}
    require_descriptions(pool_keys, descriptions.POOL, "POOL")
    require_descriptions(queue_keys, descriptions.QUEUE, "QUEUE")
    require_descriptions(schema.RESOURCE_KEYS, descriptions.RESOURCE, "RESOURCE")
    require_descriptions(schema.SCHEDULE_KEYS.keys() - OPTIONS.keys(), descriptions.SCHEDULE, "SCHEDULE")
    inherited = [key for key in queue_keys if key in schema.INHERITED]
    for_default = [key for key in queue_keys if key in schema.TOP_KEYS and key not in inherited]

    yield "# Settings"
    yield NOTICE.format("ptaskd/config/descriptions.py")
    yield SETTINGS_INTRODUCTION
    yield "## The pool"
    yield "These keys stand at the top of the file, above the first table."
    yield key_table_with_flags(descriptions.POOL)
    yield paragraph(
        "Other pages say more about [the usable CPUs](configuration.md#the-usable-cpus), [Python functions](lines.md), "
        "[retention](retention.md), [the pool's log](monitoring.md) and [PostgreSQL](postgres.md)."
    )
    yield "## Queues"
    yield paragraph(
        "A queue is where tasks wait, and all queues share the pool's workers. The table `[queues.NAME]` makes one, "
        "and the queue `default` always exists. A queue takes these keys, and the [task options](#task-options)."
    )
    yield key_table_with_flags(descriptions.QUEUE)
    yield paragraph(
        f"Some of these may also stand at the top of the file. There, {listed_code(for_default)} belong to the "
        f"default queue, while {listed_code(inherited)} hold for every queue that does not set its own."
    )
    yield "A reload adds new queues at once. A queue that you take out of the file stays until the pool restarts."
    yield paragraph(
        "Other pages say more about [queues and resources](queues.md), [handlers and functions](lines.md) and "
        "[letting a group write](security.md)."
    )
    yield "## Resources"
    yield paragraph(
        "A resource is something that a task holds while it runs, such as a GPU. The table `[resources.NAME]` declares "
        "one, and a task asks for it with `--needs NAME=N`. It has either `amount` or `items`. A reload applies "
        "every key."
    )
    yield key_table(descriptions.RESOURCE)
    yield "## Schedules"
    yield paragraph(
        "A [schedule](schedules.md) adds a task at regular times. The table `[schedules.NAME]` makes one. It has a "
        "`command`, and either `cron` or `every`. It also takes every [task option](#task-options) but `at`. Those "
        "that it leaves out come from its queue, and `name` defaults to the schedule's name. A reload applies "
        "every key."
    )
    yield key_table(descriptions.SCHEDULE)
    yield "## Task options"
    yield paragraph(
        "These keys are the [options of `ptaskd submit`](commands.md#task-options). In a queue's table they are "
        "defaults for its tasks, and a task's own option overrides them. Only a schedule takes `queue`."
    )
    yield key_table_with_flags(task_descriptions())
    yield paragraph(
        f"{listed_code(POLICY)} may also stand at the top of the file, where they hold for every queue that does not "
        "set its own. They are looked up when an attempt runs, so a change also reaches tasks that are queued already."
    )


PAGES = {"commands.md": commands_page, "settings.md": settings_page}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if a page is out of date")
    parser.add_argument("--directory", type=Path, default=ROOT / "docs/reference", help="where the pages are")
    arguments = parser.parse_args()
    pages = {arguments.directory / name: ("\n\n".join(blocks()) + "\n").encode() for name, blocks in PAGES.items()}
    stale = [path for path, content in pages.items() if not path.exists() or path.read_bytes() != content]
    if arguments.check and stale:
        sys.exit(f"out of date: {', '.join(map(str, stale))}; run scripts/reference.py, and commit what it writes")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pages[path])
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
