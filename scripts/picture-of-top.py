#!/usr/bin/env python3
"""Makes docs/top.svg: runs a small pool with real work, and takes what `ptaskd top` shows in tmux at 80x25."""

import io
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

import ptaskd

PICTURE = Path(__file__).resolve().parent.parent / "docs/top.svg"
SECONDS = 52
SETTINGS = """
workers = 7
[resources.gpu]
items = ["0", "1", "2"]
[queues.compress]
handler = "xz -6 --keep --"
limit = 2
[queues.verify]
handler = "sh -c 'sleep 0.$(($$ % 9)); sha256sum -- \\"$1\\"' _ {}"
limit = 2
"""
COLOURS = [(40, 44, 52), (240, 113, 120), (152, 205, 121), (229, 192, 123), (97, 175, 239), (198, 120, 221)]
THEME = TerminalTheme((30, 33, 39), (215, 218, 224), [*COLOURS, (86, 192, 204), (215, 218, 224)])


def give_work(directory: Path) -> None:
    (directory / "dumps").mkdir()
    dumps = [f"dumps/day-{number:03}.sql" for number in range(1, 61)]
    for dump in dumps:
        (directory / dump).write_text(os.urandom(3 << 20).hex())
    client = ptaskd.Client(directory)
    (directory / "train.py").write_text("import time; time.sleep(600)")
    for seed in (1, 2):
        command = f"python3 train.py --config resnet50.yaml --seed {seed} --epochs 90"
        client.submit(command, name="sweep", needs={"gpu": 1})
    client.submit("sleep 600", name="mirror-photos")
    client.submit("sleep 30", name="ping-replica", timeout=4)
    client.submit_many([*dumps[:3], "dumps/day-000.sql", *dumps[3:]], queue="compress")
    client.submit_many([*dumps, "dumps/day-061.sql", *dumps * 11], queue="verify")


def watch(directory: Path) -> str:
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(directory / "tmux.sock")]
    subprocess.run([*tmux, "new-session", "-d", "-x", "80", "-y", "25", sys.executable, "-m", "ptaskd", "top"])
    try:
        time.sleep(SECONDS)
        return subprocess.check_output([*tmux, "capture-pane", "-p", "-e", "-N"], text=True)
    finally:
        subprocess.run([*tmux, "kill-server"])


def draw(screen: str) -> str:
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(screen.removesuffix("\n")), no_wrap=True)
    picture = console.export_svg(title="ptaskd top", theme=THEME, unique_id="top")
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    return re.sub(r"(?s)@font-face \{.*?\}\s*|<!--.*?-->", "", picture)  # the viewer's own font, and no download


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        (directory := Path(temporary, "nightly")).mkdir()
        (directory / "ptaskd.toml").write_text(SETTINGS)
        os.chdir(directory)
        subprocess.run([sys.executable, "-m", "ptaskd", "start"], check=True)
        try:
            give_work(directory)
            screen = watch(directory)
        finally:
            subprocess.run([sys.executable, "-m", "ptaskd", "stop"], check=True)
    print(screen)
    PICTURE.write_text(draw(screen))


if __name__ == "__main__":
    main()
