"""On a machine that lacks something, a command says in one sentence what it is and what to do."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from harness import PTASKD, require

SECCOMP = """
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

__attribute__((constructor)) static void refuse(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, __NR_%(call)s, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, %(field)s)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, %(value)s, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | %(error)s),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        abort();
}
"""
WITHOUT_FUNCTION = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

void *dlsym(void *library, const char *name) {
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return real(library, strcmp(name, "%s") ? name : "a_function_that_no_library_has");
}
"""
WITHOUT_HARD_LINKS = """
#include <errno.h>
int link(void) { errno = EPERM; return -1; }
int linkat(void) { errno = EPERM; return -1; }
"""
WITH_LOST_WAKE_UPS = """
#define _GNU_SOURCE
#include <dlfcn.h>

int epoll_wait(int poller, void *events, int most, int timeout) {
    static int calls;
    int (*real)(int, void *, int, int) = dlsym(RTLD_NEXT, "epoll_wait");
    return calls++ ? 0 : real(poller, events, most, timeout);
}
"""
OLD_SQLITE = 'const char *sqlite3_libversion(void) { return "3.31.1"; }'
COMMANDS = [("start",), ("run", "-")]


def refusing(call, error, field="nr", value=None):
    """C that makes the kernel refuse a system call, or only those calls in which an argument has a value."""
    return SECCOMP % {"call": call, "error": error, "field": field, "value": value or f"__NR_{call}"}


@pytest.fixture
def preload(tmp_path):
    """Compiles C, and returns the environment in which a command loads it."""

    def build(source):
        compiler, library = require(shutil.which("cc"), "a C compiler"), tmp_path / "preload.so"
        subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source.encode(), check=True)
        return {"LD_PRELOAD": str(library)}

    return build


