"""Where a batch keeps its store: in a temporary directory, or in one that stays and can be resumed."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress

from ptaskd.batch.options import RunOptions
from ptaskd.batch.resume import ResumeFilter, RunHistory
from ptaskd.config.paths import Paths, working_directory
from ptaskd.config.settings import Launch
from ptaskd.errors import PtaskdError, UsageError
from ptaskd.ipc.slots import Slots
from ptaskd.model.task import DEFAULT_QUEUE, OPEN, Selection
from ptaskd.store import Store
from ptaskd.system.files import open_private, write_file
from ptaskd.system.flock import try_lock

EXECUTOR = "Executor"


class Record:
    """The directory of a batch's store. The batch reads no `ptaskd.toml`, neither here nor around the caller."""

    owner = "batch"
    option = "--record"
    """What messages call the user of the record, and the option that names it."""
    seconds_to_wait = 0.0
    """How long another user of the record is given to let go of it."""

    def __init__(self, options: RunOptions, cleanup: ExitStack) -> None:
        if options.record is not None and (not options.record or os.path.isfile(options.record)):
            raise UsageError(f"{self.option} takes a directory, which {options.record!r} is not; name one, new or used")
        self.temporary = options.record is None
        base = working_directory()
        self.paths = paths = Paths(options.record or tempfile.mkdtemp(prefix="ptaskd-"), base=base)
        cleanup.callback(self.discard)
        own = {"fail_fast": options.fail_fast, "temporary": self.temporary, "executor": self.owner == EXECUTOR}
        self._launch = Launch(options.flags, options.pool_settings, batch=own)
        self.settings = self._launch.settings(paths)._replace(max_output=None)
        earlier = Launch.load(paths)
        self._refuse_other_owner(earlier)
        self._history = RunHistory(paths, earlier)

    def claim(self, cleanup: ExitStack) -> None:
        """Create the record if it is new, and lock it until `cleanup` ends. One batch at a time may use it."""
        paths = self.paths
        with suppress(FileExistsError):
            os.makedirs(paths.directory)
        paths.create()
        Slots(paths).refuse_other_machine()
        self.paths = paths = paths.pinned()
        cleanup.callback(os.close, self.lock())
        self._history = RunHistory(paths, Launch.load(paths))  # another batch may have ended just now
        if not self.temporary:
            self._history.save()  # an old record's history comes from the flags that are about to be replaced
        self.save_launch()

    def lock(self) -> int:
        """Keep other batches out for as long as the returned descriptor is open."""
        descriptor = open_private(self.paths.batch_lock, os.O_RDWR | os.O_CREAT)
        deadline = time.monotonic() + self.seconds_to_wait
        while not (is_locked := try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if not is_locked:
            os.close(descriptor)
            raise UsageError(f"another {self.owner} is using {self.paths.directory}; wait for it, or record elsewhere")
        return descriptor

    def save_launch(self) -> None:
        self._launch.save(self.paths)

    def has_store(self) -> bool:
        return os.path.exists(self.paths.database)

    def check_store(self) -> None:
        """Without its store, a batch cannot know which tasks have run, so it must not go on."""
        if not self.has_store():
            raise PtaskdError(
                f"the batch's store in {self.paths.directory} was deleted while it ran, with its results and its "
                "queued tasks; run the batch again"
            )

    def cancel_earlier_tasks(self, store: Store) -> None:
        """Cancel what an earlier run left open, since the input alone says what is to run now."""
        with store.transaction():
            store.join()
            store.changes.cancel(Selection(states=OPEN))
            store.changes.set_paused([DEFAULT_QUEUE], False)

    def begin_run(self, last_id: int, resume: bool) -> None:
        """A run without `resume` starts afresh, so a later `--resume` ignores the successes before it."""
        if not self.temporary:
            self._history.add_run(last_id + 1, self.settings.shell)
        if last_id and not resume:
            write_file(self.paths.resume_mark, b"%d\n" % last_id, durable=True)

    def load_filter(self, store: Store, resume: bool) -> ResumeFilter:
        earlier = self._history.find_successes(store, self._read_resume_mark() + 1) if resume else ()
        return ResumeFilter(earlier, self.settings.shell, self.temporary)

    def discard(self) -> None:
        if self.temporary:
            shutil.rmtree(self.paths.directory, ignore_errors=True)

    def _refuse_other_owner(self, earlier: Launch | None) -> None:
        """Whoever claims a record cancels its open tasks and replaces its settings."""
        if earlier and earlier.batch:
            if earlier.is_executor == (self.owner == EXECUTOR):
                return
            what = "the record of an Executor" if earlier.is_executor else "the record of a batch"
        elif earlier or self.has_store():
            what = "a pool's directory"
        else:
            return
        raise UsageError(f"{self.paths.directory} is {what}; give {self.option} one of its own")

    def _read_resume_mark(self) -> int:
        """The id of the last task before the latest run that started afresh."""
        with suppress(FileNotFoundError, ValueError), open(self.paths.resume_mark) as mark:
            return int(mark.read())
        return 0
