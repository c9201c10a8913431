"""Several pools share one queue through PostgreSQL."""

import json
import os
from itertools import pairwise

import pytest
from harness import until

SECRET = "s3cret-word"


@pytest.fixture(scope="module")
def login(_server):
    _server.sql(f"CREATE ROLE guarded LOGIN CREATEDB PASSWORD '{SECRET}'")
    _server.sql("CREATE DATABASE guarded OWNER guarded")
    return lambda password: _server.url("guarded", f"guarded:{password}" if password else "guarded")


def test_lines_from_any_host_run_on_every_host(host, gate):
    """The lease is so long that only a notification can wake the other hosts in time."""
    a, b, c = (host(name, lease=3600) for name in "abc")
    a.write(*[gate.command] * 3)
    gate.wait_until_reached(3)
    assert [(each["name"], each["running"]) for each in b.status()["hosts"]] == [("a", 1), ("b", 1), ("c", 1)]
    assert "Host a: 1 of 1 worker busy" in c.run("status").stdout
    assert "HOST" in c.run("top").stdout
    gate.open()
    for pool in (a, b, c):
        pool.write(*(f"echo {pool.directory.name}{number} >> ../ran" for number in range(40)))
        pool.finish()
    assert sorted((a / "../ran").read_text().split()) == sorted(f"{name}{n}" for name in "abc" for n in range(40))
    b.run("stop")
    assert "Host b: down" in a.run("status").stdout


def test_every_task_command_works_from_a_host_with_no_pool(host, gate):
    worker, desk = host("worker", lease=3600), host("desk", workers=0)
    assert desk.run("submit", "--wait", "echo out; echo err >&2; exit 4", code=4).stdout == "out\n"
    client = desk.client
    assert (client.logs(1), client.show(1).host) == ((b"out\n", b"err\n"), "worker")
    client.edit(1, command="echo mended")
    client.retry(1)
    assert [task.state for task in client.wait(1)] == ["succeeded"]
    assert (desk.stdout(1), client.logs(1, attempt=1).stdout) == ("mended\n", b"out\n")

    client.pause()
    held = client.submit(gate.command, unique="key")
    assert client.obstacles(held) == ["queue default is paused"]
    assert worker.client.submit("true", unique="key").id == held.id
    client.resume()
    gate.wait_until_reached()
    assert [task.state for task in client.cancel(held)] == ["cancelled"]
    assert client.prune(all=True) == [1, 2]
    assert worker.client.list() == []

    worker.run("stop")
    desk.run("wait", client.submit("true").id, code=3)


def test_priorities_and_dependencies_hold_across_hosts(host):
    a, b = host("a", lease=3600), host("b", lease=3600)
    a.client.pause()
    here, there = {"on_a": 1}, {"on_b": 1}
    for word, options in [
        ("second", {"needs": there}),
        ("first", {"needs": there, "priority": 1}),
        ("third", {"needs": here, "after": 1}),
        ("fourth", {"needs": there, "after": 3, "delay": "100ms"}),
    ]:
        a.client.submit(f"echo {word} >> order", cwd=a.directory, **options)
    b.client.resume()
    assert [task.host for task in b.finish()] == ["b", "b", "a", "b"]
    assert (a / "order").read_text().split() == ["first", "second", "third", "fourth"]


def test_limits_and_rates_hold_across_hosts(host):
    queues = '[queues.one]\nlimit = 1\n[queues.slow]\nrate = "10/s"'
    a, b = host("a", queues, workers=2, lease=3600), host("b", queues, workers=2, lease=3600)
    for queue, command in [("one", "mkdir ../only && sleep 0.02 && rmdir ../only"), ("slow", "true")]:
        lines = (json.dumps({"command": command, "needs": {f"on_{name}": 1}}) for name in "abababab")
        a.write(*lines, fifo=f"{queue}.fifo")
    assert [task.state for task in a.finish()] == ["succeeded"] * 16
    starts = sorted(task.started_at.timestamp() for task in b.client.list(queue="slow"))
    assert min(later - earlier for earlier, later in pairwise(starts)) > 0.099


def test_resources_and_load_gates_belong_to_a_host(host, gate):
    gpu = "[resources.gpu]\namount = 1"
    pools = [host("a", gpu, workers=2), host("b", gpu, workers=2), host("full", f'min_free_memory = "900T"\n{gpu}')]
    pools[2].client.submit_many([gate.command] * 3, needs={"gpu": 1})
    gate.wait_until_reached(2)
    assert sorted(task.host for task in pools[0].client.list(state="running")) == ["a", "b"]
    gate.open()
    assert {task.host for task in pools[2].finish(*["true"] * 10)} == {"a", "b"}


