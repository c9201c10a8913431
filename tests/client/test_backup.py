"""`backup` and `restore` on real pools: what comes back, and what is left alone."""

import gzip
import io
import json
import os
import re
import resource
import signal
import stat
import subprocess
import tarfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from harness import WAIT_LIMIT, Pool, is_alive, kill, until
from pool_processes import descriptors_of
from postgres_server import find_programs
from short_tasks import ShortTasks

from ptaskd.client.backup.fifos import Relocation
from ptaskd.client.backup.restore import restore
from ptaskd.config.paths import Paths
from ptaskd.errors import UsageError
from ptaskd.intake.spool import Spool
from ptaskd.system.flock import Flock

MANUAL = Path(__file__).parents[2] / "docs/guides/backup.md"
LARGE = "".join(f"{number}\n" for number in range(1, 20001))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups/pool.tar.gz"


@pytest.fixture
def copy(make_pool):
    return make_pool("copy")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The bytes of a backup with one task, whose output is in a file."""
    with closing(Pool(tmp_path_factory.mktemp("original"))) as pool:
        pool.configure("workers = 1\n")
        pool.start(workers=None)
        pool.finish("seq 20000")
        pool.run("backup", "archive")
    return (pool / "archive").read_bytes()


def states(pool):
    return {task.id: task.state for task in pool.client.list()}


def go_on(pool):
    pool.start()
    pool.client.resume()
    return pool.finish()


@contextmanager
def backup_held_after_copying_the_store(pool, file):
    """A backup takes the queue lock once it has its copy, and before it reads any output."""
    with closing(Flock(Paths(pool.directory).queue_lock)) as lock:
        with lock:
            backup = pool.spawn("backup", file)
            until(lambda: pool / ".ptaskd/queue.lock" in descriptors_of(backup.pid).values())
            yield backup
        backup.communicate(timeout=WAIT_LIMIT)


def test_ended_tasks_come_back_with_their_output_and_open_ones_queued(pool, copy, gate, file):
    pool.configure("[queues.other]\n")
    pool.start(workers=1)
    ended = pool.finish("echo small", "seq 20000; seq 20000 >&2; exit 3")
    pool.client.submit(gate.command, on_interrupt="fail")
    pool.client.submit("echo child", after=[3])
    [running] = gate.wait_until_reached()
    pool.write("echo line", fifo="other.fifo")

    assert "saved 5 tasks" in pool.run("backup", file).stderr
    assert (os.listdir(file.parent), stat.S_IMODE(file.stat().st_mode)) == ([file.name], 0o600)
    assert "'ptaskd cancel 3'" in copy.run("restore", file).stderr

    assert states(copy) == {1: "succeeded", 2: "failed", 3: "queued", 4: "queued", 5: "queued"}
    assert [copy.client.show(task.id).finished_at for task in ended] == [task.finished_at for task in ended]
    assert (copy.stdout(1), copy.stdout(2), copy.client.logs(2).stderr.decode()) == ("small\n", LARGE, LARGE)
    assert (copy / "ptaskd.toml").read_text() == "[queues.other]\n"

    copy.start()
    assert copy.client.status()["paused"] == ["default", "other"]
    copy.client.resume()
    gate.wait_until_reached(2)
    copy.reach(5, "succeeded")
    copy.run("stop", "--grace", "0")
    assert is_alive(running)
    gate.open()
    assert [task.state for task in pool.finish()[2:]] == ["succeeded"] * 3
    assert copy.stdout(5) == "line\n"


def test_calls_come_back_with_their_arguments_and_results(pool, copy, file):
    pool.start(workers=1)
    data = os.urandom(1 << 20)
    executor = pool.client.executor()
    ended = executor.submit(bytes.upper, data)
    ended.result(WAIT_LIMIT)
    pool.client.pause()
    queued = executor.submit(bytes.lower, data[::-1]).task_id
    pool.run("backup", file)
    executor.shutdown(cancel_futures=True)

    copy.run("restore", file)
    assert copy.client.future(ended.task_id).result(WAIT_LIMIT) == data.upper()
    go_on(copy)
    assert copy.client.future(queued).result(WAIT_LIMIT) == data[::-1].lower()


def test_a_killed_pool_loses_no_journalled_result_and_no_spooled_line(pool, copy, file):
    (short := ShortTasks(pool)).start(workers=2)
    short.submit(["nap"] * 5000)  # they must not run out before the pool is caught
    with short.caught() as moment:
        kill(*(process.pid for process in pool.processes()))
    with open(pool / ".ptaskd/spool/default.a", "ab") as spool:
        spool.write(b"quick\nhalf a li")
    pool.run("backup", file)
    copy.run("restore", file)

    restored = states(copy)
    assert {restored[task] for task in moment.journalled} == {"succeeded"}
    assert {restored[task] for task in moment.running | moment.untaken} == {"queued"}
    again = ShortTasks(copy)
    surplus = range(max(moment.running | moment.untaken) + 10, 5001)
    copy.start()
    copy.client.resume()
    copy.client.wait(range(1, surplus.start), timeout=WAIT_LIMIT)
    copy.client.cancel(surplus)
    assert [task.command for task in copy.client.wait(5001, timeout=WAIT_LIMIT)] == ["quick"]
    assert list(restored) == list(range(1, 5002))
    queued = [task for task, state in restored.items() if state == "queued" and task not in surplus]
    assert sorted(task for task in again.started() if task not in surplus) == queued
    assert again.charged().keys() <= set(surplus)


def test_a_busy_pool_gives_backups_in_which_every_task_is_ended_or_can_run(pool, copy, file):
    (short := ShortTasks(pool)).start(workers=2)
    short.submit(["quick"] * 200 + ["sh seq 20000"] * 5 + ["nap"] * 10_000)
    until(lambda: len(short.started()) > 300)
    pool.client.wait(range(201, 206), timeout=WAIT_LIMIT)
    pool.run("backup", file)
    pool.run("stop")
    copy.run("restore", file)

    restored = ShortTasks(copy)
    found = restored.sql("SELECT DISTINCT state, unmet, attempts, token IS NULL FROM tasks")
    assert set(found) - {("queued", 0, 0, True)} == {("succeeded", 0, 1, False)}
    assert {copy.stdout(task) for task in range(201, 206)} == {LARGE}
    counted = dict(restored.sql("SELECT state, count(*) FROM tasks GROUP BY state"))
    assert {state: count for state, count in copy.client.status()["counts"].items() if count} == counted


def test_what_is_pruned_during_a_backup_is_in_it(pool, copy, file):
    pool.start(workers=1)
    pool.finish("seq 20000")
    data = os.urandom(1 << 20)
    with pool.client.executor() as executor:
        executor.submit(bytes.upper, data).result(WAIT_LIMIT)
    pool.run("stop")
    with backup_held_after_copying_the_store(pool, file) as backup:
        assert "another backup" in pool.run("backup", file, code=1).stderr
        pool.run("prune", "--all")
        assert os.listdir(pool / ".ptaskd/output") == []
    assert backup.returncode == 0
    assert not (pool / ".ptaskd/pruned").exists()

    copy.run("restore", file)
    assert (copy.stdout(1), copy.client.future(2).result(WAIT_LIMIT)) == (LARGE, data.upper())
    assert [path.stat().st_size > len(data) for path in (copy / ".ptaskd/payloads").iterdir()] == [True]


def test_pending_hooks_and_cancels_come_back(pool, copy, gate, file):
    pool.configure('on_finish = "test -e ready && cat >> finished"\ngrace = "1h"\n')
    pool.start(workers=1)
    pool.finish("true")
    pool.client.submit(f"trap '' TERM; {gate.command}")
    gate.wait_until_reached()
    with pool.spawn("cancel", 2):
        until(lambda: ShortTasks(pool).sql("SELECT 1 FROM tasks WHERE cancel_requested"))
        pool.run("backup", file)
        gate.open()
    assert "on_finish has yet to run for 2 tasks" in copy.run("restore", file).stderr
    assert states(copy) == {1: "succeeded", 2: "cancelled"}
    (copy / "ready").touch()
    copy.start()
    until(lambda: (copy / "finished").exists() and (copy / "finished").read_text().count("\n") == 2)


def test_the_restored_pool_gets_fifos_of_its_own(pool, copy, file, tmp_path):
    pool.configure(f"[queues.other]\nfifo = '{tmp_path}/shared.fifo'  # for all\n")
    pool.start("--fifo", pool / "lines")
    pool.run("backup", file)
    assert f"{tmp_path}/shared.fifo belongs to the original" in copy.run("restore", file).stderr
    assert (copy / "ptaskd.toml").read_text() == '[queues.other]\nfifo = "other.fifo"  # for all\n'
    copy.run("restart")
    copy.write("echo copy")
    copy.run("stop")
    pool.write("echo one", fifo="lines")
    pool.write("echo two", fifo=tmp_path / "shared.fifo")
    assert sorted(task.command for task in pool.finish()) == ["echo one", "echo two"]
    assert [task.command for task in copy.client.list()] == ["echo copy"]

    pool.run("stop")
    pool.shell("rm -r .ptaskd ptaskd.toml")
    pool.run("restore", file)
    assert f"{tmp_path}/shared.fifo" in (pool / "ptaskd.toml").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('fifo = "/run/a"', 'fifo = "queue.fifo"'),
        ('fifo = "sub/a"\nshell = "/run/a"', None),
        ('fifo = "/new/a"', None),
        ("queues = { b = { 'fifo'='''../b''', limit = 1 } }", "queues = { b = { 'fifo'=\"b.fifo\", limit = 1 } }"),
        ('queues.b.fifo = "/r\\u0075n/b"\r\n', 'queues.b.fifo = "b.fifo"\r\n'),
        ('fifo = "/run/a', None),
    ],
)
def test_only_fifos_outside_the_directory_are_renamed(before, after):
    assert Relocation("/new").in_text(before.encode()).decode() == (after or before)


def test_a_directory_keeps_its_pool_and_its_settings(pool, archive, file):
    file.write_bytes(archive)
    pool.configure("[queues.mine]\n")
    assert "kept the ptaskd.toml" in pool.run("restore", file).stderr
    assert (pool / "ptaskd.toml").read_text() == "[queues.mine]\n"
    assert (pool / ".ptaskd/ptaskd.toml").read_text() == "workers = 1\n"
    assert pool.client.status()["paused"] == ["default", "mine"]
    pool.client.submit("true")
    assert "has a pool already" in pool.run("restore", file, code=2).stderr
    assert len(states(pool)) == 2


def test_a_copy_of_the_settings_that_names_the_original_s_fifo_is_reported(pool, copy, file, tmp_path):
    for each in (pool, copy):
        each.configure(settings := f'fifo = "{tmp_path}/shared.fifo"\n')
    pool.client.submit("true")
    pool.run("backup", file)
    assert "kept the ptaskd.toml" in copy.run("restore", file).stderr
    assert (copy / "ptaskd.toml").read_text() == settings
    assert (copy / ".ptaskd/ptaskd.toml").read_text() == 'fifo = "queue.fifo"\n'


def refusal(content, file, tmp_path):
    """Restoring `content` must be refused, and leave no trace."""
    file.write_bytes(content)
    before = set(tmp_path.rglob("*"))
    with open(file, "rb") as opened, pytest.raises(UsageError) as refused:
        restore(Paths(tmp_path / "new/pool"), opened)
    assert set(tmp_path.rglob("*")) == before
    return str(refused.value)


def repacked(archive, change):
    """`change` gets a list of each member and its content."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        members = [(member, tar.extractfile(member).read()) for member in tar]
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for member, content in change(members):
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def test_a_cut_or_damaged_archive_is_refused(archive, file, tmp_path):
    for size in [*range(2, len(archive), len(archive) // 20), *range(len(archive) - 9, len(archive))]:
        assert "cut short or damaged" in refusal(archive[:size], file, tmp_path)
    for place in range(len(archive) // 4, len(archive), len(archive) // 8):
        # One changed bit may only point to another copy of the same zeros, which damages nothing.
        inverted = bytes(each ^ 0xFF for each in archive[place : place + 16])
        refusal(archive[:place] + inverted + archive[place + len(inverted) :], file, tmp_path)
    assert "cut short" in refusal(repacked(archive, lambda members: members[:-1]), file, tmp_path)


def test_a_foreign_file_is_refused(archive, file, tmp_path):
    for content in (b"", b"some text\n", gzip.compress(b"some text\n"), repacked(archive, lambda members: members[1:])):
        assert "is not a backup of a pool" in refusal(content, file, tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../../../outside", tarfile.REGTYPE),
        ("{tmp_path}/outside", tarfile.REGTYPE),
        ("output/../../../../outside", tarfile.REGTYPE),
        ("tasks.db-wal", tarfile.REGTYPE),
        ("launch.json", tarfile.SYMTYPE),
        ("launch.json", tarfile.LNKTYPE),
        ("launch.json", tarfile.FIFOTYPE),
    ],
)
def test_a_member_that_no_backup_has_is_refused(archive, file, tmp_path, name, kind):
    member = tarfile.TarInfo(name.format(tmp_path=tmp_path))
    member.type, member.linkname = kind, f"{tmp_path}/outside"
    content = repacked(archive, lambda members: [members[0], (member, b""), *members[1:]])
    assert "it has a member" in refusal(content, file, tmp_path)


def test_a_newer_format_is_refused(archive, file, tmp_path):
    content = repacked(archive, lambda members: [(members[0][0], json.dumps({"format": 2}).encode()), *members[1:]])
    assert "upgrade ptaskd" in refusal(content, file, tmp_path)


def limited_to(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


@pytest.mark.parametrize("room", [50_000, 500_000], ids=["for no store", "for no output"])
def test_lack_of_room_spares_the_earlier_backup_and_leaves_nothing(pool, copy, file, room):
    pool.start(workers=1)
    pool.finish("head -c 1000000 /dev/urandom")
    pool.run("stop")
    pool.run("backup", file)
    earlier = file.read_bytes()
    assert "with room for the archive" in pool.run("backup", file, code=1, **limited_to(room)).stderr
    assert (os.listdir(file.parent), file.read_bytes()) == ([file.name], earlier)
    assert "with room for the whole pool" in copy.run("restore", file, code=1, **limited_to(room)).stderr
    assert os.listdir(copy.directory) == []


def test_a_backup_that_is_ended_spares_the_earlier_one(pool, archive, file):
    file.write_bytes(archive)
    pool.run("restore", file)
    with backup_held_after_copying_the_store(pool, file) as backup:
        backup.terminate()
        assert backup.wait(WAIT_LIMIT) == 128 + signal.SIGTERM
    assert (os.listdir(file.parent), file.read_bytes()) == ([file.name], archive)

    with backup_held_after_copying_the_store(pool, file) as backup:
        kill(backup.pid)
    pool.client.prune(1)
    assert (os.listdir(pool / ".ptaskd/pruned"), file.read_bytes()) == ([], archive)


def test_what_was_set_aside_for_a_killed_backup_is_deleted(pool, file):
    pool.start(workers=1)
    pool.finish("seq 20000", "seq 20000")
    pool.run("stop")

    def prune_during_a_killed_backup(task):
        with backup_held_after_copying_the_store(pool, file) as backup:
            pool.client.prune(task)
            kill(backup.pid)
        assert len(os.listdir(pool / ".ptaskd/pruned")) == 1

    prune_during_a_killed_backup(1)
    assert (pool.client.prune(all=True, older_than="1d"), os.listdir(pool / ".ptaskd/pruned")) == ([], [])
    prune_during_a_killed_backup(2)
    pool.configure('max_disk = "1G"')
    pool.start(workers=1)
    until(lambda: not os.listdir(pool / ".ptaskd/pruned"))


def test_a_lost_pool_does_not_replace_its_backup_and_can_be_restored(pool, archive, file):
    file.write_bytes(archive)
    pool.run("restore", file)
    for lost in (".ptaskd/tasks.db", ".ptaskd"):
        pool.shell(f"rm -r {lost}")
        assert "nothing to back up" in pool.run("backup", file, code=3).stderr
    assert pool.client.health()["state"] == "down"  # beside a settings file, any command makes an empty store
    pool.run("backup", file, code=3)
    assert file.read_bytes() == archive
    pool.run("restore", file)
    assert pool.stdout(1) == LARGE


def test_a_restore_replaces_the_empty_store_of_a_probe_but_no_task(pool, archive):
    class Archive(io.BytesIO):
        name = "archive"

        def read(self, size):
            if not self.tell():
                self.meanwhile()
            return super().read(size)

    def restore_while(meanwhile):
        (file := Archive(archive)).meanwhile = meanwhile
        restore(Paths(pool.directory), file)

    pool.configure("workers = 1\n")
    with pytest.raises(UsageError, match="has a pool already"):
        restore_while(lambda: pool.client.submit("echo new"))
    assert [task.command for task in pool.client.list()] == ["echo new"]
    pool.shell("rm -r .ptaskd")
    restore_while(pool.client.health)
    assert (pool.stdout(1), sorted(os.listdir(pool.directory))) == (LARGE, [".ptaskd", "ptaskd.toml"])


def test_a_damaged_pool_does_not_replace_a_good_backup(pool, archive, file):
    file.write_bytes(archive)
    pool.run("restore", file)
    spool = pool / ".ptaskd/spool/default.a"
    spool.write_text("no header")
    assert "default.a is damaged" in pool.run("backup", file, code=1).stderr
    spool.unlink()
    Spool(str(spool)).create()
    [(page,)] = ShortTasks(pool).sql("SELECT rootpage FROM sqlite_master WHERE name = 'by_child'")
    with open(pool / ".ptaskd/tasks.db", "r+b") as store:
        store.seek((page - 1) * 2048)
        store.write(b"\xff" * 2048)
    assert "tasks.db is damaged" in pool.run("backup", file, code=1).stderr
    assert file.read_bytes() == archive


def test_output_that_was_lost_before_is_reported(pool, archive, file):
    file.write_bytes(archive)
    pool.run("restore", file)
    pool.shell("rm -r .ptaskd/output")
    assert "lost the files of 1 attempt" in pool.run("backup", file).stderr
    for wrong in (".ptaskd/tasks.db", "ptaskd.toml", ".", "missing/file"):
        pool.run("backup", wrong, code=2)


def test_postgres_is_refused_and_its_recipe_works(pool, copy, server, gate):
    url, new_url = server.new_database(), server.new_database()
    pool.configure(f'store = "{url}"\nworkers = 1\n')
    pool.start(workers=None)
    pool.finish("seq 500000")
    pool.write(gate.command)
    [running] = gate.wait_until_reached()
    assert "pg_dump recipe in docs/guides/backup.md" in pool.run("backup", "file", code=2).stderr

    dump, load = re.findall(r"^```bash\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    for each in (pool, copy):
        each.env |= {"STORE": url, "NEW_STORE": new_url, "PATH": f"{each.env['PATH']}:{find_programs()}"}
        each.env["BACKUP"] = str(pool / "backup")
    pool.shell(f"set -e\n{dump}")
    copy.shell(f"set -e\n{load}")

    assert copy.client.status()["paused"] == ["default"]
    assert copy.client.logs(1).stdout == subprocess.check_output(["seq", "500000"])
    copy.reach(2, "queued")
    assert is_alive(running)
    gate.open()
    copy.client.resume()
    assert [task.state for task in copy.finish("true")] == ["succeeded"] * 3
    assert [task.state for task in pool.finish()] == ["succeeded"] * 2
