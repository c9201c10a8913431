"""The faults. Each leaves its pool running again when it returns, though perhaps with a process frozen."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import psutil

import ptaskd
from chaosrun.calls import CallWriter
from chaosrun.host import Host, kill, marked, until
from chaosrun.probes import note
from chaosrun.workload import WORKERS
from chaosrun.writers import UrgentSubmitter
from ptaskd.system.process import Process

LEASE = 4.0
HOSTS = 3


class Target(NamedTuple):
    """The host that a fault hits. With PostgreSQL, it reaches the `server` through its `relay`."""

    host: Host
    random: Random
    hosts: dict[str, Host]
    urgent: UrgentSubmitter
    call_writers: list[CallWriter]
    thaws: list[threading.Timer]
    server: Any = None
    relay: Any = None

    def sleep_up_to(self, longest: float) -> None:
        time.sleep(self.random.uniform(0, longest))

    def call(self, method: Callable[..., Any], *which: int, **filters: object) -> Any:
        """Call a method of the host's client, again and again while the server is out of reach."""

        def answer() -> list[Any] | None:
            with suppress(ptaskd.StoreError):
                return [method(ptaskd.Client(self.host.directory), *which, **filters)]
            return None

        return until(answer, f"the store to answer {method.__name__}")[0]

    def note(self, event: str, *tasks: int | str) -> None:
        note(self.host.directory.parent, event, self.host.directory.name, *tasks)


class Fault(NamedTuple):
    inject: Callable[[Target], None]
    alone: int
    """How often it comes in each round of a run with one pool."""
    shared: int
    """How often it comes in each round of a run with three pools."""
    cuts: int
    """The most attempts that it gives a pool the right to cut short."""

    @property
    def name(self) -> str:
        return self.inject.__name__.replace("_", "-")

    @property
    def kills(self) -> bool:
        """Whether it is one of the kills that a run counts."""
        return self.name.startswith("kill")


FAULTS: dict[str, Fault] = {}


def fault(alone: int, shared: int, cuts: int = 0) -> Callable[[Callable[[Target], None]], None]:
    def register(inject: Callable[[Target], None]) -> None:
        made = Fault(inject, alone, shared, cuts)
        FAULTS[made.name] = made

    return register


def plan(seed: int, kills: int, shared: bool, only: list[str] | None) -> list[Fault]:
    """Shuffled rounds of the faults, up to so many kills. Each round has every fault at least once."""
    chosen = [FAULTS[name] for name in only or FAULTS]
    one_round = [each for each in chosen for _ in range(each.shared if shared else each.alone)]
    if not any(each.kills for each in one_round):
        raise ValueError("the faults must include a kill that suits this store")
    random, planned = Random(seed), []
    while True:
        for each in random.sample(one_round, len(one_round)):
            if each.kills and (kills := kills - 1) < 0:
                return planned
            planned.append(each)


@fault(alone=13, shared=5, cuts=1)
def kill_worker(target: Target) -> None:
    """Kill a worker. One that is running a task is the more likely victim."""
    workers = until(target.host.workers, "a worker")
    busy = [worker for worker in workers if target.random.random() < 0.5 and _has_children(worker)]
    kill([target.random.choice(busy or workers)])


@fault(alone=2, shared=1)
def kill_supervisor(target: Target) -> None:
    """Kill the supervisor while the writers write, so the last worker to leave must save what the pipe holds."""
    until(target.host.staying_workers, "a worker that stays")
    _kill_supervisor_and_start(target)


@fault(alone=1, shared=1, cuts=WORKERS)
def kill_pool(target: Target) -> None:
    """Kill the supervisor and the workers. Their tasks run on, with nobody to watch them."""
    with _down(target), target.host.nothing_in_the_pipes():
        _kill_pool(target.host)


@fault(alone=1, shared=1, cuts=WORKERS)
def kill_everything(target: Target) -> None:
    with _down(target), target.host.nothing_in_the_pipes():
        _kill_pool(target.host)
        kill(target.host.processes())


@fault(alone=1, shared=0, cuts=WORKERS)
def kill_while_stopping(target: Target) -> None:
    """Kill a worker during a stop, while the writers write."""
    victim = target.random.choice(until(target.host.workers, "a worker"))
    target.host.supervisor().send(signal.SIGTERM)
    target.sleep_up_to(0.01)
    kill([victim])
    target.host.run("stop")
    target.host.run("start")


