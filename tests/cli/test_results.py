"""ptaskd results, params, and selecting by reason"""

import csv
import io
import json

import pytest
from harness import on_terminal, until

import ptaskd


def printing(pool, *outputs, **options):
    """Run a task for each of `outputs`, which prints it. A pair is the output and the task's params."""
    tasks = []
    for output, params in (each if isinstance(each, tuple) else (each, {}) for each in outputs):
        path = pool / f"output-{len(list(pool.directory.glob('output-*')))}"
        path.write_bytes(output if isinstance(output, bytes) else output.encode())
        tasks.append({"command": ["cat", path], "params": params})
    return pool.client.wait(pool.client.submit_many(tasks, **options))


def rows(pool, *arguments):
    return [json.loads(line) for line in pool.run("results", "--json", *arguments).stdout.splitlines()]


def column(pool, name, *arguments):
    return [row[name] for row in rows(pool, *arguments)]


def test_a_sweep_goes_from_map_to_a_sorted_table(any_pool):
    pool = any_pool
    pool.start()
    grid = ["--grid", "lr=10,9,0.5", "--grid", "seed=1..2"]
    pool.run("map", "--submit", "--name", "sweep", *grid, "--needs", "gpu=1", "printf", '{"n": %s}', "{seed}{lr}")
    pool.run("submit", "--param", "lr=007", "echo plain; exit 1")
    pool.run("wait", code=1)
    table = [line.split() for line in pool.run("results", "--sort", "-n").stdout.splitlines()]
    assert table[0] == ["id", "name", "state", "lr", "seed", "n", "seconds", "peak_memory"]
    assert [row[5] for row in table[1:]] == ["210", "110", "29", "20.5", "19", "10.5", "-"]
    assert table[-1][:5] == ["7", "-", "failed", "007", "-"]
    assert column(pool, "id", "--sort", "lr", "--sort", "-seed") == [6, 5, 7, 4, 3, 2, 1]
    assert pool.client.results(name="sweep", sort="out.n") == rows(pool, "--name", "sweep", "--sort", "n")
    assert all(row["seconds"] >= 0 and row["peak_memory"] > 0 for row in rows(pool))


def test_params_combine_from_queue_flag_line_and_edit(pool):
    pool.configure('[queues.default]\nparams = {site = "a", lr = 1}')
    line = '{"command": "true", "params": {"lr": 0.5, "fast": true}}'
    pool.run("submit", "--param", "lr=2", "--param", "note=x=y", "--file", "-", input=line)
    pool.run("edit", 1, "--param", "site=", "--param", b"odd=\xe9")
    expected = {"site": "", "lr": "0.5", "note": "x=y", "fast": "true"}
    assert json.loads(pool.run("show", 1, "--json").stdout)["params"] == expected | {"odd": "\ufffd"}
    assert pool.client.show(1).params == expected | {"odd": "\udce9"}
    assert "  Param      lr=0.5\n" in pool.run("show", 1).stdout
    assert "NAME=VALUE" in pool.run("submit", "--param", "lr", "true", code=2).stderr
    for bad in ({"a": [1]}, {"": "1"}, {"a": "x" * 2**20}, {"a": "\ud800"}):
        with pytest.raises(ptaskd.UsageError, match="params"):
            pool.client.submit("true", params=bad)


def test_the_last_line_that_is_not_blank_counts(any_pool):
    pool = any_pool
    pool.start()
    noise = '{"a": 0}\n' * 300_000
    printing(
        pool,
        '{"a": 0}\n  {"a": 1}\r\n \n\n',
        '{"a": 0}\ndone\n',
        '{"a": 3}' + "\n" * 5000,
        noise + '{"a": 4}',
        noise + json.dumps({"a": 5, "long": "x" * 400_000}),
        json.dumps({"a": 6, "long": "x" * 9000}),
        '50%\r{"a": 7}',
        '{\n"a": 0\n}',
        'result: {"a": 0}',
        "",
    )
    pool.client.submit('echo "{\\"a\\": 1$PTASKD_ATTEMPT}"; echo \'{"a": 0}\' >&2; false', retries=1, retry_delay=0)
    pool.finish()
    assert column(pool, "a") == [1, None, 3, 4, 5, 6, 7, None, None, None, 12]


def test_open_tasks_show_what_they_have_printed_so_far(pool, gate):
    pool.start(workers=1)
    assert pool.run("results", "--sort", "epoch").stderr == "ptaskd: no tasks\n"
    pool.client.submit_many([f"echo '{{\"epoch\": 3}}'; {gate.command}", "true"])
    [running, queued] = until(lambda: (found := pool.client.results())[0].get("epoch") and found)
    assert (running["state"], running["epoch"], running["seconds"]) == ("running", 3, None)
    assert (queued["state"], queued["epoch"]) == ("queued", None)
    assert "no task has a value for 'epoc' yet" in pool.run("results", "--sort", "epoc").stderr
    gate.open()
    pool.finish()
    assert "did you mean 'epoch'?" in pool.run("results", "--sort", "epoc", code=2).stderr


def test_a_name_that_is_taken_gets_a_prefix_in_every_row(pool):
    pool.start()
    printing(pool, '{"lr": 1, "id": 2, "out.lr": 3}', ('{"param.state": 4}', {"lr": "5", "state": "6"}))
    first, second = rows(pool)
    assert list(first)[3:-2] == ["lr", "param.state", "out.out.lr", "out.id", "out.lr", "out.param.state"]
    assert list(first.values())[3:-2] == [None, None, 1, 2, 3, None]
    assert list(second.values())[3:-2] == ["5", "6", None, None, None, 4]
    assert column(pool, "lr", 1) == [1]


