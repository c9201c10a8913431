"""Migrations as the store sees them. tests/compat has them with the real release."""

import hashlib

import pytest
from harness import until
from stores import add, counts, only, value

from ptaskd.errors import StoreError, UsageError
from ptaskd.store import schema

LATEST = len(schema.MIGRATIONS)


def applied(store):
    return int(value(store, schema.APPLIED))


def hosts_behind(store):
    """The live hosts on which the supervisor or a worker does not know the latest migration."""
    with store._database.read() as transaction:
        return [name for name, code in store.migrations._live_hosts(transaction).items() if min(code) < LATEST]


@pytest.fixture
def old_store(new_store, monkeypatch):
    """A store with only the first migration, and a live host that has not recorded its code."""
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        store = new_store()
    with store.transaction() as transaction:
        transaction.run("DELETE FROM meta WHERE name = 'migrations'")
    return store


@pytest.mark.parametrize(
    ("dialect", "digest"),
    [(schema.SQLITE, "615f4f9ca258dd98"), (schema.POSTGRES, "e7eaa98fee43725c")],
    ids=["sqlite", "postgres"],
)
def test_the_released_migration_never_changes(dialect, digest):
    text = ";\n".join(schema.MIGRATIONS[0].statements(dialect))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("dialect", [schema.SQLITE, schema.POSTGRES], ids=["sqlite", "postgres"])
def test_later_migrations_only_add(dialect):
    assert schema.VERSION == 1
    for migration in schema.MIGRATIONS[1:]:
        for statement in migration.statements(dialect):
            verb, _, table, *_ = statement.split()
            assert verb == "CREATE" or (verb == "ALTER" and f"CREATE TABLE {table} " in migration.tables)


def test_using_a_store_does_not_migrate_it(old_store):
    """These are the operations of commands. Only a pool dispatches, and it has migrated by then."""
    store = old_store.again()
    task = add(store)
    store.changes.set_paused(["default"], True)
    assert store.changes.cancel(only(task)) == [task]
    store.migrations.try_out()
    assert (applied(store), counts(store)) == (1, {"cancelled": 1})


def test_joining_migrates_and_leaves_the_version(old_store):
    old_store.join()
    old_store.join()
    assert (applied(old_store), value(old_store, schema.STORED_VERSION)) == (LATEST, "1")


def test_a_store_with_migrations_of_a_later_release_is_used_as_it_is(store):
    with store.transaction() as transaction:
        transaction.run("UPDATE meta SET value = '99' WHERE name = 'migrations'")
    store.again().join()
    assert applied(store) == 99


def test_a_trial_reports_a_migration_that_would_fail(old_store):
    with old_store.transaction() as transaction:
        transaction.run("CREATE TABLE host_code (other integer)")
    with pytest.raises(StoreError, match="host_code"):
        old_store.migrations.try_out()


def test_a_host_is_behind_until_its_inherited_workers_have_gone(old_store):
    assert hosts_behind(old_store)
    for _ in range(2):
        old_store.join(inherits_workers=True)
        assert hosts_behind(old_store)
    old_store.migrations.record_new_workers()
    old_store.join(inherits_workers=True)
    assert not hosts_behind(old_store)


def test_a_host_that_goes_back_is_behind_while_it_is_live(store):
    store.join()
    store.hosts.renew(3)
    assert not hosts_behind(store)
    store.hosts.join()
    assert hosts_behind(store)
    store.hosts.leave()
    assert not hosts_behind(store)


def test_a_host_whose_lease_has_ended_is_not_behind(open_store, url):
    old, new = open_store("old", store=url, host="old", lease=1), open_store("new", store=url, host="new")
    new.join()
    with old.transaction():
        old.hosts.join()
        assert hosts_behind(old) == ["old"]
    until(lambda: not hosts_behind(new))


def test_a_new_feature_is_refused_until_the_reload(old_store):
    with pytest.raises(UsageError, match="too old for --new; run 'ptaskd reload'"):
        old_store.migrations.require(LATEST, "--new")
    assert applied(old_store) == 1
    old_store.join(inherits_workers=True)
    old_store.migrations.require(LATEST, "--new")


def test_a_new_feature_migrates_the_store_of_a_stopped_pool(old_store):
    old_store.hosts.leave()
    old_store.migrations.require(LATEST, "--new")
    assert applied(old_store) == LATEST
