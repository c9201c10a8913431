"""The errors of an executor that can make no more calls. They are imported late, since their base is slow to import."""

from concurrent.futures.process import BrokenProcessPool

from ptaskd.errors import PtaskdError


class BrokenPool(BrokenProcessPool, PtaskdError):
    """The private pool has gone, or the store cannot be used. Code for ProcessPoolExecutor catches this too."""


class InitializerFailed(BrokenPool):
    """The call was not made, because the initializer raised an exception."""


def broken_by(cause: BaseException) -> BrokenPool:
    error = BrokenPool(str(cause) if isinstance(cause, PtaskdError) else f"the Executor cannot go on: {cause!r}")
    error.__cause__ = cause
    return error
