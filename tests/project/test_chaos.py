"""Short runs of scripts/chaos.py, and proof that its checker can fail."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import require
from postgres_server import find_programs

SCRIPT = Path(__file__).parents[2] / "scripts/chaos.py"
SABOTAGES = ["lost", "doubled", "unrecorded", "overlap", "too-many", "limit", "resources", "order"]
SABOTAGES += ["needless", "false-success", "descriptors", "left-running"]
SABOTAGES_OF_RESERVING = ["pause", "cancel", "priority", "charged", "rerun"]
SABOTAGES_OF_FEATURES = ["wrong-value", "hung", "suspend", "stopped", "repeated", "missed"]


def chaos(*arguments, **variables):
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert not done.stderr
    return done


@pytest.mark.timeout(600)
def test_one_pool_keeps_its_promises():
    done = chaos("--tasks", 4000, "--kills", 20)
    assert done.returncode == 0, done.stdout
    assert "4,000 tasks accepted" in done.stdout


@pytest.mark.long
@pytest.mark.timeout(600)
def test_three_pools_on_postgres_keep_theirs():
    require(find_programs(), "postgresql")
    done = chaos("--postgres", "--tasks", 4000, "--kills", 9)
    assert done.returncode == 0, done.stdout
    assert "4,000 tasks accepted" in done.stdout
    assert "1 restart-server" in done.stdout


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("sabotages", "arguments"),
    [
        (SABOTAGES, "--tasks 3000 --kills 30 --only kill-worker"),
        (SABOTAGES_OF_RESERVING, "--tasks 3000 --kills 6 --only kill-supervisor pause cancel submit-urgent"),
        (SABOTAGES_OF_FEATURES, "--tasks 300 --kills 1 --only kill-supervisor suspend"),
        (["stranded"], "--tasks 1000 --kills 13 --only kill-worker pause"),
        (["frozen", "unreserved"], "--postgres --tasks 50 --kills 1 --only kill-supervisor freeze-supervisor"),
    ],
    ids=["attempts", "reserving", "features", "stranded", "frozen"],
)
def test_the_checker_reports_each_sabotage(sabotages, arguments):
    if "--postgres" in arguments:
        require(find_programs(), "postgresql")
    with tempfile.TemporaryDirectory() as evidence:
        os.chmod(evidence, 0o755)  # under root, the server runs as another user
        done = chaos(*arguments.split(), "--sabotage", *sabotages, TMPDIR=evidence)
    assert done.returncode == 1
    assert set(re.findall(r"VIOLATION (\S+):", done.stdout)) >= set(sabotages), done.stdout