@fault(alone=1, shared=0, cuts=WORKERS)
def kill_then_stop(target: Target) -> None:
    """Kill the supervisor, so that `stop` has to end the workers itself."""
    until(target.host.staying_workers, "a worker that stays")
    _kill_supervisor_and_stop(target)


@fault(alone=1, shared=0)
def kill_while_reloading(target: Target) -> None:
    """Kill the supervisor during a reload. Its old workers are leaving, so there may be no other process."""
    (supervisor := target.host.supervisor()).send(signal.SIGHUP)
    target.sleep_up_to(0.6)
    with target.host.nothing_in_the_pipes():
        kill([supervisor])
    target.host.run("start")


@fault(alone=0, shared=1, cuts=WORKERS)
def kill_host(target: Target) -> None:
    """Keep a host down for longer than its lease, so that the others take its tasks."""
    with _down(target):
        with target.host.nothing_in_the_pipes():
            _kill_pool(target.host)
        time.sleep(1.3 * LEASE)


@fault(alone=4, shared=2)
def freeze(target: Target) -> None:
    """Freeze any process, which may hold a lock. The next faults do not wait until it continues."""
    victim = target.random.choice(target.host.processes())
    victim.send(signal.SIGSTOP)
    target.thaws.append(thaw := threading.Timer(target.random.uniform(0.01, 0.7), victim.send, [signal.SIGCONT]))
    thaw.start()


@fault(alone=1, shared=1)
def freeze_supervisor(target: Target) -> None:
    """Freeze a supervisor while a task runs on its host. With PostgreSQL, that lasts longer than the lease."""
    root, line = target.host.directory.parent, target.urgent.submit(target.host, "outlasting")
    started = root / f"host-of-{line.number}"
    name, *_ = until(lambda: started.exists() and started.read_text().split(), "an urgent task to start")
    (supervisor := target.hosts[name].supervisor()).send(signal.SIGSTOP)
    time.sleep(1.2 * LEASE if target.server else 0.2)
    supervisor.send(signal.SIGCONT)
    (root / f"thawed-{line.number}").touch()
    until(lambda: target.call(ptaskd.Client.list, name=line.name, state="succeeded"), "the urgent task to end")


@fault(alone=2, shared=2)
def pause(target: Target) -> None:
    target.call(ptaskd.Client.pause)
    target.note("paused")
    target.sleep_up_to(0.1)
    target.note("resuming")
    target.call(ptaskd.Client.resume)


@fault(alone=2, shared=2, cuts=HOSTS * WORKERS)
def cancel(target: Target) -> None:
    """Cancel the open tasks of the default queue, whether they wait, are reserved or run. Then queue them again."""
    tasks = target.call(ptaskd.Client.cancel, queue="default")
    target.note("cancelled", *(task.id for task in tasks))
    target.sleep_up_to(0.1)
    target.note("retrying")
    target.call(ptaskd.Client.retry, state="cancelled")


@fault(alone=2, shared=2)
def submit_urgent(target: Target) -> None:
    target.urgent.submit(target.host, "quick")


@fault(alone=2, shared=2)
def crash_caller(target: Target) -> None:
    """Kill a program that has an Executor, whatever it is doing."""
    target.random.choice(target.call_writers).kill_caller()


@fault(alone=1, shared=2)
def suspend(target: Target) -> None:
    """Suspend the running tasks. They must stay so through a reload, or the death of their supervisor."""
    with _suspended_tasks(target) as there:
        target.random.choice([FAULTS["reload"].inject, _kill_supervisor_and_start, lambda _: None])(there)


@fault(alone=2, shared=2, cuts=HOSTS * WORKERS)
def suspend_and_cut(target: Target) -> None:
    """Suspend the running tasks, and then end some of them. That may wake them first."""
    cuts = [FAULTS[name].inject for name in ("kill-pool", "restart", "cancel")]
    with _suspended_tasks(target) as there:
        there.note("waking")
        target.random.choice([*cuts, _kill_supervisor_and_stop, lambda it: kill(it.host.workers())])(there)


@fault(alone=1, shared=1, cuts=WORKERS)
def restart(target: Target) -> None:
    target.host.run("restart", "--grace", target.random.choice(["0", "30ms"]))


@fault(alone=1, shared=0)
def drain(target: Target) -> None:
    target.host.run("restart", "--drain")


@fault(alone=1, shared=0, cuts=WORKERS)
def race(target: Target) -> None:
    """Run a stop and a start at once."""
    for command in [target.host.spawn("stop"), target.host.spawn("start")]:
        target.host.finish(command)
    target.host.run("start")


@fault(alone=1, shared=1)
def reload(target: Target) -> None:
    target.host.run("reload")


