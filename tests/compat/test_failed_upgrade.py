"""An upgrade that is refused, or killed, leaves the store as it was."""

from contextlib import contextmanager

from harness import until

ENDLESS_ON_SQLITE = """
    CREATE TABLE ballast (content);
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 1000)
        INSERT INTO ballast SELECT n FROM numbers;
    CREATE TRIGGER stall AFTER INSERT ON meta BEGIN
        UPDATE ballast SET content = zeroblob(8000);
        SELECT count(*) FROM ballast AS a, ballast AS b, ballast AS c, ballast AS d;
    END
"""
WAITING_ON_POSTGRES = "SELECT 1 FROM pg_locks WHERE relation = 'meta'::regclass AND NOT granted"


@contextmanager
def stalled_migration(pool):
    """A migration stalls at its last statement, which counts it in `meta`. Yields a test for whether one has."""
    if pool.url:
        with pool.locked("meta", "SHARE"):
            yield lambda: pool.sql(WAITING_ON_POSTGRES)
        return
    with pool.connect() as connection:
        connection.executescript(ENDLESS_ON_SQLITE)
        log = pool / ".ptaskd/tasks.db-wal"
        yield lambda: log.stat().st_size > 4_000_000  # the uncommitted pages have overflowed the cache
        connection.executescript("DROP TRIGGER stall; DROP TABLE ballast")


def test_a_refused_reload_changes_nothing(installed, gate):
    pool = installed
    pool.start()
    pool.write(gate.command)
    gate.wait_until_reached()
    workers, schema, launch = pool.workers(), pool.schema(), (pool / ".ptaskd/launch.json").read_text()
    pool.install_today()

    pool.configure('[queues.words]\nhandler = "no-such-program"')
    assert "no-such-program" in pool.run("reload", code=2).stderr
    pool.configure("[queues.words]")
    pool.sql("CREATE TABLE host_code (in_the_way integer)")
    assert "host_code" in pool.run("reload", code=1).stderr
    pool.sql("DROP TABLE host_code")

    assert (pool.workers(), pool.schema(), (pool / ".ptaskd/launch.json").read_text()) == (workers, schema, launch)
    assert pool.sql("SELECT name FROM queues") == [("default",)]
    gate.open()
    assert [(task.state, task.attempts) for task in pool.finish("true")] == [("succeeded", 1)] * 2


def test_a_refused_start_does_not_migrate(installed):
    pool = installed
    pool.start(workers=1)
    pool.run("stop")
    schema = pool.schema()
    pool.install_today()
    pool.start("--handler", "no-such-program", code=2)
    assert pool.schema() == schema


def test_a_kill_in_mid_migration_changes_nothing(installed):
    pool = installed
    pool.start(workers=1)
    pool.finish("echo old")
    pool.run("stop")
    schema, rows = pool.schema(), [pool.sql(f"SELECT * FROM {table}") for table in ("tasks", "attempts", "hosts")]
    pool.install_today()

    with stalled_migration(pool) as has_stalled, pool.spawn("start"):
        try:
            until(has_stalled)
        finally:
            pool.kill_all()
    assert pool.schema() == schema
    assert [pool.sql(f"SELECT * FROM {table}") for table in ("tasks", "attempts", "hosts")] == rows

    pool.start(workers=1)
    assert pool.is_migrated()
    assert ([task.state for task in pool.finish("true")], pool.stdout(1)) == (["succeeded"] * 2, "old\n")
