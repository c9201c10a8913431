"""The entry point. A command's module is imported only when that command runs."""

import gc
import signal
import sys
from importlib import import_module
from typing import Any

import click

from ptaskd import __version__
from ptaskd.cli import interrupts
from ptaskd.cli.output import say
from ptaskd.errors import PtaskdError, UsageError, describe
from ptaskd.model.escaping import printable
from ptaskd.system import startup
from ptaskd.system.descriptors import redirect_to_null

SECTIONS = {
    "The pool": ("start", "status", "stop", "restart", "reload", "scale"),
    "Tasks": ("submit", "list", "show", "logs", "wait", "results"),
    "Without a pool": ("map", "run"),
    "Changing tasks": ("cancel", "retry", "edit", "pause", "resume", "prune"),
    "Controlling running tasks": ("suspend", "unsuspend", "signal", "send"),
    "Watching": ("health", "schedules", "top", "metrics", "web"),
    "Backups": ("backup", "restore"),
    "Setting up": ("completion", "units"),
}
COMMANDS = [name for section in SECTIONS.values() for name in section]
_ALIASES = {"ls": "list"}
_TYPED = "ptaskd.typed"
_OUT_OF_MEMORY = "this command ran out of memory; give it fewer tasks at a time, or raise the limit ('ulimit -v')"


def load_command(name: str) -> click.Command:
    commands = vars(import_module(f"ptaskd.cli.commands.{name}")).values()
    return next(each for each in commands if isinstance(each, click.Command) and each.name == name)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _ALIASES.get(cmd_name, cmd_name)
        return load_command(name) if name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_TYPED] = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _with_guess(error, ctx) from None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        if args[0] not in (*COMMANDS, *_ALIASES) and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {args[0]!r}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            commands = [command for name in names if (command := self.get_command(ctx, name))]
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(64)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        """Turn each error into one line and an exit code, before click can handle it in its own way."""
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            redirect_to_null(1)
            ctx.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except (PtaskdError, OSError) as error:
            message, code = describe(error), getattr(error, "exit_code", PtaskdError.exit_code)
        except MemoryError:  # the message waits until the traceback, and all that it holds, is freed
            message, code = _OUT_OF_MEMORY, PtaskdError.exit_code
        except click.UsageError as error:
            raise _with_guess(error, ctx) from None
        except Exception as error:
            if interrupts.is_cause_of(error):
                ctx.exit(128 + signal.SIGINT)
            if not isinstance(error, ImportError):
                raise
            remedy = "install ptaskd again, on a Python that was built with sqlite3 and ctypes"
            message, code = f"{sys.executable} cannot import what ptaskd needs ({error}); {remedy}", 1
        say(message)
        redirect_to_null(1)
        sys.exit(code)


def _with_guess(error: click.UsageError, root: click.Context) -> click.UsageError:
    """`error`, ending with the command that the user probably meant."""
    from ptaskd.cli.usage import probably_meant

    typed = [_ALIASES.get(word, word) if word == root.invoked_subcommand else word for word in root.meta[_TYPED]]
    if not typed or (meant := probably_meant(typed)) is None:
        return error
    cause = error.message if isinstance(error, click.NoSuchOption) else error.format_message()
    return click.UsageError(f"{cause}\nYou probably meant: {printable(meant)}", error.ctx)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C",
    "directory",
    metavar="DIR",
    type=click.Path(),
    help="Use the pool in DIR. The variable PTASKD_DIR does the same.",
)
@click.option(
    "-u",
    "--user",
    "personal",
    is_flag=True,
    help="Use your personal pool, which is the same from every directory. 'submit' starts it if it is not running.",
)
@click.version_option(__version__, message="ptaskd %(version)s")
def ptaskd(directory: str | None, personal: bool) -> None:
    """Run tasks in parallel on a pool of workers, and lose none of them.

    \b
    Examples:
      ptaskd map gzip -9 ::: *.log       # run a command over many inputs
      ptaskd start -n 3                  # start a pool in this directory,
      ptaskd submit sleep 2              # give it a task,
      echo 'echo hello' >> queue.fifo    # or write one to its named pipe,
      ptaskd wait && ptaskd logs --all   # and read the output
      ptaskd -u submit 'make -j2'        # queue a task from any directory

    A pool is a set of worker processes that runs in the background, and keeps its tasks in its directory. Commands
    use the nearest pool at or above your present directory. 'ptaskd COMMAND --help' explains each command.
    """
    if personal and directory:
        raise UsageError("-u and -C each name a pool; leave out one of them")
    gc.freeze()
    gc.enable()
    click.get_current_context().with_resource(interrupts.raise_keyboard_interrupt())


def main() -> None:
    startup.open_standard_streams()
    startup.use_utf8()
    ptaskd(prog_name="ptaskd")
