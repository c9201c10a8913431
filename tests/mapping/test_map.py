"""`ptaskd map` in the foreground, as a user runs it."""

import shlex
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from harness import until
from terminal import Terminal

import ptaskd
from ptaskd.batch.source import READ_AHEAD
from ptaskd.model.options import OPTIONS

ODD_NAMES = ["a b", "it's", '"q"', "$(touch ran)", "; touch ran", "*", "-n", "two\nlines", "\udcff", "{}", ""]
ONLY_FOR_A_POOL = {
    "queue": "other",
    "priority": "1",
    "after": "1",
    "after_any": "1",
    "unique": "key",
    "needs": "gpu=1",
    "clean_env": None,
}


def recorded(batch):
    return ptaskd.Client(batch / "record").list()


def wait_until_recorded(batch, task):
    until(lambda: batch.run("-C", "record", "show", task, code=None).returncode == 0, f"task {task}")


def refusal(batch, *arguments, **options):
    done = batch.run("map", *arguments, code=2, **options)
    [line] = done.stderr.splitlines()
    assert done.stdout == ""
    return line


@pytest.mark.parametrize("template", [["printf", r"[%s]\0"], [r"printf '[%s]\0' {} | cat"]])
def test_each_item_reaches_its_command_unchanged(batch, template):
    done = batch.run("map", "-k", *template, ":::", *ODD_NAMES)
    assert (done.stdout, done.stderr) == ("".join(f"[{name}]\0" for name in ODD_NAMES), "")
    assert not (batch / "ran").exists()


def test_options_after_the_first_word_belong_to_the_template(batch):
    done = batch.run("map", "-k", "printf", "%s,", "-j", "--help", "--", ":::", "-k", "--submit")
    assert done.stdout == "-j,--help,--,-k,-j,--help,--,--submit,"


def test_without_a_template_the_items_are_commands(batch):
    assert batch.run("map", "-k", input="echo a | tr a b\necho c\n").stdout == "b\nc\n"


@pytest.mark.parametrize("arguments", [["touch", "ran"], ["touch", "ran", ":::"], ["-X", "touch", "ran"], []])
def test_no_input_gives_no_task(batch, arguments):
    done = batch.run("map", *arguments, input="")
    assert (done.stdout, done.stderr) == ("", "")
    assert not (batch / "ran").exists()


@pytest.mark.parametrize("flag", ["-j3", "-P3"])
def test_workers_run_at_once(batch, gate, flag):
    with batch.spawn("map", flag, gate.command + "; echo {%} {}", ":::", *"aaa") as process:
        gate.wait_until_reached(3)
        gate.open()
        assert sorted(process.communicate()[0].splitlines()) == [b"1 a", b"2 a", b"3 a"]


@pytest.mark.parametrize("flag", [["-n", "4"], ["-n4"], ["-0n4"]])
def test_n_is_refused_with_both_of_its_meanings(batch, flag):
    said = refusal(batch, *flag, "echo", ":::", "a")
    assert "-j 4" in said and "--max-args 4" in said


def test_a_failure_is_named_and_the_other_items_run(batch):
    done = batch.run("map", "-k", "echo {}; exit {}", ":::", 0, 3, 0, code=1)
    assert done.stdout == "0\n3\n0\n"
    assert "echo 3; exit 3" in done.stderr and "2 succeeded, 1 failed" in done.stderr


def test_tasks_start_before_stdin_ends_and_do_not_read_it(batch):
    with batch.spawn("map", "cat; echo {}", stdin=subprocess.PIPE, bufsize=0) as process:
        for line in (b"first\n", b"second\n"):
            process.stdin.write(line)
            assert process.stdout.readline() == line
        process.stdin.close()
        assert process.stdout.read() == b""  # a reader that leaves sooner would end the batch with 141
    assert process.returncode == 0


def test_a_bad_line_of_a_pipe_fails_the_batch_and_the_others_run(batch):
    done = batch.run("map", "-k", "echo", input="a\nb\0c\nd\n", code=1)
    assert done.stdout == "a\nd\n" and "line 2" in done.stderr


@pytest.mark.parametrize("grouping", [[], ["--max-args", 2]])
def test_a_line_that_lacks_a_column_fails_alone(batch, grouping):
    done = batch.run("map", "-k", *grouping, "--colsep", ",", "echo", "{2}", input="a,b\nc\nd,e\n", code=1)
    assert done.stdout.split() == ["b", "e"] and "input 2 has no column 2" in done.stderr


