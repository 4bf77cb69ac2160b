"""An elastic node's dealings with the others, in a thread beside its supervisor: look, claim, and find the end."""

from __future__ import annotations

import enum
import importlib
import random
import threading
import time
from collections.abc import Sequence

from featcache.builder.elastic import policy
from featcache.builder.elastic.agreement import refuse_another_plan
from featcache.builder.elastic.board import Beat, Board, Claims, State
from featcache.builder.elastic.claimed import Claimed
from featcache.builder.elastic.commons import Commons
from featcache.builder.elastic.helping import Helper, Need
from featcache.builder.elastic.lookout import Lookout
from featcache.builder.elastic.remainder import Remainder
from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.tasks import can_split, tally_of
from featcache.ledger.spans import NO_SPANS, Spans
from featcache.pool.supervisor import Supervisor
from featcache.progress import Status
from featcache.storage import Store

_CALM_SECONDS = 1.0  # at least, between two beats or looks when there is no news
_WITHDRAWAL = 2  # times a look at the board
_PLAN_PAUSES = 10  # between two looks for a newer plan
_SUMMARY_SECONDS = 120.0  # between two summaries of the receipts, which spare late nodes from reading them all


class Ending(enum.Enum):
    FINISH = enum.auto()  # this node is to do what the others have left, and index
    FOLLOW = enum.auto()  # another has done that


class _Doing(enum.Enum):
    WORKING = enum.auto()
    CLAIMING = enum.auto()
    BACKING_OFF = enum.auto()  # another node wanted the same
    STARVING = enum.auto()
    FINISHING = enum.auto()


def _import_indexing() -> None:
    for module in ("featcache.ledger.index", "pyarrow.compute"):
        importlib.import_module(module)


