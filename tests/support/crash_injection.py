"""Processes of a pool that KILL themselves after their Nth step. The product knows nothing of this.

A step is a call that changes something outside the process: a commit, a write, a fork, a signal.
Steps are counted by a profile function, so a new one in the product is a new crash point here.

Run as a script, this is a `ptaskd` that takes one command after another on stdin, and forks for each.
"""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ARM = signal.SIGUSR2
STEPS = {"splice", "write", "pwrite", "ftruncate", "rename", "link", "unlink", "mkfifo", "lockf", "fork", "wait4"}


class StepCounter:
    """Runs inside the pool's processes. Once it is armed, it counts steps and kills its process after the last."""

    def __init__(self, directory):
        self._directory = Path(directory)
        self._fatal_step = self._counted = self._changes = 0
        self.dormant = False
        """No step counts until the daemon changes directory, so the counter stays armed while it detaches."""
        signal.signal(ARM, lambda *_: self.arm())
        os.register_at_fork(after_in_child=self._disarm_child)

    def _disarm_child(self):
        if self._counted:
            sys.setprofile(None)

    def arm(self):
        self._fatal_step, steps, self._with_parent = json.loads((self._directory / "request").read_text())
        self._steps, self._counted = {*STEPS, *steps}, 0
        sys.setprofile(None)
        (self._directory / "request").unlink()
        sys.setprofile(self._count if self._fatal_step else None)

    def _count(self, frame, event, function):
        if event == "c_return" and function.__name__ == "chdir":
            self.dormant = False
        signalled = event == "return" and frame.f_code.co_name == "pidfd_send_signal"  # ctypes makes no c_return
        if self.dormant or not (signalled or (event == "c_return" and self._is_step(function))):
            return
        self._counted += 1
        if self._counted == self._fatal_step:
            step, caller = ("pidfd_send_signal", frame.f_back) if signalled else (function.__name__, frame)
            (self._directory / "last-step").write_text(f"{step} in {caller.f_code.co_qualname}")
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
    """Runs in the test. It forks for each command, because a new interpreter would cost ten times as much."""

    def __init__(self, pool, directory):
        self._request, self._last_step = directory / "request", directory / "last-step"
        directory.mkdir()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._server = subprocess.Popen(
            [sys.executable, __file__, directory], cwd=pool.directory, env=pool.env, **pipes
        )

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

    def close(self):
        self._server.communicate()


def serve(directory):
    import ptaskd.cli.lifecycle
    import ptaskd.cli.main
    import ptaskd.daemon.stop
    import ptaskd.store.sqlite

    counter = StepCounter(directory)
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
    serve(sys.argv[1])
