"""What a running pool's workers add to an Executor's calls: payloads from the store, logs, and fresh processes."""

import os

import pytest
from harness import until


def test_large_values_tracebacks_and_edited_modules(any_pool, monkeypatch):
    def version():
        import edited

        return edited.VERSION

    any_pool.start(workers=1)
    monkeypatch.syspath_prepend(any_pool.directory)
    for source in ("VERSION = 1", "VERSION = 22"):
        (any_pool / "edited.py").write_text(source)
        with any_pool.client.executor() as executor:
            assert f"VERSION = {executor.submit(version).result()}" == source

    with any_pool.client.executor() as executor:
        large = os.urandom(5 << 20)
        assert executor.submit(lambda data: data[::-1], large).result() == large[::-1]
        failed = executor.submit(lambda: {}["x" * 20_000])
        with pytest.raises(KeyError, match=r"x{20000}"):
            failed.result()
    assert any_pool.client.logs(failed.task_id).stderr.startswith(b"Traceback (most recent call last):\n")


def test_a_large_result_waits_for_a_server_that_is_away(host, server, gate):
    pool = host("only")
    command = gate.command
    with pool.client.executor() as executor:
        future = executor.submit(lambda: (os.system(command), bytes(100_000)))
        task = future.task_id
        gate.wait_until_reached()
        server.stop()
        gate.open()
        until(lambda: any("outcome" in slot.read_text(errors="replace") for slot in (pool / ".ptaskd/slots").iterdir()))
        server.start()
        assert future.result(60) == (0, bytes(100_000))
    assert pool.client.show(task).attempts == 1
