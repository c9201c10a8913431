"""A plain line runs without a shell, and nobody can tell: each case is compared with `bash -c`."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.execution import command
from ptaskd.execution.attempt import run_to_end
from ptaskd.execution.capture import Capture
from ptaskd.execution.launcher import Launcher
from ptaskd.model.task import Claim, Kind

BASH = command.default_shell()
FILES = {
    "bin/args": '#!/bin/sh\nprintf "<%s>" "$0" "$@"\n',
    "bin/no-shebang": 'echo "$0 $1 ${BASH_VERSION:+bash}"; [[ 1 ]]\n',
    "bin/bad-interpreter": "#!/no/such\n",
    "bin/crlf": "#!/bin/sh\r\necho\r\n",
    "bin/binary": "\x7fELF\0\0\0",
    "bin/empty": "",
    "bin/segfault": "#!/bin/sh\nulimit -c 0; kill -SEGV $$\n",
    "bin/shadowed": "#!/bin/sh\necho in bin\n",
    "bin/A=b": "#!/bin/sh\necho impostor\n",
    "bin/%1": "#!/bin/sh\necho impostor\n",
    "own/shadowed": "#!/bin/sh\necho in own\n",
    "here": '#!/bin/sh\necho "$0"\n',
}


def bash_lists(*actions):
    return subprocess.check_output([BASH, "-c", f"compgen {' '.join(actions)}"], env={}, text=True).split()


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = tmp_path_factory.mktemp("place")
    impostors = {f"bin/{word}": FILES["bin/A=b"] for word in bash_lists("-b", "-k") if word != "."}
    for name, content in (FILES | impostors).items():
        (place / name).parent.mkdir(exist_ok=True)
        (place / name).write_text(content)
        (place / name).chmod(0o755)
    (place / "bin/closed").write_text("#!/bin/sh\n")
    (place / "bin/cat").write_text("not executable")
    (place / "bin/ls").mkdir()
    (place / "rc").write_text("echo from rc; args() { echo a function; }\n")
    (place / ".bashrc").write_text("echo from bashrc\n")
    (place / "link").symlink_to(place)
    (place / "own/env").symlink_to(shutil.which("env"))
    return place


@pytest.fixture(scope="module")
def compare(place):
    """Runs a line both ways and requires the same result. In a variable, @ stands for the directory."""
    paths = Paths(place)

    def run(line, **changes):
        chosen = {"PATH": f"{place}/bin:/usr/bin:/bin", "HOME": str(place), "PWD": str(place)} | changes
        variables = {name: value.replace("@", str(place)) for name, value in chosen.items() if value is not None}
        stored = os.fsencode("\0".join(f"{name}={value}" for name, value in variables.items()))
        with closing(Launcher(paths, parse_settings(paths, {}, {}))) as launcher:
            child = launcher.start(Claim(1, 1, "t", 1, "default", Kind.SHELL, line.encode(), {}, stored, {}))
            ours = run_to_end(child, "t", InMemory)
        added = {"DIR": str(place), "TASK_ID": "1", "ATTEMPT": "1", "WORKER": "1", "TOKEN": "t"}
        variables |= {f"PTASKD_{name}": value for name, value in added.items()}
        theirs = subprocess.run(
            [BASH, "-c", "--", line], cwd=place, env=variables, stdin=subprocess.DEVNULL, capture_output=True
        )
        code = -ours.signal if ours.signal else ours.exit_code
        assert (code, ours.stderr) == (theirs.returncode, theirs.stderr), (line, changes)
        assert sorted(ours.stdout.split(b"\0")) == sorted(theirs.stdout.split(b"\0")), (line, changes)

    return run


class InMemory(Capture):
    def __init__(self, stream):
        super().__init__("", stream, None)

    def spill(self):
        pass


def test_a_plain_line_really_has_no_shell(pool, tmp_path):
    (bash := tmp_path / "bash").write_text(f'#!/bin/sh\necho through bash\nexec {BASH} "$@"\n')
    bash.chmod(0o755)
    pool.env = {name: value for name, value in pool.env.items() if not name.startswith(("BASH", "SSH"))}
    pool.start(env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    tasks = pool.finish("basename a/b.c .c", "basename 'a/b'")
    assert [pool.stdout(task) for task in tasks] == ["b\n", "through bash\nb\n"]


def test_builtins_and_keywords_beat_programs_of_the_same_name(compare):
    for word in set(bash_lists("-b", "-k")) - {"times", "time", "suspend", "set", "declare", "typeset", "help"}:
        compare(word)
    assert [word for word in bash_lists("-b", "-k") if command.plain_words(word.encode())] == []


@pytest.mark.parametrize(
    "line",
    [
        *(name.removeprefix("bin/") + " 1" for name in FILES),
        *(f"./{name}" for name in (*FILES, "bin/closed", "bin", "missing", "here/below")),
        *("missing", "closed", "cat /dev/null", "ls rc", "..", "/", "-x", "+x y", "a" * 300),
        *("A=b args", "A+=b args", "args A=b", "args a=~ ~ b:~", " \targs\t a  b ", "args # c", "args *", "args {a,b}"),
        *("echo -e a", "command time", "exec args", "exit 7", "cd own", "env -0", "own/env -0", "args é", "args a\\ b"),
    ],
    ids=lambda line: line[:30],
)
def test_lines(compare, line):
    compare(line)


@pytest.mark.parametrize(
    "changes",
    [
        {"BASH_ENV": "@/rc"},
        {"ENV": "@/rc"},
        {"BASH_FUNC_args%%": '() { echo "exported $1"; }', "BASH_FUNC_env%%": "() { echo no; }"},
        {"SHELLOPTS": "xtrace"},
        {"SHELLOPTS": "keyword"},
        {"EXECIGNORE": "*/args"},
        {"POSIXLY_CORRECT": "1"},
        {"SSH_CLIENT": "a 1 2"},
        {"SSH_CLIENT": "a 1 2", "SHLVL": "1"},
        *({"SHLVL": level} for level in ("", "0", "1", "007", "-2", "x", "999")),
        *({"OLDPWD": old} for old in ("", "/", "/missing", "own", "@/rc")),
        *({"PWD": given} for given in (None, "", "/", ".", "@/link", "@/own/..")),
        *({"PATH": path} for path in (None, "", ":/usr/bin", "own:bin", ".:/bin/", "@/own//:/bin", "~/own:@/bin:/bin")),
        {"_": "stale", "PS1": "$ ", "PS2": "> ", "a.b": "odd", "EMPTY": "", "BYTES": "\udce9\n"},
    ],
    ids=str,
)
def test_environments(compare, changes):
    for line in ("env -0", "args A=b", "shadowed", "here"):
        compare(line, **changes)


def test_allowed_bash_variables_change_nothing(compare):
    for name in set(bash_lists("-v")) - {"PATH"}:
        if command.variables_after_bash({b"PATH": b"/bin", name.encode(): b"7"}, b"/"):
            compare("env -0", **{name: "7"})


@given(st.text("ab1_./+,:@=%- \t" * 4 + "~!^#*?[]{}\\'\"\r\v", max_size=12))
def test_any_words(compare, words):
    compare(f"args {words}")
