"""A `logs -f` of the release follows a task that today's code runs."""

import pytest
from harness import WAIT_LIMIT, until


@pytest.mark.parametrize("size", [5, 40_000])
def test_follower_of_the_release_prints_each_byte_once(installed, packages, gate, size):
    """Its stderr is large, and so it shows that the follower has looked at the files while the task runs."""
    installed.install_today()
    installed.start(workers=1)
    installed.write(f"echo one; head -c 20000 /dev/zero >&2; {gate.command}; head -c {size} /dev/zero")
    until(lambda: installed.run("logs", 1, code=None).stdout == "one\n")
    installed.env["PYTHONPATH"] = str(packages.release.parent)
    with installed.spawn("logs", "-f", 1, bufsize=0) as follower:
        del installed.env["PYTHONPATH"]
        assert follower.stderr.read(1) == b"\0"
        gate.open()
        assert follower.communicate(timeout=WAIT_LIMIT) == (b"one\n" + bytes(size), bytes(19_999))
