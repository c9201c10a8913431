"""The source that makes tasks of a template and its inputs, for `ptaskd map`."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

from ptaskd.batch.pipe import PipeSource
from ptaskd.batch.resume import with_item_digests
from ptaskd.batch.source import READ_AHEAD, Enqueue, OpenedInput, Source, SourceContext
from ptaskd.ipc.stderr import say
from ptaskd.mapping.drafts import MapDrafter, MapOptions
from ptaskd.mapping.grouping import Group
from ptaskd.mapping.sources import Inputs
from ptaskd.model.task import Draft
from ptaskd.model.template import MapInput, Template

_BYTES_AHEAD = 16 << 20
"""Large commands, as from `-X`, are read ahead only until they take about this much room in the store."""


def open_map(options: MapOptions, shell: str | None, cleanup: ExitStack) -> OpenedInput:
    if options.block_size:
        return OpenedInput(partial(_start_pipe, options.parse_template((), shell), options.block_size, options.null))
    inputs = options.open_inputs(cleanup)
    template = options.parse_template(inputs.names, shell)
    for note in (*inputs.notes, *template.notes):
        say(note)
    return OpenedInput(partial(MapSource, options, inputs, template))


def _start_pipe(template: Template, block_size: int, null: bool, context: SourceContext) -> Source:
    def draft(number: int) -> Draft:
        options = {**context.drafter.options, "inputs": f"block {number}"}
        return Draft(template.kind, template.fill([MapInput(number, ())]), options)

    return PipeSource(context, draft, block_size, null)


class MapSource(Source):
    """With a record, inputs that share commands are resumed one by one, and only the remaining ones are grouped."""

    def __init__(self, options: MapOptions, inputs: Inputs, template: Template, context: SourceContext) -> None:
        self._inputs = inputs
        self._template = template
        self._workers = context.record.settings.workers
        self._drafter = MapDrafter(options, template, inputs.names, context.drafter.options, self._workers)
        self._resume = context.resume if options.is_grouped and not context.record.temporary else None
        self._most_queued = READ_AHEAD
        self._inputs_per_task = options.max_args or 1
        self._has_room = False

    def descriptors(self, queued: int) -> list[int]:
        self._has_room = not self.done and queued < self._most_queued
        pipe = self._inputs.descriptor
        self.timeout = 0 if self._has_room and pipe is None else None
        return [pipe] if self._has_room and pipe is not None else []

    def read(self, readable: Collection[int], enqueue: Enqueue) -> None:
        pipe = self._inputs.descriptor
        if self.done or not self._has_room or (pipe is not None and pipe not in readable):
            return
        inputs = self._inputs.take()
        if resume := self._resume:
            inputs = [each for each in inputs if not resume.already_succeeded(self._drafter.draft([each]))]
        if groups := self._drafter.group(inputs, are_last=self._inputs.done):
            drafts = [self._draft(group) for group in groups]
            longest = max(len(draft.command) for draft in drafts)
            self._most_queued = max(2 * self._workers, min(READ_AHEAD, _BYTES_AHEAD // (longest + 1)))
            self._inputs_per_task = max(map(len, groups))
            enqueue(drafts)
        self.done, self.error = self._inputs.done, self._inputs.error

    def stop(self) -> None:
        self.done = True

    def estimate_unread(self) -> int | None:
        if self.done or self._inputs.count is None:
            return super().estimate_unread()
        return (self._inputs.count - self._inputs.taken) // self._inputs_per_task

    def _draft(self, group: Group) -> Draft:
        draft = self._drafter.draft(group)
        if self._resume is None or draft.rejection:
            return draft
        return with_item_digests(draft, (self._template.fill([each]) for each in group))
