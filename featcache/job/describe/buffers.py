"""Notices a function that carries a buffer from one input to the next, as one that packs rows into blocks may."""

from __future__ import annotations

import inspect
from collections import deque
from contextlib import suppress

from featcache.job.api import FunctionJob, Job
from featcache.progress import say

_INPUTS = 64  # after each of which it looks


class BufferWatch:
    """A log or a memo only grows, and scratch space is emptied. A buffer is left with more at one time than another."""

    def __init__(self, job: Job) -> None:
        self._function = job.function if isinstance(job, FunctionJob) else None
        self._left = _INPUTS if inspect.isgeneratorfunction(self._function) else 0
        self._lengths: dict[str, int] = {}

    def note_end_of_input(self) -> None:
        if not self._left:
            return
        self._left -= 1
        before, self._lengths = self._lengths, self._buffers()
        if name := next((name for name, length in self._lengths.items() if 0 < length < before.get(name, 0)), None):
            self._left = 0
            say(
                f"Warning: the job seems to carry `{name}` over from one input to the next. A worker gets any inputs "
                "in any order, so unrelated ones would be mixed, and the last remainder lost. To pack rows, make each "
                "file an input, and keep the buffer inside the function."
            )

    def _buffers(self) -> dict[str, int]:
        with suppress(TypeError, ValueError):  # it is no plain function, or an enclosing variable is unset
            found = inspect.getclosurevars(self._function)  # type: ignore[arg-type]
            named = {**found.globals, **found.nonlocals}
            return {name: len(value) for name, value in named.items() if isinstance(value, (list, deque, bytearray))}
        return {}
