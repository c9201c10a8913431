"""Setting up a process as it starts: its standard streams, encoding, environment and user."""

import os
import pwd
import sys
from contextlib import suppress


def open_standard_streams() -> None:
    """A closed stdin, stdout or stderr becomes /dev/null, so that no file of ours takes its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name, mode = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))[descriptor]
        setattr(sys, name, open(descriptor, mode, closefd=False))  # noqa: SIM115 (it stays open for life)
    os.close(descriptor)


def use_utf8() -> None:
    """Whatever the locale, text is UTF-8 and other bytes pass unchanged, so all processes of a pool agree.

    Python fixes its encoding as it starts, so this may start it again. The flag, unlike PYTHONUTF8,
    does not reach tasks. Call it before anything is read or changed.
    """
    undo_locale_coercion()
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]


def undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE for itself. Tasks must get the environment as it was given."""
    if os.environ.get("LC_CTYPE") not in ("C.UTF-8", "C.utf8", "UTF-8"):
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        del os.environb[b"LC_CTYPE"]
        if given:
            os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]


def become(uid: int, gid: int) -> None:
    """Give up root for good, and go on as another user."""
    from ptaskd.system import libc

    _import_all()
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        os.setgroups([])
    else:
        gid = user.pw_gid
        os.initgroups(user.pw_name, gid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    libc.make_dumpable()


def _import_all() -> None:
    """Root's installation may be closed to other users, so all that a command could need is loaded first."""
    import pkgutil
    from importlib import import_module

    ours = pkgutil.walk_packages([os.path.dirname(os.path.dirname(__file__))], "ptaskd.")
    others = ("base64", "difflib", "encodings.unicode_escape", "encodings.utf_8_sig", "hashlib", "tomllib")
    for name in (*(each.name for each in ours if "__" not in each.name), *others):
        with suppress(ImportError):
            import_module(name)
