"""The option `--quick`, which selects tests from every package that together take under a minute.

It leaves out the slow folders and whatever needs PostgreSQL. Of the tests that start ptaskd it keeps the first
few of each file, so a file should begin with its common case. All other tests run.
"""

from collections import Counter

SLOW_FOLDERS = {"compat", "faults", "project"}
POOL_TESTS_PER_FILE = 2


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a part of the tests, in under a minute")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    selected, deselected, pool_tests = [], [], Counter()
    for item in items:
        quick = item.path.parent.name not in SLOW_FOLDERS and not needs_postgres(item)
        if quick and "make_pool" in item.fixturenames:
            pool_tests[item.path] += 1
            quick = pool_tests[item.path] <= POOL_TESTS_PER_FILE
        (selected if quick else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def needs_postgres(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "server" in item.fixturenames or "postgres" in parameters
