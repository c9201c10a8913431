"""A program that cannot run is told apart from one that is missing, and no shortage runs a command twice."""

import errno
import os
import re
import resource
import select
import shutil
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
from harness import until
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.execution import diagnosis
from ptaskd.execution.attempt import Attempt
from ptaskd.execution.capture import Capture
from ptaskd.execution.child import CannotSpawn
from ptaskd.execution.launcher import Launcher
from ptaskd.model import handler
from ptaskd.model.task import Claim, Kind, Reason
from ptaskd.system import attempt_processes, libc, process

ELF = Path(shutil.which("true")).read_bytes()
BROKEN = {
    "cr": (b"#!/bin/sh\r\necho\r\n", "carriage return"),
    "cr-env": (b"#!/usr/bin/env sh\r\necho\r\n", "carriage return"),
    "bom": (b"\xef\xbb\xbf#!/usr/bin/python3\nprint(1)\n", "byte order mark"),
    "missing": (b"#! /no/such -x\n", "names /no/such, which is missing"),
    "missing-env": (b"#!/usr/bin/env no-such\n", "names no-such, which is not on the PATH"),
    "split-env": (b"#!/usr/bin/env -S no-such -x\n", "names no-such, which is not on the PATH"),
    "option-env": (b"#!/usr/bin/env sh -e\n", "env -S"),
    "closed": (b"#!/etc/passwd\n", "names /etc/passwd, which is not executable"),
    "nested": (b"#!bin/missing\n", "names /no/such, which is missing"),
    "loader": (re.sub(rb"/ld-", b"/no-", ELF, count=1), "needs the loader /"),
}


def install(pool, name, content):
    (pool / "bin").mkdir(exist_ok=True)
    (pool / "bin" / name).write_bytes(content)
    (pool / "bin" / name).chmod(0o755)


@pytest.fixture
def launcher(pool):
    paths = Paths(pool.directory)
    with closing(Launcher(paths, parse_settings(paths, {}, {}))) as made:
        yield made


def claim_of(command, kind=Kind.SHELL):
    return Claim(1, 1, os.urandom(8).hex(), 1, "default", kind, command.encode(), {}, None, {})


class PolledAttempt(Attempt):
    """An attempt with a poller of its own, in place of a worker's."""

    def __init__(self, *arguments, **limits):
        self.poller = select.poll()
        super().__init__(*arguments, self.poller, **limits)

    def wait(self):
        seconds = min(max(0, self.due_at - time.monotonic()), 600)
        self.handle([descriptor for descriptor, _ in self.poller.poll(seconds * 1000)])


def begin(launcher, claim, capture=Capture, **limits):
    return PolledAttempt(launcher.start(claim), claim.token, lambda stream: capture("output", stream, None), **limits)


def finish(attempt):
    while not attempt.ended:
        attempt.wait()
    return attempt.outcome()


