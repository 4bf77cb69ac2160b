"""The work as this node knows it: what the receipts leave to do, and which of that other nodes have claimed."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from featcache.builder.elastic.board import Board, Peer
from featcache.builder.elastic.remainder import Remainder
from featcache.ledger.receipts.summary import write_summary
from featcache.ledger.spans import NO_SPANS, Spans
from featcache.progress import say
from featcache.storage import Store
from featcache.units import show_count

_READING_PAUSE = 10  # times as long as reading the receipts took


class Commons:
    """A claim *lapses* when its node offers it, or is gone. It is free once that node's receipts have been read.

    So a node reads no receipt of a node that is well, and those of few that are gone, and the requests of a build grow
    only as its nodes do.
    """

    def __init__(self, board: Board, remainder: Remainder, store: Store) -> None:
        self.remainder = remainder
        self.next_reading = 0.0  # of all receipts, unless there is a reason to hurry
        self._board = board
        self._store = store
        self._read_for: dict[str, Spans] = {}  # of each run, the lapsed claims that its receipts were read after

    @property
    def live(self) -> list[Peer]:
        return [peer for peer in self._board.peers.values() if not peer.is_gone]

    @property
    def held(self) -> Spans:
        return Spans.union(peer.claims.held for peer in self.live)

    @property
    def offered(self) -> Spans:
        return Spans.union(peer.claims.offered for peer in self.live)

    def unclaimed(self, own: Spans) -> Spans:
        return ~Spans.union([own, self.held, *self._unread().values()])

    def free(self, own: Spans) -> Spans:
        return self.remainder.spans & self.unclaimed(own)

    def read(self, runs: Sequence[str] | None = None) -> None:
        """The new receipts of these runs, or of all."""
        self.remainder = self.remainder.refreshed(self._store, runs)
        self._read_for |= {run: spans for run, spans in self._lapsed().items() if runs is None or run in runs}

    def read_for_all(self) -> None:
        """Every receipt, and then leave a summary for the next node that needs them all."""
        began = time.monotonic()
        self.read()
        write_summary(self._store, self.remainder.outlook.ledger.all_receipts)
        self.next_reading = time.monotonic() + _READING_PAUSE * (time.monotonic() - began)

    def take_over(self, own: Spans, position: float) -> Spans:
        """Read for lapsed claims until something is free, beginning at this node's `position` among them.

        Returns what to claim, so that no other node need read the same receipts: the claims of the nodes that are
        gone, except their longest free stretch.
        """
        taken = own | self.held
        unread = {run: spans & ~taken for run, spans in sorted(self._unread().items())}
        runs = [run for run, spans in unread.items() if spans.length]
        first = int(position * len(runs))
        runs = runs[first:] + runs[:first]
        count = math.ceil(len(runs) / (len(self.live) + 1))
        gone: list[str] = []
        while runs and not self.free(own).length:
            self.read(runs[:count])
            gone += [run for run in runs[:count] if self._board.peers[run].is_gone]
            del runs[:count]
        if not gone:
            return NO_SPANS
        free = self.free(own)
        if undone := sum((unread[run] & free).length > 0 for run in gone):
            say(f"Taking over from {show_count(undone, 'node')} that stopped.")
        return Spans.union(unread[run] for run in gone) & self.unclaimed(own) & ~free.longest()

    def _lapsed(self) -> dict[str, Spans]:
        return {
            run: peer.claims.offered | peer.claims.held if peer.is_gone else peer.claims.offered
            for run, peer in self._board.peers.items()
            if peer.is_gone or len(peer.claims.offered.starts)
        }

    def _unread(self) -> dict[str, Spans]:
        lapsed = self._lapsed()
        self._read_for = {run: spans for run, spans in self._read_for.items() if run in lapsed}  # one may come back
        unread = {run: spans & ~self._read_for.get(run, NO_SPANS) for run, spans in lapsed.items()}
        return {run: spans for run, spans in unread.items() if spans.length}
