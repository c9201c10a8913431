"""Where a pool keeps its files, how a command finds them, and who may own them."""

import os
import stat
import time
from contextlib import suppress

from ptaskd.errors import NotRunning, UsageError
from ptaskd.system.files import is_deleted, write_file
from ptaskd.system.flock import has_shared_holder

STATE = ".ptaskd"
SETTINGS = "ptaskd.toml"
REPAIR_TIMEOUT = 2.0
_OR_PERSONAL = "or use 'ptaskd -u' for your personal pool"


class Paths:
    """The files of the pool in one directory. After `pinned`, they stay right when that directory is moved."""

    def __init__(
        self, directory: str | os.PathLike[str], base: str | None = None, pin: bool = False, state: str = STATE
    ) -> None:
        """`restore` builds a pool's files under another name for the `state` directory."""
        start = "" if os.path.isabs(directory) else working_directory()
        self._directory = os.path.realpath(os.path.join(start, directory))
        self._base = base
        self.descriptors = [os.open(self._directory, os.O_PATH | os.O_DIRECTORY)] if pin else []
        """What a forked process must keep open to use these paths."""
        self.root = f"/proc/self/fd/{self.descriptors[0]}" if pin else self._directory
        self.settings = os.path.join(self.root, SETTINGS)
        self.state = state = os.path.join(self.root, state)
        self.pids = f"{state}/pids"
        self.slots = f"{state}/slots"
        self.fifos = f"{state}/fifos"
        self.spool = f"{state}/spool"
        self.output = f"{state}/output"
        self.payloads = f"{state}/payloads"
        self.payload_copies = f"{state}/payloads/copies"
        self.pruned_files = f"{state}/pruned"
        self.database = f"{state}/tasks.db"
        self.log = f"{state}/ptaskd.log"
        self.launch = f"{state}/launch.json"
        self.wait_mark = f"{state}/wait.mark"
        self.resume_mark = f"{state}/resume.mark"
        self.pruning_mark = f"{state}/pruning.mark"
        self.reserve = f"{state}/reserve"
        self.control = f"{state}/control.sock"
        self.worker_wakeup = f"{state}/workers.bell"
        self.supervisor_wakeup = f"{state}/supervisor.bell"
        self.caller_wakeup = f"{state}/callers.bell"
        self.queue_lock = f"{state}/queue.lock"
        self.scoreboard = f"{state}/scoreboard"
        self.scoreboard_lock = f"{state}/scoreboard.lock"
        self.store_lock = f"{state}/store.lock"
        self.start_lock = f"{state}/start.lock"
        self.backup_lock = f"{state}/backup.lock"
        self.batch_lock = f"{state}/batch.lock"
        self.supervisor_lock = f"{state}/supervisor.lock"

    @property
    def directory(self) -> str:
        """The path by which users and tasks know the pool."""
        return os.readlink(self.root).removesuffix(" (deleted)") if self.descriptors else self._directory

    @property
    def base(self) -> str:
        """Where tasks run, and handlers and modules are found. A batch keeps its files elsewhere."""
        return self._base or self.directory

    @property
    def subdirectories(self) -> tuple[str, ...]:
        return self.pids, self.slots, self.fifos, self.spool, self.output

    def attempt_output(self, task: int, token: str) -> str:
        """The directory for the output of one attempt, if it needs files."""
        return f"{self.output}/{task // 1000}/{task}-{token}"

    def call_result(self, task: int, token: str) -> str:
        """The file for what an attempt's Python function returned or raised, if that is too large for the store."""
        return f"{self.attempt_output(task, token)}/result"

    def pinned(self) -> "Paths":
        """The same files, reached through a descriptor of the directory, which `close` closes."""
        return Paths(self.directory, self._base, pin=True, state=os.path.basename(self.state))

    def close(self) -> None:
        descriptors, self.descriptors = self.descriptors, []
        for descriptor in descriptors:
            os.close(descriptor)

    def following(self, path: str) -> str:
        """`path` in a form that moves with the pool's directory, if it lies in there."""
        inside = path.removeprefix(f"{self.directory}/")
        return path if inside == path else os.path.join(self.root, inside)

    def is_personal(self) -> bool:
        return self.directory == os.path.realpath(personal_directory())

    def is_deleted(self) -> bool:
        return any(map(is_deleted, self.descriptors))

    def wait_for_repair(self, timeout: float = REPAIR_TIMEOUT) -> None:
        """Wait briefly while a supervisor restores deleted files, because its pool looks stopped without them.

        A supervisor has a shared flock on the pool's directory for as long as it lives.
        """
        deadline = time.monotonic() + timeout
        while self._lacks_files() and has_shared_holder(self.root) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _lacks_files(self) -> bool:
        needed = (f"{self.slots}/0", self.launch, self.batch_lock if os.path.lexists(self.batch_lock) else self.control)
        if not all(map(os.path.lexists, needed)):
            return True
        # SQLite keeps these two together. With only one, opening the store fails until the supervisor reconnects.
        return os.path.lexists(f"{self.database}-wal") != os.path.lexists(f"{self.database}-shm")

    def create(self) -> None:
        """Make the state directory, or check the one that is there."""
        if not os.path.isdir(self.directory):
            raise UsageError(f"{self.directory} is not a directory; make it first")
        with suppress(FileExistsError):
            os.mkdir(self.state, 0o700)
        self.check()
        os.chmod(self.state, 0o700)
        for directory in self.subdirectories:
            os.makedirs(directory, 0o700, exist_ok=True)
        if not os.path.exists(ignore := f"{self.state}/.gitignore"):
            write_file(ignore, b"*\n")

    def check(self) -> None:
        """Refuse a pool that is missing, or that someone else could have tampered with."""
        try:
            status = os.lstat(self.state)
        except (FileNotFoundError, NotADirectoryError):
            if self.is_personal():
                raise NotRunning(
                    "there is no pool of your own yet; 'ptaskd -u submit COMMAND' or 'ptaskd -u start' makes it"
                ) from None
            raise NotRunning(
                f"there is no pool in {self.directory}; run 'ptaskd start' there, {_OR_PERSONAL}"
            ) from None
        if not stat.S_ISDIR(status.st_mode):
            raise UsageError(f"{self.state} is a link or a file, not a directory; move it away")
        check_trusted(self.state, status)


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working directory has been deleted; change to one that exists") from None


