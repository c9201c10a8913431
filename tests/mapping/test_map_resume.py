"""`ptaskd map --record --resume` runs what has changed or has not succeeded, and nothing else."""

import signal

import pytest
from harness import until

GROUPINGS = [[], ["-X"], ["--max-args", 3]]


def resume(batch, *arguments, **options):
    return batch.run("map", "-k", "-j2", "--record", "record", "--resume", *arguments, **options)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_only_new_and_changed_items_run(batch, grouping):
    assert resume(batch, *grouping, "echo", ":::", *"abcde").stdout.split() == [*"abcde"]
    done = resume(batch, *grouping, "echo", ":::", *"xabCdyez")
    assert done.stdout.split() == [*"xCyz"] and "4 succeeded before" in done.stderr
    assert resume(batch, *grouping, "echo", ":::", *"zyxedcCba").stdout == ""


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_changed_template_runs_every_item_again(batch, grouping):
    resume(batch, *grouping, "echo {}", ":::", *"abc")
    assert resume(batch, *grouping, "echo {}.gz", ":::", *"abc").stdout.split() == ["a.gz", "b.gz", "c.gz"]


def test_changed_options_run_the_items_again(batch):
    resume(batch, "-X", "--env", "K=1", "echo", ":::", *"abc")
    assert resume(batch, "-X", "--env", "K=2", "echo", ":::", *"abc").stdout.split() == [*"abc"]


def test_the_grouping_may_change(batch):
    items = []
    for number, grouping in enumerate([*GROUPINGS, []]):
        items += (new := [f"a{number}", f"b{number}", f"c{number}"])
        assert resume(batch, *grouping, "echo", input="\n".join(items)).stdout.split() == new


def test_all_items_of_a_failed_command_run_again(batch):
    for name in "abd":
        (batch / name).write_text(name)
    assert resume(batch, "--max-args", 2, "cat", ":::", *"abcd", code=1).stdout == "abd"
    (batch / "c").write_text("c")
    assert resume(batch, "--dry-run", "--max-args", 2, "cat", ":::", *"abcd").stdout == "cat c d\n"
    assert resume(batch, "--max-args", 2, "cat", ":::", *"abcd").stdout == "cd"


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_repeated_items_are_counted(batch, grouping):
    resume(batch, *grouping, "echo", ":::", *"aab")
    assert resume(batch, *grouping, "echo", ":::", *"aaaab").stdout.split() == ["a", "a"]


def test_a_numbered_file_is_not_overwritten_when_items_are_added(batch):
    resume(batch, "--max-args", 2, "echo {} > part-{#}", ":::", *"abc")
    resume(batch, "--max-args", 2, "echo {} > part-{#}", ":::", *"abcde")
    assert batch.shell("cat part-*") == "a b\nc\nd e\n"


def test_a_corrected_row_of_a_sheet_runs_alone(batch):
    (batch / "sheet.csv").write_text("sample,dose,note\na,1,\nb,2,\n")
    resume(batch, "--csv", "sheet.csv", "echo {sample} {dose}")
    (batch / "sheet.csv").write_text("sample,dose,note\na,1,checked\nb,20,\n")
    assert resume(batch, "--csv", "sheet.csv", "echo {sample} {dose}").stdout == "b 20\n"


def test_only_changed_blocks_run(batch):
    assert resume(batch, "--pipe", "--block", 2, "cat", input="a\nb\nc\n").stdout == "a\nb\nc\n"
    assert resume(batch, "--pipe", "--block", 2, "cat", input="a\nB\nc\nd\n").stdout == "B\nd\n"


def test_full_commands_of_short_items_resume(batch):
    numbers = [str(number) for number in range(40_000)]
    resume(batch, "-X", "true", input="\n".join(numbers[:-1]))
    assert resume(batch, "--dry-run", "-X", "true", input="\n".join(numbers)).stdout == "true 39999\n"


def test_a_killed_batch_goes_on_from_its_last_success(batch, gate):
    arguments = ("-j1", "--record", "record", "--resume", "--max-args", 2, gate.command + "; echo {} >> done")
    with batch.spawn("map", *arguments, ":::", *"abcde") as process:
        gate.let_through()
        gate.wait_until_reached(2)
        process.send_signal(signal.SIGKILL)
    until(lambda: not batch.processes())
    gate.open()
    batch.run("map", *arguments, ":::", *"abcdef")
    assert (batch / "done").read_text() == "a b\nc d\ne f\n"
