"""The release and today's code, installed in turn at one path, and pools that run from there.

These tests outlive the internals, so they use only the commands, `ptaskd.Client` and SQL.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import psycopg
from harness import Pool, kill, require

import ptaskd

RELEASE = "24094c0"
REPOSITORY = Path(__file__).resolve().parents[2]
RELEASE_IMPORTS = ("click", "daemon", "filelock", "psutil", "psycopg", "rich")
CAN_RUN_THE_RELEASE = """
import os, select, signal, sys
os.pidfd_open, os.memfd_create, signal.pidfd_send_signal, select.EPOLLEXCLUSIVE
assert sys.version_info >= (3, 11)
"""


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


class Packages:
    """Both packages, compiled, and their dependencies, for a Python on which the release can start."""

    def __init__(self, directory):
        git = ["git", "-c", f"safe.directory={REPOSITORY}", "-C", REPOSITORY]
        require(succeeds(*git, "cat-file", "-e", RELEASE), f"git, with commit {RELEASE} in its history,")
        pythons = (each for each in (sys.executable, "/usr/bin/python3") if succeeds(each, "-c", CAN_RUN_THE_RELEASE))
        self.python = require(next(pythons, None), "a Python that has os.pidfd_open")
        self.release, self.today = directory / "release/ptaskd", directory / "today/ptaskd"
        self.release.parent.mkdir()
        archive = subprocess.check_output([*git, "archive", RELEASE, "ptaskd", "pyproject.toml"])
        subprocess.run(["tar", "-x", "-C", self.release.parent], input=archive, check=True)
        shutil.copytree(Path(ptaskd.__file__).parent, self.today)
        subprocess.run([self.python, "-m", "compileall", "-q", self.release, self.today], check=True)
        self.dependencies = self._find_dependencies() or self._install_dependencies(directory / "dependencies")

    def _find_dependencies(self):
        """Those of the tests serve, if the Python is the same."""
        found = [find_spec(name) for name in RELEASE_IMPORTS]
        if self.python != sys.executable or not all(
            each and each.origin for each in found
        ):  # tests/daemon has no origin
            return None
        return {Path(each.origin).parents[1] for each in found}

    def _install_dependencies(self, target):
        wanted = set()
        for tree in (self.release.parent, REPOSITORY):
            project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
            wanted |= {*project["dependencies"], *project["optional-dependencies"]["postgres"]}
        pip = [sys.executable, "-m", "pip", "--python", self.python, "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--target", target, *wanted], check=True)
        return {target}


class InstalledPool(Pool):
    """A pool with a virtual environment of its own, which holds the release at first. `url` names a shared store."""

    def __init__(self, directory, packages, url=None):
        super().__init__(directory)
        self.url = url
        self._packages = packages
        environment = self.directory.with_suffix(".venv")
        subprocess.run([packages.python, "-m", "venv", "--without-pip", environment], check=True)
        [site] = environment.glob("lib/*/site-packages")
        (site / "dependencies.pth").write_text("".join(f"{each}\n" for each in packages.dependencies))
        self.package = site / "ptaskd"
        self._python = environment / "bin/python"
        self.env.pop("PYTHONPATH", None)
        shutil.copytree(packages.release, self.package)
        self.configure("")

    def spawn(self, *arguments, **options):
        options = {"cwd": self.directory, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([self._python, "-m", "ptaskd", *map(str, arguments)], env=self.env, **options)

    def configure(self, settings):
        shared = f'store = "{self.url}"\nhost = "{self.directory.name}"\n' if self.url else ""
        super().configure(shared + settings)

    def uninstall(self):
        shutil.rmtree(self.package)

    def install_today(self):
        """As pip does it: the old files go, and the new ones take their paths."""
        shutil.rmtree(self.package, ignore_errors=True)
        shutil.copytree(self._packages.today, self.package)

    def install_release(self):
        self.uninstall()
        shutil.copytree(self._packages.release, self.package)

    def kill_all(self):
        kill(*(process.pid for process in self.processes()))

    def listed(self):
        """Every task, as the installed command prints it."""
        return [json.loads(line) for line in self.run("list", "--all", "--json").stdout.splitlines()]

    def connect(self):
        if self.url:
            return closing(psycopg.connect(self.url, autocommit=True))
        return closing(sqlite3.connect(self / ".ptaskd/tasks.db", isolation_level=None, timeout=30))

    def sql(self, statement):
        with self.connect() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def locked(self, table, mode):
        """Inside the block, nobody else can write to `table`. `mode` is that of PostgreSQL's lock."""
        with self.connect() as connection:
            connection.execute(f"BEGIN; LOCK {table} IN {mode} MODE" if self.url else "BEGIN IMMEDIATE")
            yield

    def schema(self):
        """All that a migration changes."""
        objects = "SELECT name FROM sqlite_master"
        if self.url:
            objects = """SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace
                         UNION SELECT proname FROM pg_proc WHERE pronamespace = current_schema()::regnamespace"""
        written_by_commands = ("last ", "change ")  # the latest submit, and who changed which tasks
        meta = [row for row in self.sql("SELECT name, value FROM meta") if not row[0].startswith(written_by_commands)]
        return sorted(self.sql(objects)), dict(meta)

    def is_migrated(self):
        return bool(self.sql("SELECT 1 FROM meta WHERE name = 'migrations'"))

    def hosts_free_of_the_release(self):
        return sorted(host for (host,) in self.sql("SELECT host FROM host_code WHERE workers > 1"))


def assert_still_says(new, old):
    """JSON may gain fields, but keeps those that it had."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_still_says(new[name], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_still_says(*pair)
    else:
        assert new == old
