"""Processes of a pool that KILL themselves after their Nth step. The product knows nothing of this.

A step is a call that changes something outside the process: a commit, a write, a fork, a signal.
Steps are counted by a profile function, so a new one in the product is a new crash point here.
A store to the mapped scoreboard is no call. A trace function counts those, by the lines of source that make one.

Run as a script, this is a `ptaskd` that takes one command after another on stdin, and forks for each.
"""

import ast
import importlib
import json
import os
import pkgutil
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from ptaskd.config.paths import Paths
from ptaskd.ipc import scoreboard
from ptaskd.model import reserving

ARM = signal.SIGUSR2
STEPS = {"splice", "write", "pwrite", "ftruncate", "rename", "link", "unlink", "mkfifo", "lockf", "fork", "wait4"}
LIST_LENGTH = 3
PRELOADED = ("ptaskd.cli", "ptaskd.daemon", "ptaskd.execution", "ptaskd.pool", "ptaskd.store.sqlite")


def lines_that_store():
    """The lines of the scoreboard that assign to the map or move bytes in it. Its floats only time the dispatches."""
    lines, source = set(), Path(scoreboard.__file__).read_text()
    for node in ast.walk(ast.parse(source)):
        assigns = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        calls = isinstance(node, ast.Attribute) and node.attr in ("move", "write")
        if (assigns or calls) and ast.unparse(node.value).endswith(("words", "_map")):
            lines.add(node.lineno)
    return lines - {number for number, line in enumerate(source.splitlines(), 1) if "_floats[" in line}


class StepCounter:
    """Runs inside the pool's processes. Once it is armed, it counts steps and kills its process after the last."""

    def __init__(self, directory, counts_stores):
        self._directory = Path(directory)
        self._scoreboard = Paths(Path.cwd()).scoreboard
        self._lines_that_store = lines_that_store() if counts_stores else set()
        self._storing_frame = None
        self._is_dying = False
        self._fatal_step = self._counted = self._changes = 0
        self.dormant = False
        """No step counts until the daemon changes directory, so the counter stays armed while it detaches."""
        signal.signal(ARM, lambda *_: self.arm())
        os.register_at_fork(after_in_child=self._disarm_child)

    def _disarm_child(self):
        if self._counted:
            sys.setprofile(None)
            sys.settrace(None)

    def arm(self):
        if self._is_dying:  # the test must not take this process for spared
            return
        self._fatal_step, steps, self._with_parent = json.loads((self._directory / "request").read_text())
        self._steps, self._counted = {*steps} if self._lines_that_store else {*STEPS, *steps}, 0
        sys.setprofile(None)
        (self._directory / "request").unlink()
        sys.setprofile(self._watch_calls if self._fatal_step else None)
        sys.settrace(self._watch_scoreboard if self._fatal_step and self._lines_that_store else None)

    def _watch_calls(self, frame, event, function):
        if event == "c_return" and function.__name__ == "chdir":
            self.dormant = False
        if event == "return" and frame.f_code.co_name == "pidfd_send_signal":  # ctypes makes no c_return
            self._count(f"pidfd_send_signal in {frame.f_back.f_code.co_qualname}")
        elif event == "c_return" and self._is_step(function):
            self._count(f"{function.__name__} in {frame.f_code.co_qualname}")

    def _watch_scoreboard(self, frame, event, _argument):
        """A line has done its store when its frame comes to the next line, or returns."""
        if frame.f_code.co_filename != scoreboard.__file__:
            return None
        if self._storing_frame is frame:
            self._storing_frame = None
            self._count(f"{frame.f_code.co_name} stored before line {frame.f_lineno}")
        if event == "line" and frame.f_lineno in self._lines_that_store:
            self._storing_frame = frame
        return self._watch_scoreboard

    def _count(self, step):
        if self.dormant:
            return
        self._counted += 1
        if self._counted == self._fatal_step:
            self._is_dying = True
            with suppress(FileNotFoundError):
                shutil.copyfile(self._scoreboard, Paths(self._directory).scoreboard)
            (self._directory / "last-step").write_text(step)
            if self._with_parent:
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    def _is_step(self, function):
        if not isinstance(connection := function.__self__, sqlite3.Connection):
            return function.__name__ in self._steps and function.__module__ in ("posix", "fcntl", "_signal")
        if function.__name__ != "execute" or connection.in_transaction:
            return False
        before, self._changes = self._changes, connection.total_changes
        return self._changes != before


class CrashInjector:
    """Runs in the test. It forks for each command, because a new interpreter would cost ten times as much.

    With `reserves`, the pool reserves LIST_LENGTH tasks whatever its pace, and never finds that they wait too long.
    The steps are then the stores to the scoreboard, the commits and the signals. Without it, nothing is reserved.
    """

    def __init__(self, pool, directory, reserves=False):
        self._request, self._last_step = directory / "request", directory / "last-step"
        self._paths = Paths(directory)
        os.makedirs(self._paths.state)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [sys.executable, __file__, directory, str(LIST_LENGTH if reserves else 0)]
        self._server = subprocess.Popen(command, cwd=pool.directory, env=pool.env, **pipes)

    def run(self, *arguments, code=0):
        print(json.dumps(arguments), file=self._server.stdin)
        found = int(self._server.stdout.readline())
        assert code in (None, found), (arguments, found)
        return found

    def arm(self, pid, step, also=(), with_parent=False):
        """Have a process die after so many more steps; 0 is never. Without a `pid`, that is the next command."""
        from harness import is_alive, until

        self._request.write_text(json.dumps([step, list(also), with_parent]))
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, ARM)
            until(lambda: not self._request.exists() or not is_alive(pid), "the counter to be armed")
            self._request.unlink(missing_ok=True)

    @property
    def crashed(self):
        return self._last_step.exists()

    def take_last_step(self):
        """Return the step after which a process died, or None if none died."""
        step = self._last_step.read_text() if self.crashed else None
        self._last_step.unlink(missing_ok=True)
        return step

    def scoreboard_at_death(self):
        """The journal and the ready list as they were when the last process died."""
        with closing(scoreboard.Scoreboard(self._paths)) as copy:
            copy.require()
            return copy.read(0, close=False)

    def close(self):
        self._server.communicate()


def serve(directory, list_length):
    import ptaskd.cli.main

    for module in pkgutil.walk_packages(ptaskd.__path__, "ptaskd."):  # once here, and not again in every fork
        if module.name.startswith(PRELOADED):
            importlib.import_module(module.name)
    reserving.list_length = lambda *_: list_length
    reserving.has_waited_too_long = lambda *_: False
    counter = StepCounter(directory, counts_stores=list_length > 0)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os.dup2(2, 1)
            if Path(directory, "request").exists():
                counter.dormant = True
                counter.arm()
            sys.argv[1:] = json.loads(line)
            try:
                ptaskd.cli.main.main()
            except SystemExit as leaving:
                os._exit(leaving.code)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
