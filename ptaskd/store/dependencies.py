"""Dependencies between stored tasks: which children a parent releases, and which fail with it.

Whatever a task's state, its `unmet` is the number of its parents that are open.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.task import OPEN, UNSUCCESSFUL, State
from ptaskd.store import lanes
from ptaskd.store.schema import STATE
from ptaskd.store.transaction import Transaction

Parents = dict[int, tuple[str, bool]]
"""By id: the parent's state, and whether it must succeed."""

_EDGES_TO = """SELECT parent, child, needs_success, (SELECT state FROM tasks WHERE id = parent)
               FROM edges WHERE child IN {ids} ORDER BY child, parent"""
# No planner can turn a left join around. The range is for one that has sampled a wide fan: from the equality
# alone it would expect every edge to match, and scan them all at each step.
_EDGES_FROM_REACHED = "reached LEFT JOIN edges ON parent = task AND parent BETWEEN task AND task"
_EDGES_BELOW = f"""
    WITH RECURSIVE reached (task) AS (
        SELECT id FROM tasks WHERE id IN ({{roots}}) AND has_dependents = 1
        UNION
        SELECT (SELECT child FROM tasks WHERE id = child AND {{condition}}) FROM {_EDGES_FROM_REACHED})
    SELECT task, (SELECT child FROM tasks WHERE id = child AND {{condition}}) FROM {_EDGES_FROM_REACHED}"""
_DOOMED = f"needs_success = 1 AND {STATE} = 'queued'"
_QUEUE_AND_DEPENDENTS = "SELECT id, queue, has_dependents FROM tasks WHERE id IN {ids} ORDER BY id"


class FailedChild(NamedTuple):
    id: int
    queue: str
    has_dependents: bool
    error: str


class Edge(NamedTuple):
    parent: int
    child: int
    needs_success: int
    parent_state: str | None
    """None if the parent was pruned."""


def edges_to(transaction: Transaction, children: Sequence[int]) -> Iterator[Edge]:
    return map(Edge._make, transaction.rows_for_ids(_EDGES_TO, children))


def parents_of(transaction: Transaction, children: Sequence[int]) -> dict[int, Parents]:
    """The parents of each of `children`, without those that were pruned."""
    parents: dict[int, Parents] = {child: {} for child in children}
    for edge in edges_to(transaction, children):
        if edge.parent_state:
            parents[edge.child][edge.parent] = edge.parent_state, bool(edge.needs_success)
    return parents


def unmet(parents: Parents) -> int:
    return sum(state in OPEN for state, _ in parents.values())


def fatal(parents: Parents) -> str | None:
    """Why a task with these parents cannot run, if it cannot."""
    for parent, (state, needs_success) in parents.items():
        if needs_success and state in UNSUCCESSFUL:
            return parent_error(parent, state)
    return None


def parent_error(parent: int, state: str) -> str:
    return f"it runs after task {parent}, which {'failed' if state == State.FAILED else 'was cancelled'}"


def children_to_fail(transaction: Transaction, states: Mapping[int, str]) -> list[FailedChild]:
    """The queued tasks that need the success, directly or not, of tasks that have ended in these `states`."""
    parents = descend(transaction, states, _DOOMED)
    return [
        FailedChild(task, queue, has_dependents, parent_error(parents[task], states.get(parents[task], State.FAILED)))
        for task, queue, has_dependents in transaction.rows_for_ids(_QUEUE_AND_DEPENDENTS, sorted(parents))
    ]


def link(transaction: Transaction, parents_by_child: Mapping[int, Parents]) -> None:
    for child, parents in parents_by_child.items():
        edges = [(parent, child, int(needs_success)) for parent, (_, needs_success) in parents.items()]
        transaction.run_many("INSERT INTO edges (parent, child, needs_success) VALUES (?, ?, ?)", edges)
    all_parents = sorted({parent for parents in parents_by_child.values() for parent in parents})
    transaction.run_for_ids("UPDATE tasks SET has_dependents = 1 WHERE id IN {ids} AND has_dependents = 0", all_parents)


def relink(transaction: Transaction, parents_by_child: Mapping[int, Parents]) -> None:
    """Give tasks other parents."""
    transaction.run_for_ids("DELETE FROM edges WHERE child IN {ids}", list(parents_by_child))
    link(transaction, parents_by_child)
    transaction.run_many(
        "UPDATE tasks SET unmet = ? WHERE id = ?",
        [(unmet(parents), child) for child, parents in parents_by_child.items()],
    )


def descend(transaction: Transaction, roots: Iterable[int], condition: str = "TRUE") -> dict[int, int]:
    """The tasks that run after `roots`, directly or not, each with the parent through which it was first reached.

    Only edges that meet `condition` are followed. It may name columns of the edge and of the child.
    The walk is one statement, however deep it goes.
    """
    visited = list(roots)
    if not visited:
        return {}
    statement = _EDGES_BELOW.format(roots=", ".join(format(each, "d") for each in visited), condition=condition)
    children = defaultdict(list)
    for parent, child in transaction.rows(statement):
        if child is not None:
            children[parent].append(child)
    known, reached = set(visited), {}
    for parent in visited:  # the list grows as the walk goes down
        for child in children.get(parent, ()):
            if child not in known:
                known.add(child)
                visited.append(child)
                reached[child] = parent
    return reached


def below(transaction: Transaction, tasks: Sequence[int]) -> dict[int, int]:
    """`tasks` and all that run after them, each with one of `tasks` that it is or follows."""
    found = {task: task for task in tasks}
    for child, parent in descend(transaction, tasks).items():
        found[child] = found[parent]
    return found


def refuse_circles(transaction: Transaction, children: Sequence[int], parents: Parents) -> None:
    """Raise if one of `children` would wait for itself with these parents."""
    followers = below(transaction, children) if parents else {}
    if circle := followers.keys() & parents.keys():
        parent = min(circle)
        raise UsageError(f"task {followers[parent]} cannot run after task {parent}: it would wait for itself")


def shift_unmet(transaction: Transaction, parents: Sequence[int], change: int) -> None:
    """Tell the children that their parents have ended (-1) or are open again (+1).

    Each child is written once: a server would walk through all earlier versions of its row every time.
    """
    shift = "UPDATE tasks SET unmet = unmet + ?, ready_at = ? WHERE id"
    if len(parents) == 1:
        transaction.run(f"{shift} IN (SELECT child FROM edges WHERE parent = ?)", change, transaction.now, *parents)
    else:
        rows = transaction.rows_for_ids("SELECT child FROM edges WHERE parent IN {ids}", parents)
        children = Counter(child for (child,) in rows)
        transaction.run_many(
            f"{shift} = ?", [(change * times, transaction.now, child) for child, times in children.items()]
        )
    lanes.note_ready(transaction)
