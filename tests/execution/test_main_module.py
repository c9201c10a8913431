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


def test_random_generators_and_environment_that_a_script_imports_are_those_of_the_call(batch):
    source = """
        import random, numpy, ptaskd
        from os import environ
        from random import gauss, random as uniform
        from numpy.random import rand

        def draw():
            return uniform(), gauss(), rand()

        def seeded(seed):
            random.seed(seed)
            numpy.random.seed(seed)
            return draw()

        with ptaskd.Executor(1, env={"COLOUR": "red"}) as pool:
            draws = pool.map(lambda function: function(), [draw] * 3)
            print([len(set(column)) for column in zip(*draws)], pool.submit(seeded, 1).result() == seeded(1))
            print(pool.submit(lambda: environ.get("COLOUR")).result())
    """
    assert output_of(batch, source) == "[3, 3, 3] True\nred\n"


def test_classes_keep_their_slots_and_enums_the_attributes_of_their_members(batch):
    source = """
        import dataclasses, enum, typing, ptaskd

        class Pair(typing.NamedTuple):
            sample: object
            hidden: object

        class Planet(enum.Enum):
            EARTH = 6, 1

            def __init__(self, mass, moons):
                self.mass, self.moons = mass, moons

        @dataclasses.dataclass(slots=True)
        class Sample:
            mass: int

        class Hidden:
            __slots__ = ("__mass", "__weakref__")

            def __init__(self, mass):
                self.__mass = mass

            def mass(self):
                return self.__mass

        def weigh(planet, hidden):
            return planet, Pair(Sample(planet.mass), Hidden(hidden.mass() + 1))

        with ptaskd.Executor(1) as pool:
            for planet, (sample, hidden) in pool.map(weigh, [Planet.EARTH] * 2, [Hidden(1), Hidden(2)]):
                print(planet is Planet.EARTH, sample == Sample(6), hidden.mass())
    """
    assert output_of(batch, source) == "True True 2\nTrue True 3\n"


def test_calls_see_what_the_initializer_has_stored_in_a_class(batch):
    source = """
        import ptaskd

        class Worker:
            model, tables, rate = None, {}, 1

            @classmethod
            def load(cls):
                cls.model, cls.tables["words"] = "large", 3

            def run(self):
                return self.model, self.tables, self.rate

        with ptaskd.Executor(1, initializer=Worker.load) as pool:
            print(*pool.submit(Worker().run).result())
            Worker.rate = 2
            print(*pool.submit(Worker.run, Worker()).result())
    """
    assert output_of(batch, source) == "large {'words': 3} 1\nlarge {'words': 3} 2\n"


def test_error_names_the_global_that_cannot_be_pickled(batch):
    source = """
        import functools, sqlite3, ptaskd

        database = sqlite3.connect(":memory:")

        def query():
            return database.execute("select 1")

        def work(*_):
            return query()

        with ptaskd.Executor(1) as pool:
            for call in [work], [functools.partial(work)], [print, work], [print, database, work]:
                notes = getattr(pool.submit(*call).exception(), "__notes__", [])  # newer Pythons add their own
                print(*[note for note in notes if "global '" in note] or ["no note"])
    """
    note = (
        "query() uses the global 'database', which cannot be copied to another process. "
        "Create it in the Executor's initializer instead, or move it and the function to a module that you import.\n"
    )
    assert output_of(batch, source) == note * 3 + "no note\n"


def test_result_from_a_record_has_the_nested_classes_of_this_run(batch):
    source = """
        import enum, ptaskd

        class Model:
            class Kind(enum.Enum):
                LINEAR = 1

            class Score:
                pass

        def fit():
            print("fitting")
            return Model.Kind.LINEAR, Model.Score()

        with ptaskd.Executor(1, record="record") as pool:
            future = pool.submit(fit)
        kind, score = future.result()
        print(kind is Model.Kind.LINEAR, type(score) is Model.Score)
    """
    assert [output_of(batch, source) for _ in range(2)] == ["fitting\nTrue True\n", "True True\n"]
