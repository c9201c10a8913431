"""ptaskd units"""

import pwd
from pathlib import Path

import click

from ptaskd.cli.help import Command
from ptaskd.cli.output import is_personal, say, write_lines

_USER = "ptaskd"


@click.command(cls=Command)
@click.option(
    "--user",
    is_flag=True,
    help="Write the units of your personal pool, for 'systemctl --user', instead of those for the whole system.",
)
@click.option(
    "--dir",
    "directory",
    type=click.Path(),
    metavar="DIR",
    help="Write the files to DIR, instead of the directory that systemd reads.",
)
@click.option("--force", is_flag=True, help="Replace existing unit files that differ from the new ones.")
def units(user: bool, directory: str | None, force: bool) -> None:
    """Write the unit files with which systemd runs a pool.

    \b
    Examples:
      ptaskd units --user
      sudo ptaskd units

    The units run this installation of ptaskd. The command prints the files that it wrote, and then the commands that
    enable them.
    """
    from ptaskd.daemon import systemd_units

    user = user or is_personal()
    scope = "user" if user else "system"
    written = systemd_units.install(scope, Path(directory) if directory else systemd_units.unit_directory(scope), force)
    write_lines(map(str, written))
    if not written:
        say("the units are up to date")
    if not user and (closed := systemd_units.closed_to_others()):
        say(f"the user {_USER} cannot enter {closed}; install ptaskd and its Python elsewhere, such as in /opt")
    if written and directory is None:
        say(f"next: {' && '.join(_next_steps(user))}")


def _next_steps(user: bool) -> list[str]:
    if user:
        return ["systemctl --user daemon-reload", "systemctl --user enable --now ptaskd"]
    steps = ["systemctl daemon-reload", "systemctl enable --now ptaskd@NAME"]
    try:
        pwd.getpwnam(_USER)
    except KeyError:
        steps.insert(0, f"useradd --system --create-home {_USER}")
    return steps