def in_namespaces(pool, script, *flags, code):
    """What a script prints on either stream, with mounts of its own. `ptaskd` is the command under test."""
    unshare = ["unshare", "--mount", *flags, *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    script = f'set -e; ptaskd() {{ {shlex.join(PTASKD)} "$@"; }}; {script}'
    return pool.shell(f"{shlex.join([*unshare, 'bash', '-c', script])} 2>&1 </dev/null", code=code)


def assert_one_sentence(said, *words):
    assert said.startswith("ptaskd: ") and said.count("\n") == 1, said
    assert [word for word in words if word not in said] == [], said


@pytest.mark.parametrize(
    ("source", "cause", "remedy"),
    [
        pytest.param(source, cause, remedy, id=cause)
        for source, cause, remedy in [
            (refusing("pidfd_open", "ENOSYS"), "pidfd_open", "Linux 5.14"),
            (refusing("pidfd_open", "EPERM"), "Operation not permitted", "seccomp"),
            (refusing("pidfd_send_signal", "EPERM"), "pidfd_send_signal", "seccomp"),
            (refusing("memfd_create", "ENOSYS"), "system call memfd_create", "seccomp"),
            (refusing("prctl", "EPERM", "args[0]", "PR_GET_CHILD_SUBREAPER"), "prctl", "seccomp"),
            (refusing("epoll_ctl", "EINVAL"), "epoll", "Linux 5.14"),
            (WITH_LOST_WAKE_UPS, "every write to a pipe", "Linux 5.14"),
            (WITHOUT_FUNCTION % "memfd_create", "no memfd_create", "glibc 2.29"),
            (WITHOUT_FUNCTION % "posix_spawn_file_actions_addchdir_np", "addchdir_np", "glibc 2.29"),
            (OLD_SQLITE, "SQLite 3.31.1", "3.34 or later"),
            (refusing("mknodat", "EPERM"), "FIFOs", "local filesystem"),
            (WITHOUT_HARD_LINKS, "hard links", "local filesystem"),
            (refusing("flock", "ENOSYS"), "flock", "local filesystem"),
            (refusing("fcntl", "ENOLCK", "args[1]", "F_SETLK"), "record locks", "local filesystem"),
            (refusing("splice", "EINVAL"), "splice", "local filesystem"),
            (refusing("fallocate", "ENOSYS"), "fallocate", "local filesystem"),
            (refusing("mmap", "ENODEV", "args[3]", "MAP_SHARED"), "shared memory maps", "local filesystem"),
        ]
    ],
)
def test_start_and_run_name_what_is_missing_and_leave_nothing(batch, preload, source, cause, remedy):
    env = preload(source)
    for command in COMMANDS:
        assert_one_sentence(batch.run(*command, input="touch ran\n", env=env, code=1).stderr, cause, remedy)
        assert list(batch.directory.iterdir()) == []


def test_a_filesystem_without_fallocate_works_since_the_c_library_makes_up_for_it(batch, preload):
    env = preload(refusing("fallocate", "EOPNOTSUPP"))
    assert batch.run("run", "-", input="echo hello\n", env=env).stdout == "hello\n"


@pytest.mark.parametrize("call", ["pidfd_open", "pidfd_send_signal"])
def test_commands_that_cannot_signal_leave_a_running_pool_alone(pool, gate, preload, call):
    pool.start()
    task = pool.submit(gate.command)
    gate.wait_until_reached()
    env = preload(refusing(call, "EPERM"))
    for command in ("stop", "restart"):
        assert_one_sentence(pool.run(command, env=env, code=1).stderr, call, "seccomp")
    assert "OK: 2/2" in pool.run("status", env=env).stdout
    gate.open()
    pool.reach(task, "succeeded")
    assert len(gate.pids()) == 1


def test_restart_does_not_stop_a_pool_that_it_could_not_start_again(pool, preload):
    pool.start()
    supervisor = pool.supervisor()
    assert_one_sentence(pool.run("restart", env=preload(OLD_SQLITE), code=1).stderr, "SQLite 3.31.1")
    assert pool.supervisor() == supervisor


@pytest.mark.parametrize("module", ["_sqlite3", "_ctypes"])
def test_a_python_that_was_built_without_a_module(pool, module):
    program = f"import sys; sys.modules[{module!r}] = None; from ptaskd.__main__ import main; main()"
    for command in COMMANDS:
        said = pool.shell(f"{shlex.join([sys.executable, '-c', program, *command])} 2>&1 </dev/null", code=1)
        assert_one_sentence(said, "cannot import", module)


@pytest.mark.parametrize("command", ["start", "run -"])
@pytest.mark.parametrize(
    ("preparation", "flags", "cause"),
    [
        ("mount -t tmpfs none /proc", (), "/proc is not mounted"),
        ("true", ("--pid", "--fork"), "another PID namespace"),
        ("mount -t proc -o subset=pid proc /proc", ("--pid", "--fork"), "boot_id is hidden"),
    ],
    ids=["missing", "foreign", "partial"],
)
def test_an_unusable_proc(pool, command, preparation, flags, cause):
    assert_one_sentence(in_namespaces(pool, f"{preparation}; ptaskd {command}", *flags, code=1), cause, "mount")


@pytest.mark.parametrize("kind", ["nfs4", "fuse.sshfs", "ext4"])
def test_only_a_network_filesystem_gets_a_warning_and_the_work_goes_on(pool, kind):
    """The mount table that each command reads calls the pool's tmpfs something else."""
    said = in_namespaces(
        pool,
        f"""mkdir 'a share'; mount -t tmpfs share 'a share'
        sed 's/ - tmpfs share / - {kind} server:share /' /proc/self/mountinfo > mounts
        disguised() (mount --bind mounts /proc/$BASHPID/mountinfo; exec {shlex.join(PTASKD)} "$@")
        disguised -C 'a share' start -n 1
        ptaskd -C 'a share' submit --wait 'echo in a pool'
        ptaskd -C 'a share' stop
        echo 'echo in a batch' | disguised run --record 'a share/new/record' -""",
        code=0,
    )
    assert "in a pool\n" in said and "in a batch\n" in said
    assert said.count(f"is on a network filesystem ({kind})") == (0 if kind == "ext4" else 2)
