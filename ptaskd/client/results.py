"""Gathering the table of `ptaskd results` from the store and from the end of each task's stdout."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ptaskd.client.session import Session
from ptaskd.errors import UsageError, suggestion
from ptaskd.execution.output import Reader
from ptaskd.model import results
from ptaskd.model.results import FIRST_COLUMNS, LAST_COLUMNS, MAX_COLUMNS, SHORT_TAIL, Results, Row
from ptaskd.model.task import OPEN, parse_json
from ptaskd.store.results import Summary, read_summaries

Warn = Callable[[str], object]


def read_results(session: Session, ids: Sequence[int], sort: Sequence[str], warn: Warn) -> Results:
    """One row for each of `ids`. `warn` gets a sentence for each reason why something is left out."""
    return read_sorted_results(session, ids, [(key.removeprefix("-"), key.startswith("-")) for key in sort], warn)


def read_sorted_results(session: Session, ids: Sequence[int], sort: Sequence[tuple[str, bool]], warn: Warn) -> Results:
    """As `read_results`, where each of `sort` is a column and whether its highest value comes first."""
    table = _Table()
    for task in read_summaries(session.store, ids):
        table.add(task, partial(_read_tail, session, task))
    for problem, count in table.problems.items():
        others = f" and {count - 1:,} more" if count > 1 else ""
        warn(f"the last line of task {table.first_with[problem]}{others} is left out, since it {problem}")
    columns, rows, aliases = table.finish()
    for column, descending in reversed(sort):
        if column in aliases:
            rows = results.sort_rows(rows, aliases[column], descending)
        elif any(row["state"] in OPEN for row in rows):
            warn(f"no task has a value for {column!r:.80} yet")
        elif rows:
            advice = suggestion(column[:80], (name[:80] for name in columns))
            raise UsageError(f"sort: there is no column {column!r:.80}; {advice:.1000}")
    return Results(columns, rows)


class _Table:
    """The name of a column depends on all tasks, so params and printed values are kept apart until the end."""

    def __init__(self) -> None:
        self._tasks: list[tuple[Row, Row, Row]] = []
        self._param_keys: dict[str, object] = {}
        self._printed_keys: dict[str, object] = {}
        self.problems = Counter[str]()
        self.first_with: dict[str, int] = {}

    def add(self, task: Summary, read_tail: Callable[[int], bytes]) -> None:
        params = results.flatten(parse_json(task.options).get("params", {}))
        self._param_keys |= params
        if len(self._param_keys) > MAX_COLUMNS:
            raise UsageError(f"with task {task.id} there are over {MAX_COLUMNS:,} names of params; select fewer tasks")
        try:
            printed = results.last_object(read_tail)
            if len(self._printed_keys) + len(set(printed).difference(self._printed_keys)) > MAX_COLUMNS:
                raise ValueError(f"would make over {MAX_COLUMNS:,} columns")
        except ValueError as error:
            printed = {}
            self.problems[str(error)] += 1
            self.first_with.setdefault(str(error), task.id)
        self._printed_keys |= printed
        seconds = None if task.seconds is None else round(task.seconds, 3)
        row: Row = {"id": task.id, "name": task.name, "state": task.state}
        row["seconds"], row["peak_memory"] = seconds, task.peak_memory
        self._tasks.append((row, params, printed))

    def finish(self) -> tuple[list[str], list[Row], Mapping[str, str]]:
        """The columns, the rows, and the column that each name stands for. A prefix may be given without need."""
        param_columns = results.name_columns(self._param_keys, "param.", {*FIRST_COLUMNS, *LAST_COLUMNS})
        taken = {*FIRST_COLUMNS, *LAST_COLUMNS, *param_columns.values()}
        printed_columns = results.name_columns(self._printed_keys, "out.", taken)
        rows = []
        for row, params, printed in self._tasks:
            for key, value in params.items():
                row[param_columns[key]] = value
            for key, value in printed.items():
                row[printed_columns[key]] = value
            rows.append(row)
        columns = [*FIRST_COLUMNS, *param_columns.values(), *printed_columns.values(), *LAST_COLUMNS]
        aliases = {f"param.{key}": column for key, column in param_columns.items()}
        aliases |= {f"out.{key}": column for key, column in printed_columns.items()}
        return columns, rows, aliases | {column: column for column in columns}


def _read_tail(session: Session, task: Summary, size: int) -> bytes:
    if task.token is None:
        return b""
    if task.short_tail is None:
        return Reader(session.paths.attempt_output(task.id, task.token), "stdout").tail(size)
    if size <= SHORT_TAIL:
        return task.short_tail
    stored = next(session.store.queries.outputs([task.id], task.attempt), None)
    return stored.stdout[-size:] if stored and stored.stdout else b""
