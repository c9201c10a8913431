"""Where a batch keeps its store: in a temporary directory, or in one that stays and can be resumed."""

import fcntl
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress

from ptaskd.batch.history import History
from ptaskd.batch.options import RunOptions
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch, Settings
from ptaskd.errors import UsageError
from ptaskd.model.task import DEFAULT_QUEUE, OPEN, Selection
from ptaskd.store import Store
from ptaskd.system.files import open_private, write_file


class Record:
    """One batch at a time may use it. No `ptaskd.toml` counts, neither here nor around the caller."""

    def __init__(self, run_options: RunOptions, cleanup: ExitStack) -> None:
        if run_options.record is not None and (not run_options.record or os.path.isfile(run_options.record)):
            raise UsageError(f"--record takes a directory, which {run_options.record!r} is not; name one, new or used")
        self.temporary = run_options.record is None
        self.paths = paths = Paths(run_options.record or tempfile.mkdtemp(prefix="ptaskd-"), base=os.getcwd())
        cleanup.callback(self.discard)
        self._launch = Launch(run_options.flags, batch=True)
        self.settings = self._launch.settings(paths)._replace(max_output=None)
        earlier = Launch.load(paths)
        if os.path.exists(paths.database) and not (earlier and earlier.batch):
            raise UsageError(f"{paths.directory} is a pool's directory; give --record one of its own")
        self.history = History(paths, earlier)

    def claim(self, cleanup: ExitStack) -> None:
        paths = self.paths
        with suppress(FileExistsError):
            os.makedirs(paths.directory)
        paths.create()
        self.paths = paths = paths.pinned()
        cleanup.callback(os.close, lock := open_private(paths.batch_lock, os.O_RDWR | os.O_CREAT))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another batch is using {paths.directory}; wait for it, or record elsewhere") from None
        self.history = History(paths, Launch.load(paths))  # another batch may have ended just now
        if not self.temporary:
            self.history.save()  # it may have come from the flags that are about to be replaced
        self._launch.save(paths)

    @staticmethod
    def take_over(store: Store, settings: Settings) -> None:
        """What an earlier run left open is cancelled: the input alone says what is to run now."""
        with store.transaction():
            store.join()
            store.changes.cancel(Selection(states=OPEN))
            store.changes.set_paused([DEFAULT_QUEUE], False)

    def begin_run(self, last_id: int, resume: bool) -> None:
        """Without `resume`, a later `--resume` goes on with this run, and takes no credit from those before it."""
        if not self.temporary:
            self.history.add_run(last_id + 1, self.settings.shell)
        if last_id and not resume:
            write_file(self.paths.resume_mark, b"%d\n" % last_id, durable=True)

    def last_id_before_this_run(self) -> int:
        with suppress(FileNotFoundError, ValueError), open(self.paths.resume_mark) as mark:
            return int(mark.read())
        return 0

    def discard(self) -> None:
        if self.temporary:
            shutil.rmtree(self.paths.directory, ignore_errors=True)
