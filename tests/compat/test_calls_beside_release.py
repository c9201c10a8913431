"""Calls of Python functions, beside the release's workers and commands."""

import pytest
from harness import until
from stored_calls import drafts, leftovers

from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.errors import UsageError


def test_the_release_never_runs_a_call_and_what_it_prunes_is_freed(installed):
    pool = installed
    pool.start()
    with Session(Paths(pool.directory)) as session:
        with pytest.raises(UsageError, match=r"too old for ptaskd\.Executor; run 'ptaskd reload'"):
            session.submit(drafts(session.store, b"x"))
        pool.run("stop")
        session.submit(drafts(session.store, b"x", bytes(100_000), keys=b"key"))

    pool.start()
    pool.run("submit", "--wait", "true")
    assert [task["attempts"] for task in pool.listed()] == [0, 0, 1]
    assert "edit it with a newer release" in pool.run("edit", 1, "--priority", 1, code=1).stderr
    pool.run("cancel", 1, 2)
    pool.run("prune", 1, 2)

    pool.install_today()
    pool.run("reload")
    with Session(Paths(pool.directory)) as session:
        until(lambda: not leftovers(session.store), "the supervisor to free the payloads")
