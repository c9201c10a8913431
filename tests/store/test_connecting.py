"""Connecting to PostgreSQL without a thread, and without blocking past a deadline."""

import os
import select
import socket
import time
from urllib.parse import quote

import pytest
from harness import until
from stores import add, counts

from ptaskd.errors import StoreAway
from ptaskd.store.postgres import connect


def test_a_supervisor_has_one_thread_while_the_server_is_silent(host, relay):
    pool = host("far", lease=1, relayed=True)
    processes = pool.processes()

    def most_threads():
        return max(len(os.listdir(f"/proc/{process.pid}/task")) for process in processes)

    def has_tried_to_reconnect():
        seen.add(most_threads())
        return relay.connections >= before + 2

    seen, before = {most_threads()}, relay.connections
    relay.freeze()
    until(has_tried_to_reconnect)
    relay.heal()
    assert seen == {1}
    pool.write("true")
    pool.reach(1, "succeeded")


def test_a_connection_that_is_not_made_in_time_is_resumed(open_store, url, relay):
    store = open_store(store=relay.reroute(url))
    relay.freeze()
    for _ in range(3):
        with pytest.raises(StoreAway, match="does not answer"), store.within(0.05):
            counts(store)
    relay.heal()
    assert (add(store), relay.connections) == (1, 1)


def test_missing_and_silent_hosts_are_passed_over(open_store, server, relay, tmp_path):
    hosts = quote(f"{tmp_path},{relay.directory},{server.directory}", safe="")
    url = server.new_schema().replace(quote(str(server.directory), safe=""), hosts)
    relay.freeze()
    assert (add(open_store(store=f"{url}&connect_timeout=2")), relay.connections) == (1, 1)


def test_a_server_that_is_read_only_is_refused(open_store, server):
    url = f"{server.url()}&options=-cdefault_transaction_read_only%3Don"
    with pytest.raises(StoreAway, match="read-only"):
        counts(open_store(store=url))


def test_a_host_name_is_looked_up_without_blocking(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.delattr(socket, "getaddrinfo")
        address = connect.parse(f"postgresql://localhost:{listener.getsockname()[1]}/none", 60)
        connector = connect.Connector(address, may_block=False)

        def has_connected():
            assert connector.resume(time.monotonic()) is None
            return connect.wait_for(listener.fileno(), select.POLLIN, 0)

        until(has_connected)
