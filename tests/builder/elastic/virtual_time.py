"""Threads that take turns on a clock of their own, so that hundreds can wait for minutes in no time, repeatably."""

import heapq
import itertools
import math
import threading
from types import SimpleNamespace


class Clock:
    """It stands in for the modules `time` and `threading`. One thread runs at a time, until it waits."""

    def __init__(self):
        self.errors = []
        self._now = 0.0
        self._due = []
        self._order = itertools.count()

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        self.Event().wait(seconds)

    def Event(self):
        return _Event(self)

    def Lock(self):
        return _Lock(self)

    def Thread(self, target, daemon=True):
        def run(turn):
            turn.acquire()
            try:
                target()
            except BaseException as error:
                self.errors.append(error)
            self.pass_on()

        def start():
            waiter = _Waiter()
            self.schedule(waiter, 0)
            threading.Thread(target=run, args=[waiter.turn], daemon=daemon).start()

        return SimpleNamespace(start=start)

    def schedule(self, waiter, seconds):
        heapq.heappush(self._due, (self._now + max(0, seconds), next(self._order), waiter))

    def pass_on(self):
        while self._due:
            at, _, waiter = heapq.heappop(self._due)
            if not waiter.is_woken:
                self._now = at
                waiter.is_woken = True
                waiter.turn.release()
                return


class _Waiter:
    def __init__(self):
        self.is_woken = False
        self.turn = threading.Semaphore(0)


class _Event:
    def __init__(self, clock):
        self._clock = clock
        self._is_set = False
        self._waiters = []

    def is_set(self):
        return self._is_set

    def clear(self):
        self._is_set = False

    def set(self):
        self._is_set = True
        while self._waiters:
            self._clock.schedule(self._waiters.pop(), 0)

    def wait(self, seconds=math.inf):
        if not self._is_set:
            waiter = _Waiter()
            self._waiters = [*(other for other in self._waiters if not other.is_woken), waiter]
            self._clock.schedule(waiter, seconds)
            self._clock.pass_on()
            waiter.turn.acquire()
        return self._is_set


class _Lock:
    def __init__(self, clock):
        self._free = clock.Event()
        self._free.set()

    def __enter__(self):
        while not self._free.is_set():
            self._free.wait()
        self._free.clear()

    def __exit__(self, *_):
        self._free.set()
