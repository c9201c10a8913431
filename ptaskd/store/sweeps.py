"""Finding the names that several tasks share, without reading every name."""

from typing import NamedTuple

from ptaskd.store.transaction import Transaction

MOST_COUNTED = 1000
_MOST_NAMES = 60
_LATELY_SHARED = f"""
    SELECT name FROM (SELECT id, name FROM tasks ORDER BY id DESC LIMIT 5000) AS latest WHERE name IS NOT NULL
    GROUP BY name HAVING count(*) > 1 ORDER BY max(id) DESC LIMIT {_MOST_NAMES}"""
_FIRST_NAMES = f"""
    WITH RECURSIVE walk (word, number) AS (
        SELECT (SELECT name FROM tasks WHERE name IS NOT NULL ORDER BY name LIMIT 1), 1
        UNION ALL
        SELECT (SELECT name FROM tasks WHERE name > word ORDER BY name LIMIT 1), number + 1
        FROM walk WHERE word IS NOT NULL AND number < 1000)
    SELECT word FROM walk
    WHERE (SELECT id FROM tasks WHERE name = word ORDER BY state, id LIMIT 1 OFFSET 1) IS NOT NULL
    LIMIT {_MOST_NAMES}"""
_SIZE = f"""SELECT count(*), max(id) FROM (
    SELECT id FROM tasks WHERE name = ? ORDER BY state DESC, id DESC LIMIT {MOST_COUNTED + 1}) AS counted"""


class Sweep(NamedTuple):
    name: str
    size: int
    """Counting ends just above `MOST_COUNTED`."""
    last_id: int


def find_sweeps(transaction: Transaction) -> list[Sweep]:
    """The shared names among the latest tasks and among the first names of the index, the newest first."""
    names = transaction.rows_of_all((_LATELY_SHARED, _FIRST_NAMES))
    sweeps = [Sweep(name, *row) for (name,), [row] in transaction.rows_for_each(_SIZE, names).items()]
    return sorted(sweeps, key=lambda sweep: -sweep.last_id)
