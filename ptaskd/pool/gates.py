"""Gates: no task starts on a host while its load is too high, its free memory is too low, or pruning is behind."""

import os

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.model.units import show_size


def is_any_gate_closed(paths: Paths, settings: Settings) -> bool:
    return is_pruning_behind(paths, settings) or closed_load_gate(settings) is not None


def is_pruning_behind(paths: Paths, settings: Settings) -> bool:
    """The supervisor keeps the mark in place while tasks write faster than it deletes. A killed one may leave it."""
    return bool(settings.max_disk) and os.access(paths.pruning_mark, os.F_OK)


def closed_load_gate(settings: Settings) -> str | None:
    """Why the machine is too busy for another task, or None if it is not."""
    if settings.max_load is not None and (load := os.getloadavg()[0]) > settings.max_load:
        return f"the load is {load:.2f}, above max_load = {settings.max_load:g}"
    if (least := settings.min_free_memory) is not None:
        import psutil  # here, so that only a pool with this gate carries it in every worker

        if (free := psutil.virtual_memory().available) < least:
            return f"{show_size(free)} of memory is free, below min_free_memory = {show_size(least)}"
    return None
