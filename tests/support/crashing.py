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
STEPS = {"splice", "write", "pwrite", "ftruncate", "rename", "link", "unlink", "mkfifo", "lockf", "fork"}
STEPS |= {"wait4"}


class Fuse:
    """The side that runs inside the pool."""

    def __init__(self, directory):
        self._directory = Path(directory)
        self._left = self._counted = self._changes = 0
        self.dormant = False
        """Count nothing before the daemon changes directory. So the forks of detaching pass the fuse on to it."""
        signal.signal(ARM, lambda *_: self.arm())
        os.register_at_fork(after_in_child=lambda: self._counted and sys.setprofile(None))

    def arm(self):
        self._left, steps, self._with_parent = json.loads((self._directory / "order").read_text())
        self._steps, self._counted = {*STEPS, *steps}, 0
        sys.setprofile(None)
        (self._directory / "order").unlink()
        sys.setprofile(self._count if self._left else None)

    def _count(self, frame, event, function):
        if event == "c_return" and function.__name__ == "chdir":
            self.dormant = False
        signalled = event == "return" and frame.f_code.co_name == "pidfd_send_signal"  # ctypes makes no c_return
        if self.dormant or not (signalled or (event == "c_return" and self._is_step(function))):
            return
        self._counted += 1
        if self._counted == self._left:
            step, caller = ("pidfd_send_signal", frame.f_back) if signalled else (function.__name__, frame)
            (self._directory / "blown").write_text(f"{step} in {caller.f_code.co_qualname}")
            for pid in [os.getppid()] * self._with_parent + [os.getpid()]:
                os.kill(pid, signal.SIGKILL)

    def _is_step(self, function):
        if not isinstance(connection := function.__self__, sqlite3.Connection):
            return function.__name__ in self._steps and function.__module__ in ("posix", "fcntl", "_signal")
        if function.__name__ != "execute" or connection.in_transaction:
            return False
        before, self._changes = self._changes, connection.total_changes
        return self._changes != before


class Crasher:
    """The test's side. Its commands cost a fork, where a new interpreter would cost ten times as much."""

    def __init__(self, pool, directory):
        self._order, self._blown = directory / "order", directory / "blown"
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

        self._order.write_text(json.dumps([step, list(also), with_parent]))
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, ARM)
            until(lambda: not self._order.exists() or not is_alive(pid), "the fuse to be set")
            self._order.unlink(missing_ok=True)

    @property
    def blown(self):
        return self._blown.exists()

    def take_last_step(self):
        """After which step a process died, if one did."""
        step = self._blown.read_text() if self.blown else None
        self._blown.unlink(missing_ok=True)
        return step

    def close(self):
        self._server.communicate()


def serve(directory):
    import ptaskd.cli.lifecycle
    import ptaskd.cli.main
    import ptaskd.daemon.stop
    import ptaskd.store.sqlite

    fuse = Fuse(directory)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os.dup2(2, 1)
            if Path(directory, "order").exists():
                fuse.dormant = True
                fuse.arm()
            sys.argv[1:] = json.loads(line)
            try:
                ptaskd.cli.main.main()
            except SystemExit as leaving:
                os._exit(leaving.code)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
