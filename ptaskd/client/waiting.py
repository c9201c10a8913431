"""What queued tasks wait for: the obstacles in the store, and those of this host."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.model.obstacles import GateClosed, NoFreeWorker, Obstacle, PoolDown
from ptaskd.model.task import State, Task
from ptaskd.pool.load_gates import closed_gate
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
    if gate := closed_gate(session.paths, session.settings):
        common.append(GateClosed(gate))
    if session.slots.holder(SUPERVISOR) is None and not any(host.alive for host in session.store.hosts.all()):
        common.append(PoolDown())
    return {task: own + common or [NoFreeWorker()] for task, own in found.items()}
