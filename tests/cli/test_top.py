import re
import signal
import sys
from contextlib import closing, suppress

import psutil
import pytest
from harness import until
from terminal import Terminal

TOP = "ptaskd top --interval 200ms"


@pytest.fixture
def terminal(pool):
    """Its shell leaves the terminal's modes as a program left them."""
    with closing(Terminal(pool, "dash")) as made:
        yield made


def modes(terminal):
    return terminal.tmux("display", "-p", "alternate=#{alternate_on} cursor=#{cursor_flag}").strip()


def top_of(pool):
    [found] = [each for each in pool.processes() if "top" in each.cmdline()]
    return found


def is_top(process):
    with suppress(psutil.Error):
        return "top" in process.cmdline()
    return False


def test_a_frame_shows_workers_queues_failures_and_time_left(pool, terminal, gate):
    pool.configure('[queues.slow]\nlimit = 1\nrate = "5/s"')
    pool.start(workers=3)
    pool.finish("exit 7")
    pool.client.submit(gate.command, name="held")
    gate.wait_until_reached()
    pool.client.submit_many(["true"] * 500, queue="slow")
    terminal.type(TOP, "Enter")
    screen = terminal.expect("OK: 3/3", "held", "exit 7", "▇", " left")
    assert re.search(r"^ +\d +\d+ +2 +\d+% +[\d.]+ MiB +[\d.]+m?s +held: ", screen, re.M)
    assert re.search(r"^slow +\d+ +[01] +\d+ +0 +[\d.]+m?s +limit 1, 5.0/s$", screen, re.M)
    pool.client.pause("slow")
    terminal.expect("paused")
    pool.run("stop")
    terminal.expect("NOK")


def test_cpu_and_memory_include_a_tasks_children(pool):
    pool.start(workers=1)
    hog = "import time; held = b'x' * (64 << 20); [0 for _ in iter(lambda: time.process_time() < 0.3, False) if 0]"
    pool.write(f"""{sys.executable} -c "{hog}; open('ready', 'w'); time.sleep(100)"; true""")
    until((pool / "ready").exists)
    cpu, memory = re.search(r"(\d+)% +([\d.]+) MiB", pool.run("top").stdout).groups()
    assert int(cpu) > 0
    assert 64 < float(memory) < 128


def test_a_big_pool_fits_80_by_24_and_follows_a_resize(pool, terminal):
    pool.configure("".join(f"[queues.q{number:02}]\n" for number in range(15)))
    pool.start(workers=15)
    pool.finish(*[f"false {'long ' * 40}"] * 8)
    terminal.type("ptaskd top --interval 1h", "Enter")
    small = terminal.expect("OK: 15/15", "WORKER", "QUEUE", "REASON", "long long").splitlines()
    assert "OK: 15/15" in small[0]
    assert [line for line in small if " more" in line] == ["… and 11 more", "… and 12 more"]
    terminal.tmux("resize-window", "-x", 120, "-y", 50)
    large = terminal.expect("q14", "long " * 10)
    assert (large.count("idle"), " more" in large) == (15, False)
    terminal.tmux("resize-window", "-x", 12, "-y", 3)
    terminal.expect(" ptaskd", "Tasks")
    terminal.tmux("resize-window", "-x", 80, "-y", 24)
    until(lambda: terminal.screen().splitlines()[:19] == small[:19])


@pytest.mark.parametrize(("how", "code"), [("q", 0), ("C-c", 130), (signal.SIGTERM, 143)])
def test_the_terminal_is_restored(pool, terminal, how, code):
    pool.start(workers=1)
    (pool / "watch").write_text(f"trap : INT; echo earlier; stty -g >before; {TOP}; c=$?; stty -g >after; echo code=$c")
    terminal.type("dash watch", "Enter")
    assert "earlier" not in terminal.expect("OK: 1/1")
    assert modes(terminal) == "alternate=1 cursor=0"
    top_of(pool).send_signal(how) if isinstance(how, int) else terminal.press(how)
    assert "WORKER" not in terminal.expect("earlier", f"code={code}")
    assert modes(terminal) == "alternate=0 cursor=1"
    assert (pool / "after").read_text() == (pool / "before").read_text()


def test_ctrl_z_gives_the_terminal_back_until_fg(pool, terminal):
    pool.start(workers=1)
    terminal.type(TOP, "Enter")
    terminal.expect("OK: 1/1")
    terminal.press("C-z")
    terminal.expect("Stopped")
    assert modes(terminal) == "alternate=0 cursor=1"
    terminal.type("fg # echoed")
    terminal.expect("fg # echoed")
    terminal.press("Enter")
    terminal.expect("OK: 1/1")


def test_unreadable_store_shows_a_warning(pool, terminal):
    pool.start(workers=1)
    pool.run("stop")
    terminal.type(TOP, "Enter")
    terminal.expect("NOK")
    (pool / ".ptaskd").chmod(0o707)
    terminal.expect("anyone may write", "NOK")
    (pool / ".ptaskd").chmod(0o700)
    until(lambda: "anyone" not in terminal.expect("NOK"))


def test_task_text_is_never_markup_or_control(pool):
    pool.start(workers=1)
    pool.finish(b"false '[bold]x[/] :smile: \x1b[2J \xff \xe6\x97\xa5'")
    shown = pool.run("top").stdout
    assert "[bold]x[/] :smile:" in shown and "日" in shown
    assert "\x1b" not in shown
    assert "[bold]" in pool.run("top", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_no_color_is_honoured(pool, terminal):
    pool.start(workers=1)
    for prefix, coloured in (("", True), ("NO_COLOR=1 ", False)):
        terminal.type(prefix + TOP, "Enter")
        terminal.expect("OK: 1/1")
        assert ("\x1b[32m" in terminal.screen("-e")) == coloured
        terminal.press("q")
        until(lambda: modes(terminal) == "alternate=0 cursor=1" and not any(map(is_top, pool.processes())))


def test_top_needs_a_pool_and_a_sane_interval(pool):
    assert "no pool" in pool.run("top", code=3).stderr
    assert "at least" in pool.run("top", "--interval", 0, code=2).stderr
