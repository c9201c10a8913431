"""Follows a page of the manual as its reader would, in one shell.

| block | what happens |
|---|---|
| any whose first line is a comment that names a file | It is saved as that file. |
| `sh`, `python` | It runs, and must not fail. |
| `console` | Each `$` command runs, and must print what the page shows. A line `...` stands for any lines. |
| `bash`, `shellsession` and others | Nothing: it needs root, another machine or a person, or it is no command. |
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

from harness import WAIT_LIMIT

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_FILE = re.compile(r"(?:#!.*\n)?# (\S+\.\w+)\n")
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
_COMMAND_ON_HOST = re.compile(r"^(\w+)\$ (.*\n)((?:(?!\w+\$ ).*\n)*)", re.MULTILINE)
_ONLY_LOOKS = re.compile(r"(ptaskd|q) (-C \S+ )?(list|ls|status|show|logs|results|health|schedules)\b")
_MEASURED = re.compile(
    r"[\d.]+ ?(ms|s|[KMG]iB)\b|\d+\.\d{3}\b|\d{4}-\d\d-\d\d[ T]?|\d\d:\d\d(:\d\d)?|\d{4,}"
    r"|(?<=worker )\d|(?<=PID )\d+"
)


class Shell:
    def __init__(self, process, scratch):
        self._process, self._script, self._output = process, scratch / "script", scratch / "output"

    def run(self, script):
        """Return what `script` printed to both streams, and the commands of it that failed."""
        self._script.write_text(f"trap 'failed+=\"$BASH_COMMAND; \"' ERR\n{script}\ntrap - ERR\n")
        files = f"{shlex.quote(str(self._script))} </dev/null &>{shlex.quote(str(self._output))}"
        print(f"failed=; source {files}; echo $failed", file=self._process.stdin, flush=True)
        failed = self._process.stdout.readline()
        printed = os.fsdecode(self._output.read_bytes())
        assert failed, f"the shell has exited:\n{script}\n{printed}"
        return printed, failed.strip()

    def check(self, script):
        printed, failed = self.run(script)
        assert not failed, f"{failed}\n{printed}"
        return printed


@contextmanager
def shell_in(pool):
    """The reader's home is the pool's directory, so a personal pool is the test's own."""
    (scratch := pool.directory.with_name(f"shell-{pool.directory.name}")).mkdir(0o700)
    env = pool.env | {"HOME": str(pool.directory), "XDG_RUNTIME_DIR": str(scratch), "no_proxy": "*"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-O", "expand_aliases"], cwd=pool.directory, env=env, **pipes) as process:
        try:
            yield Shell(process, scratch)
        finally:
            process.kill()


def has_examples(text):
    blocks = _BLOCK.findall(text)
    return any(language in ("sh", "python", "console") and not _FILE.match(block) for language, block in blocks)


def follow(pool, text):
    """Run the blocks of a page in order, and return all that they printed."""
    printed = ""
    with shell_in(pool) as shell:
        for language, block in _BLOCK.findall(text):
            if named := _FILE.match(block):
                shell.check(f"printf %s {shlex.quote(block)} > {named[1]}")
            elif language == "sh":
                printed += shell.check(block)
            elif language == "python":
                printed += shell.check(shlex.join([sys.executable, "-c", block]))
            elif language == "console":
                printed += "".join(_compare(pool, shell, *each) for each in _COMMAND.findall(block))
    return printed


def follow_on_hosts(pools, text):
    """Like `follow`, for the `shellsession` blocks of a page whose prompts, such as `alpha$`, are keys of `pools`."""
    sessions = "".join(block for language, block in _BLOCK.findall(text) if language == "shellsession")
    with ExitStack() as stack:
        shells = {host: stack.enter_context(shell_in(pool)) for host, pool in pools.items()}
        for host, command, shown in _COMMAND_ON_HOST.findall(sessions):
            _compare(pools[host], shells[host], command, shown)


def _compare(pool, shell, command, shown):
    """A command that only looks is repeated until the pool has got as far as the page."""
    deadline = time.monotonic() + (WAIT_LIMIT if _ONLY_LOOKS.match(command) else 0)
    while True:
        printed, _ = shell.run(command)
        as_the_reader = printed.replace(str(pool.directory), "/home/you")
        if is_shown(shown, re.sub(rf"\b{re.escape(socket.gethostname())}\b", "laptop", as_the_reader)):
            return printed
        assert time.monotonic() < deadline, f"$ {command}printed:\n{printed}\nThe page shows:\n{shown}"


def is_shown(shown, printed):
    """Spacing may differ, and so may times, sizes, PIDs and the worker that a task got."""

    def lines(text):
        return [" ".join(_MEASURED.sub("N", line).split()) for line in text.splitlines()]

    pattern = "".join(r"(.*\n)*" if line == "..." else re.escape(f"{line}\n") for line in lines(shown))
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in lines(printed))))