def test_values_are_flat_and_sort_as_numbers_then_text_then_nothing(pool):
    pool.start()
    values = ["NaN", "10", '"9"', '"b"', "-1e999", '[1, {"é": NaN}]', "-2.5", str(10**400)]
    printing(pool, *(f'{{"v": {value}}}' for value in values))
    nested = '[1, {"é": null}]'
    assert column(pool, "v", "--sort", "v") == [-2.5, "9", 10, 10**400, nested, "b", None, None]
    assert column(pool, "v", "--sort", "-v") == [10**400, 10, "9", -2.5, "b", nested, None, None]


def test_hostile_text_stays_text(pool):
    pool.start()
    formulas = ["=1+1", "+a", "-1+1", "@SUM(A1)", "\t=1", " =1", "\r=1", "-1\n=2"]
    others = ["-0.5", "+1e-3", -7, -1e-9, 'a,"b"\nc', "a\r=1", "\x1b[2J", True]
    printing(pool, *(json.dumps({"=key": value}) for value in formulas + others), name="=name")
    printing(pool, (b'{"=key": "\\ud800\xff"}', {"p": "-3"}))
    header, *cells = csv.reader(io.StringIO(pool.run("results", "--csv", text=False).stdout.decode(), newline=""))
    assert header[3:5] == ["p", "'=key"]
    assert [row[4] for row in cells] == [*(f"'{each}" for each in formulas), *map(str, others[:-1]), "true", "��"]
    assert (cells[0][1], cells[-1][3]) == ("'=name", "-3")
    for shown in (pool.run("results").stdout, on_terminal(pool, "results"), on_terminal(pool, "results", "--csv")):
        assert "\\x1b[2J" in shown
        assert "\x1b[2J" not in shown
        assert len(shown.splitlines()) == 18


def test_a_line_that_is_too_large_is_left_out_with_a_message(any_pool):
    pool = any_pool
    pool.start()
    printing(
        pool,
        *[json.dumps({"a": "x" * 3_000_000})] * 2,
        '{"a":' * 50_000 + "1" + "}" * 50_000,
        '{"a": ' + "9" * 5000 + "}",
        json.dumps(dict.fromkeys(range(1001), 0)),
        '{"a": 1}',
    )
    done = pool.run("results", "--json")
    assert [json.loads(line)["a"] for line in done.stdout.splitlines()] == [None] * 5 + [1]
    assert [line.partition("the last line of task ")[2] for line in done.stderr.splitlines()] == [
        "1 and 1 more is left out, since it is longer than 500 KiB",
        "3 is left out, since it is nested too deeply",
        "4 is left out, since it has a whole number with too many digits",
        "5 is left out, since it would make over 1,000 columns",
    ]
    with pytest.warns(UserWarning, match="nested too deeply"):
        pool.client.results(3)
    pool.client.submit("true", params={f"p{number}": "" for number in range(1001)})
    assert "select fewer tasks" in pool.run("results", code=2).stderr


def test_the_two_ends_of_cut_output_are_not_joined_into_one_line(pool):
    pool.configure("max_output = 20")
    pool.start()
    printing(pool, '{"loss": 1' + "2" * 100 + "}")
    assert "loss" not in rows(pool)[0]


def test_only_the_end_of_large_output_is_read(pool):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    pool.start()
    printing(pool, "x" * 20_000_000 + '\n{"a": 1}\n', "x" * 20_000_000)
    pool.client.results()
    before = bytes_read()
    assert [row["a"] for row in pool.client.results()] == [1, None]
    assert bytes_read() - before < 1_000_000


def test_the_record_of_a_batch_has_results(batch):
    batch.run("map", "--record", "record", "--grid", "x=1,2", "printf", '{"y": %s0}', "{x}")
    lines = batch.run("-C", "record", "results", "--csv", "--sort", "-y").stdout.splitlines()
    assert [line.split(",")[3:5] for line in lines] == [["x", "y"], ["2", "20"], ["1", "10"]]


def test_failures_are_grouped_by_cause_and_selected_by_reason(any_pool):
    pool = any_pool
    pool.start()
    pool.client.submit_many(["exit 1"] * 22 + ["exit 2", "kill $$", "true"])
    pool.client.submit("sleep 60", timeout=0.1)
    pool.client.cancel(pool.client.submit("true", delay="1h"))
    summary = "26 tasks did not succeed: 22 exit 1, 1 cancelled, 1 exit 2, 1 SIGTERM, 1 timeout\n"
    assert pool.run("wait", code=1).stderr.endswith(summary)
    assert pool.run("wait", "--reason", "timeout", code=1).stderr.endswith("1 task did not succeed: 1 timeout\n")
    assert column(pool, "id", "--reason", "timeout,signal") == [24, 26]
    assert column(pool, "id", "22-27", "--reason", "exit") == [22, 23]
    assert column(pool, "id", "--state", "succeeded", "--reason", "exit") == []
    assert "did you mean 'timeout'?" in pool.run("list", "--reason", "timout", code=2).stderr
    assert pool.client.cancel(reason="exit") == []
    assert [task.id for task in pool.client.edit(where={"reason": "timeout"}, command="true", timeout=0)] == [26]
    assert [task.id for task in pool.client.retry(reason=ptaskd.Reason.TIMEOUT)] == [26]
    assert pool.client.prune(reason=["signal"]) == [24]
