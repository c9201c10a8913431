"""A fork waits for the transactions of other threads, and those do not wait for each other."""

SCRIPT = """
import os, threading
from ptaskd.system.fork_guard import ForkGuard

events, inside, forking = [], threading.Barrier(3), threading.Event()
guard = ForkGuard(before_fork=lambda: events.append("fork"))
os.register_at_fork(before=forking.set)  # the last to be registered runs first

def work():
    with guard.held_off():
        inside.wait()
        forking.wait()
        with guard.held_off():
            sum(range(2_000_000))
        events.append("work")

def enter():
    with guard.held_off():
        events.append("again")

for _ in range(2):
    threading.Thread(target=work).start()
inside.wait()
if child := os.fork():
    os.waitpid(child, 0)
(thread := threading.Thread(target=enter)).start()
thread.join()
print(*events)
"""


def test_threads_are_inside_together_and_a_fork_waits_for_both(pool):
    (pool / "script.py").write_text(SCRIPT)
    assert pool.shell("python -W ignore script.py") == "work work fork again\n" * 2
