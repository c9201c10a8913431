"""Keeping a restored pool away from the FIFOs of the original, if its settings name any outside its directory."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ptaskd.config.settings import default_fifo
from ptaskd.model.task import DEFAULT_QUEUE

_FIFO_KEY = re.compile(r"""(\bfifo["']?\s*=\s*)("{3}.*?"{3}|'{3}.*?'{3}|"(?:[^"\\]|\\.)*"|'[^']*')""")


class Relocation:
    """Gives each FIFO that lies outside `directory` its default name inside it."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.moved: dict[str, str] = {}
        """The new name for each path as it was written."""

    def in_settings(self, table: Mapping[str, Any], queue: str = DEFAULT_QUEUE) -> dict[str, Any]:
        """A copy of flags, or of the parsed settings file, which need not be valid."""
        changed = dict(table)
        if isinstance(fifo := table.get("fifo"), str) and self._is_outside(fifo):
            changed["fifo"] = self.moved[fifo] = default_fifo(queue)
        if isinstance(queues := table.get("queues"), dict):
            changed["queues"] = {
                name: self.in_settings(each, name) if isinstance(each, dict) else each for name, each in queues.items()
            }
        return changed

    def in_text(self, content: bytes) -> bytes:
        """The settings file with only those values replaced. One that is not TOML stays as it is, and cannot start."""
        try:
            self.in_settings(tomllib.loads(content.decode("utf-8-sig")))
        except ValueError:
            return content
        return _FIFO_KEY.sub(self._replace, content.decode()).encode()

    def _replace(self, assignment: re.Match[str]) -> str:
        with suppress(ValueError, KeyError):
            return assignment[1] + json.dumps(self.moved[tomllib.loads(f"fifo = {assignment[2]}")["fifo"]])
        return assignment[0]

    def _is_outside(self, fifo: str) -> bool:
        return not os.path.normpath(os.path.join(self._directory, fifo)).startswith(f"{self._directory}/")