def test_a_command_that_is_too_long_fails_alone(batch):
    done = batch.run("map", "echo {} {} | wc -c", input=f"{'x' * 600_000}\nab\n", code=1)
    assert done.stdout == "6\n" and "input 1 is refused: it is longer than 1 MiB" in done.stderr


def test_a_billion_inputs_are_read_only_a_little_ahead(batch, gate):
    arguments = ("-j1", "--record", "record", "--grid", "n=1..1000000000", gate.command + "; : {n}")
    with batch.spawn("map", *arguments) as process:
        gate.wait_until_reached()
        wait_until_recorded(batch, READ_AHEAD)
        gate.let_through(20)
        gate.wait_until_reached(21)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 128 + signal.SIGINT
    assert READ_AHEAD <= len(recorded(batch)) <= READ_AHEAD + 1000


def test_full_commands_take_every_item_once(batch):
    items = [f"{number:0100}" for number in range(5000)]
    done = batch.run("map", "-k", "-j2", "-X", "echo", input="\n".join(items))
    assert done.stdout.split() == items and len(done.stdout.splitlines()) <= 6


def test_blocks_are_numbered_and_end_where_items_end(batch):
    done = batch.run("map", "-k", "--pipe", "-0", "--block", 4, "echo {#}; cat", input="a\nb\0c\nd\0")
    assert done.stdout == "1\na\nb\0" + "2\nc\nd\0"


def test_grids_and_sheets_combine_in_the_order_given(batch):
    (batch / "sheet.csv").write_text("b\nx\ny\n")
    done = batch.run("map", "--dry-run", "--grid", "a=1,2", "--csv", "sheet.csv", "--grid", "c=3", "echo", ":::", "z")
    assert done.stdout.splitlines() == ["echo 1 x 3 z", "echo 1 y 3 z", "echo 2 x 3 z", "echo 2 y 3 z"]


def test_named_inputs_become_params(batch):
    (batch / "sheet.csv").write_text("sample,dose\ns1,007\n")
    sources = ("--csv", "sheet.csv", "--grid", "seed=1..2")
    batch.run("map", "--record", "record", "--param", "trial=first", *sources, "true {sample}", ":::", "unnamed")
    assert [task.params for task in recorded(batch)] == [
        {"trial": "first", "sample": "s1", "dose": "007", "seed": seed} for seed in "12"
    ]


@pytest.mark.parametrize("template", [["printf", "[%s]"], ["printf [%s] \"{}\" '{}' | cat"]])
def test_a_dry_run_prints_commands_that_do_the_same(batch, template):
    arguments = (*template, ":::", *ODD_NAMES)
    script = batch.run("map", "--dry-run", *arguments).stdout
    assert batch.shell(script) == batch.run("map", "-k", *arguments).stdout


def test_a_dry_run_runs_and_records_nothing(batch):
    assert batch.run("map", "--dry-run", "--record", "record", "touch", ":::", "a").stdout == "touch a\n"
    assert not list(batch.directory.iterdir())


@pytest.mark.parametrize("template", ["greet", "greet {}", "'greet {} | cat'"])
def test_an_exported_function_is_called(batch, template):
    script = f"greet() {{ echo \"hello [$1]\"; }}; export -f greet; ptaskd map -k {template} ::: 'a b' '$x'"
    assert batch.shell(script) == "hello [a b]\nhello [$x]\n"


def test_a_shell_that_would_misread_the_items_is_refused(batch):
    assert "several words" in refusal(batch, "--shell", "python3", "print({})", ":::", "a")
    assert batch.run("map", "--shell", "sh", "echo {} | cat", ":::", "it's").stdout == "it's\n"
    function = {"BASH_FUNC_greet%%": "() { echo hello; }"}
    assert "only bash" in refusal(batch, "--shell", "sh", "greet", ":::", "a", env=function)


def test_task_options_apply_in_the_foreground(batch):
    (batch / "below").mkdir()
    options = ("--name", "probe", "--env", "K=v", "--cwd", "below", "--ok-exit", "0,3", "--delay", "0.3s")
    retries = ("--retries", 1, "--retry-delay", 0)
    template = 'echo "$K ${PWD##*/}" {}; exit $((PTASKD_ATTEMPT + 1))'
    assert batch.run("map", "--record", "record", *options, *retries, template, ":::", "a").stdout == "v below a\n"
    [task] = recorded(batch)
    assert (task.name, task.attempts, task.exit_code) == ("probe", 2, 3)
    assert "timeout" in batch.run("map", "--timeout", "0.1", "sleep", ":::", 600, code=1).stderr


