"""Says where a worker is when it has made no progress for a long time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from featcache.causes import is_builders
from featcache.pool.crew import Member
from featcache.progress import say
from featcache.units import show_duration, show_text
from featcache.worker.protocol import STACK_FILE, STACK_SIGNAL, Order, Stage

STALL_SECONDS = 60.0
_SLOWER = 5  # times the longest step so far
_REPORTS = 3  # of one build; after those, only of a wait twice as long as any before
_FRAMES = 12


@dataclass
class _Wait:
    mark: tuple[int, int, int]  # the slot's step, stage and attempts
    since: float
    asked_at: float | None = None
    is_told: bool = False


class Stalls:
    def __init__(self) -> None:
        self._waits: dict[Member, _Wait] = {}
        self._longest_step = 0.0
        self._longest_told = 0.0
        self._told = 0

    def forget(self, member: Member) -> None:
        self._waits.pop(member, None)

    def look(self, member: Member, now: float, input_name: Callable[[], str]) -> None:
        slot = member.slot
        mark = slot.step, slot.stage, slot.attempts
        wait = self._waits.get(member)
        is_waiting_for_us = member.is_idle or slot.order == Order.HOLD
        if wait is None or wait.mark != mark or is_waiting_for_us:
            if wait and wait.mark[1] > Stage.IDLE:
                self._longest_step = max(self._longest_step, now - wait.since)
            self._waits[member] = _Wait(mark, now)
            return
        patience = max(STALL_SECONDS, _SLOWER * self._longest_step, 2 * self._longest_told * (self._told >= _REPORTS))
        if wait.is_told or now < wait.since + patience:
            return
        if wait.asked_at is None:
            wait.asked_at = now
            if STACK_SIGNAL and slot.stage >= Stage.SETUP:
                with contextlib.suppress(OSError):
                    os.kill(member.process.pid, STACK_SIGNAL)
        elif now > wait.asked_at + 0.2:
            wait.is_told = True
            self._told += 1
            self._longest_told = max(self._longest_told, now - wait.since)
            where = (
                f" on {show_text(input_name())[:200]}"
                if input_name()
                else " in its setup" * (slot.stage <= Stage.SETUP)
            )
            lines = [f"A worker has made no progress for {show_duration(now - wait.since)}{where}. It is at:"]
            say("\n".join([*lines, *_stack(member), "If it hangs, --timeout SECONDS replaces such a worker."]))


def _stack(member: Member) -> list[str]:
    """Of the main thread, which faulthandler writes last, with its innermost call first."""
    try:
        with open(os.path.join(member.process.scratch, STACK_FILE), errors="replace") as file:
            frames = file.read().rpartition("(most recent call first):\n")[2].splitlines()
    except OSError:
        frames = []
    own = [frame for frame in frames if not is_builders(frame.partition('"')[2])]
    return (own if own[:1] == frames[:1] else frames)[:_FRAMES] or ["  (its stack could not be read)"]
