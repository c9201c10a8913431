"""Functions and classes of a script's `__main__`, used as code written for ProcessPoolExecutor uses them."""

import subprocess
import sys
import textwrap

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


def output_of(batch, source, *arguments):
    (batch / "script.py").write_text(textwrap.dedent(source))
    argv = [sys.executable, "script.py", *arguments]
    done = subprocess.run(argv, env=batch.env, capture_output=True, text=True, timeout=100)
    assert done.stderr == ""
    return done.stdout


def test_decorators_of_functools_work_in_a_script(batch):
    source = """
        import functools, ptaskd, urllib.parse

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def kind(value):
            return "other"

        kind.register(int, lambda value: "number")

        class Sequence:
            @functools.cached_property
            def tenth(self):
                return self.at(10)

            @functools.lru_cache(maxsize=8)
            def at(self, n):
                return fibonacci(n)

        def look(sequence, imported):
            return sequence, sequence.tenth, sequence.at.cache_info().maxsize, imported is urllib.parse.urlsplit

        with ptaskd.Executor(1) as pool:
            sequence, *seen = pool.submit(look, Sequence(), urllib.parse.urlsplit).result()
            print(pool.submit(fibonacci, 80).result(), type(sequence) is Sequence, vars(sequence), *seen)
            print(*pool.map(kind, [1, "a"]))
    """
    assert output_of(batch, source) == "23416728348467685 True {'tenth': 55} 55 8 True\nnumber other\n"


def test_module_on_a_relative_path_is_found_and_sees_the_arguments_of_the_script(batch):
    (batch / "lib").mkdir()
    (batch / "lib" / "flags.py").write_text("import sys; GIVEN = sys.argv[1:]\ndef given(): return GIVEN")
    source = """
        import sys, ptaskd
        sys.path += ["lib", "mark of a path hook"]
        import flags

        with ptaskd.Executor(1, cwd="/") as pool:
            print(pool.submit(flags.given).result(), pool.submit(lambda: sys.path[-1]).result())
    """
    assert output_of(batch, source, "--rate", "0.5") == "['--rate', '0.5'] mark of a path hook\n"
