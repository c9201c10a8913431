"""A program that calls functions on the pool in its directory, for as long as it gets orders and is not killed.

An order is a line of JSON with `calls` to make and tasks to `follow`. For each call it prints the task's id, or a dash
if the store did not confirm it. What each future gives goes to the file `futures`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import ptaskd
from chaosrun.function import argument_of, reverse

T = TypeVar("T")


def describe_value(value: object) -> str:
    return f"returned {sha256(repr(value).encode()).hexdigest():.16}"


def describe_outcome(future: Future[Any]) -> str:
    error = future.exception(timeout=0)
    return f"raised {error!r}" if error else describe_value(future.result())


def _record(root: Path, task: int, future: Future[Any]) -> None:
    with open(root / "futures", "ab", buffering=0) as futures:
        futures.write(f"{os.getpid()} {task} {describe_outcome(future)}\n".encode())


def _when_the_store_answers(ask: Callable[[], T]) -> T:
    while True:
        with suppress(ptaskd.StoreError):
            return ask()
        time.sleep(0.2)


def main() -> None:
    root, client = Path.cwd().parent, ptaskd.Client()
    executor = _when_the_store_answers(client.executor)
    for order in map(json.loads, sys.stdin):
        futures = [executor.submit(reverse, number, how, root, argument_of(number)) for number, how in order["calls"]]
        for task in order["follow"]:
            _when_the_store_answers(partial(client.future, task)).add_done_callback(partial(_record, root, task))
        for future in futures:
            try:
                task = future.task_id
            except ptaskd.StoreError:
                print("-", flush=True)
            else:
                print(task, flush=True)
                future.add_done_callback(partial(_record, root, task))


if __name__ == "__main__":
    main()
