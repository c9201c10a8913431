"""Load gates: no task starts while the machine's load is too high or its free memory too low."""

import os

from ptaskd.config.settings import Settings
from ptaskd.model.units import show_size


def closed_gate(settings: Settings) -> str | None:
    """The reason why no task may start on this machine now, or None if tasks may start."""
    if settings.max_load is not None and (load := os.getloadavg()[0]) > settings.max_load:
        return f"the load is {load:.2f}, above max_load = {settings.max_load:g}"
    if (least := settings.min_free_memory) is not None:
        import psutil  # here, so that only a pool with this gate carries it in every worker

        if (free := psutil.virtual_memory().available) < least:
            return f"{show_size(free)} of memory is free, below min_free_memory = {show_size(least)}"
    return None
