"""Ctrl-C. Inside a command it raises KeyboardInterrupt; before and after, it ends the process. No traceback shows."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def raise_keyboard_interrupt() -> Iterator[None]:
    """Make Ctrl-C raise KeyboardInterrupt, unless SIGINT is ignored, as it is in a shell's background job."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_DFL:
        yield
        return
    sys.unraisablehook = _end_if_interrupted
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def clean_up_when_terminated() -> None:
    """Make TERM and HUP raise SystemExit, so that a command removes what it has half made. An ignored one stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))


def is_cause_of(error: BaseException | None) -> bool:
    """Whether Ctrl-C is behind an error. One that lands in an import may come out as another exception."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def _end_if_interrupted(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python would print a KeyboardInterrupt that lands in a finalizer, and then go on."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.__unraisablehook__(unraisable)