def personal_directory() -> str:
    """Where the user unit has its pool. Like the unit, this ignores XDG_STATE_HOME."""
    return os.path.expanduser("~/.local/state/ptaskd")


def find_pool(start: str, repair_timeout: float = REPAIR_TIMEOUT) -> Paths:
    """The nearest pool at or above `start` that the caller owns.

    In `start` itself a settings file is enough, because a host may use a shared store without ever running a pool.
    """
    directory = start = os.path.realpath(start)
    Paths(start).wait_for_repair(repair_timeout)
    while True:
        with suppress(OSError):
            if os.lstat(os.path.join(directory, STATE)).st_uid == os.geteuid():
                return Paths(directory)
        if directory == start and os.path.exists(os.path.join(start, SETTINGS)):
            return Paths(start)
        if directory == "/":
            raise NotRunning(
                f"there is no pool of yours in or above {start}; run 'ptaskd start', name one with -C, {_OR_PERSONAL}"
            )
        directory = os.path.dirname(directory)


def check_trusted(path: str, status: os.stat_result) -> None:
    """Whoever can change a pool's files can run commands as its user: refuse what others control."""
    if status.st_uid not in (0, os.geteuid()):
        raise UsageError(
            f"{path} belongs to another user (uid {status.st_uid}), who could run commands as you; "
            "work as that user, or name the pool with -C as root"
        )
    if status.st_mode & stat.S_IWOTH:
        raise UsageError(f"anyone may write to {path}, and so run commands as you; run 'chmod o-w' on it")
