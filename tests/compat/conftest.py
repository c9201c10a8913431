import fcntl
import os
import pickle
from contextlib import ExitStack, closing

import pytest
from installations import InstalledPool, Packages


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """They take long to install and never change, so the first process of a parallel run makes them for all."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with open(shared / "packages.pickle", "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            pickle.dump(Packages(tmp_path_factory.mktemp("packages")), file)
        file.seek(0)
        return pickle.load(file)


@pytest.fixture
def make_installed(packages, tmp_path):
    """Makes pools, not yet started, that have the release installed."""

    def restore_package(pool):
        if not pool.package.exists():
            pool.install_today()

    with ExitStack() as pools:

        def make(name="pool", url=None):
            pool = pools.enter_context(closing(InstalledPool(tmp_path / name, packages, url)))
            pools.callback(restore_package, pool)
            return pool

        yield make


@pytest.fixture(params=["sqlite", "postgres"])
def installed(request, make_installed):
    """Such a pool, with each kind of store in turn."""
    return make_installed(url=request.getfixturevalue("url") if request.param == "postgres" else None)
