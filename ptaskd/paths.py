"""Where a pool keeps its files, how a command finds them, and who may own them."""

import os
import stat
from contextlib import suppress

from ptaskd.errors import NotRunning, UsageError

STATE = ".ptaskd"
SETTINGS = "ptaskd.toml"


class Paths:
    """The files of the pool in one directory."""

    def __init__(self, directory: str | os.PathLike[str], base: str | None = None) -> None:
        self.directory = os.path.realpath(directory)
        self.base = base or self.directory
        """Where tasks run, and handlers and modules are found. A batch keeps its files elsewhere."""
        self.settings = os.path.join(self.directory, SETTINGS)
        self.state = state = os.path.join(self.directory, STATE)
        self.pids = f"{state}/pids"
        self.slots = f"{state}/slots"
        self.fifos = f"{state}/fifos"
        self.spool = f"{state}/spool"
        self.output = f"{state}/output"
        self.database = f"{state}/tasks.db"
        self.log = f"{state}/ptaskd.log"
        self.launch = f"{state}/launch.json"
        self.wait_mark = f"{state}/wait.mark"
        self.resume_mark = f"{state}/resume.mark"
        self.reserve = f"{state}/reserve"
        self.control = f"{state}/control.sock"
        self.worker_bell = f"{state}/workers.bell"
        self.supervisor_bell = f"{state}/supervisor.bell"
        self.queue_lock = f"{state}/queue.lock"
        self.store_lock = f"{state}/store.lock"
        self.start_lock = f"{state}/start.lock"
        self.batch_lock = f"{state}/batch.lock"
        self.supervisor_lock = f"{state}/supervisor.lock"

    def create(self) -> None:
        """Make the state directory, or check the one that is there."""
        if not os.path.isdir(self.directory):
            raise UsageError(f"{self.directory} is not a directory; make it first")
        with suppress(FileExistsError):
            os.mkdir(self.state, 0o700)
        self.check()
        os.chmod(self.state, 0o700)
        for directory in (self.pids, self.slots, self.fifos, self.spool, self.output):
            os.makedirs(directory, 0o700, exist_ok=True)
        if not os.path.exists(ignore := f"{self.state}/.gitignore"):
            write_file(ignore, b"*\n")

    def check(self) -> None:
        """Refuse a pool that is missing, or that someone else could have tampered with."""
        try:
            status = os.lstat(self.state)
        except (FileNotFoundError, NotADirectoryError):
            raise NotRunning(f"there is no pool in {self.directory}; run 'ptaskd start' there") from None
        if not stat.S_ISDIR(status.st_mode):
            raise UsageError(f"{self.state} is a link or a file, not a directory; move it away")
        check_trusted(self.state, status)


def find_pool(start: str) -> Paths:
    """The nearest pool at or above `start` that the caller owns.

    Settings with no state beside them count in `start` itself: a host may use a shared store
    without ever running a pool.
    """
    directory = start = os.path.realpath(start)
    while True:
        with suppress(OSError):
            if os.lstat(os.path.join(directory, STATE)).st_uid == os.geteuid():
                return Paths(directory)
        if directory == start and os.path.exists(os.path.join(start, SETTINGS)):
            return Paths(start)
        if directory == "/":
            raise NotRunning(f"there is no pool of yours in or above {start}; run 'ptaskd start', or use -C")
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


def open_private(path: str, flags: int) -> int:
    """Open a file of the pool, never through a link, and make it for its owner alone."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def write_file(path: str, content: bytes, *, durable: bool = False) -> None:
    """Replace a file in one step: a reader or a crash sees all of the old or all of the new."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "xb", opener=open_private) as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.rename(temporary, path)
    except OSError as error:
        remove(temporary)
        raise OSError(error.errno, error.strerror, path) from None
    if durable:
        sync_file(os.path.dirname(path))


def remove_half_written(path: str) -> None:
    """Clean up after any `write_file` of `path` that was killed. None may be under way."""
    directory, name = os.path.split(path)
    for each in os.listdir(directory):
        if each.startswith(f"{name}.") and each.endswith(".tmp"):
            remove(f"{directory}/{each}")


def sync_file(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
