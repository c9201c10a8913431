"""Many questions in one round trip. Whoever holds the store's lock must never wait for a server once for each task."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from ptaskd.store.database import Database, Row, id_lists

_Parameters = TypeVar("_Parameters", bound=tuple[Hashable, ...])


def rows_for_each(
    database: Database, statement: str, parameters: Iterable[_Parameters]
) -> dict[_Parameters, list[Row]]:
    """The rows that `statement` gives for each tuple of parameters."""
    distinct = dict.fromkeys(parameters)
    for each in distinct:
        database.foresee(statement, *each)
    return {each: database.rows(statement, *each) for each in distinct}


def rows_of_all(database: Database, statements: Iterable[str], *parameters: object) -> list[Row]:
    """The rows of several statements that take the same parameters, one after another."""
    distinct = dict.fromkeys(statements)
    for statement in distinct:
        database.foresee(statement, *parameters)
    return [row for statement in distinct for row in database.rows(statement, *parameters)]


def rows_for_ids(database: Database, statement: str, ids: Sequence[int]) -> list[Row]:
    """The rows of `statement`, in which `{ids}` stands for a list of any number of ids."""
    return rows_of_all(database, (statement.replace("{ids}", some) for some in id_lists(ids)))


def run_for_ids(database: Database, statement: str, ids: Sequence[int]) -> None:
    for some in id_lists(ids):
        database.run(statement.replace("{ids}", some))
