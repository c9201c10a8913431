"""The default number of workers honours the CPU quotas of cgroups. No test writes to a real cgroup."""

import os
import shlex
import subprocess
import sys

import pytest
from harness import PTASKD

from ptaskd.system.cpus import cpu_quota

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


def v1(directory, quota, period=100_000):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": period}


def make_process(place, cgroup, filesystem, root, files):
    """The two files of /proc/PID for a process in `cgroup`, with `files` in a mount of the cgroup `root`."""
    point = place / "c groups"
    for name, content in files.items():
        (point / name).parent.mkdir(parents=True, exist_ok=True)
        (point / name).write_text(f"{content}\n")
    escaped = str(point).replace(" ", r"\040")
    (place / "cgroup").write_text(f"{cgroup}\n")
    (place / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4  rw\n31 20 0:27 {root} {escaped} rw,nosuid shared:9 - {filesystem}\n"
    )
    return str(place)


CASES = {
    "own": ("0::/a/b", V2, "/", {"a/b/cpu.max": "200000 100000"}, 2),
    "rounded up": ("0::/a", V2, "/", {"a/cpu.max": "210000 100000"}, 3),
    "below one": ("0::/a", V2, "/", {"a/cpu.max": "1000 100000"}, 1),
    "another period": ("0::/a", V2, "/", {"a/cpu.max": "200000 50000"}, 4),
    "none": ("0::/a", V2, "/", {"a/cpu.max": "max 100000"}, None),
    "ancestor": ("0::/a/b/c", V2, "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
    "tightest": ("0::/a/b", V2, "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
    "sibling and child": ("0::/a", V2, "/", {"b/cpu.max": "100000 100000", "a/b/cpu.max": "100000 100000"}, None),
    "colon in a name": ("0::/a:b", V2, "/", {"a:b/cpu.max": "200000 100000"}, 2),
    "own namespace": ("0::/", V2, "/", {"cpu.max": "200000 100000"}, 2),
    "below the top of a namespace": ("0::/init.scope", V2, "/", {"cpu.max": "200000 100000"}, 2),
    "outside its namespace": ("0::/../other", V2, "/", {"cpu.max": "200000 100000"}, None),
    "version 1": ("5:cpuset:/x\n4:cpu,cpuacct:/a/b\n0::/", V1, "/", v1("a", 150_000) | v1("a/b", -1), 2),
    "version 1, none": ("4:cpu,cpuacct:/a", V1, "/", v1(".", -1) | v1("a", -1), None),
    "version 1, a container's mount": ("4:cpu,cpuacct:/docker/1", V1, "/docker/1", v1(".", 400_000), 4),
    "another container's mount": ("4:cpu,cpuacct:/docker/12", V1, "/docker/1", v1(".", 400_000), None),
    "another controller": ("4:cpu:/\n5:cpuset:/", "cgroup cgroup rw,cpuset", "/", v1(".", 100_000), None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_quota(tmp_path, case):
    *process, expected = CASES[case]
    assert cpu_quota(make_process(tmp_path, *process)) == expected


def test_a_kernel_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(str(tmp_path)) is None


@pytest.mark.parametrize(
    ("quota", "flags", "expected"),
    [(1, "", 1), (1, "-n 3", 3), (5000, "", len(os.sched_getaffinity(0)))],
    ids=["a quota", "a flag beats it", "above the CPUs"],
)
def test_a_pool_starts_as_many_workers_as_its_quota_allows(pool, tmp_path, quota, flags, expected):
    """In a mount namespace, the command's own files in /proc are covered by ours."""
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    place = shlex.quote(make_process(tmp_path, "0::/", V2, "/", {"cpu.max": f"{quota}00000 100000"}))
    script = f"""set -e
        for file in cgroup mountinfo; do mount --bind {place}/$file /proc/$$/$file; done
        exec {shlex.join(PTASKD)} start --foreground {flags}"""
    with subprocess.Popen([*unshare, "bash", "-c", script], env=pool.env, stderr=subprocess.PIPE, text=True) as process:
        try:
            started = next(line for line in process.stderr if " started with " in line)
            assert f" started with {expected} worker" in started
        finally:
            process.terminate()


def test_commands_that_need_no_default_do_not_work_it_out(pool):
    pool.start(workers=None)
    for command in ("status", "submit true", "list"):
        imports = pool.shell(f"{shlex.quote(sys.executable)} -X importtime -m ptaskd {command} 2>&1")
        assert "ptaskd.config.settings" in imports and "ptaskd.system.cpus" not in imports
