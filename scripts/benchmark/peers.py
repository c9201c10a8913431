"""The other tools. Each runs a program once for every line, with WORKERS at a time."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmark.timing import Trial, clock, expect, run, until
from benchmark.workspace import WORKERS, Workspace, numbered

XARGS = ["xargs", f"-P{WORKERS}", "-n1", "-d", r"\n"]

Runner = Callable[[Path, str, bytes], float]
"""Given an empty directory to work in, a program and its lines, returns the seconds taken."""


class Peer(NamedTuple):
    """`tasks` is as many as it gets through in a few seconds."""

    name: str
    asking_for_version: Sequence[str]
    runner: Runner
    tasks: int

    @property
    def installed(self) -> bool:
        return shutil.which(self.asking_for_version[0]) is not None

    def version(self) -> str:
        answer = subprocess.run(self.asking_for_version, capture_output=True, text=True)
        found = re.search(r"\d+\.\d+[.\d]*|\d{8}", answer.stdout + answer.stderr)
        return found[0] if found else "of unknown version"

    def prove(self, workspace: Workspace) -> None:
        """/bin/true leaves no trace, so the same steps are first seen to make one file for each line."""
        directory, made = workspace.directory(), workspace.directory()
        self.runner(directory, "touch", numbered(f"{made}/{{}}", 5))
        expect(len(os.listdir(made)), 5, f"files made through {self.name}")


def xargs_trial(command: Sequence[str], lines: bytes, output: bytes = b"", cwd: Path | None = None) -> Trial:
    """xargs must succeed, and print the lines of `output` in any order."""

    def trial() -> float:
        seconds, printed = clock(lambda: run([*XARGS, *command], lines, cwd=cwd))
        expect(sorted(printed.splitlines()), sorted(output.splitlines()), "the output of xargs")
        return seconds

    return trial


def _filter(*argv: str) -> Runner:
    def runner(directory: Path, program: str, lines: bytes) -> float:
        words = [word.replace("PROGRAM", program) for word in argv]
        return clock(lambda: run(words, lines, env=os.environ | {"HOME": str(directory)}))[0]

    return runner


def _task_spooler(directory: Path, program: str, lines: bytes) -> float:
    env = os.environ | {"TS_SOCKET": f"{directory}/socket", "TMPDIR": str(directory), "TS_MAXFINISHED": "100000"}

    def finished() -> int:
        return len(re.findall(rb"(?m)^\d+ +finished +\S+ +0 ", run(["tsp", "-l"], env=env)))

    def work() -> None:
        run(["xargs", "-n1", "-d", r"\n", "tsp", program], lines, env=env)
        until(lambda: finished() == lines.count(b"\n"), "task-spooler")

    run(["tsp", "-S", str(WORKERS)], env=env)
    try:
        return clock(work)[0]
    finally:
        run(["tsp", "-K"], env=env)


def _pueue(directory: Path, program: str, lines: bytes) -> float:
    places = {"pueue_directory": str(directory), "runtime_directory": str(directory), "use_unix_socket": True}
    (directory / "pueue.yml").write_text(json.dumps({"shared": places | {"unix_socket_path": f"{directory}/socket"}}))
    env = os.environ | {"PUEUE_CONFIG_PATH": f"{directory}/pueue.yml", "HOME": str(directory)}

    def succeeded() -> int:
        tasks = json.loads(run(["pueue", "status", "--json"], env=env))["tasks"].values()
        return sum("Success" in str(task["status"]) for task in tasks)

    def work() -> None:
        run(["xargs", "-n1", "-d", r"\n", "pueue", "add", program], lines, env=env)
        until(lambda: succeeded() == lines.count(b"\n"), "pueue", 0.05)

    with subprocess.Popen(["pueued"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as daemon:
        try:
            until(lambda: (directory / "socket").exists() or daemon.poll() is not None, "pueued")
            run(["pueue", "parallel", str(WORKERS)], env=env)
            return clock(work)[0]
        finally:
            daemon.terminate()


PEERS = [
    Peer("xargs", ["xargs", "--version"], _filter(*XARGS, "PROGRAM"), 3000),
    # `rush --version` would ask the internet for the latest release.
    Peer("rush", ["rush", "--help"], _filter("rush", f"-j{WORKERS}", "PROGRAM {}"), 1000),
    Peer("task-spooler", ["tsp", "-V"], _task_spooler, 800),
    Peer("GNU parallel", ["parallel", "--version"], _filter("parallel", "--plain", f"-j{WORKERS}", "PROGRAM"), 500),
    Peer("pueue", ["pueue", "--version"], _pueue, 40),
]
