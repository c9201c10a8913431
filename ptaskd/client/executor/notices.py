"""Saying why futures wait, when that is not for their calls. Each reason is logged once, until it has passed."""

import logging

_LOG = logging.getLogger("ptaskd")


class Notice:
    def __init__(self) -> None:
        self._is_given = False

    def give(self, reason: str) -> None:
        if not self._is_given:
            self._is_given = True
            _LOG.warning("ptaskd: %s", reason)

    def withdraw(self) -> None:
        self._is_given = False
