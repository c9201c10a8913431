"""Three sizes of the suite: `--quick`, the default, and `--all`.

The default has to fit the time of CI. It leaves out the tests that are marked `long`, which check the scripts that
measure ptaskd, or compare it with other programs. In the folders of `THIN_LAYERS` it also leaves out the second run of
a test that runs on both stores, since the tests of the store and of the pool cover what differs on PostgreSQL.

`--quick` also leaves out the slow folders and whatever needs PostgreSQL. Of the tests that start ptaskd it keeps the
first few of each file, so a file should begin with its common case.
"""

from collections import Counter

THIN_LAYERS = {"cli", "web"}
SLOW_FOLDERS = {"compat", "faults", "project"}
POOL_TESTS_PER_FILE = 1


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a small part of the tests")
    parser.addoption("--all", action="store_true", help="also run the tests that take too long for CI")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --all")


def pytest_collection_modifyitems(config, items):
    selected = items if config.getoption("all") else [item for item in items if not is_long(item)]
    if config.getoption("quick"):
        selected = list(quick_ones(selected))
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    items[:] = selected


def is_long(item):
    return item.get_closest_marker("long") or (item.path.parent.name in THIN_LAYERS and is_postgres_variant(item))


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
