import shlex

import pytest
from click.testing import CliRunner

from ptaskd.cli.main import ptaskd


def refusal(line):
    done = CliRunner().invoke(ptaskd, shlex.split(line), catch_exceptions=False)
    assert done.exit_code == 2
    return done.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-u add -l build -g slow make -l 4", "-u submit --name build --queue slow make -l 4"),
        ("add 'make > log'", "submit 'make > log'"),
        ("add -- ls -a", "submit -- ls -a"),
        ("kill 3", "cancel 3"),
        ("kill", "cancel --state running"),
        ("kill -s INT 3", "signal INT 3"),
        ("kill -9 3", "signal 9 3"),
        ("log -l 5 3", "logs --tail 5 3"),
        ("-C 'a b' follow 3", "-C 'a b' logs -f 3"),
        ("clean", "prune --all"),
        ("clean -s", "prune --state succeeded"),
        ("parallel 4", "scale 4"),
        ("start 3", "unsuspend 3"),
        ("restart --in-place 3", "retry 3"),
        ("restart --all-failed", "retry --state failed"),
        ("status -g slow", "list --queue slow"),
        ("pause -g slow", "pause slow"),
        ("env set 3 A b", "edit 3 --env A=b"),
        ("add -d 10m make", "submit --delay 10m make"),
        ("add -d make", "submit --after last make"),
        ("-U 3-5", "edit --priority 1 5"),
        ("show 3 4 --json", "list 3 4 --json"),
        ("show --state failed", "list --state failed"),
        ("web 8000", "web --listen 8000"),
        ("backup", "backup pool.tar.gz"),
        ("help submit", "submit --help"),
        ("-u", "-u list"),
        ("-u sleep 2", "-u submit sleep 2"),
        ("-u -L nap sleep 2", "-u submit --name nap sleep 2"),
        ("-u -t 3", "-u logs -f --tail 10 3"),
        ("-u -r", "-u cancel last"),
        ("follow", "logs -f --state running"),
        ("-u -S 4", "-u scale 4"),
        ("-u -C", "-u prune --all"),
        ("list -u", "-u list"),
        ("ls --all -C pool", "-C pool list --all"),
        ("submit -u sort -u", "-u submit sort -u"),
        ("--json list", "list --json"),
        ("lsit --stat=failed", "list --state failed"),
        ("submit --retires 3 make", "submit --retries 3 make"),
    ],
)
def test_wrong_usage_prints_the_command_that_was_meant(typed, meant):
    assert refusal(typed).endswith(f"\nYou probably meant: ptaskd {meant}\n")


@pytest.mark.parametrize("typed", ["zzzzqq", "''", "list --zzzz", "scale many", "-u -Z"])
def test_there_is_no_guess_without_a_likely_command(typed):
    assert "You probably meant" not in refusal(typed)
