"""A call of a Python function is an ordinary task to every command. Its bytes here are no pickle at all."""

import json

from harness import until
from stored_calls import LABEL, drafts, leftovers

from ptaskd.client.session import Session
from ptaskd.config.paths import Paths


def test_commands_show_and_change_a_call(any_pool):
    pool = any_pool
    settings = (pool / "ptaskd.toml").read_text()
    pool.configure(f'on_finish = "cat > event"\n{settings}[queues.data]\nhandler = "cat"\n[queues.other]\n')
    pool.start(workers=1)
    pool.run("pause")
    with Session(Paths(pool.directory)) as session:
        session.submit(drafts(session.store, b"\xff\0\x1b", bytes(100_000), queue="default"))
        for command in (["list"], ["show", 1]):
            assert LABEL in pool.run(*command).stdout
        assert json.loads(pool.run("show", 1, "--json").stdout)["command"] == LABEL

        assert "takes no command" in pool.run("edit", 1, "--command", "true", code=2).stderr
        assert "calls a Python function" in pool.run("edit", 1, "--queue", "data", code=2).stderr
        pool.run("edit", 1, "--queue", "other", "--timeout", "1m", "--needs", "gpu=1")
        task = pool.client.show(1)
        assert (task.command, task.queue, task.resources) == (LABEL, "other", {"gpu": 1})
        assert session.store.calls.is_call(1)

        pool.run("cancel", 1)
        until(lambda: (pool / "event").exists() and LABEL in (pool / "event").read_text(), "the hook's event")
        pool.run("retry", 1)
        pool.run("cancel", 1, 2)
        assert pool.run("logs", 1, code=None).stdout == ""
        assert "cancelled" in pool.run("results", "--csv", 1).stdout
        pool.run("prune", 1, 2)
        assert leftovers(session.store) == []


def test_a_line_cannot_make_a_call(pool):
    pool.start(workers=1)
    [task] = pool.finish(json.dumps({"command": "true", "function": {"python": "/bin/true"}}))
    assert task.reason == "rejected"
    assert "unknown key 'function'" in task.error
    with Session(Paths(pool.directory)) as session:
        assert not session.store.calls.is_call(task.id)
