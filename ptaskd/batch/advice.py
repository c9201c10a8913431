"""What a batch refuses in its own words, because the remedy that a pool would name cannot work in a batch."""

from collections.abc import Mapping
from typing import Any

from ptaskd.errors import UsageError
from ptaskd.intake.drafts import Drafter
from ptaskd.model.task import DEFAULT_QUEUE, Draft


class BatchDrafter(Drafter):
    """A batch reads no settings, so it has neither queues nor resources."""

    def draft(self, command: object, own: Mapping[str, Any] | None = None, line: int | None = None) -> Draft:
        if own and own.get("queue", DEFAULT_QUEUE) != DEFAULT_QUEUE:
            raise UsageError('a batch has no queues; remove "queue", or submit the line to a pool')
        if own and own.get("needs"):
            raise UsageError(
                'a batch has no resources; remove "needs" and limit it with -n, or submit the line to a pool'
            )
        return super().draft(command, own, line)


def reword_rejection(draft: Draft) -> Draft:
    """Name the line of a rejected draft, and the batch's own way to read items that end in NUL."""
    cause = str(draft.rejection).replace("'ptaskd submit -0 --file'", "'ptaskd run -0'")
    return draft._replace(rejection=f"line {draft.line}: {cause}")
