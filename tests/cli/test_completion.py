from contextlib import closing

import pytest
from terminal import Terminal

SETUP = {
    "bash": 'eval "$(ptaskd completion bash)"',
    "zsh": 'autoload compinit; compinit -uD; eval "$(ptaskd completion zsh)"',
    "fish": "ptaskd completion fish | source; set fish_autosuggestion_enabled 0",
}


def offered(pool, line, **env):
    variables = {"_PTASKD_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    done = pool.run(env=variables | env)
    assert done.stderr == ""
    return [each.removeprefix("plain,") for each in done.stdout.split()]


@pytest.mark.parametrize("shell", SETUP)
def test_tab_completes_in_a_real_shell(pool, shell):
    pool.configure("[queues.thumbnails]")
    pool.start(workers=1)
    pool.finish(*["true"] * 11, "false 'a:b, $(touch ran)'")
    (pool / "lines-to-run.txt").touch()
    with closing(Terminal(pool, shell)) as terminal:
        terminal.type(f"{SETUP[shell]}; echo ready | tr a-z A-Z", "Enter")
        terminal.expect("READY")
        for typed, completed in {
            "ptaskd relo": "ptaskd reload",
            "ptaskd retry ": "ptaskd retry 12",
            "ptaskd pause th": "ptaskd pause thumbnails",
            "ptaskd list --state su": "ptaskd list --state succeeded",
            "ptaskd run lines": "ptaskd run lines-to-run.txt",
        }.items():
            terminal.type(typed, "Tab")
            terminal.expect(completed)
            terminal.press("C-u")
    assert not (pool / "ran").exists()


def test_offered_ids_depend_on_the_command(pool):
    pool.start()
    pool.finish("false", *["true"] * 120)
    pool.client.submit("true", delay="1h")
    assert offered(pool, "ptaskd retry ") == ["1"]
    assert offered(pool, "ptaskd cancel ") == ["122"]
    assert offered(pool, "ptaskd submit --after 12") == ["120", "121", "122"]
    assert offered(pool, "ptaskd -C ~/pool show 122", HOME=str(pool.directory.parent)) == ["122"]


def test_names_and_last_are_offered(pool):
    pool.configure("")
    for name in ("lab", "lab $(touch ran)", "12"):
        pool.client.submit("true", name=name)
    assert offered(pool, "ptaskd cancel la") == ["last", "lab"]
    assert offered(pool, "ptaskd ls ") == ["1", "2", "3", "lab"]
    assert offered(pool, "ptaskd submit --after lab") == ["lab"]
    assert offered(pool, "ptaskd cancel --name ") == offered(pool, "ptaskd submit --name l") == ["lab"]


@pytest.mark.parametrize("shell", SETUP)
def test_tab_completes_through_an_alias_for_the_personal_pool(pool, shell):
    with closing(Terminal(pool, shell)) as terminal:
        terminal.type("alias q='ptaskd -u'", "Enter")
        terminal.type(f"{SETUP[shell]}; q submit --name nightly true; q stop; echo ready | tr a-z A-Z", "Enter")
        terminal.expect("READY")
        terminal.press("C-l")
        terminal.type("q logs ni", "Tab")
        terminal.expect("q logs nightly")


def test_without_a_pool_nothing_is_offered_or_made(pool):
    assert offered(pool, "ptaskd show ") == []
    pool.configure("")
    assert offered(pool, "ptaskd pause ") == []
    assert not (pool / ".ptaskd").exists()
