"""How fast this node's workers go. A step is a sample, or an input where those cannot be split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from featcache.pool.crew import Member

_HALF_LIFE = 60.0  # seconds of one worker's time


class _Seen(NamedTuple):
    steps: int
    since: float
    is_working: bool


class Pace:
    def __init__(self, *, splits: bool) -> None:
        self.longest = 0.0
        self._splits = splits
        self._seconds = 0.0
        self._steps = 0.0
        self._seen: dict[Member, _Seen] = {}

    @property
    def step(self) -> float:
        """In seconds; 0 until one is finished."""
        return self._seconds / self._steps if self._steps else 0.0

    def age(self, member: Member, now: float) -> float:
        """Of the step that it is at."""
        seen = self._seen[member]
        return now - seen.since if seen.is_working else 0.0

    def observe(self, members: Sequence[Member], now: float) -> None:
        self._seen = {member: self._observed(member, now) for member in members}

    def _observed(self, member: Member, now: float) -> _Seen:
        is_working = member.is_busy
        # `unit` counts the inputs before the present one, which is finished too once the worker is idle.
        finished = member.slot.unit + (not is_working) if member.last_task else 0
        steps = member.slot.attempts if self._splits else finished
        before = self._seen.get(member) or _Seen(0, now, is_working=False)
        began = member.last_task.started if member.last_task and not before.is_working else before.since
        if steps <= before.steps:
            return _Seen(before.steps, began, is_working)
        kept = 0.5 ** ((now - began) / _HALF_LIFE)
        self._seconds = kept * self._seconds + now - began
        self._steps = kept * self._steps + steps - before.steps
        self.longest = max(self.longest, now - began)
        return _Seen(steps, now, is_working)
