"""What list, show, status and top say about times, directories, obstacles and resources"""

import json
import re
import sys
from dataclasses import replace

import pytest
from harness import on_terminal
from stores import draft, show

from ptaskd.model.obstacles import Delayed, OpenParents, QueuePaused, ResourceReserved
from ptaskd.model.task import State
from ptaskd.report.table import table
from ptaskd.report.text import cells
from ptaskd.store.obstacles import find_obstacles

GPUS = '[resources.gpu]\nitems = ["a", "b", "c"]\n[resources.ram]\namount = 64\n'
HUNGRY = [sys.executable, "-c", "import time; held = b'x' * (80 << 20); time.sleep(100)"]
TRAIN = "python train.py --config configs/imagenet/resnet50.yaml --seed {} --data /datasets/imagenet/2012/train"


def column(listing, title):
    header, *rows = listing.splitlines()
    return [re.split(" {2,}", row[header.index(title) :])[0] for row in rows]


def test_list_says_what_each_queued_task_waits_for(pool, gate):
    pool.configure(GPUS + "[queues.held]\n[queues.narrow]\nlimit = 1\n")
    pool.start(workers=1)
    pool.client.pause("held")
    pool.client.submit(gate.command, queue="narrow", needs={"gpu": 2})
    gate.wait_until_reached()
    waiting = [
        ({}, "workers busy"),
        ({"after": [1, 2]}, "after 1 +1"),
        ({"at": "2999-01-31T12:00"}, "at 2999-01-31"),
        ({"queue": "held"}, "paused"),
        ({"queue": "narrow"}, "queue limit"),
        ({"needs": {"gpu": 2}}, "needs gpu"),
    ]
    pool.client.submit_many({"command": "true", **options} for options, _ in waiting)
    assert column(pool.run("list").stdout, "REASON") == ["-", *(reason for _, reason in waiting)]
    pool.run("stop")
    assert column(pool.run("list", 2).stdout, "REASON") == ["pool down"]


def test_list_says_when_a_task_ran_and_where_if_that_differs(pool):
    pool.start(workers=1)
    (pool / "sub").mkdir()
    tasks = [pool.client.submit("true", cwd=each, wait=True) for each in (pool / "sub", pool / "sub", pool.directory)]
    listing = pool.run("list").stdout
    assert column(listing, "STARTED") == [f"{task.started_at.astimezone():%Y-%m-%d %H:%M:%S}" for task in tasks]
    assert column(listing, "DIR") == [task.cwd for task in tasks]
    assert "DIR" not in pool.run("list", 1, 2).stdout
    drawn = on_terminal(pool, "list", env={"NO_COLOR": "1", "HOME": str(pool.directory)})
    assert column(drawn, "DIR") == ["~/sub", "~/sub", "~"]


def test_a_crowded_table_fits_80_columns_and_tells_seeds_apart(pool):
    pool.configure("[queues.experiments]\n")
    pool.client.submit("true", name="季度报告生成任务" * 3, cwd=pool / ("文档" * 20), delay="2d")
    pool.client.submit_many([TRAIN.format(seed) for seed in (1, 2)], name="resnet50-ablation", queue="experiments")
    lines = on_terminal(pool, "list", env={"NO_COLOR": "1"}).splitlines()
    assert max(map(cells, lines)) <= 80
    assert ("--seed 1" in lines[2], "--seed 2" in lines[3], "resnet" in lines[3]) == (True, True, True)


@pytest.mark.parametrize("width", [40, 50, 60, 70, 100, 200])
def test_a_table_fits_any_terminal(pool, width):
    pool.configure("[queues.experiments]\n")
    pool.client.submit_many(
        {"command": TRAIN.format(seed), "name": "宽" * 30, "cwd": f"/data/{seed}/{'long' * 20}", "queue": "experiments"}
        for seed in (1, 2)
    )
    tasks = [replace(task, state=State.RUNNING, started_at=task.submitted_at) for task in pool.client.list()]
    _, one, other = lines = list(table(tasks, 2, lambda _: {}, width, colour=False))
    assert max(map(cells, lines)) <= width
    shown = "seed {}" if width > 40 else "{}…"  # whether "seed" fits the narrowest depends on the width of TIME
    assert (shown.format(1) in one, shown.format(2) in other) == (True, True)


def test_a_long_table_in_a_pipe_has_one_header(pool):
    pool.configure("")
    pool.client.submit_many(["true"] * 1000 + [{"command": "echo last", "name": "late"}])
    header, *rows = pool.run("list", "--all").stdout.splitlines()
    assert header.split() == ["ID", "STATE", "REASON", "QUEUE", "NAME", "STARTED", "TIME", "DIR", "COMMAND"]
    assert [row.split()[:2] for row in rows] == [[str(task), "queued"] for task in range(1, 1002)]
    assert " late " in rows[-1]


