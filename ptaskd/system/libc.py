"""The calls into the C library that Python's `os` lacks in some builds, or gets subtly wrong for us.

A Python that was built against an old C library, as conda-forge's is, has no `os.pidfd_open`, `os.memfd_create`,
`signal.pidfd_send_signal` or `select.EPOLLEXCLUSIVE`, whatever the kernel can do. So every build uses the ones here.

`os.posix_spawn` cannot name signals 32 and 33, so glibc leaves them ignored in every child; it
also has no working directory, and converts the whole environment anew for each call.
"""

import ctypes
import errno
import os
import weakref
from collections.abc import Sequence
from functools import cache, lru_cache

_C = ctypes.CDLL(None, use_errno=True)
_OPAQUE = 1024  # larger than any libc's posix_spawnattr_t, posix_spawn_file_actions_t and sigset_t
_SETPGROUP, _SETSIGDEF, _SETSIGMASK = 0x02, 0x04, 0x08
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 4, 36, 37
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434  # the same on every architecture but Alpha and MIPS
_MFD_CLOEXEC = 1
_CLOCK_REALTIME, _TFD_TIMER_ABSTIME, _TFD_TIMER_CANCEL_ON_SET = 0, 1, 2
EPOLLEXCLUSIVE = 1 << 28
IN_ATTRIB, IN_MOVED_FROM, IN_DELETE, IN_MOVE_SELF = 0x4, 0x40, 0x200, 0x800


class Environment:
    """`NAME=value` entries in C form. The `fixed` ones are converted once, and up to `changing` more follow them."""

    def __init__(self, fixed: Sequence[bytes], changing: int) -> None:
        self._fixed = len(fixed)
        self.array = (ctypes.c_char_p * (self._fixed + changing + 1))(*fixed)

    def change(self, entries: Sequence[bytes | None]) -> None:
        self.array[self._fixed : self._fixed + len(entries)] = list(entries)


class _FileActions:
    """What a child does before it executes its program: it takes its descriptors, and changes its directory."""

    def __init__(self, cwd: bytes, files: tuple[int, ...]) -> None:
        self.buffer = ctypes.create_string_buffer(_OPAQUE)
        _check_code(_C.posix_spawn_file_actions_init(self.buffer))
        weakref.finalize(self, _destroy_file_actions, self.buffer)
        for target, source in enumerate(files):
            _check_code(_C.posix_spawn_file_actions_adddup2(self.buffer, source, target))
        _check_code(_C.posix_spawn_file_actions_addchdir_np(self.buffer, cwd))


def _destroy_file_actions(buffer: object) -> None:
    _check_code(_C.posix_spawn_file_actions_destroy(buffer))


_file_actions = lru_cache(maxsize=8)(_FileActions)  # a worker's pipes get the same numbers again and again


@cache
def _spawn_attributes() -> object:
    """A child gets a process group of its own, the default action for every signal, and no blocked signals."""
    attributes = ctypes.create_string_buffer(_OPAQUE)
    _check_code(_C.posix_spawnattr_init(attributes))
    _check_code(_C.posix_spawnattr_setsigdefault(attributes, b"\xff" * _OPAQUE))
    _check_code(_C.posix_spawnattr_setsigmask(attributes, b"\0" * _OPAQUE))
    _check_code(_C.posix_spawnattr_setflags(attributes, _SETPGROUP | _SETSIGDEF | _SETSIGMASK))
    return attributes


def spawn(program: bytes, argv: Sequence[bytes], env: Environment, cwd: bytes, files: Sequence[int]) -> int:
    """Start `program` in a new process group, with default signals and `files` as descriptors 0, 1, ...

    Each of `files` must be numbered above all the descriptors that they become. Returns the PID.
    """
    pid, actions = ctypes.c_int(), _file_actions(cwd, tuple(files))
    words = (ctypes.c_char_p * (len(argv) + 1))(*argv)
    if code := _C.posix_spawn(ctypes.byref(pid), program, actions.buffer, _spawn_attributes(), words, env.array):
        raise OSError(code, os.strerror(code), os.fsdecode(program))
    return pid.value


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def adopts_orphans() -> bool:
    answer = ctypes.c_int()
    _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(answer))
    return bool(answer.value)


def make_dumpable() -> None:
    """After a change of user, /proc/self belongs to root until this is called."""
    _prctl(_PR_SET_DUMPABLE, 1)


def erase_variable(name: str) -> None:
    """Remove a variable from the environment, and also from the original memory that /proc/PID/environ shows."""
    getenv = _C["getenv"]
    getenv.restype = ctypes.c_void_p
    if value := getenv(name.encode()):
        del os.environ[name]
        entry = value - len(f"{name}=")
        ctypes.memset(entry, 0, len(ctypes.string_at(entry)))


def pidfd_open(pid: int) -> int:
    result = _C.syscall(ctypes.c_long(_SYS_PIDFD_OPEN), pid, 0)
    return _checked("pidfd_open", result, refusals=(errno.ENOSYS, errno.EPERM))  # only a sandbox gives EPERM


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked("pidfd_send_signal", _C.syscall(ctypes.c_long(_SYS_PIDFD_SEND_SIGNAL), pidfd, int(number), None, 0))


def memfd_create(name: str) -> int:
    return _checked("memfd_create", _C.memfd_create(name.encode(), _MFD_CLOEXEC))


def syncfs(descriptor: int) -> None:
    _checked("syncfs", _C.syncfs(descriptor))


def inotify_init() -> int:
    return _checked("inotify_init1", _C.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))


def inotify_add_watch(inotify: int, path: str, events: int) -> None:
    _checked("inotify_add_watch", _C.inotify_add_watch(inotify, os.fsencode(path), events))


def timerfd_create() -> int:
    return _checked("timerfd_create", _C.timerfd_create(_CLOCK_REALTIME, os.O_CLOEXEC | os.O_NONBLOCK))


def timerfd_settime(timer: int, unix_time: float) -> None:
    """Have the timer expire once, at that time or when the clock is set. 0 disarms it."""
    itimerspec = (ctypes.c_long * 4)(0, 0, int(unix_time), int(unix_time % 1 * 1e9))
    flags = _TFD_TIMER_ABSTIME | _TFD_TIMER_CANCEL_ON_SET if unix_time else 0
    _checked("timerfd_settime", _C.timerfd_settime(timer, flags, itimerspec, None))


def has(function: str) -> bool:
    return hasattr(_C, function)


def explain_refusal(call: str, code: int) -> str:
    return (
        f"ptaskd needs the system call {call}, which this kernel ({os.uname().release}) lacks or a sandbox refuses "
        f"({os.strerror(code)}); use Linux 5.14 or later, and allow the call in any seccomp profile"
    )


def _prctl(option: int, argument: int) -> None:
    unused = ctypes.c_ulong(0)
    _checked("prctl", _C.prctl(option, ctypes.c_ulong(argument), unused, unused, unused))


def _check_code(code: int) -> None:
    """The posix_spawn functions return their error number, and leave `errno` alone."""
    if code:
        raise OSError(code, os.strerror(code))


def _checked(call: str, result: int, refusals: Sequence[int] = (errno.ENOSYS,)) -> int:
    """The result of a call that reports failure through `errno`. `refusals` mean that it can never work here."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, explain_refusal(call, code) if code in refusals else os.strerror(code))
    return result
