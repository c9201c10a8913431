"""A JUnit report: one test case a task. It is valid XML whatever the tasks are called or print."""

import os
import re
import shutil
import tempfile
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, tostring

from ptaskd.errors import PtaskdError, UsageError
from ptaskd.report import text
from ptaskd.task import State, Task, printable

MOST_OUTPUT = 1 << 20
"""The bytes of each stream that a case keeps. Readers of these files choke on much more."""

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Report:
    """Cases wait on disk, since the totals come first in the file. `close` writes it."""

    def __init__(self, path: str, suite: str) -> None:
        if suite != "-" and os.path.exists(path) and os.path.samefile(path, suite):
            raise UsageError(f"--junit: the report would overwrite {suite}, the batch's input; name another file")
        try:
            self._file = open(path, "wb")  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"--junit: cannot write {path}: {error.strerror}; name another file") from None
        self._suite = printable(os.path.basename(suite)) if suite != "-" else "stdin"
        self._cases = tempfile.TemporaryFile()  # noqa: SIM115
        self._totals = Counter(tests=0, failures=0, errors=0, skipped=0)
        self._seconds = 0.0

    def add(self, task: Task, stdout: bytes, stderr: bytes) -> None:
        seconds = (task.finished_at - task.started_at).total_seconds() if task.started_at and task.finished_at else 0
        case = Element("testcase", name=text.label_of(task), classname=self._suite, time=f"{seconds:.3f}")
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
        self._cases.write(tostring(case, "utf-8") + b"\n")
        self._totals["tests"] += 1
        self._seconds += seconds

    def close(self) -> None:
        totals = {name: str(count) for name, count in self._totals.items()}
        suite = Element("testsuite", totals, name=self._suite, time=f"{self._seconds:.3f}")
        opening = tostring(suite, "utf-8", short_empty_elements=False).removesuffix(b"</testsuite>")
        try:
            with self._file, self._cases:
                self._file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n%s\n' % opening)
                self._cases.seek(0)
                shutil.copyfileobj(self._cases, self._file)
                self._file.write(b"</testsuite>\n</testsuites>\n")
        except OSError as error:
            raise PtaskdError(f"--junit: cannot write {self._file.name}: {error.strerror}") from None
