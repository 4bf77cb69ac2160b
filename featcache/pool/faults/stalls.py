"""Notices workers that make no progress: says where they are, and under --timeout kills them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from featcache.causes import is_builders
from featcache.errors import StorageError
from featcache.format.layout import SHARDS
from featcache.inputs.filesystem import public
from featcache.pool.backlog import WorkSource
from featcache.pool.crew import Member
from featcache.progress import say
from featcache.storage import Store
from featcache.units import show_duration, show_text
from featcache.worker.protocol import STACK_FILE, STACK_SIGNAL, Order, Stage, Work

STALL_SECONDS = 60.0
STORAGE_SECONDS = 30.0  # the least that storage gets, however short the --timeout
_TIMEOUTS = {Stage.SETUP: 10, Stage.LIST: 1, Stage.COMPUTE: 1, Stage.BATCH: 1}  # multiples of --timeout
_STORAGE_TIMEOUTS = 10
_SLOWEST_STORAGE = 256 << 10  # bytes a second that are allowed for where no movement can be seen, as in a sync
_SLOWER = 5  # a step is reported only once it has taken this many times the longest so far
_REPORTS = 3  # after so many in one build, a wait is reported only if it is twice as long as any reported before
_FRAMES = 12


@dataclass
class _Wait:
    mark: object  # it changes with any progress
    since: float
    is_at_work: bool = False
    asked_at: float | None = None
    is_told: bool = False


class _Transfer(NamedTuple):
    """What a worker does with storage."""

    action: str
    mark: object
    unseen: int  # bytes that may move without a change of the mark


class Stalls:
    def __init__(
        self, source: WorkSource, store: Store | None, timeout: float | None, stop: Callable[[StorageError], None]
    ) -> None:
        self._source = source
        self._store = store
        self._timeout = timeout
        self._stop = stop
        self._waits: dict[Member, _Wait] = {}
        self._transfers: dict[Member, _Wait] = {}
        self._longest_step = 0.0
        self._longest_told = 0.0
        self._told = 0
        self._storage_failed_at: float | None = None  # first, since the last commit

    def forget(self, member: Member) -> None:
        self._waits.pop(member, None)
        self._transfers.pop(member, None)

    def note_commit(self) -> None:
        self._storage_failed_at = None

    def look(self, member: Member, now: float) -> None:
        is_transferring = self.look_at_storage(member, now)
        multiple = _TIMEOUTS.get(Stage(member.slot.stage))
        if multiple is None and is_transferring:
            self._waits.pop(member, None)
        else:
            self._look_at_job(member, now)
        if multiple is None or not self._timeout:
            member.timed_step = None
        elif member.slot.step != member.timed_step:
            member.timed_step = member.slot.step
            member.timed_since = now
        elif now > member.timed_since + multiple * self._timeout:
            member.kill(f"ran past --timeout ({show_duration(multiple * self._timeout)})")

    def look_at_storage(self, member: Member, now: float) -> bool:
        """Returns whether the worker is using it."""
        transfer = self._transfer_of(member)
        if transfer is None:
            self._transfers.pop(member, None)
            return False
        wait = self._transfers.get(member)
        if wait is None or wait.mark != transfer.mark:
            wait = self._transfers[member] = _Wait(transfer.mark, now)
        waited = now - wait.since
        limit = max(STORAGE_SECONDS, _STORAGE_TIMEOUTS * (self._timeout or 0)) + transfer.unseen / _SLOWEST_STORAGE
        if self._timeout and waited > limit:
            self._replace(member, now, f"{transfer.action} has made no progress for {show_duration(waited)}")
        elif not wait.is_told and waited > self._patience:
            self._note_told(wait, now)
            advice = "The build keeps waiting. Check the disk, its mount or the network."
            hint = "" if self._timeout else " To have a build give up on such a wait, pass --timeout SECONDS."
            say(f"{transfer.action} has shown no progress for {show_duration(waited)}. {advice}{hint}")
        return True

    def _transfer_of(self, member: Member) -> _Transfer | None:
        slot, store = member.slot, self._store
        if store and slot.committing:
            traffic = 0 if store.is_local else slot.traffic
            path = store.where(f"{SHARDS}/{slot.commit_id.decode()}")
            return _Transfer(f"Committing {path}", (slot.commit_id, traffic), 0 if traffic else slot.commit_size)
        if store and slot.stage == Stage.WRITE and slot.order != Order.HOLD:
            folder = store.where(SHARDS) if store.is_local else member.process.scratch
            return _Transfer(f"Writing to {folder}", (slot.step, slot.attempts), 0)
        if slot.stage == Stage.FETCH and (work := self._work_of(member)):
            url = public(work.value[0] if isinstance(work.value, tuple) else work.value)
            return _Transfer(f"Fetching {show_text(url)}", (slot.unit, slot.traffic), 0 if slot.traffic else work.size)
        return None

    def _replace(self, member: Member, now: float, problem: str) -> None:
        """No sample is blamed. If a worker that started after one stall stalls too, the build stops."""
        member.kill()
        if self._storage_failed_at is None:
            self._storage_failed_at = now
            say(f"{problem}. Another worker tries again.")
        elif member.use.born >= self._storage_failed_at:
            advice = "Check the disk, its mount or the network, then run the same command again."
            self._stop(StorageError(f"{problem}, in a new worker too. {advice} What was committed is kept."))

    @property
    def _patience(self) -> float:
        """The seconds that a wait must last to be reported."""
        return STALL_SECONDS if self._told < _REPORTS else max(STALL_SECONDS, 2 * self._longest_told)

    def _note_told(self, wait: _Wait, now: float) -> None:
        wait.is_told = True
        self._told += 1
        self._longest_told = max(self._longest_told, now - wait.since)

    def _look_at_job(self, member: Member, now: float) -> None:
        slot = member.slot
        mark = slot.step, slot.stage, slot.attempts
        wait = self._waits.get(member)
        is_waiting_for_us = member.is_idle or slot.order == Order.HOLD
        if wait is None or wait.mark != mark or is_waiting_for_us:
            if wait and wait.is_at_work:
                self._longest_step = max(self._longest_step, now - wait.since)
            self._waits[member] = _Wait(mark, now, is_at_work=slot.stage > Stage.IDLE)
            return
        if wait.is_told or now < wait.since + max(self._patience, _SLOWER * self._longest_step):
            return
        if wait.asked_at is None:
            wait.asked_at = now
            if STACK_SIGNAL and slot.stage >= Stage.SETUP:
                with contextlib.suppress(OSError):
                    os.kill(member.process.pid, STACK_SIGNAL)
        elif now > wait.asked_at + 0.2:
            self._note_told(wait, now)
            where = " in its setup" if slot.stage <= Stage.SETUP else ""
            if work := self._work_of(member):
                where = f" on {show_text(work.name)[:200]}"
            lines = [f"A worker has made no progress for {show_duration(now - wait.since)}{where}. It is at:"]
            advice = "If that call is only slow, nothing is wrong. To replace hung workers, pass --timeout SECONDS."
            say("\n".join([*lines, *_stack(member), advice]))

    def _work_of(self, member: Member) -> Work | None:
        at = member.slot.unit - member.settled
        return self._source.work(member.units[at]) if 0 <= at < len(member.units) else None


def _stack(member: Member) -> list[str]:
    """Of the main thread, which faulthandler writes last, with its innermost call first."""
    try:
        with open(os.path.join(member.process.scratch, STACK_FILE), errors="replace") as file:
            frames = file.read().rpartition("(most recent call first):\n")[2].splitlines()
    except OSError:
        frames = []
    own = [frame for frame in frames if not is_builders(frame.partition('"')[2])]
    return (own if own[:1] == frames[:1] else frames)[:_FRAMES] or ["  (its stack could not be read)"]
