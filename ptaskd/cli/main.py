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
    "Changing tasks": ("cancel", "retry", "edit", "pause", "resume", "prune"),
    "Running tasks": ("suspend", "unsuspend", "signal", "send"),
    "Without a daemon": ("map", "run"),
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
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(66)) for each in commands])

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
@click.option("-C", "directory", metavar="DIR", type=click.Path(), help="The pool's directory; also PTASKD_DIR.")
@click.option("-u", "--user", "personal", is_flag=True, help="Your personal pool, which 'submit' starts if need be.")
@click.version_option(__version__, message="ptaskd %(version)s")
def ptaskd(directory: str | None, personal: bool) -> None:
    """A worker pool that takes its tasks from a FIFO, and loses none.

    \b
    Examples:
      ptaskd start -n 3
      echo 'echo hello' >> queue.fifo
      ptaskd wait && ptaskd logs 1
      ptaskd -u submit make -j2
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
