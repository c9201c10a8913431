"""What a pool needs of its machine, checked before anything is changed.

The kernel and the filesystem are tried rather than asked for their versions: distributions backport
features, and a seccomp filter can refuse a call that the kernel has.
"""

import errno
import fcntl
import mmap
import os
import resource
import select
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ptaskd.config.paths import STATE
from ptaskd.errors import PtaskdError, UsageError
from ptaskd.system import libc
from ptaskd.system.files import open_private, remove
from ptaskd.system.mounts import network_filesystem

_OLDEST_SQLITE = (3, 34)
_OTHER_DESCRIPTORS = 32
"""What a supervisor needs at least for its store, its FIFOs, its locks and the commands that talk to it."""
_SPARE_DESCRIPTORS = 256
"""How many descriptors a supervisor gets beyond one for each worker, if the hard limit allows."""
_REFUSALS = {errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOLCK, errno.ENODEV}
"""The errors that mean a feature is not available here. Others, such as a full disk, are reported by the real work."""


def check(directory: str) -> list[str]:
    """Refuse to run a pool or a batch that would keep its files in `directory`, or return warnings about it."""
    check_kernel()
    _check_c_library()
    _check_sqlite()
    place = _nearest_directory(os.path.join(os.path.realpath(directory), STATE))
    warnings = []
    with suppress(OSError):
        _check_filesystem(place)
    with suppress(OSError):
        if kind := network_filesystem(place):
            warnings.append(
                f"warning: {directory} is on a network filesystem ({kind}), where FIFOs and the store work only "
                "within one machine; use it from this machine alone, or choose a directory on a local disk"
            )
    return warnings


def check_kernel() -> None:
    """Refuse a system on which processes cannot be found, signalled and woken."""
    _check_proc()
    with suppress(OSError), ExitStack() as opened:
        with _kernel_call("pidfd_open"):
            opened.callback(os.close, pidfd := libc.pidfd_open(os.getpid()))
        with _kernel_call("pidfd_send_signal"):
            libc.pidfd_send_signal(pidfd, 0)
        with _kernel_call("prctl"):
            libc.adopts_orphans()
        with _kernel_call("epoll"):
            _check_wake_ups(opened)


def allow_descriptors(workers: int) -> None:
    """Raise the limit on open files, since the supervisor holds one for each worker. Refuse if it cannot be done."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < (needed := workers + _OTHER_DESCRIPTORS):
        raise UsageError(
            f"the limit on open files is {hard}, and this many workers ({workers}) need {needed}; "
            "use fewer, or start the pool with a higher 'ulimit -n' (LimitNOFILE= under systemd)"
        )
    if soft < workers + _SPARE_DESCRIPTORS:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, workers + _SPARE_DESCRIPTORS), hard))


def _check_proc() -> None:
    if not os.path.islink("/proc/self"):
        raise PtaskdError("/proc is not mounted, and ptaskd finds processes there; run 'mount -t proc proc /proc'")
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise PtaskdError(
            "/proc shows another PID namespace, so ptaskd cannot find its processes; "
            "mount this namespace's own, as 'unshare --mount-proc' does"
        )
    if not os.access(boot_id := "/proc/sys/kernel/random/boot_id", os.R_OK):
        raise PtaskdError(
            f"{boot_id} is hidden, and ptaskd needs it to notice a reboot; "
            "mount all of /proc, without subset=pid or systemd's ProcSubset=pid"
        )


def _check_wake_ups(opened: ExitStack) -> None:
    """Each write to a pipe must wake a worker, even if the last one is unread. Linux 5.5 to 5.13 broke that."""
    reader, writer = _pipe(opened)
    poller = opened.enter_context(select.epoll())
    poller.register(reader, select.EPOLLIN | select.EPOLLET | libc.EPOLLEXCLUSIVE)
    for _ in range(2):
        os.write(writer, b"\n")
        if not poller.poll(0):
            raise PtaskdError(
                f"this kernel ({os.uname().release}) does not report every write to a pipe, "
                "so workers would sleep through new tasks; use Linux 5.14 or later"
            )


def _check_c_library() -> None:
    for function in ("memfd_create", "posix_spawn_file_actions_addchdir_np"):
        if not libc.has(function):
            raise PtaskdError(f"the C library has no {function}; use a system with glibc 2.29 or later")
    with suppress(OSError), _kernel_call("memfd_create"):
        os.close(libc.memfd_create("trial"))


def _check_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise PtaskdError(
            f"{sys.executable} has SQLite {sqlite3.sqlite_version}, and ptaskd needs 3.34 or later; "
            "install ptaskd on a Python with a newer one, such as conda-forge's"
        )


def _check_filesystem(directory: str) -> None:
    stem = f"{directory}/.trial.{os.urandom(4).hex()}"
    with ExitStack() as made:
        made.callback(os.close, file := open_private(stem, os.O_RDWR | os.O_CREAT | os.O_EXCL))
        made.callback(remove, stem)
        with _filesystem_feature(directory, "FIFOs"):
            os.mkfifo(fifo := f"{stem}.fifo", 0o600)
            made.callback(remove, fifo)
        with _filesystem_feature(directory, "hard links"):
            os.link(fifo, link := f"{stem}.link")
            made.callback(remove, link)
        with _filesystem_feature(directory, "flock"):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)  # on NFS it would stand in the way of the record lock
        with _filesystem_feature(directory, "record locks"):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        reader, writer = _pipe(made)
        os.write(writer, b"\n")
        with _filesystem_feature(directory, "splice"):
            os.splice(reader, file, 1, offset_dst=0)
        with _filesystem_feature(directory, "fallocate"):
            os.posix_fallocate(file, 0, 1)
        with _filesystem_feature(directory, "shared memory maps"):
            mmap.mmap(file, 1, mmap.MAP_SHARED).close()


@contextmanager
def _kernel_call(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _REFUSALS:
            raise PtaskdError(libc.explain_refusal(name, error.errno)) from None
        raise


@contextmanager
def _filesystem_feature(directory: str, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _REFUSALS:
            raise PtaskdError(
                f"ptaskd needs {name}, which the filesystem of {directory} or a sandbox refuses ({error.strerror}); "
                "choose a directory on a local filesystem such as ext4 or tmpfs, with -C for a pool, "
                "or with --record or TMPDIR for a batch"
            ) from None
        raise


def _pipe(opened: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    opened.callback(os.close, reader)
    opened.callback(os.close, writer)
    return reader, writer


def _nearest_directory(path: str) -> str:
    """`path` if it is a directory, or else its nearest parent that is. Links are skipped, since a pool refuses them."""
    while os.path.islink(path) or not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
