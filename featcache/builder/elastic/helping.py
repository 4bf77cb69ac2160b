"""What a node with work does for those that have none. It runs in the supervisor's thread, which sees the workers."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from featcache.builder.elastic import line, policy
from featcache.builder.elastic.board import Beat
from featcache.builder.elastic.claimed import Claimed
from featcache.builder.elastic.pace import Pace
from featcache.ledger.spans import NO_SPANS, Spans
from featcache.pool.crew import Member
from featcache.pool.supervisor import Supervisor

_COMMIT_SECONDS = 0.5  # to wait for a worker that may have nothing to commit, or be too stuck to
_SECOND_OPINION = 10  # times the usual wait before an offer, where another node has found the same work slow


class Need(NamedTuple):
    """What one look at the board has shown."""

    starved: Sequence[Beat]
    free: Spans
    offered: Spans  # by other nodes


class Helper:
    """First it releases work that no worker has, then it recalls some, and last it offers what is overdue."""

    def __init__(self, claimed: Claimed, workers: int, *, splits: bool) -> None:
        self.need: Need | None = None  # each is answered once
        self.offered = NO_SPANS
        self.idle = 0  # workers that have nothing to take
        self.attempts = 0
        self.pace = Pace(splits=splits)
        self._claimed = claimed
        self._workers = workers
        self._released = NO_SPANS
        self._recalled_from: Spans | None = None  # what was held then; all that comes back of it is for the others
        self._committing: dict[Member, float] = {}  # the overdue workers, and when each was asked to commit
        self._offers: dict[Member, int] = {}  # how many of each worker's units, counted from its first ever

    def watch(self, supervisor: Supervisor, attempts: int) -> bool:
        """Returns whether there is news for the other nodes."""
        claimed = self._claimed
        members = supervisor.members
        now = time.monotonic()
        self.attempts = attempts
        self.pace.observe(members, now)
        need, self.need = self.need, None
        with claimed.lock:
            held = claimed.held
            before = self.idle > 0, claimed.has_uncommitted, self._offers.copy()
            if need and not need.starved:
                self._recalled_from = None
            if len(claimed) and self._recalled_from is held:
                self._released = claimed.release(len(claimed))
                self._recalled_from = claimed.held
            elif need and need.starved and not (self._released & need.free).length:
                self._answer(need, supervisor, now)
            self._take_stock(members)
            claimed.has_uncommitted |= supervisor.has_remains
            self.idle = 0 if len(claimed) else supervisor.free
            return claimed.held is not held or before != (self.idle > 0, claimed.has_uncommitted, self._offers)

    def _take_stock(self, members: Sequence[Member]) -> None:
        """An offer ends when its work is committed here after all."""
        self._offers = {member: end for member in members if (end := self._offers.get(member, 0)) > member.settled}
        if self._offers or self.offered.length:
            self.offered = Spans.union(self._offered_by(member) for member in self._offers)
        self._claimed.has_uncommitted = any(
            member.units and member.settled + len(member.units) > self._offers.get(member, 0) for member in members
        )

    def _answer(self, need: Need, supervisor: Supervisor, now: float) -> None:
        claimed = self._claimed
        mine = Beat(step=self.pace.step, longest=self.pace.longest)
        if len(claimed):
            spare = max(0, len(claimed) - supervisor.free)  # or idle nodes would pass the last unit round for ever
            self._released = claimed.release(policy.units_to_release(spare, mine, self._workers, need.starved))
            if self._released.length:
                return
        elif any(member.is_busy for member in supervisor.members):
            supervisor.recall(policy.share_to_release(mine, self._workers, need.starved))
            self._recalled_from = claimed.held
        overdue = [member for member in supervisor.members if self._is_overdue(member, now, mine, need)]
        if any(member not in self._committing for member in overdue):
            supervisor.commit_now()  # so that nobody repeats what they have finished
        self._committing = {member: self._committing.get(member, now) for member in overdue}
        for member, asked in self._committing.items():
            has_committed = member.committed_at > asked or member.slot.attempts == 0
            if has_committed or now > asked + _COMMIT_SECONDS:
                self._offers[member] = member.settled + len(member.units)

    def _is_overdue(self, member: Member, now: float, mine: Beat, need: Need) -> bool:
        age = self.pace.age(member, now)
        if not member.is_busy or member in self._offers or not policy.is_overdue(age, mine, need.starved):
            return False
        is_disputed = (line.of_units(member.units) & need.offered).length
        return not is_disputed or policy.is_overdue(age, mine, need.starved, _SECOND_OPINION)

    def _offered_by(self, member: Member) -> Spans:
        return line.of_units(list(islice(member.units, self._offers[member] - member.settled)))
