"""Running an `async def`. Only a process that meets one imports asyncio."""

import warnings
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache


class EventLoop:
    """One loop for all calls, since locks, queues and connections belong to the loop that first used them."""

    def __init__(self) -> None:
        import asyncio

        try:
            with warnings.catch_warnings(action="ignore"):
                self._loop = asyncio.get_event_loop()  # the import may have made one, and tied things to it
        except RuntimeError:
            self._loop = asyncio.new_event_loop()

    def run(self, call: Awaitable[object]) -> object:
        """Like `asyncio.run`, it cancels the tasks that are left, and lets them clean up."""
        import asyncio

        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        try:
            return self._loop.run_until_complete(call)
        finally:
            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                ended = asyncio.gather(*tasks, return_exceptions=True)
                while not ended.done():
                    with suppress(SystemExit):  # a task that awaited the one that raised it raises it again
                        self._loop.run_until_complete(ended)


@cache
def shared_loop() -> EventLoop:
    return EventLoop()
