"""`ptaskd map --submit`: the same tasks as in a batch, added to the pool in one transaction."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from hashlib import blake2b
from typing import Any

from ptaskd.cli.commands.submit import explain_delay
from ptaskd.cli.output import say, write_lines
from ptaskd.cli.pool import open_session_to_submit
from ptaskd.client.submission import collect, make_drafter
from ptaskd.errors import UsageError
from ptaskd.mapping.drafts import MapDrafter, MapOptions
from ptaskd.mapping.sources import Inputs
from ptaskd.model.task import Draft
from ptaskd.model.template import Template

MAX_INPUTS = 1_000_000


def submit_map(options: MapOptions, given: Mapping[str, Any]) -> None:
    """`given` are the task options, as the user wrote them."""
    with open_session_to_submit() as session, ExitStack() as cleanup:
        shared, settings = make_drafter(session, given), session.settings
        if shared.queue.runner:
            raise UsageError(
                f"queue {shared.queue.name!r} takes data, and map makes commands; choose another with --queue, "
                "or give it the items with 'ptaskd submit --file -'"
            )
        inputs = options.open_inputs(cleanup, MAX_INPUTS)
        template = options.parse_template(inputs.names, settings.shell)
        if settings.store:
            _refuse_functions(template, "on PostgreSQL a task gets the environment of its host")
        if shared.options.get("clean_env"):
            _refuse_functions(template, "--clean-env keeps your environment from the tasks")
        for note in (*inputs.notes, *template.notes):
            say(note)
        gc.disable()  # the collector would scan all the drafts again and again, and find no garbage
        drafts = collect(_drafts(inputs, MapDrafter(options, template, inputs.names, shared.options, settings.workers)))
        write_lines(map(str, session.submit(drafts)))  # even with none, so that `last` is not an earlier submission
        if drafts:
            explain_delay(session, drafts)


def _refuse_functions(template: Template, cause: str) -> None:
    if template.functions_called:
        name = os.fsdecode(min(template.functions_called))
        raise UsageError(f"the template calls the exported function {name}, but {cause}; put it in a script")


def _drafts(inputs: Inputs, drafter: MapDrafter) -> Iterator[Draft]:
    while not inputs.done:
        for draft in map(drafter.draft, drafter.group(inputs.take(), are_last=inputs.done)):
            if draft.rejection:
                raise UsageError(f"nothing was added, since {draft.rejection}")
            yield _with_own_key(draft) if "unique" in draft.options else draft


def _with_own_key(draft: Draft) -> Draft:
    """With one key for all, only the first input would become a task. So the key also tells the commands apart."""
    key = f"{draft.options['unique']}:{blake2b(draft.command, digest_size=8).hexdigest()}"
    return draft._replace(options={**draft.options, "unique": key})
