"""The faults. Each leaves its pool running again when it returns, though perhaps with a process frozen."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from chaosrun.host import Host, kill, until
from chaosrun.workload import WORKERS
from ptaskd.system.process import Process

LEASE = 4.0
HOSTS = 3


class Scene(NamedTuple):
    """Where a fault strikes. With PostgreSQL, `relay` is this host's way to the `server`."""

    host: Host
    random: Random
    server: Any = None
    relay: Any = None

    def dawdle(self, longest: float) -> None:
        time.sleep(self.random.uniform(0, longest))


class Fault(NamedTuple):
    strike: Callable[[Scene], None]
    alone: int
    """How often it comes in each round, with one pool,"""
    shared: int
    """and with three."""
    cuts: int
    """The most attempts that it gives a pool the right to cut short."""

    @property
    def name(self) -> str:
        return self.strike.__name__.replace("_", "-")

    @property
    def kills(self) -> bool:
        return self.name.startswith("kill")


FAULTS: dict[str, Fault] = {}


def fault(alone: int, shared: int, cuts: int = 0) -> Callable[[Callable[[Scene], None]], None]:
    def register(strike: Callable[[Scene], None]) -> None:
        made = Fault(strike, alone, shared, cuts)
        FAULTS[made.name] = made

    return register


def plan(seed: int, kills: int, shared: bool, only: list[str] | None) -> list[Fault]:
    """Shuffled rounds of the faults, up to so many kills. Each round has every fault at least once."""
    chosen = [FAULTS[name] for name in only or FAULTS]
    deck = [each for each in chosen for _ in range(each.shared if shared else each.alone)]
    if not any(each.kills for each in deck):
        raise ValueError("the faults must include a kill that suits this store")
    random, planned = Random(seed), []
    while True:
        for each in random.sample(deck, len(deck)):
            if each.kills and (kills := kills - 1) < 0:
                return planned
            planned.append(each)


@fault(alone=13, shared=5, cuts=1)
def kill_worker(scene: Scene) -> None:
    """More often than not, one that has a process running."""
    workers = until(scene.host.workers, "a worker")
    busy = [worker for worker in workers if scene.random.random() < 0.5 and _has_children(worker)]
    kill([scene.random.choice(busy or workers)])


@fault(alone=2, shared=1)
def kill_supervisor(scene: Scene) -> None:
    """With the writers in full flow, so the last worker to leave must save what the pipe holds."""
    until(scene.host.staying_workers, "a worker that stays")
    kill([scene.host.supervisor()])
    scene.host.run("start")


@fault(alone=1, shared=1, cuts=WORKERS)
def kill_pool(scene: Scene) -> None:
    """The supervisor and the workers. Their tasks run on, with nobody to watch them."""
    with scene.host.nothing_in_the_pipes():
        _kill_pool(scene.host)
    scene.host.run("start")


@fault(alone=1, shared=1, cuts=WORKERS)
def kill_everything(scene: Scene) -> None:
    with scene.host.nothing_in_the_pipes():
        _kill_pool(scene.host)
        kill(scene.host.processes())
    scene.host.run("start")


@fault(alone=1, shared=0, cuts=WORKERS)
def kill_while_stopping(scene: Scene) -> None:
    """A worker, in the midst of a stop and with the writers in full flow."""
    victim = scene.random.choice(until(scene.host.workers, "a worker"))
    scene.host.supervisor().send(signal.SIGTERM)
    scene.dawdle(0.01)
    kill([victim])
    scene.host.run("stop")
    scene.host.run("start")


@fault(alone=1, shared=0, cuts=WORKERS)
def kill_then_stop(scene: Scene) -> None:
    """The supervisor, so that `stop` has to see to the workers itself."""
    until(scene.host.staying_workers, "a worker that stays")
    kill([scene.host.supervisor()])
    scene.host.run("stop")
    scene.host.run("start")


@fault(alone=1, shared=0)
def kill_while_reloading(scene: Scene) -> None:
    """The supervisor. Its old workers are leaving, so there may be no other process."""
    (supervisor := scene.host.supervisor()).send(signal.SIGHUP)
    scene.dawdle(0.6)
    with scene.host.nothing_in_the_pipes():
        kill([supervisor])
    scene.host.run("start")


@fault(alone=0, shared=1, cuts=WORKERS)
def kill_host(scene: Scene) -> None:
    """For longer than its lease, so that the others take its tasks."""
    with scene.host.nothing_in_the_pipes():
        _kill_pool(scene.host)
    time.sleep(1.3 * LEASE)
    scene.host.run("start")


@fault(alone=4, shared=2)
def freeze(scene: Scene) -> None:
    """Any process, perhaps with a lock in its hand. The next faults do not wait for the thaw."""
    victim = scene.random.choice(scene.host.processes())
    victim.send(signal.SIGSTOP)
    threading.Timer(scene.random.uniform(0.01, 0.7), victim.send, [signal.SIGCONT]).start()


@fault(alone=1, shared=1, cuts=WORKERS)
def restart(scene: Scene) -> None:
    scene.host.run("restart", "--grace", scene.random.choice(["0", "30ms"]))


@fault(alone=1, shared=0)
def drain(scene: Scene) -> None:
    scene.host.run("restart", "--drain")


@fault(alone=1, shared=0, cuts=WORKERS)
def race(scene: Scene) -> None:
    """A stop and a start at once."""
    for command in [scene.host.spawn("stop"), scene.host.spawn("start")]:
        scene.host.finish(command)
    scene.host.run("start")


@fault(alone=1, shared=1)
def reload(scene: Scene) -> None:
    scene.host.run("reload")


@fault(alone=1, shared=0)
def scale(scene: Scene) -> None:
    scene.host.run("scale", scene.random.randint(2, WORKERS))


@fault(alone=0, shared=1, cuts=HOSTS * WORKERS)
def restart_server(scene: Scene) -> None:
    scene.server.restart(scene.random.choice(["fast", "immediate"]))


@fault(alone=0, shared=1, cuts=WORKERS)
def cut_connections(scene: Scene) -> None:
    scene.relay.cut()
    scene.dawdle(LEASE / 4)
    scene.relay.heal()


@fault(alone=0, shared=1, cuts=HOSTS * WORKERS)
def pull_cable(scene: Scene) -> None:
    """Silence, for less than the lease or for more. What was held back arrives afterwards."""
    scene.relay.freeze()
    scene.dawdle(1.5 * LEASE)
    scene.relay.heal()


@fault(alone=0, shared=2)
def lose_reply(scene: Scene) -> None:
    """Of a turn that records a success, and that has taken effect."""
    scene.relay.trap(b"succeeded", "lose reply")
    scene.relay.sprung.wait(1)
    scene.relay.trap(b"what no request says", "lose reply")


def _has_children(worker: Process) -> bool:
    with suppress(OSError):
        return bool(Path(f"/proc/{worker.pid}/task/{worker.pid}/children").read_text())
    return False


def _kill_pool(host: Host) -> None:
    supervisor = host.supervisor()
    supervisor.send(signal.SIGSTOP)
    kill([supervisor, *host.workers()])
