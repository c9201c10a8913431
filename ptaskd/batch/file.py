"""The input of `ptaskd run`: a file or a pipe that holds lines or a task script."""

from contextlib import ExitStack

from ptaskd.batch.input import open_input
from ptaskd.batch.lines import LineSource
from ptaskd.batch.options import RunOptions
from ptaskd.batch.script import ScriptSource
from ptaskd.batch.source import OpenedInput, Source, SourceContext
from ptaskd.errors import UsageError


def open_file(options: RunOptions, cleanup: ExitStack) -> OpenedInput:
    given = open_input(options, cleanup)
    if given.is_script and options.task_options.get("tty"):
        raise UsageError(
            "--tty cannot apply to a task script, whose tasks are forks of its shell; "
            "leave it out, and write 'stdbuf -oL CMD' where output should come line by line"
        )

    def start_source(context: SourceContext) -> Source:
        if not given.is_script:
            return LineSource(given, context.drafter, options.null)
        workers, directory = context.record.settings.workers, context.record.paths.directory
        return ScriptSource(given, context.drafter, context.console, workers, directory, context.token)

    return OpenedInput(start_source, announce=given.is_script)
