"""A JUnit report: one test case for each task. It is valid XML whatever the tasks are called or print."""

import os
import re
import sqlite3
from collections import Counter
from contextlib import closing
from functools import cached_property
from xml.etree.ElementTree import Element, SubElement, tostring

from ptaskd.errors import PtaskdError, UsageError
from ptaskd.model.escaping import printable
from ptaskd.model.task import State, Task
from ptaskd.report import text
from ptaskd.system.files import is_deleted

MOST_OUTPUT = 1 << 20
"""The bytes of each stream that a case keeps. Programs that read these files fail on much more."""

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_TABLES = """
    PRAGMA temp_store = FILE;
    CREATE TABLE cases (id INTEGER PRIMARY KEY, name TEXT, seconds REAL, content BLOB);
    CREATE INDEX cases_by_name ON cases (name);
    CREATE TABLE numbered (id INTEGER PRIMARY KEY, name TEXT)"""
_IN_ORDER = """
    SELECT coalesce(numbered.name, cases.name), seconds, content FROM cases LEFT JOIN numbered USING (id) ORDER BY id"""


class Report:
    """Only `close` writes the file, because the totals come first, and equal names must be numbered."""

    def __init__(self, path: str, suite: str) -> None:
        if suite != "-" and os.path.exists(path) and os.path.samefile(path, suite):
            raise UsageError(f"--junit: the report would overwrite {suite}, the batch's input; name another file")
        try:
            self._file = open(path, "wb")  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"--junit: cannot write {path}: {error.strerror}; name another file") from None
        self._suite = printable(os.path.basename(suite)) if suite != "-" else "stdin"
        self._totals = Counter(tests=0, failures=0, errors=0, skipped=0)
        self._seconds = 0.0

    def add(self, task: Task, stdout: bytes, stderr: bytes) -> None:
        seconds = (task.finished_at - task.started_at).total_seconds() if task.started_at and task.finished_at else 0
        case = Element("testcase")
        if task.state is State.FAILED:
            failure = SubElement(case, "failure", type=str(task.reason), message=printable(task.error or ""))
            failure.text = text.command_of(task)
            self._totals["failures"] += 1
        elif task.state is not State.SUCCEEDED:
            SubElement(case, "skipped", message="it did not run to its end")
            self._totals["skipped"] += 1
        for tag, content in (("system-out", stdout), ("system-err", stderr)):
            if content:
                decoded = content.decode(errors="backslashreplace")
                SubElement(case, tag).text = _NOT_IN_XML.sub(lambda match: printable(match[0]), decoded)
        content = b"".join(tostring(child, "utf-8") for child in case)
        try:
            self._cases.execute(
                "INSERT OR REPLACE INTO cases VALUES (?, ?, ?, ?)", (task.id, text.label_of(task), seconds, content)
            )
        except sqlite3.Error as error:
            raise _no_room(error) from None
        self._totals["tests"] += 1
        self._seconds += seconds

    def close(self) -> None:
        totals = {name: str(count) for name, count in self._totals.items()}
        suite = Element("testsuite", totals, name=self._suite, time=f"{self._seconds:.3f}")
        try:
            with self._file, closing(self._cases):
                self._file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n%s\n' % _start_tag(suite))
                self._number_repeated_names()
                for name, seconds, content in self._cases.execute(_IN_ORDER):
                    case = Element("testcase", name=name, classname=self._suite, time=f"{seconds:.3f}")
                    self._file.write(b"%s%s</testcase>\n" % (_start_tag(case), content))
                self._file.write(b"</testsuite>\n</testsuites>\n")
                if is_deleted(self._file.fileno()):
                    raise PtaskdError(f"--junit: {self._file.name} was deleted while the batch ran; the report is lost")
        except OSError as error:
            raise PtaskdError(f"--junit: cannot write {self._file.name}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise _no_room(error) from None

    @cached_property
    def _cases(self) -> sqlite3.Connection:
        """A database without a name is a temporary file, so any number of cases takes the same memory."""
        cases = sqlite3.connect("")
        cases.executescript(_TABLES)
        return cases

    def _number_repeated_names(self) -> None:
        """The first case keeps a repeated name. The others get (2), (3) and so on, skipping names that are taken."""
        previous, number = None, 1
        for task, name in self._cases.execute("SELECT id, name FROM cases ORDER BY name, id"):
            if name != previous:
                previous, number = name, 1
                continue
            number += 1
            while self._cases.execute("SELECT 1 FROM cases WHERE name = ?", (f"{name} ({number})",)).fetchone():
                number += 1
            self._cases.execute("INSERT INTO numbered VALUES (?, ?)", (task, f"{name} ({number})"))


def _start_tag(element: Element) -> bytes:
    return tostring(element, "unicode", short_empty_elements=False).removesuffix(f"</{element.tag}>").encode()


def _no_room(error: sqlite3.Error) -> PtaskdError:
    return PtaskdError(f"--junit: cannot keep the cases in a temporary file ({error}); make room in $TMPDIR")
