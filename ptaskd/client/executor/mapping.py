"""The iterator that `Executor.map` returns."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from ptaskd.client.executor.future import TaskFuture

if TYPE_CHECKING:
    from ptaskd.client.executor.background import Background

Chunk = TaskFuture[list[Any]]


def ordered_results(
    background: Background, chunks: Iterator[Chunk], timeout: float | None, buffersize: int | None
) -> Iterator[Any]:
    """Taking a future from `chunks` submits it. All are taken at once, or else `buffersize` ahead of the results."""
    deadline = None if timeout is None else time.monotonic() + timeout
    return _results(background, deque(islice(chunks, buffersize)), chunks, deadline)


def _results(
    background: Background, futures: deque[Chunk], later: Iterator[Chunk], deadline: float | None
) -> Iterator[Any]:
    """It keeps no result that it has yielded. If it ends early, the calls that have not started are cancelled."""
    try:
        while futures:
            results = deque(futures[0].result(None if deadline is None else deadline - time.monotonic()))
            futures.popleft()
            futures.extend(islice(later, 1))
            while results:
                yield results.popleft()
    except KeyboardInterrupt:
        background.abandon(list(futures))
        raise
    except BaseException:
        background.cancel([future for future in futures if not future.done()])
        raise
    finally:
        futures.clear()
