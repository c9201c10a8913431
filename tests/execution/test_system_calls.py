"""The thin layers over the kernel and the C library, and the variables of a `--call` process."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from ptaskd.system import libc
from ptaskd.system.descriptors import close_all, is_readable
from ptaskd.system.fork import ForkedChild
from ptaskd.system.process import Process, ProcessTree


def run_python(source):
    """Python's debug allocator overwrites memory as it is freed."""
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    return subprocess.check_output([sys.executable, "-c", source], env=environment, text=True)


def test_spawn_refuses_a_descriptor_that_it_cannot_pass_on():
    with pytest.raises(OSError, match=os.strerror(errno.EBADF)):
        libc.spawn(b"/bin/true", [b"true"], libc.Environment([], 0), b"/", (-1,))


def test_is_readable_takes_any_timeout():
    reader, writer = os.pipe()
    assert not is_readable(reader, -1)
    os.close(writer)
    assert all(is_readable(reader, timeout) for timeout in (0, None, float("inf")))
    os.close(reader)


def test_a_forked_child_starts_isolated():
    kept, other = os.pipe()

    def main(report):
        is_open = [os.path.exists(f"/proc/self/fd/{descriptor}") for descriptor in (kept, other)]
        blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        report({"open": is_open, "blocked": blocked, "session": os.getsid(0)})
        return 7

    with closing(ForkedChild(main, [kept])) as child:
        assert child.read_report() == {"open": [True, False], "blocked": True, "session": child.pid}
    assert os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1]) == 7
    close_all((kept, other))


def test_a_forked_child_that_dies_has_no_report():
    with closing(ForkedChild(lambda report: os._exit(3), [])) as child:
        assert child.read_report() is None
    os.waitpid(child.pid, 0)


def test_descendants_come_once_and_after_their_parents():
    parents = {4: 3, 3: 2, 2: 1, 9: 8, 1: 4}  # a reused PID can make a cycle
    tree = ProcessTree(Process(pid, 0, parent, 0, 0) for pid, parent in parents.items())
    assert [process.pid for process in tree.descendants(1)] == [2, 3, 4]


def test_variables_of_a_call_outlive_python_objects():
    source = """
import os
from ptaskd.execution.runtime.variables import Environment
Environment().enter([b"NAME=value"])
os.system("echo $NAME")
"""
    assert run_python(source) == "value\n"


@pytest.mark.parametrize("preparation", ["", "posix.environ = dict(posix.environ)"])
def test_variables_of_a_call_do_not_depend_on_posix_environ(preparation):
    source = f"""
import os, posix
from ptaskd.execution.runtime.variables import Environment
{preparation}
environment = Environment()
environment.enter([b"NAME=first"])
os.environ["LEFT"] = "over"
environment.enter([b"NAME=second"])
print(os.environ["NAME"], "LEFT" in os.environ, flush=True)
os.system("echo $NAME $LEFT")
"""
    assert run_python(source) == "second False\nsecond\n"
