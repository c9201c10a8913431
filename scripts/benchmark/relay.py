"""A relay between two Unix sockets that delays everything, as a long cable does.

Each piece of data is stamped when it arrives and passed on when its own delay is over, so delays do not add up.
"""

import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

InFlight = SimpleQueue[tuple[float, bytes]]
"""Pieces of data, each with the time at which it is due. An empty piece is the end."""


@contextmanager
def delaying(path: Path, target: Path, round_trip: float) -> Iterator[None]:
    """Listen on `path`. The relay has a process of its own, so that it never waits for the benchmark's Python."""
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, target, round_trip / 2))
        process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _serve(listener: socket.socket, target: Path, delay: float) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            client, _ = listener.accept()
            Thread(target=_relay, args=(client, target, delay), daemon=True).start()


def _relay(client: socket.socket, target: Path, delay: float) -> None:
    with client, socket.socket(socket.AF_UNIX) as server:
        server.connect(str(target))
        threads = []
        for source, destination in ((client, server), (server, client)):
            in_flight = InFlight()
            threads.append(Thread(target=_receive, args=(source, in_flight, delay)))
            threads.append(Thread(target=_deliver, args=(in_flight, destination)))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _receive(source: socket.socket, in_flight: InFlight, delay: float) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            in_flight.put((time.monotonic() + delay, data))
    in_flight.put((time.monotonic() + delay, b""))


def _deliver(in_flight: InFlight, destination: socket.socket) -> None:
    with suppress(OSError):
        while True:
            due, data = in_flight.get()
            time.sleep(max(0.0, due - time.monotonic()))
            if not data:
                destination.shutdown(socket.SHUT_WR)
                return
            destination.sendall(data)
