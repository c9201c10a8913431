"""Short runs of scripts/chaos.py, and proof that its checker can fail."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import require
from postgres_server import find_programs

SCRIPT = Path(__file__).parents[2] / "scripts/chaos.py"
SABOTAGES = ["lost", "doubled", "unrecorded", "overlap", "too-many", "limit", "resources", "order"]
SABOTAGES += ["needless", "false-success", "descriptors", "left-running"]


def chaos(*arguments, **variables):
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert not done.stderr
    return done


@pytest.mark.timeout(600)
def test_one_pool_keeps_its_promises():
    done = chaos("--tasks", 1000, "--kills", 20)
    assert done.returncode == 0, done.stdout
    assert "1,000 tasks accepted" in done.stdout


@pytest.mark.timeout(600)
def test_three_pools_on_postgres_keep_theirs():
    require(find_programs(), "postgresql")
    done = chaos("--postgres", "--tasks", 600, "--kills", 9)
    assert done.returncode == 0, done.stdout
    assert "600 tasks accepted" in done.stdout
    assert "1 restart-server" in done.stdout


@pytest.mark.timeout(600)
def test_the_checker_reports_each_sabotage(tmp_path):
    done = chaos(
        "--tasks", 1200, "--kills", 30, "--only", "kill-worker", "--sabotage", *SABOTAGES, TMPDIR=str(tmp_path)
    )
    assert done.returncode == 1
    assert set(re.findall(r"VIOLATION (\S+):", done.stdout)) >= set(SABOTAGES), done.stdout