def test_obstacles_take_as_many_statements_for_many_tasks_as_for_few(open_store):
    store, counts = open_store("pool", resources={"gpu": {"amount": 1}}, queues={"held": {}}), []
    store.changes.set_paused(["held"], True)
    kinds = [draft(needs={"gpu": 1}), draft(after=1), draft(delay="1h"), draft(queue="held")]
    ids = store.enqueue.submit(kinds[:1]) + store.enqueue.submit(kinds * 100)
    for some in (ids[:5], ids):
        tasks, statements = list(store.queries.tasks(some)), []
        with store.snapshot() as transaction:
            store._database._connection.set_trace_callback(statements.append)
            found = find_obstacles(transaction, store._settings, store.attempts, tasks)
            store._database._connection.set_trace_callback(None)
        counts.append(len(statements))
    assert counts[0] == counts[1]
    assert [type(*found[task]) for task in ids[-4:]] == [ResourceReserved, OpenParents, Delayed, QueuePaused]
    assert found[1] == store.obstacles(show(store, 1)) == []


def test_every_view_says_who_holds_which_items(pool, gate):
    pool.configure(GPUS)
    pool.start(workers=2)
    pool.client.submit(f"{gate.command} # 1", name="train", needs={"gpu": 2, "ram": 8})
    gate.wait_until_reached()
    grants = {"gpu": ["a", "b"], "ram": 8}
    assert json.loads(pool.run("list", "--json").stdout)["grants"] == grants
    assert re.search(r"Holds +gpu\[a,b\] ram=8\n", pool.run("show", 1).stdout)
    frame = pool.run("top").stdout
    assert re.search(r"gpu\[a,b\] ram=8  train: \{ echo", frame)
    assert re.search(r"^gpu +2/3  task 1 \[a,b\]  free \[c\]\nram +8/64  task 1 \(8\)$", frame, re.M)
    gpu, _ = pool.status()["resources"]
    holders = [{"task": 1, "amount": 2, "items": ["a", "b"]}]
    assert gpu == {"name": "gpu", "capacity": 3, "used": 2, "items": ["a", "b", "c"], "holders": holders}
    gate.open()
    pool.run("wait")
    assert pool.client.show(1).grants == grants
    assert re.search(r"Last held +gpu\[a,b\] ram=8\n", pool.run("show", 1).stdout)
    assert [each["used"] for each in pool.status()["resources"]] == [0, 0]


def test_show_gives_the_options_in_force_and_no_variable(pool):
    pool.configure('[queues.default]\ntimeout = "2h"\n')
    options = {
        "max_memory": "2G",
        "nice": 5,
        "idle_timeout": 90,
        "tty": True,
        "on_finish": "echo \033",
        "ok_exit": "0,1",
    }
    pool.client.submit("true", env={"TOKEN": "hunter2"}, **options)
    shown = pool.run("show", 1).stdout
    lines = {" ".join(line.split()) for line in shown.splitlines()}
    assert lines >= {"Timeout 2h00m", "Max memory 2 GiB", "Nice 5", "Idle limit 1m30s without output", "Terminal yes"}
    assert lines >= {"On finish echo \\x1b", "OK exit 0,1"}
    assert "hunter2" not in shown


def test_every_view_marks_a_suspended_task(pool, gate):
    pool.start(workers=1)
    pool.client.submit(gate.command)
    gate.wait_until_reached()
    pool.run("suspend", 1)
    task = json.loads(pool.run("list", "--json").stdout)
    assert (task["state"], task["suspended"], pool.status()["suspended"]) == ("running", True, [1])
    assert re.search(r"^ 1  running  suspended ", pool.run("list").stdout, re.M)
    assert "Task 1: running (suspended)" in pool.run("show", 1).stdout
    assert re.search(r"task 1 \(suspended\): .*\nSuspended: task 1\n", pool.run("status").stdout)
    assert re.search(r"1 busy  1 suspended.* 1  suspended ", pool.run("top").stdout, re.S)
    pool.run("unsuspend", 1)
    assert (pool.client.show(1).suspended, pool.status()["suspended"]) == (False, [])


def test_every_view_gives_the_reason_memory(pool):
    pool.start(workers=2)
    pool.client.submit(HUNGRY, max_memory="30M")
    pool.client.submit("kill -9 $$")
    assert "1 memory, 1 SIGKILL" in pool.run("wait", code=1).stderr
    assert column(pool.run("list").stdout, "REASON") == ["memory", "SIGKILL"]
    assert [[task.id for task in pool.client.list(reason=each)] for each in ("memory", "signal")] == [[1], [2]]
    shown = json.loads(pool.run("show", 1, "--json").stdout)
    assert (shown["reason"], shown["history"][0]["reason"]) == ("memory", "memory")
    assert re.search(r"^ +1 .* memory ", pool.run("top").stdout, re.M)


def test_a_batch_gives_the_reason_memory(batch):
    line = json.dumps({"command": HUNGRY, "max_memory": "30M"})
    assert "1 memory" in batch.run("run", "-", "--junit", "report.xml", input=f"{line}\nfalse\n", code=1).stderr
    assert '<failure type="memory"' in (batch / "report.xml").read_text()
