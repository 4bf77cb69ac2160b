"""The work as this node knows it: what the receipts leave to do, and which of that other nodes have claimed."""

from __future__ import annotations

import time
from collections.abc import Sequence

from featcache.builder.elastic import line
from featcache.builder.elastic.board import Board, Peer
from featcache.builder.elastic.remainder import Remainder
from featcache.ledger.spans import NO_SPANS, Spans
from featcache.progress import say
from featcache.storage import Store
from featcache.units import show_count


class Commons:
    """A claim *lapses* when its node offers it, or is gone. It is free once that node's receipts have been read.

    So a node reads no receipt of a node that is well, and the requests of a build grow only as its nodes do.
    """

    def __init__(self, board: Board, remainder: Remainder, store: Store) -> None:
        self.remainder = remainder
        self.read_at = time.monotonic()
        self.reading_seconds = 0.0
        self._board = board
        self._store = store
        self._read_for: dict[str, Spans] = {}  # of each run, the lapsed claims that its receipts were read after

    @property
    def live(self) -> list[Peer]:
        return [peer for peer in self._board.peers.values() if not peer.is_gone]

    @property
    def held(self) -> Spans:
        return line.union(peer.claims.held for peer in self.live)

    @property
    def offered(self) -> Spans:
        return line.union(peer.claims.offered for peer in self.live)

    def unclaimed(self, own: Spans) -> Spans:
        return ~line.union([own, self.held, *self._unread().values()])

    def free(self, own: Spans) -> Spans:
        return self.remainder.spans & self.unclaimed(own)

    def read(self, runs: Sequence[str] | None = None) -> None:
        """The new receipts of these runs, or of all."""
        began = time.monotonic()
        self.remainder = self.remainder.refreshed(self._store, runs)
        self._read_for |= {run: spans for run, spans in self._lapsed().items() if runs is None or run in runs}
        self.read_at = time.monotonic()
        self.reading_seconds = self.read_at - began

    def free_what_has_lapsed(self, own: Spans) -> None:
        if not (unread := self._unread()):
            return
        self.read(list(unread))
        free = self.free(own)
        if gone := sum(self._board.peers[run].is_gone for run, spans in unread.items() if line.length(spans & free)):
            say(f"Taking over from {show_count(gone, 'node')} that stopped.")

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
        return {run: spans for run, spans in unread.items() if line.length(spans)}