def test_a_delay_counts_from_the_start_of_the_batch(batch):
    began = time.time()
    with batch.spawn("map", "--record", "record", "--delay", "1h", "echo", stdin=subprocess.PIPE, bufsize=0) as process:
        for task in (1, 2):
            process.stdin.write(b"item\n")
            wait_until_recorded(batch, task)
        process.terminate()
    with closing(sqlite3.connect(batch / "record/.ptaskd/tasks.db")) as store:
        [(due,)] = store.execute("SELECT DISTINCT due_at FROM tasks")
    assert began + 3600 < due < time.time() + 3600


@pytest.mark.parametrize("name", ONLY_FOR_A_POOL)
def test_options_for_a_pool_are_refused_with_the_reason(batch, name):
    flag = f"--{name.replace('_', '-')}"
    said = refusal(batch, flag, *filter(None, [ONLY_FOR_A_POOL[name]]), "echo", ":::", "a")
    assert flag in said and "a batch" in said and "add --submit" in said


def test_every_task_option_is_a_flag(batch):
    shown = batch.run("map", "--help").stdout
    assert [name for name, each in OPTIONS.items() if f"--{each.flag or name.replace('_', '-')} " not in shown] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-args", "0", "echo"], "--max-args: 0 is not a whole number"),
        (["-j", "many", "echo"], "--workers"),
        (["--retries", "x", "echo"], "--retries"),
        (["--resume", "echo"], "add --record"),
        (["echo", "{}", "|", "cat"], "one word"),
        (["-I{}", "echo", "{}"], "map has no -I; write {} for the item"),
        (["-k", "--halt", "now,fail=1", "echo"], "use --fail-fast"),
        (["--jobs=2", "echo"], "use -j N"),
        (["echo {}", "-j2"], "options before the template"),
        (["--grid", "n=1", "n=2", "n=3", "echo {n}"], "n=1..10, without braces"),
        (["--block", "1M", "cat"], "add --pipe"),
        (["--pipe", "--block", "0", "cat"], "at least one byte"),
        (["--pipe", "cat", "::::", "file"], "< FILE"),
        (["--pipe", "-X", "cat"], "use --block"),
        (["--pipe", "cat {}"], "blocks on stdin"),
        (["echo", "::::", "missing"], "cannot read missing"),
    ],
)
def test_a_mistake_is_refused_before_a_record_is_made(batch, arguments, cause):
    record = [] if "--resume" in arguments else ["--record", "record"]
    assert cause in refusal(batch, *record, *arguments, input="a\n")
    assert not (batch / "record").exists()


def test_a_report_has_a_case_for_each_input(batch):
    batch.run("map", "--junit", "report.xml", "exit", ":::", 0, 1, code=1)
    assert 'tests="2" failures="1"' in (batch / "report.xml").read_text()


def test_a_terminal_is_told_that_it_is_being_read_and_gets_no_bar_meanwhile(batch):
    with closing(Terminal(batch)) as terminal:
        (transcript := batch / "transcript").touch()
        terminal.tmux("pipe-pane", f"cat > {shlex.quote(str(transcript))}")
        terminal.type("ptaskd map 'sleep 0.5; echo {} | tr a-z A-Z'", "Enter")  # long enough for a bar to be due
        terminal.expect("until Ctrl-D")
        terminal.type("typed", "Enter")
        until(lambda: b"TYPED" in transcript.read_bytes())
        assert b"typed\r\nTYPED" in transcript.read_bytes()
        terminal.press("C-d")
        terminal.expect("1 succeeded")


def test_a_terminal_is_told_of_an_option_among_the_items(batch):
    with closing(Terminal(batch)) as terminal:
        terminal.type("ptaskd map echo ::: -5 -j 2", "Enter")
        terminal.expect("took -j as an item")
        terminal.expect("3 succeeded")
    assert batch.run("map", "echo", ":::", "-j").stderr == ""


def test_the_shell_completes_the_command_its_flags_and_file_names(batch):
    def offered(line):
        variables = {"_PTASKD_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return batch.run(env=variables).stdout.split()

    assert offered("ptaskd ma") == ["plain,map"]
    assert offered("ptaskd map -n 1 --gri") == ["plain,--grid"]
    assert offered("ptaskd map --csv sa") == ["file,sa"]
    assert offered("ptaskd map gzip ::: lo") == ["file,lo"]
