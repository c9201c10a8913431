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
from ptaskd.errors import PtaskdError, describe, suggestion
from ptaskd.system import startup
from ptaskd.system.descriptors import redirect_to_null

SECTIONS = {
    "The pool": ("start", "status", "stop", "restart", "reload", "scale"),
    "Tasks": ("submit", "list", "show", "logs", "wait", "results"),
    "Changing tasks": ("cancel", "retry", "edit", "pause", "resume", "prune"),
    "Without a daemon": ("map", "run"),
    "Watching": ("top", "metrics"),
    "Setting up": ("completion", "units"),
}
_COMMANDS = [name for section in SECTIONS.values() for name in section]
_TAKES_NO_TASK = {
    "start": "to add a task, use 'ptaskd submit', and to start a paused queue, 'ptaskd resume QUEUE'",
    "stop": "to end a task, use 'ptaskd cancel ID', and to hold a queue back, 'ptaskd pause QUEUE'",
    "restart": "to run a task again, use 'ptaskd retry ID'",
    "status": "for a task, use 'ptaskd show ID', and for a queue, 'ptaskd list --queue QUEUE'",
}
_OUT_OF_MEMORY = "this command ran out of memory; give it fewer tasks at a time, or raise the limit ('ulimit -v')"


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        commands = vars(import_module(f"ptaskd.cli.commands.{cmd_name}")).values()
        return next(each for each in commands if isinstance(each, click.Command) and each.name == cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {args[0]!r}; {suggestion(args[0], _COMMANDS)}")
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
            if error.message.startswith("Got unexpected extra") and (
                advice := _TAKES_NO_TASK.get(ctx.invoked_subcommand or "")
            ):
                raise click.UsageError(f"{error.message}; {advice}", error.ctx) from None
            raise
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


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-C", "directory", metavar="DIR", type=click.Path(), help="The pool's directory; also PTASKD_DIR.")
@click.version_option(__version__, message="ptaskd %(version)s")
def ptaskd(directory: str | None) -> None:
    """A worker pool that takes its tasks from a FIFO, and loses none.

    \b
    Example:
      ptaskd start -n 3
      echo 'echo hello' >> queue.fifo
      ptaskd wait && ptaskd logs 1
    """
    gc.freeze()
    gc.enable()
    click.get_current_context().with_resource(interrupts.raise_keyboard_interrupt())


def main() -> None:
    startup.open_standard_streams()
    startup.use_utf8()
    ptaskd(prog_name="ptaskd")