@fault(alone=1, shared=0)
def scale(target: Target) -> None:
    target.host.run("scale", target.random.randint(2, WORKERS))


@fault(alone=0, shared=1, cuts=HOSTS * WORKERS)
def restart_server(target: Target) -> None:
    target.server.restart(target.random.choice(["fast", "immediate"]))


@fault(alone=0, shared=1, cuts=WORKERS)
def cut_connections(target: Target) -> None:
    target.relay.cut()
    target.sleep_up_to(LEASE / 4)
    target.relay.heal()


@fault(alone=0, shared=1, cuts=HOSTS * WORKERS)
def pull_cable(target: Target) -> None:
    """Hold back all traffic, for less than the lease or for more. It arrives afterwards."""
    target.note("silenced")
    target.relay.freeze()
    target.sleep_up_to(1.5 * LEASE)
    target.note("restored")
    target.relay.heal()


@fault(alone=0, shared=2)
def lose_reply(target: Target) -> None:
    """Lose the reply to a transaction that records a success, after it has taken effect."""
    target.relay.trap(b"succeeded", "lose reply")
    target.relay.triggered.wait(1)
    target.relay.trap(b"what no request says", "lose reply")


@contextmanager
def _down(target: Target) -> Iterator[None]:
    """Start the pool afterwards. On a busy machine that can take so long that its host loses the lease."""
    began = time.monotonic()
    target.note("silenced")
    yield
    target.host.run("start")
    target.note("restored" if target.server and time.monotonic() - began > LEASE / 2 else "back-in-time")


@contextmanager
def _suspended_tasks(target: Target) -> Iterator[Target]:
    """Suspend a task whose two processes write without pause, and whatever else runs. Yields the host of that task.

    The others are short, so the request may meet them at any moment of their lives.
    """
    root, line = target.host.directory.parent, target.urgent.submit(target.host, "beating")
    while target.thaws:  # a late SIGCONT would wake a suspended task
        target.thaws.pop().join()
    until((root / f"beating-{line.number}").exists, "an urgent task to start")
    [beating] = until(lambda: _ask(target, ptaskd.Client.suspend, name=line.name), "a task to be suspended")
    target.note("suspended", f"{beating.id}/{beating.attempts}")
    _ask(target, ptaskd.Client.suspend, state="running")
    tasks = [
        task for task in target.call(ptaskd.Client.list, state="running") if task.suspended or task.id == beating.id
    ]
    target.note("suspended", *(f"{task.id}/{task.attempts}" for task in tasks))
    time.sleep(0.05)
    yield target._replace(host=target.hosts.get(beating.host, target.host))
    target.note("waking")
    _ask(target, ptaskd.Client.unsuspend, state="running")
    for task in tasks:
        until(lambda task=task: _has_ended_or_goes_on(target, task), f"task {task.id} to be unsuspended")
    _note_stopped_processes(root)
    (root / f"released-{line.number}").touch()


def _ask(target: Target, request: Callable[..., Any], *which: int, **filters: object) -> list[ptaskd.Task]:
    """Returns no tasks if the request has missed one, as it does when an attempt ends first."""
    with suppress(ptaskd.PtaskdError):
        return target.call(request, *which, **filters)
    return []


def _has_ended_or_goes_on(target: Target, task: ptaskd.Task) -> bool:
    now = target.call(ptaskd.Client.show, task.id)
    has_ended = now.state != "running" or now.attempts != task.attempts
    return has_ended or bool(_ask(target, ptaskd.Client.unsuspend, task.id))


def _note_stopped_processes(root: Path) -> None:
    """They are let go on, so that the run can."""
    for process in marked(f"{root}/"):
        with suppress(psutil.Error):
            if (found := psutil.Process(process.pid)).status() == psutil.STATUS_STOPPED:
                note(root, "stopped", process.pid, repr(found.cmdline()[-4:]))
                process.send(signal.SIGCONT)


def _kill_supervisor_and_start(target: Target) -> None:
    kill([target.host.supervisor()])
    target.host.run("start")


def _kill_supervisor_and_stop(target: Target) -> None:
    kill([target.host.supervisor()])
    target.host.run("stop")
    target.host.run("start")


def _has_children(worker: Process) -> bool:
    with suppress(OSError):
        return bool(Path(f"/proc/{worker.pid}/task/{worker.pid}/children").read_text())
    return False


def _kill_pool(host: Host) -> None:
    supervisor = host.supervisor()
    supervisor.send(signal.SIGSTOP)
    kill([supervisor, *host.workers()])
