import os
import signal
from contextlib import ExitStack, closing

import pytest
from harness import MARK, Gate, Pool, until
from hypothesis import HealthCheck, settings

pytest_plugins = ["stores", "suite_sizes"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """Every process of a test would inherit these from `nohup`, the background of a script, or a container image."""
    os.environ.pop("PYTHONUNBUFFERED", None)  # it splits the lines of a print, and would hide a missing flush
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def outside_any_pool(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PTASKD_") and not name.startswith("PTASKD_TEST_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def make_pool(tmp_path):
    """Makes pools, not yet started, by the name of their directory."""
    with ExitStack() as pools:
        yield lambda name: pools.enter_context(closing(Pool(tmp_path / name)))


@pytest.fixture
def pool(make_pool, monkeypatch):
    """A pool, not yet started. The test runs in its directory, so that tasks from `pool.client` do too."""
    made = make_pool("pool")
    monkeypatch.chdir(made.directory)
    monkeypatch.setenv(MARK, made.mark)
    return made


@pytest.fixture
def gate(tmp_path):
    with closing(Gate(tmp_path / "gate")) as made:
        yield made


@pytest.fixture
def batch(pool, tmp_path):
    """A pool's directory in which batches run. They must leave no temporary file."""
    (scratch := tmp_path / "tmp").mkdir()
    pool.env["TMPDIR"] = str(scratch)
    yield pool
    until(lambda: not pool.processes(), "the batch's processes to go")
    assert not list(scratch.iterdir())
