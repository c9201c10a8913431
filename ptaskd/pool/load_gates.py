"""Load gates: no task starts while the machine's load is too high, its free memory too low, or pruning behind."""

import os

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.model.units import show_size


def closed_gate(paths: Paths, settings: Settings) -> str | None:
    """The reason why no task may start on this machine now, or None if tasks may start."""
    if settings.max_disk and os.access(pruning_mark(paths), os.F_OK):
        return f"old tasks are being pruned, to stay under max_disk = {show_size(settings.max_disk)}"
    return closed_machine_gate(settings)


def pruning_mark(paths: Paths) -> str:
    """The supervisor keeps this file in place while tasks write faster than it deletes."""
    return f"{paths.state}/pruning.mark"


def closed_machine_gate(settings: Settings) -> str | None:
    if settings.max_load is not None and (load := os.getloadavg()[0]) > settings.max_load:
        return f"the load is {load:.2f}, above max_load = {settings.max_load:g}"
    if (least := settings.min_free_memory) is not None:
        import psutil  # here, so that only a pool with this gate carries it in every worker

        if (free := psutil.virtual_memory().available) < least:
            return f"{show_size(free)} of memory is free, below min_free_memory = {show_size(least)}"
    return None
