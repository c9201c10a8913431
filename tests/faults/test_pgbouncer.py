"""A PostgreSQL store behind PgBouncer."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from harness import require, until
from postgres_server import SOCKET, USER
from stores import add, counts, value

from ptaskd.errors import StoreAway, StoreError


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@pytest.fixture
def pgbouncer(server):
    """Starts a PgBouncer with these settings on a Unix socket, and returns `url` as it is through that."""
    program = require(shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"), "pgbouncer")
    with ExitStack() as cleanup:

        def start(url, **settings):
            directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ptaskd-pgbouncer-")))
            settings = {"unix_socket_dir": directory, "listen_port": 5432, "auth_type": "any"} | settings
            lines = ["[databases]", f"* = host={server.directory} user={USER}", "[pgbouncer]"]
            lines += [f"{name} = {value}" for name, value in settings.items()]
            (directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
            owner = {}
            if os.getuid() == 0:  # PgBouncer refuses to run as root
                nobody = pwd.getpwnam("nobody")
                owner = {"user": nobody.pw_uid, "group": nobody.pw_gid}
                os.chown(directory, nobody.pw_uid, nobody.pw_gid)
            command = [program, "--quiet", directory / "pgbouncer.ini"]
            process = cleanup.enter_context(subprocess.Popen(command, env={}, cwd=directory, **owner))
            cleanup.callback(process.kill)
            until(lambda: is_listening(directory / SOCKET), "PgBouncer to listen")
            return url.replace(quote(str(server.directory), safe=""), quote(str(directory), safe=""))

        yield start


def test_a_slow_statement_is_waited_for_in_session_mode(pgbouncer, open_store, url):
    store = open_store(store=pgbouncer(url), lease=1)
    assert value(store, "SELECT 7 FROM pg_sleep(2.2)") == 7


def test_a_pool_works_in_session_mode_and_hears_of_other_hosts(pgbouncer, make_pool, url):
    pooled, direct = make_pool("pooled"), make_pool("direct")
    pooled.configure(f'store = "{pgbouncer(url)}"\nlease = "1h"')
    direct.configure(f'store = "{url}"')
    pooled.start()
    direct.reach(direct.submit("echo hello"), "succeeded")
    pooled.run("reload")
    assert [task.state for task in pooled.finish("true")] == ["succeeded"] * 2


def test_a_session_does_not_take_its_own_notification_for_news(pgbouncer, open_store, url):
    store = open_store(store=pgbouncer(url))
    store.listen()
    connection = store._database._connection
    connection.send([(f"NOTIFY {connection.namespace.channel}", ())])
    connection.send([("SELECT 1", ())])
    assert not connection.may_have_missed_notification()


def test_the_schema_in_the_url_holds_where_the_pooler_drops_options(pgbouncer, open_store, url):
    add(open_store("pooled", store=pgbouncer(url, ignore_startup_parameters="options")))
    assert counts(open_store("direct", store=url)) == {"queued": 1}


@pytest.mark.parametrize("options", ["-c search_path={}", "--search-path={},public -c jit=off", '-csearch_path="{}"'])
def test_each_way_to_write_the_schema_names_the_same_one(open_store, server, url, options):
    add(open_store("one", store=url))
    written = quote(options.format(url.rpartition("%3D")[2]))
    assert counts(open_store("two", store=f"{server.url()}&options={written}")) == {"queued": 1}


def test_other_options_are_refused_with_the_remedy(pgbouncer, open_store, server):
    with pytest.raises(StoreAway, match="a pooler refuses options"):
        counts(open_store(store=pgbouncer(f"{server.url()}&options=-cwork_mem%3D8MB")))


@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_a_mode_that_shares_sessions_is_refused_before_any_is_changed(pgbouncer, pool, server, mode):
    url = pgbouncer(server.url(), pool_mode=mode)
    pool.configure(f'store = "{url}"')
    for command in ("start", "list"):
        assert "pooler in transaction mode" in pool.run(command, code=1).stderr
    with psycopg.connect(url, autocommit=True) as other_program:
        assert other_program.execute("SHOW enable_seqscan").fetchall() == [("on",)]


def test_transaction_mode_is_named_when_a_prepared_statement_vanishes(open_store, url):
    store = open_store(store=url)
    counts(store)
    store._database._connection.send([("DEALLOCATE ALL", ())])
    with pytest.raises(StoreError, match="transaction mode"):
        counts(store)


def test_a_pooler_with_no_free_connection_is_named(pgbouncer, open_store, url):
    pooled = pgbouncer(url, default_pool_size=1)
    first, second = open_store("first", store=pooled, lease=3600), open_store("second", store=pooled, lease=1)
    add(first)
    with pytest.raises(StoreAway, match="pool_size"):
        add(second)
    first.close()
    assert add(second) == 2
