"""Ctrl-C and SIGTERM during a build."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable


class Terminated(SystemExit):
    """By a signal, and not by a job that calls `sys.exit`."""


def interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number)


@contextmanager
def deferred(tell: Callable[[int], None]) -> Iterator[None]:
    """Calls `tell` for a signal, in place of raising. A second Ctrl-C raises at once."""
    first: list[float] = []

    def handle(number: int, _frame: object) -> None:
        # Launchers pass a signal on to processes that already have it, so an echo is no second one.
        if first and number == signal.SIGINT and time.monotonic() > first[0] + 0.02:
            raise KeyboardInterrupt
        first.append(time.monotonic())
        tell(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def held_back() -> Iterator[None]:
    """A signal takes effect when the block ends. In a fork's hooks, its exception would be printed and then lost."""
    received: list[int] = []
    with deferred(received.append):
        yield
    if received:
        signal.raise_signal(received[0])