class Coordinator:
    def __init__(self, node: Node, outlook: Outlook, store: Store) -> None:
        self._store = store
        self._run = node.run
        self._splits = can_split(node, outlook.inputs)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._coordinate, daemon=True)
        self._began = time.monotonic()

        self.board = Board(store, outlook.plan.digest, node.run, self._beat)
        self.commons = commons = Commons(self.board, Remainder(node, outlook), store)
        self.claimed = Claimed(
            commons.remainder.inputs,
            tally_of(outlook),
            lambda place: commons.remainder.work(place),
            self._wake.set,
            resumes_midway=node.stages.lists_cheaply,
        )
        self._helper = Helper(self.claimed, node.limits.workers, splits=self._splits)

        self.ending: Ending | BaseException | None = None
        self._supervisor: Supervisor | None = None
        self._doing = _Doing.WORKING
        self._pause = policy.pause(0, 1)

    def watch(self, supervisor: Supervisor, status: Status) -> Status:
        """In the supervisor's thread. Returns the status with the fraction of the whole build."""
        if self._supervisor is None:
            self._supervisor = supervisor
            self._thread.start()
        if isinstance(self.ending, BaseException):
            supervisor.stop(self.ending)
        elif self.ending and self.claimed.is_open:
            self.claimed.is_open = False
            if len(self.claimed) or any(member.units for member in supervisor.members):
                supervisor.abandon()  # others have done all that
        supervisor.commit_seconds = policy.commit_seconds(time.monotonic() - self._began)
        if self._helper.watch(supervisor, status.attempts):
            self._wake.set()
        theirs = sum(peer.beat.attempts - peer.earlier_attempts for peer in list(self.board.peers.values()))
        fraction = min(status.fraction * (1 + theirs / max(status.attempts, 1)), 0.99)
        return status._replace(fraction=fraction, elsewhere=theirs)

    def stop(self) -> None:
        self.ending = self.ending or InterruptedError()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(2)

    def _beat(self) -> Beat:
        helper = self._helper
        with self.claimed.lock:
            is_busy = self._doing is _Doing.CLAIMING or self.claimed.has_uncommitted or len(self.claimed)
        state = State.FINISHING if self._doing is _Doing.FINISHING else State.BUSY if is_busy else State.SETTLED
        starved = helper.idle if self._doing is _Doing.STARVING else 0
        pause = max(self._pause, _CALM_SECONDS)
        return Beat(state, starved, helper.attempts, pause, helper.pace.step, helper.pace.longest)

    def _claims(self) -> Claims:
        with self.claimed.lock:
            return Claims(self.claimed.held & ~self._helper.offered, self._helper.offered)

    def _coordinate(self) -> None:
        assert self._supervisor
        try:
            self.board.open()
            self.commons.read()  # after the board, so that the receipts cover every node that is no longer on it
            lookout = Lookout(self.board, self.commons, self._run)
            summarized_at = planned_at = time.monotonic()
            while not self.ending:
                self._wake.clear()
                is_calm = self._take_turn(lookout)
                self._supervisor.wake()
                if not self.ending and time.monotonic() > planned_at + _PLAN_PAUSES * self._pause:
                    refuse_another_plan(self.commons.remainder.outlook, self._store)
                    planned_at = time.monotonic()
                is_first = all(self._run < peer.run for peer in self.commons.live)
                if is_first and time.monotonic() > max(summarized_at + _SUMMARY_SECONDS, self.commons.next_reading):
                    self.commons.read_for_all()
                    summarized_at = time.monotonic()
                if self._doing is _Doing.BACKING_OFF:
                    time.sleep(random.SystemRandom().uniform(0, self._pause / 4))
                elif not self.ending:
                    if self._helper.attempts:  # not sooner, when it would slow the workers' start, nor at the end
                        _import_indexing()
                    self._wake.wait(max(self._pause, _CALM_SECONDS) if is_calm else self._pause)
        except BaseException as error:
            self.ending = error
            self._supervisor.wake()

    def _take_turn(self, lookout: Lookout) -> bool:
        """Returns whether all is calm: this node has work, and any other finds some free."""
        board, commons, claimed = self.board, self.commons, self.claimed
        board.post(self._claims())
        board.look()
        self._pause = policy.pause(time.monotonic() - self._began, len(commons.live) + 1, board.looking_seconds)
        if lookout.has_ended():
            self.ending = Ending.FOLLOW
            return False

        claimed.withdraw_from(commons.held)
        claimed.keep_only(commons.remainder.spans)
        starved = [peer.beat for peer in commons.live if peer.beat.starved]
        is_idle = self._helper.idle > 0 and not len(claimed)
        if is_idle or (claimed.is_low and not starved):
            self._doing = self._claim(starved, self._helper.idle if is_idle else 0)
        else:
            self._doing = _Doing.WORKING
        free = commons.free(claimed.held)
        self._helper.need = Need(starved, free, commons.offered)
        board.post(self._claims())
        board.beat(if_changed=True)

        is_on_duty = self._doing is _Doing.STARVING and not free.length and lookout.is_on_duty()
        if is_on_duty and lookout.is_all_tried(self._beat().state, self._claims()):
            self._doing = _Doing.FINISHING
            board.beat()
            board.look()
            if lookout.has_rival():
                self._doing = _Doing.STARVING
            else:
                self.ending = Ending.FINISH
        return self._doing is _Doing.WORKING and not starved and free.length > 0

    def _claim(self, starved: Sequence[Beat], idle: int) -> _Doing:
        commons, claimed = self.commons, self.claimed
        crowd = self._crowd()
        adopted = commons.take_over(claimed.held, crowd.position)
        unclaimed = commons.unclaimed(claimed.held)
        free = commons.remainder.spans & unclaimed
        follows = None if self._doing is _Doing.BACKING_OFF else claimed.last_end
        appetite = policy.Appetite(idle, claimed.lead, follows)
        wanted = NO_SPANS
        if not policy.should_yield(self._beat(), starved):
            wanted = policy.choose(free, unclaimed, crowd, appetite, splits=self._splits) | adopted
        if not wanted.length:
            return _Doing.STARVING if idle else _Doing.WORKING

        self._doing = _Doing.CLAIMING
        self.board.beat(if_changed=True)
        won = self._uncontested(wanted).touching(free)
        claimed.add(won | (adopted & ~adopted.touching(free)), free)
        return _Doing.WORKING if won.length else _Doing.BACKING_OFF

    def _uncontested(self, wanted: Spans) -> Spans:
        """A node posts its claim and then looks, so of two that claim at once, at least one sees the other.

        That one withdraws. But if its id is the lower, it first waits a moment for the other to withdraw.
        """
        board, commons = self.board, self.commons
        own = self._claims()
        board.post(own._replace(held=own.held | wanted))
        board.look()
        wanted &= ~Spans.union(peer.claims.held for peer in commons.live if peer.run < self._run)
        if (wanted & commons.held).length:
            board.post(own._replace(held=own.held | wanted))
            time.sleep(_WITHDRAWAL * board.looking_seconds)
            board.look()
        return wanted & commons.unclaimed(self.claimed.held)

    def _crowd(self) -> policy.Crowd:
        live = self.commons.live
        takers = 1 + sum(peer.beat.starved > 0 or not len(peer.claims.held.starts) for peer in live)
        position = sum(peer.run < self._run for peer in live) / (len(live) + 1)
        if self._doing is _Doing.BACKING_OFF:
            position = random.SystemRandom().random()
        return policy.Crowd(len(live) + 1, takers, position)
