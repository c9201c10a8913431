"""The part of a callee that differs between `--call` and `ptaskd.Executor`."""

from abc import ABC, abstractmethod
from collections.abc import Callable

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

Value = bytes | tuple[str, ...] | None
Ending = tuple[int | None, str | None, Value]
"""An exit code, an error and a value. An error without a code sums up an exception. With one, nothing could run."""


class Runner(ABC):
    """The two kinds of runner take different targets and items, so the server passes those on without a look."""

    functions: dict[str, Callable[..., object]]
    """What is loaded, by the name of its target."""
    is_intact = True
    """False if a load has failed and left the process unfit for use."""

    @abstractmethod
    def load(self, target: "Any") -> None: ...

    @abstractmethod
    def call(self, name: str, item: "Any", directory: bytes) -> Ending: ...

    @abstractmethod
    def describe(self, error: BaseException) -> Ending:
        """The ending of a load or a call that raised `error`."""
