"""A script with a `record` is run again, and computes only what is missing."""

import subprocess
import sys

from harness import WAIT_LIMIT, kill, until

import ptaskd

SEARCH = """
import dataclasses, os, time
import ptaskd

@dataclasses.dataclass(frozen=True)
class Score:
    value: int

def fit(number, features):
    while number >= 10 and not os.path.exists("go"):
        time.sleep(0.01)
    with open("fits", "a") as fits:
        print(number, file=fits)
    return Score(number * len(features))

with ptaskd.Executor(max_workers=2, record="record") as pool:
    futures = [pool.submit(fit, number, features={"a", "b", "c"}) for number in range(20)]
    for number, future in enumerate(futures):
        assert future.result() == Score(3 * number)
        print(future.task_id, flush=True)
"""


def start(pool, script, seed="0"):
    env = pool.env | {"PYTHONHASHSEED": seed}
    return subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, text=True)


def finish(pool, script, seed="0"):
    with start(pool, script, seed) as process:
        printed, _ = process.communicate(timeout=WAIT_LIMIT)
    assert process.returncode == 0
    return printed.split()


def test_a_search_that_is_killed_half_way_repeats_no_finished_fit(pool):
    with start(pool, SEARCH, "1") as process:
        ids = [process.stdout.readline().strip() for _ in range(10)]
        kill(process.pid)
    until(lambda: not pool.processes(), "the private pool to go")
    assert len((pool / "fits").read_text().split()) == 10

    (pool / "go").touch()
    assert finish(pool, "# moved down by a line" + "\n" + SEARCH, "2")[:10] == ids
    assert sorted(map(int, (pool / "fits").read_text().split())) == list(range(20))


def test_a_rerun_makes_only_the_calls_that_have_no_success_left(pool, capfd):
    def run(words, chunksize, suffix="!"):
        def shout(word):
            print(word, flush=True)
            return word * 10_000 + suffix

        with ptaskd.Executor(1, record="record") as executor:
            assert list(executor.map(shout, words, chunksize=chunksize)) == [each * 10_000 + suffix for each in words]
            assert isinstance(executor.submit(lambda: print("-", flush=True) or 1 / 0).exception(), ZeroDivisionError)
        return "".join(capfd.readouterr().out.split())

    assert run("abcab", 2) == "abcab-"
    assert run("cdaaabe", 3) == "dae-"
    assert run("a", 1, suffix="?") == "a-"


def test_a_stored_value_that_no_longer_unpickles_is_computed_again(pool):
    script = """
import ptaskd, shapes
with ptaskd.Executor(1, record="record") as pool:
    print(type(pool.submit(shapes.make).result()).__name__)
"""
    pool.env["PYTHONDONTWRITEBYTECODE"] = "1"
    for name in ("Old", "New"):
        (pool / "shapes.py").write_text(f"class {name}: pass\nShape = {name}\ndef make(): return Shape()\n")
        assert finish(pool, script) == [name]
