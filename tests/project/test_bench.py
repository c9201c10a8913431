"""The benchmark runs, and notices work that was not done. No figure is judged here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, require, until

SCRIPT = Path(__file__).parents[2] / "scripts/bench.py"
pytestmark = pytest.mark.long


def bench(pool, *arguments, **variables):
    command = [sys.executable, SCRIPT, "--quick", "--scratch", pool.directory, *arguments]
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # or each of many commands would compile ptaskd anew
    done = subprocess.run(command, env=pool.env | variables, capture_output=True, text=True, timeout=2.5 * WAIT_LIMIT)
    until(lambda: not pool.processes())
    assert not list(pool.directory.iterdir())
    return done


@pytest.mark.parametrize(
    ("measures", "rows"),
    [
        ("plain shell call", 3),
        ("files crowd", 3),
        ("cost", 3),
        ("latency delay startup", 3),
        ("idle submit", 4),
        ("batch script stream", 4),
        ("items results", 2),
        ("max_disk max_store soak", 5),
        ("million", 14),
        ("disk", 2),
        ("backup", 3),
        ("executor futures", 3),
    ],
)
def test_measures_print_their_rows_and_leave_nothing(pool, measures, rows):
    done = bench(pool, *measures.split())
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    table = [line.split("|")[1:-1] for line in done.stdout.splitlines() if line.startswith("|")][2:]
    assert len(table) == rows
    assert all(figure.strip().removeprefix("-")[0].isdigit() for _, figure, _, _, _ in table)


@pytest.mark.usefixtures("server")  # it skips the test where PostgreSQL is not installed
@pytest.mark.parametrize(("measures", "rows"), [("connections distant", 2), ("fleet", 3)])
def test_measures_on_postgres_print_their_rows_and_leave_nothing(pool, measures, rows):
    test_measures_print_their_rows_and_leave_nothing(pool, measures, rows)


def test_measures_against_gnu_parallel_print_their_rows_and_leave_nothing(pool):
    require(shutil.which("parallel"), "GNU parallel")
    test_measures_print_their_rows_and_leave_nothing(pool, "grouped pipe", 4)


def test_a_peer_that_skips_its_work_gets_no_figure(pool, tmp_path):
    (tmp_path / "xargs").write_text("#!/bin/sh\ncat > /dev/null\n")
    (tmp_path / "xargs").chmod(0o755)
    done = bench(pool, "shell", PATH=f"{tmp_path}:{pool.env['PATH']}")
    assert done.returncode == 1
    assert "the output of xargs" in done.stdout
    assert "not measured" in done.stdout


def test_an_unknown_measure_is_refused(pool):
    done = bench(pool, "plane")
    assert done.returncode == 2
    assert "there is no measure 'plane'; choose from plain" in done.stderr
