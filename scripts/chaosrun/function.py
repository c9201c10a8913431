"""The function that the callers submit. Like `task.sh`, all that it does is append to the journal."""

import os
import subprocess
from pathlib import Path
from random import Random

from chaosrun.probes import note

_LARGE_EVERY = 16


def argument_of(number: int) -> bytes:
    """Some are so large that they and their results go through files."""
    return Random(number).randbytes(16 if number % _LARGE_EVERY else 20_000)


def reverse(number: int, behaviour: str, root: Path, argument: bytes) -> bytes:
    """A quick call stays in its process. Any other behaviour is that of `task.sh`, in a child."""
    if behaviour == "quick":
        task, attempt, pool, token = (os.environ[f"PTASKD_{name}"] for name in ("TASK_ID", "ATTEMPT", "DIR", "TOKEN"))
        for event in ("start", "end"):
            note(root, event, number, task, attempt, Path(pool).name, token, "-")
    else:
        subprocess.run(["bash", "-c", '. "$@"', "_", root / "task.sh", str(number), behaviour], check=True)
    return argument[::-1]
