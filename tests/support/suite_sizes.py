"""Three sizes of the suite: `--quick`, the default, and `--all`.

The default has to fit the time of CI. It leaves out the tests that are marked `long`. Of a test that starts ptaskd and
has several variants, it runs the first and the last, or in the folders of `FIRST_VARIANT_ONLY` the first. The examples
of the manual all run.

`--quick` also leaves out the slow folders and whatever needs PostgreSQL. Of the tests that start ptaskd it keeps the
first few of each file, so a file should begin with its common case.
"""

from collections import Counter, defaultdict

FIRST_VARIANT_ONLY = {"batch", "cli", "compat", "daemon", "execution", "faults", "mapping", "pool"}
SLOW_FOLDERS = {"compat", "faults", "project"}
POOL_TESTS_PER_FILE = 1


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a small part of the tests")
    parser.addoption("--all", action="store_true", help="also run the tests that take too long for CI")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --all")


def pytest_collection_modifyitems(config, items):
    selected = items if config.getoption("all") else default_ones(items)
    if config.getoption("quick"):
        selected = list(quick_ones(selected))
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    items[:] = selected


def default_ones(items):
    variants = defaultdict(list)
    for item in items:
        if "make_pool" in item.fixturenames and item.path.parent.name != "project":
            variants[item.path, item.originalname].append(item)
    left_out = set()
    for (path, _), each in variants.items():
        left_out.update(each[1:] if path.parent.name in FIRST_VARIANT_ONLY else each[1:-1])
    return [item for item in items if item not in left_out and not item.get_closest_marker("long")]


def quick_ones(items):
    pool_tests = Counter()
    for item in items:
        if item.path.parent.name in SLOW_FOLDERS or "server" in item.fixturenames or is_postgres_variant(item):
            continue
        if "make_pool" in item.fixturenames:
            pool_tests[item.path] += 1
            if pool_tests[item.path] > POOL_TESTS_PER_FILE:
                continue
        yield item


def is_postgres_variant(item):
    return hasattr(item, "callspec") and "postgres" in item.callspec.params.values()
