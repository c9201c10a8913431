"""The personal pool of `ptaskd -u`, which it shares with systemd's user unit.

Only one of the two ever runs it. Where the unit is installed, `-u` starts the pool through systemd. Otherwise the pool
is an ordinary daemon with its FIFO in its own directory, since the runtime directory is deleted at logout. A unit that
is started later takes that pool over (`daemon/start.py`).
"""

import os
import subprocess
import sys
from contextlib import suppress

from ptaskd.config.paths import Paths, personal_directory
from ptaskd.config.settings import Launch, read_settings_file
from ptaskd.errors import PtaskdError

_UNIT = "ptaskd.service"


def has_unit() -> bool:
    """Whether the user's systemd runs, and has a unit for this very directory."""
    if not os.path.exists(f"{_runtime_directory()}/systemd/private"):
        return False
    return f" -C {personal_directory()} " in _systemctl("show", "--property=ExecStart", _UNIT).stdout


def start_unit() -> None:
    if (done := _systemctl("start", _UNIT)).returncode:
        cause = done.stderr.partition("\n")[0].rstrip(".")
        raise PtaskdError(f"systemd cannot start your pool ({cause}); 'journalctl --user -u ptaskd' has the reason")


def start_in_new_process() -> list[str]:
    """Run `ptaskd -u start`, and return its messages.

    A daemon that was forked from `submit` would keep that command line, and a start closes its caller's files.
    """
    command = [sys.executable, "-P", "-m", "ptaskd", "-u", "start"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    messages = [line.removeprefix("ptaskd: ") for line in done.stderr.splitlines()]
    if done.returncode:
        raise PtaskdError(f"nothing was added, since your pool cannot start: {'; '.join(messages)}")
    return [message for message in messages if not message.startswith("already started")]


def last_scale(paths: Paths) -> int | None:
    """The number of workers that the user last chose with `scale` or `-n`, unless the settings have a new one."""
    last = Launch.load(paths)
    if last is None or last.file.get("workers") != read_settings_file(paths).get("workers"):
        return None
    return last.scale or (last.settings(paths).workers if "workers" in last.flags else None)


def link_fifo(fifo: str) -> None:
    """Make the path of the unit's FIFO lead to `fifo`, unless something else is there. Each logout deletes the link."""
    if not (runtime := os.environ.get("XDG_RUNTIME_DIR")) or os.path.exists(link := f"{runtime}/ptaskd.fifo"):
        return
    with suppress(OSError):
        if os.path.islink(link):
            os.unlink(link)
        if os.path.exists(fifo):
            os.symlink(fifo, link)


def _runtime_directory() -> str:
    """Under cron or `su` the variable is missing, although the user's systemd may run."""
    return os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"


def _systemctl(*arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        ["systemctl", "--user", *arguments],
        env={**os.environ, "XDG_RUNTIME_DIR": _runtime_directory()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