def test_directory_and_environment_of_a_task_on_another_host(host, server, url):
    there, here = host("there", workers=0), host("here", 'min_free_memory = "900T"')
    there.start(env={"WHOSE": "the pool's"})
    show = 'echo "$PWD $PTASKD_DIR $WHOSE $GIVEN"'
    here.finish(show)
    here.submit("--env", "GIVEN=given", show, env={"WHOSE": "the caller's"})
    (here / "only here").mkdir()
    here.client.submit("true", cwd=here / "only here", delay="1h")
    (here / "only here").rmdir()
    here.client.edit(3, delay=0)
    missing = here.finish()[2]
    assert here.stdout(1) == f"{there.directory} {there.directory} the pool's \n"
    assert here.stdout(2) == f"{here.directory} {there.directory} the pool's given\n"
    assert (missing.reason, "only here is missing" in missing.error) == ("spawn", True)
    assert server.sql("SELECT count(*) FROM environments", url) == [(0,)]


def test_output_is_read_and_pruned_from_another_host(host):
    there, desk = host("there", lease=4), host("desk", workers=0)
    there.finish("seq 400000")
    whole, excerpt = there.stdout(1), desk.stdout(1)
    assert whole == "".join(f"{number}\n" for number in range(1, 400001))
    assert excerpt.startswith(whole[: 1 << 19]) and excerpt.endswith(whole[-(1 << 19) :])
    assert f"{len(whole) - (1 << 20)} bytes" in excerpt[1 << 19 : -(1 << 19)]
    assert any((there / ".ptaskd").rglob("stdout*"))
    desk.client.prune(1)
    until(lambda: not any(name.startswith("stdout") for *_, names in os.walk(there / ".ptaskd") for name in names))


def test_hook_runs_once_across_hosts(host):
    a, _ = (host(name, 'on_finish = "cat >> ../heard"') for name in "ab")
    (heard := a / "../heard").touch()
    a.finish(*["true"] * 10)
    until(lambda: heard.read_text().count("\n") >= 10)
    assert sorted(json.loads(line)["id"] for line in heard.read_text().splitlines()) == list(range(1, 11))


def test_two_pools_cannot_take_one_name(host, make_pool):
    twin = make_pool("twin")
    twin.configure((host("a") / "ptaskd.toml").read_text())
    assert "set a different 'host'" in twin.start(code=2).stderr


def test_open_tasks_in_sqlite_are_never_stranded(host, make_pool):
    pool = make_pool("a")
    pool.start()
    pool.client.pause()
    pool.write("true")
    pool.run("stop")
    pool = host("a", workers=0)
    assert "1 open task" in pool.start(code=2).stderr
    assert len(pool.client.cancel(all=True)) == 1
    pool.start()
    assert [task.state for task in pool.finish("true")] == ["succeeded"]


def test_without_psycopg_the_message_says_what_to_install(pool, tmp_path):
    (tmp_path / "psycopg.py").write_text("raise ModuleNotFoundError('No module named psycopg')")
    pool.configure(f'store = "postgresql:///tasks?host={tmp_path}"')
    assert "ptaskd[postgres]" in pool.start(code=2, env={"PYTHONPATH": str(tmp_path)}).stderr


def test_variables_of_libpq_and_pgpass_work(pool, server, login, tmp_path):
    (pgpass := tmp_path / "pgpass").write_text(f"*:*:*:guarded:{SECRET}\n")
    pgpass.chmod(0o600)
    pool.configure('store = "postgresql://"')
    libpq = {"PGHOST": str(server.directory), "PGUSER": "guarded", "PGDATABASE": "guarded"}
    assert "password" in pool.run("list", code=1, env=libpq | {"PGPASSFILE": os.devnull}).stderr
    pool.run("list", env=libpq | {"PGPASSFILE": str(pgpass)})
    pool.run("list", env=libpq | {"PGPASSWORD": SECRET})


@pytest.mark.parametrize("password", [f"wrong-{SECRET}", f"a@{SECRET}", f"{SECRET}/{SECRET}", f"%zz{SECRET}"])
def test_password_that_fails_is_not_shown(pool, login, password):
    pool.configure(f'store = "{login(password)}"')
    done = pool.start(code=None)
    assert done.returncode and "store" in done.stderr and SECRET not in done.stdout + done.stderr


def test_password_is_in_no_output_and_no_log(pool, server, login):
    pool.configure(f'store = "{login(SECRET)}"\nlease = 6')
    pool.start(workers=1)
    [task] = pool.finish("env")
    shown = [pool.stdout(task), pool.run("status", "--json").stdout]
    server.stop()
    until(lambda: "cannot reach" in pool.log())
    shown += [pool.run("status", code=None).stderr, pool.run("list", code=1).stderr, pool.log()]
    assert SECRET not in "".join(shown + [word for process in pool.processes() for word in process.cmdline()])
