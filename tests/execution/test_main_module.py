"""Functions and classes of a script's `__main__`, used as code written for ProcessPoolExecutor uses them."""

import subprocess
import sys

SCRIPT = """
import concurrent.futures, dataclasses, functools, multiprocessing, pickle, ptaskd

model, cache = None, {}

def load(name):
    global model
    model, cache["loaded"] = name, True

@dataclasses.dataclass
class Point:
    x: int
    def describe(self):
        return model

class Refusal(Exception):
    pass

def predict(number):
    return model, cache, number

def square(point):
    return Point(point.x ** 2)

def refuse():
    raise Refusal(7)

def checkpoint(point):
    return pickle.loads(pickle.dumps(point))

def in_processes(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(functools.partial(scale, 3), [Point(1), Point(2)])

def scale(factor, point):
    return factor * point.x

def in_threads():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(square, [Point(2)]))

def nested():
    with ptaskd.Executor(1) as pool:
        return pool.submit(square, Point(3)).result()

with ptaskd.Executor(1, initializer=load, initargs=["large"]) as pool:
    def call(*arguments):
        return pool.submit(*arguments).result(60)

    print("global", call(predict, 1), call(functools.partial(predict, 2)), call(Point.describe, Point(0)), model)
    print("in an argument", call(lambda function: function(3), predict))
    print("instance", call(square, Point(4)) == Point(16), call(checkpoint, Point(5)) == Point(5))
    print("exception", type(pool.submit(refuse).exception()) is Refusal)
    for method in ("fork", "spawn", "forkserver"):
        print(method, call(in_processes, method))
    print("threads", call(in_threads) == [Point(4)])
    print("nested", call(nested) == Point(9))
"""
EXPECTED = """\
global ('large', {'loaded': True}, 1) ('large', {'loaded': True}, 2) large None
in an argument ('large', {'loaded': True}, 3)
instance True True
exception True
fork [3, 6]
spawn [3, 6]
forkserver [3, 6]
threads True
nested True
"""


def test_a_script_without_a_guard_works_as_it_would_with_a_forked_pool(batch):
    (batch / "script.py").write_text(SCRIPT)
    env = batch.env | {"TMPDIR": "/tmp"}  # a fork server's socket needs a short path
    done = subprocess.run([sys.executable, "script.py"], env=env, capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr) == (EXPECTED, "")
