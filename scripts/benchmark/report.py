"""The report, in Markdown: the machine, then a row for each figure."""

import json
import os
import platform
import re
import sqlite3
from importlib.metadata import distribution
from pathlib import Path

import psutil

from benchmark.figures import Figure, Target, number

HEADER = "| Measure | Figure | Readings | Target | |\n|---|--:|---|---|---|"


def machine(scratch: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mounts = [each for each in psutil.disk_partitions(all=True) if scratch.is_relative_to(each.mountpoint)]
    installed = distribution("ptaskd")
    editable = json.loads(installed.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable")
    return (
        f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype}, "
        f"Linux {platform.release().partition('-')[0]}, load {os.getloadavg()[0]:.1f} at the start.\n"
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"ptaskd {installed.version}{' (an editable install)' if editable else ''}."
    )


def row(figure: Figure) -> str:
    target = _target(figure.target, figure.unit) if figure.target else ""
    verdict = "**missed**" if figure.missed else "met" if figure.target else ""
    return f"| {figure.what} | {number(figure.value)}{figure.unit} | {figure.readings} | {target} | {verdict} |"


def absent_row(name: str, why: str) -> str:
    return f"| `{name}` | | {' '.join(why.split()).replace('|', '/')} | | not measured |"


def _target(target: Target, unit: str) -> str:
    return f"{'≥' if target.is_floor else '≤'} {target.bound:,g}{unit}"