@contextmanager
def free_descriptors(count):
    limits, fillers = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, limits[1]))
    try:
        with pytest.raises(OSError):
            while True:
                fillers.append(os.dup(0))
        for _ in range(count):
            os.close(fillers.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for filler in fillers:
            os.close(filler)


def test_the_error_names_the_real_cause_however_the_program_is_started(pool, monkeypatch):
    programs = BROKEN | {"cr-option": (b"#!/bin/sh -e\r\necho\r\n", "carriage return")}
    for name, (content, _) in programs.items():
        install(pool, name, content)
    monkeypatch.setenv("PATH", f"{pool / 'bin'}:{os.environ['PATH']}")
    pool.start()
    causes = {
        pool.client.submit(command).id: cause
        for name, (_, cause) in programs.items()
        for command in ([f"bin/{name}"], [name], ["env", "A=b", name], f"{name} x")
    }
    for task in pool.finish():
        assert causes[task.id] in task.error, task


@pytest.mark.parametrize("name", ["cr-env", "bom", "missing", "loader"])
def test_a_handler_that_cannot_run_is_refused_with_the_real_cause(pool, name):
    content, cause = BROKEN[name]
    install(pool, name, content)
    assert cause in pool.start("--handler", f"bin/{name}", code=2).stderr


def test_a_binary_for_another_processor_is_not_run_as_a_script(pool, launcher):
    install(pool, "foreign", ELF[:18] + b"\xfe\xfe" + ELF[20:])
    with pytest.raises(CannotSpawn, match="another kind of processor"):
        launcher.start(claim_of("bin/foreign", Kind.ARGV))


@pytest.mark.parametrize("line", [b"#!/bin/sh -e", b"#!/usr/bin/env sh", b"#!/usr/bin/env -S A=b sh -e", b""])
def test_a_sound_script_that_fails_is_not_blamed(pool, launcher, line):
    install(pool, "sound", line + b"\nexit 127\n")
    assert finish(begin(launcher, claim_of("bin/sound", Kind.ARGV))).error == "it exited with code 127"


@given(st.sampled_from([b"#!", b"#!/usr/bin/env ", b"#!./file", ELF[:5], ELF[:40]]), st.binary(max_size=200))
def test_any_file_can_be_diagnosed(tmp_path, start, rest):
    (tmp_path / "file").write_bytes(start + rest)
    cause = diagnosis.explain_failure([b"./file"], [b"/bin"], bytes(tmp_path))
    assert cause is None or "file" in cause


@pytest.mark.parametrize("text", ["{#}", "{1}", "{%}", "{2/.}", "{= s/a/b/ =}"])
def test_a_placeholder_of_gnu_parallel_gets_a_warning(text):
    assert f"passes on {text} as plain text" in handler.warning(f"echo 'x{text}' {{}}")


@pytest.mark.parametrize("text", ["{} {.} {/.}", "sh -c 'echo ${1} ${#}' _", r"grep -P '\d{2}[a-z]{3}'", "jq {a}"])
def test_other_braces_get_no_warning(text):
    assert handler.warning(text) is None


def test_start_warns_of_placeholders_and_passes_them_on(pool):
    assert "passes on {#} and {1} as plain text" in pool.start("--handler", "echo {#} {1}").stderr
    assert pool.stdout(pool.finish("a")[0]) == "{#} {1} a\n"


def test_a_command_that_cannot_be_watched_is_killed_and_not_run_again(launcher, monkeypatch):
    spawned = []

    def refuse(pid):
        spawned.append(pid)
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(libc, "pidfd_open", refuse)
    before = psutil.Process().num_fds()
    with pytest.raises(CannotSpawn, match="killed as it began"):
        launcher.start(claim_of("sleep 600"))
    [pid] = spawned
    assert not psutil.pid_exists(pid)
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("free", range(5))
def test_a_worker_that_is_out_of_descriptors_runs_nothing_and_says_so(pool, launcher, free):
    with free_descriptors(free), pytest.raises(CannotSpawn, match="raise 'ulimit -n'"):
        launcher.start(claim_of("mkdir ran"))
    assert finish(begin(launcher, claim_of("mkdir ran"))).exit_code == 0


def test_a_worker_with_no_descriptor_to_spare_can_still_end_its_task(launcher):
    with free_descriptors(5):
        assert finish(begin(launcher, claim_of("sleep 600"), timeout=0.01, grace=600)).reason == "timeout"


def test_a_process_does_not_pass_for_gone_when_descriptors_run_out():
    this = process.Process.find(os.getpid())
    with free_descriptors(0), pytest.raises(OSError, match="Too many open files"):
        this.is_alive()


def test_a_child_that_lingers_is_awaited_without_looking_at_all_processes_again(pool, launcher, monkeypatch):
    censuses, census = [], attempt_processes._census
    monkeypatch.setattr(attempt_processes, "_census", lambda: censuses.append(1) or census())
    attempt = begin(launcher, claim_of("(trap '' TERM; : > ready; sleep 1; : > done) & wait"))
    until((pool / "ready").exists)
    attempt.end(Reason.INTERRUPTED, "it was cancelled", 600)
    finish(attempt)
    assert (pool / "done").exists()
    assert len(censuses) <= 5


def test_a_full_capture_holds_the_task_back_until_it_has_room_or_the_timeout_comes(launcher):
    class Held(Capture):
        full = True

        def is_full(self):
            return Held.full

    outcome = finish(begin(launcher, claim_of("head -c 9999999 /dev/zero"), Held, timeout=0.3, grace=600))
    assert outcome.reason == "timeout"
    attempt = begin(launcher, claim_of("head -c 9999999 /dev/zero"), Held)
    attempt.wait()
    Held.full = False
    assert finish(attempt).exit_code == 0
