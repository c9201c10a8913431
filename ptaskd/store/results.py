"""What `ptaskd results` needs of each task and its latest attempt, in one query for many tasks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptaskd.model.results import SHORT_TAIL
from ptaskd.store import Store
from ptaskd.store.transaction import id_lists

_SUMMARIES = f"""
    SELECT id, name, state, options, attempts, tasks.token, attempts.finished_at - attempts.started_at, peak_memory,
           CASE WHEN length(stdout) > {SHORT_TAIL} THEN substr(stdout, length(stdout) - {SHORT_TAIL - 1})
                ELSE stdout END
    FROM tasks LEFT JOIN attempts ON task = id AND number = attempts WHERE id IN {{ids}} ORDER BY id"""


class Summary(NamedTuple):
    id: int
    name: str | None
    state: str
    options: str
    attempt: int
    token: str | None
    seconds: float | None
    peak_memory: int | None
    short_tail: bytes | None
    """The end of its stdout, if that is in the store."""


def read_summaries(store: Store, ids: Sequence[int]) -> Iterator[Summary]:
    for some in id_lists(ids):
        with store.snapshot() as transaction:
            rows = transaction.rows(_SUMMARIES.format(ids=some))
        yield from map(Summary._make, rows)
