"""Finding that an elastic build is over, and which node is to finish it."""

from __future__ import annotations

import time

from featcache.builder.elastic.board import Board, Claims, State
from featcache.builder.elastic.commons import Commons

_FINISHING_SECONDS = 900.0  # after which a node that is finishing the build is no longer waited for


class Lookout:
    """Made after a first look at the board, since it may still have the ending of an earlier build."""

    def __init__(self, board: Board, commons: Commons, run: str) -> None:
        self._board = board
        self._commons = commons
        self._run = run
        self._endings = set(board.ended)
        self._finishing_since: dict[str, float] = {}
        self._was_settled = False
        self._has_seen_offers = False  # then the receipts may be complete while some node is still busy

    def has_ended(self) -> bool:
        """Whether another node has said so, and the receipts agree."""
        if self._board.ended <= self._endings:
            return False
        self._endings = set(self._board.ended)
        self._commons.read()
        return bool(self._commons.remainder.outlook.ledger.tried.all())

    def is_on_duty(self) -> bool:
        """Of the nodes that have nothing to do, only the first reads all receipts."""
        now = time.monotonic()
        if any(now < self._finishing_since.setdefault(run, now) + _FINISHING_SECONDS for run in self._finishers()):
            return False
        return not any(peer.beat.starved and peer.run < self._run for peer in self._commons.live)

    def is_all_tried(self, state: State, own: Claims) -> bool:
        """By the receipts, or else by the word of all nodes at two looks in a row, since a listing is no snapshot."""
        commons = self._commons
        untaken = (own.offered | commons.offered) & commons.remainder.spans & ~(own.held | commons.held)
        is_anyone_busy = State.BUSY in [state, *(peer.beat.state for peer in commons.live)]
        is_settled = not is_anyone_busy and not untaken.length
        was_settled, self._was_settled = self._was_settled, is_settled
        self._has_seen_offers |= (own.offered | commons.offered).length > 0
        if is_settled or (self._has_seen_offers and time.monotonic() > commons.next_reading):
            commons.read_for_all()
        return not commons.remainder.inputs.any() or (is_settled and was_settled)

    def has_rival(self) -> bool:
        """After this node has said that it is finishing: whether another has just said so too."""
        rivals = [run for run in self._finishers() if run not in self._finishing_since]
        return bool(rivals or self._board.ended - self._endings)

    def _finishers(self) -> list[str]:
        return [peer.run for peer in self._commons.live if peer.beat.state is State.FINISHING]
