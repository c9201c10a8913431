#!/usr/bin/env python3
"""Makes docs/dashboard.png: runs a small pool with real work, and takes a picture of its overview in Chromium."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import ptaskd

PICTURE = Path(__file__).resolve().parent.parent / "docs/dashboard.png"
PTASKD = [sys.executable, "-m", "ptaskd"]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SECONDS = 240
SETTINGS = """
workers = 8
host = "build1"
[resources.gpu]
items = ["0", "1", "2"]
[queues.thumbnails]
limit = 4
[queues.uploads]
limit = 2
[schedules.backup]
cron = "30 2 * * *"
command = "tar czf backup.tgz ptaskd.toml"
"""


def give_work(client: ptaskd.Client) -> None:
    """Tasks that sleep, some of which fail, arriving in waves."""
    chance = random.Random(1)
    for seed in (1, 2):
        client.submit("sleep 3600", name="train", needs={"gpu": 1}, params={"seed": str(seed)})
    for second in range(0, SECONDS, 4):
        time.sleep(4)
        sleeps = [f"sleep {chance.uniform(0.2, 1.4):.1f}" for _ in range(4 + second % 80 // 4 + chance.randrange(6))]
        client.submit_many(sleeps, name="resize", queue="thumbnails")
        uploads = [f"sleep {chance.choice([1, 1, 1, 2, 9])}; exit {chance.choice([0, 0, 0, 0, 7])}" for _ in range(4)]
        client.submit_many(uploads, name="upload", queue="uploads", timeout=3)


def take_picture(url: str, client: ptaskd.Client) -> None:
    """The browser starts first, so that the pool is still busy when it is needed."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1100, "height": 852})
        give_work(client)
        page.goto(url)
        page.screenshot(path=PICTURE)
        browser.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        (directory := Path(temporary, "nightly")).mkdir()
        (directory / "ptaskd.toml").write_text(SETTINGS)
        os.chdir(directory)
        subprocess.run([*PTASKD, "start"], check=True)
        try:
            command = [*PTASKD, "web", "--listen", "127.0.0.1:0", "--allow-changes"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as web:
                try:
                    take_picture(web.stdout.readline().strip(), ptaskd.Client(directory))
                finally:
                    web.terminate()
        finally:
            subprocess.run([*PTASKD, "stop"], check=True)


if __name__ == "__main__":
    main()
