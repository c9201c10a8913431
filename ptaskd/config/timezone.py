"""The name of the machine's time zone, which is the default of a schedule. Other hosts need it by name."""

import os

from ptaskd.model.cron import LOCAL_ZONE_FILE


def machine_zone() -> str:
    """The zone that the C library uses: that of TZ, or else of /etc/localtime, or else UTC.

    Where /etc/localtime is a copy and not a link, the zone has no name, and its path stands for it.
    """
    zone = os.environ.get("TZ", LOCAL_ZONE_FILE).removeprefix(":")
    if zone in ("", "UTC0") or (zone == LOCAL_ZONE_FILE and not os.path.exists(zone)):
        return "UTC"
    if not os.path.isabs(zone):
        return zone
    _, found, name = os.path.realpath(zone).rpartition("/zoneinfo/")
    return name if found else zone
