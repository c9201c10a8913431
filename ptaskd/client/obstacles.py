"""What queued tasks wait for: the obstacles in the store, and those of this host."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.model.obstacles import LoadGateClosed, NoFreeWorker, Obstacle, PoolDown, PruningBehind
from ptaskd.model.task import State, Task
from ptaskd.pool.gates import closed_load_gate, is_pruning_behind
from ptaskd.store.obstacles import find_obstacles

if TYPE_CHECKING:
    from ptaskd.client.session import Session


def read_obstacles(session: "Session", tasks: Iterable[Task]) -> dict[int, list[Obstacle]]:
    """By id, at least one obstacle for each of `tasks` that is queued. Those of the task itself come first."""
    if not (queued := [task for task in tasks if task.state is State.QUEUED]):
        return {}
    with session.store.snapshot() as transaction:
        found = find_obstacles(transaction, session.settings, session.store.attempts, queued)
    common: list[Obstacle] = []
    has_supervisor = session.slots.holder(SUPERVISOR) is not None
    if has_supervisor and is_pruning_behind(session.paths, session.settings):
        common.append(PruningBehind())
    if explanation := closed_load_gate(session.settings):
        common.append(LoadGateClosed(explanation))
    if not has_supervisor and not any(host.alive for host in session.store.hosts.all()):
        common.append(PoolDown())
    return {task: own + common or [NoFreeWorker()] for task, own in found.items()}
