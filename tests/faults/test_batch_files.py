"""A batch whose files are moved, deleted or aged while it runs, and one that its machine cannot run."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from harness import WAIT_LIMIT, require, until

from ptaskd.ipc.machine import Machine

BOTH_PLACES = pytest.mark.parametrize("recorded", [False, True])


@contextmanager
def held_at_gate(batch, gate, recorded, *flags):
    """Yields a batch whose first task waits at the gate, and the directory of its store."""
    (batch / "list").write_text(f"{gate.command}; seq 30000\necho second\n")
    if recorded:
        flags = (*flags, "--record", "record")
    with batch.spawn("run", "list", "-n", 1, *flags) as process:
        try:
            gate.wait_until_reached()
            yield process, batch / "record" if recorded else next(batch.scratch.glob("ptaskd-*"))
        finally:
            process.kill()


@pytest.fixture
def batch(batch, tmp_path):
    batch.scratch = tmp_path / "tmp"
    return batch


def assert_completes(process, gate):
    gate.open()
    out, err = process.communicate(timeout=WAIT_LIMIT)
    assert (process.returncode, err) == (0, b"")
    assert out.decode().split() == [*map(str, range(1, 30001)), "second"]


@BOTH_PLACES
def test_batch_follows_its_moved_directory(batch, gate, recorded):
    with held_at_gate(batch, gate, recorded) as (process, directory):
        directory.rename(directory.with_name("moved"))
        assert_completes(process, gate)
    assert not directory.exists()


@BOTH_PLACES
@pytest.mark.parametrize("victim", ["", "/.ptaskd", "/.ptaskd/tasks.db", "/.ptaskd/tasks.db*"])
def test_deleted_store_ends_the_batch_with_an_error(batch, gate, recorded, victim):
    with held_at_gate(batch, gate, recorded) as (process, directory):
        batch.shell(f"until rm -rf {directory}{victim}; do :; done")  # the batch may add a file meanwhile
        _, err = process.communicate(timeout=WAIT_LIMIT)
    assert process.returncode == 1
    assert b"was deleted while it ran" in err and b"keeps trying" not in err


def test_deleted_lock_and_flags_are_put_back(batch, gate):
    with held_at_gate(batch, gate, True) as (process, directory):
        batch.shell("rm record/.ptaskd/launch.json record/.ptaskd/batch.lock")
        log = directory / ".ptaskd/ptaskd.log"  # its first line comes after the task has begun
        until(lambda: log.exists() and "batch.lock was deleted" in log.read_text())
        assert "another batch" in batch.run("run", "list", "--record", "record", code=2).stderr
        assert_completes(process, gate)
    assert "2 succeeded before" in batch.run("run", "list", "--record", "record", "--resume").stderr


def test_tmpfiles_spares_the_temporary_directory(batch, gate):
    cleaner = require(shutil.which("systemd-tmpfiles"), "systemd-tmpfiles")
    with held_at_gate(batch, gate, False) as (process, _):
        (stale := batch.scratch / "stale").touch()
        subprocess.run([cleaner, "--clean", "-"], input=f"e {batch.scratch} - - - 0\n", text=True, check=True)
        assert not stale.exists()
        assert_completes(process, gate)


@pytest.mark.parametrize("change", ["mv ../work ../moved", "rmdir ../work"])
def test_missing_working_directory_is_named(batch, change):
    (batch / "list").write_text(f"{change}\necho second\n")
    said = batch.shell("mkdir work; cd work; ptaskd run ../list -n 1 2>&1", code=1)
    assert "work is missing" in said and "1 succeeded, 1 failed" in said


def test_record_in_use_on_another_machine_is_refused(batch, gate):
    with held_at_gate(batch, gate, True) as (process, directory):
        (directory / ".ptaskd/machine.json").write_text(json.dumps(Machine("far", "far:1", "other")._asdict()))
        assert "runs on the machine far" in batch.run("run", "list", "--record", "record", code=1).stderr
        assert_completes(process, gate)


def test_more_workers_than_descriptors_are_refused(batch):
    assert "ulimit -n" in batch.shell("ulimit -n 64; echo true | ptaskd run -n 100 - 2>&1", code=2)


def test_start_in_a_deleted_directory_is_refused(batch):
    said = batch.shell("mkdir work; cd work; rmdir ../work; echo true | ptaskd run - 2>&1", code=2)
    assert "working directory has been deleted" in said


def test_a_deleted_junit_report_fails_the_batch(batch):
    done = batch.run("run", "--junit", "report.xml", "-", input="rm report.xml\n", code=1)
    assert "report.xml was deleted while the batch ran" in done.stderr
