"""Putting several inputs into one command, for `--max-args` and `-X`."""

import os
from collections.abc import Iterable, Mapping
from itertools import pairwise

from ptaskd.model.task import MAX_LINE
from ptaskd.model.template import POINTER_SIZE, MapInput, Template

FILLED_SIZE = 128 << 10
"""`-X` fills a command up to this size, as xargs does. Larger ones save no time, and are harder to share out."""

_HEADROOM = 16 << 10
"""For the program's path, and the variables that ptaskd and a shell add to the environment."""

Group = list[MapInput]


def command_limit(environment: Mapping[str, str]) -> int:
    """The largest command that ptaskd stores, and that the kernel accepts beside this environment."""
    taken = sum(len(os.fsencode(f"{name}={value}\0")) + POINTER_SIZE for name, value in environment.items())
    return min(MAX_LINE, os.sysconf("SC_ARG_MAX") - taken - _HEADROOM)


class Grouper:
    """Makes groups of inputs, in order. Each has at most `max_args` and fits in `limit`, unless one input does not.

    `spread_over` is the number of workers for `-X`. Inputs are then held back until they would fill a command for
    each worker, so that a list of any length gives all workers the same share.
    """

    def __init__(self, template: Template, limit: int, max_args: int | None, spread_over: int | None) -> None:
        self._template = template
        self._room = (min(limit, FILLED_SIZE) if spread_over else limit) - template.base_size
        self._max_args = max_args
        self._workers = spread_over or 1
        self._held: list[Group] = []
        self._last_size = 0

    def add(self, inputs: Iterable[MapInput]) -> list[Group]:
        """The groups that are complete now."""
        complete: list[Group] = []
        for each in inputs:
            size = self._template.size(each)
            if not self._held or len(self._held[-1]) == self._max_args or self._last_size + size > self._room:
                if len(self._held) == self._workers:
                    complete += self._release()
                self._held.append([])
                self._last_size = 0
            self._held[-1].append(each)
            self._last_size += size
        if len(self._held) == self._workers and len(self._held[-1]) == self._max_args:
            complete += self._release()
        return complete

    def finish(self) -> list[Group]:
        """The last groups, once there are no more inputs."""
        inputs = [each for group in self._release() for each in group]
        bounds = [-(-len(inputs) * share // self._workers) for share in range(self._workers + 1)]
        return [group for start, end in pairwise(bounds) for group in self.add(inputs[start:end]) + self._release()]

    def _release(self) -> list[Group]:
        groups, self._held = self._held, []
        return groups
