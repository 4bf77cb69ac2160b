"""What elastic nodes tell each other. It is all in the names of empty files, so one listing reads every node's.

These are hints: what is done is taken from receipts alone, and a lost, late or wrong hint only repeats work.
No time from another machine or from the store is used. A node counts as gone when its beat stops changing.
"""

from __future__ import annotations

import contextlib
import enum
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from featcache.errors import StorageError
from featcache.format.layout import CLAIMS, RUN
from featcache.ledger.spans import NO_SPANS, Spans
from featcache.storage import Store

_RUN = rf"[0-9a-f]{{{RUN}}}"
_CLAIM = re.compile(_RUN + r"\.([0-9a-f]{1,15})-([0-9a-f]{1,15})\.(held|offered)")
_BEAT = re.compile(_RUN + r"\.(\d+)-(busy|settled|finishing|left)" + r"-(\d+)" * 5 + r"\.beat")
_MILLION = 1_000_000
_SILENT_SECONDS = 3.0  # beyond the pauses that a node has announced, before it counts as gone
_SILENT_PAUSES = 4


class State(str, enum.Enum):
    BUSY = "busy"
    SETTLED = "settled"  # all that it holds is committed, or offered
    FINISHING = "finishing"  # it does what the others have left, and indexes
    LEFT = "left"


class Beat(NamedTuple):
    """How a node is doing. Times are seconds by its own clock, and 0 while unknown."""

    state: State = State.BUSY
    starved: int = 0  # workers that found nothing to take
    attempts: int = 0  # samples that it has dealt with
    pause: float = 0.0  # until its next beat
    step: float = 0.0  # that a worker takes over a sample, or over an input where those cannot be split
    longest: float = 0.0  # that one of its workers went without finishing a step


class Claims(NamedTuple):
    """Stretches of the line."""

    held: Spans = NO_SPANS  # done by this node, under way, or next in its turn
    offered: Spans = NO_SPANS  # under way, but so slowly that another node should do it too


@dataclass
class Peer:
    """Another node, as this one has seen it."""

    run: str
    heard: float  # when its beat last changed
    earlier_attempts: int = 0  # those that it had made when this node came
    serial: int = -1
    beat: Beat = Beat()  # noqa: RUF009
    claims: Claims = Claims()  # noqa: RUF009
    claim_names: Sequence[str] = ()  # that those were read from
    is_gone: bool = False


class Board:
    """This node's files among the others'. Its beat goes on in a thread, whatever else the node is waiting for."""

    def __init__(self, store: Store, plan_digest: str, run: str, beat_now: Callable[[], Beat]) -> None:
        self.peers: dict[str, Peer] = {}
        self.ended: set[str] = set()  # the runs that have said that the build is over
        self.looking_seconds = 0.0
        self._store = store
        self._folder = f"{CLAIMS}/{plan_digest}"
        self._run = run
        self._beat_now = beat_now
        self._listed: list[str] = []
        self._posted: set[str] = set()
        self._serial = 0
        self._beat_name = ""
        self._beat = Beat()
        self._beaten_at = 0.0
        self._beating = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def open(self) -> None:
        self.beat()
        self._thread.start()
        self.look()
        for peer in self.peers.values():
            peer.earlier_attempts = peer.beat.attempts

    def beat(self, *, if_changed: bool = False) -> None:
        with self._beating:
            beat = self._beat_now()
            is_same = (beat.state, beat.starved > 0) == (self._beat.state, self._beat.starved > 0)
            if not self._closed.is_set() and not (if_changed and is_same):
                self._write_beat(beat)

    def _write_beat(self, beat: Beat) -> None:
        self._serial += 1
        times = [round(seconds * _MILLION) for seconds in (beat.pause, beat.step, beat.longest)]
        numbers = [beat.starved, beat.attempts, *times]
        name = f"{self._run}.{self._serial}-{beat.state.value}-{'-'.join(map(str, numbers))}.beat"
        self._write([name])
        last, self._beat_name = self._beat_name, name
        self._beat = beat
        self._beaten_at = time.monotonic()
        self._remove([last] if last else [])

    def _keep_beating(self) -> None:
        while not self._closed.wait(max(self._beaten_at + self._beat.pause - time.monotonic(), self._beat.pause / 4)):
            if time.monotonic() >= self._beaten_at + self._beat.pause:
                with contextlib.suppress(StorageError):  # the node meets the same fault, and reports it
                    self.beat()

    def post(self, claims: Claims) -> None:
        """New names are written before old ones go, so nothing that stays claimed is free in between."""
        names = {
            f"{self._run}.{start:x}-{end:x}.{kind}"
            for kind, spans in claims._asdict().items()
            for start, end in zip(spans.starts.tolist(), spans.ends.tolist())
        }
        self._write(names - self._posted)
        self._remove(self._posted - names)
        self._posted = names

    def look(self) -> None:
        """Brings `peers` and `ended` up to date."""
        asked = time.monotonic()
        self._listed = self._store.names(self._folder)
        now = time.monotonic()
        self.looking_seconds = now - asked
        self._posted &= set(self._listed)  # what another node has cleared away is written again
        for run, names in groupby(self._listed, lambda name: name[:RUN]):
            if run != self._run:
                self._read(run, list(names), now)
        for peer in self.peers.values():
            is_silent = asked > peer.heard + _SILENT_SECONDS + _SILENT_PAUSES * peer.beat.pause
            peer.is_gone = is_silent or peer.beat.state is State.LEFT

    def _read(self, run: str, names: list[str], now: float) -> None:
        if f"{run}.ended" in names:
            self.ended.add(run)
        claims = [name for name in names if name.endswith((".held", ".offered"))]
        beats = [match for name in names if name.endswith(".beat") and (match := _BEAT.fullmatch(name))]
        if not (claims or beats):
            return
        peer = self.peers.setdefault(run, Peer(run, now))
        if claims != peer.claim_names:
            peer.claim_names = claims
            peer.claims = _claims_in(claims)
        for match in beats:
            serial, state, starved, attempts, *times = match.groups()
            if int(serial) > peer.serial:
                peer.serial = int(serial)
                peer.beat = Beat(State(state), int(starved), int(attempts), *(int(each) / _MILLION for each in times))
                peer.heard = now

    def leave(self) -> None:
        """Its claims stay, to tell the others whose receipts to read before they take over."""
        with self._closing():
            self._write_beat(self._beat._replace(state=State.LEFT, starved=0))

    def end(self, *, tells: bool) -> None:
        """The build is over. With `tells`, leave a file that says so, and remove the files of nodes that are gone."""
        with self._closing():
            if tells:
                self._write([f"{self._run}.ended"])
                done = self.ended | {run for run, peer in self.peers.items() if peer.is_gone}
                self._remove([name for name in self._listed if name[:RUN] in done])
            self._remove([name for name in (*self._posted, self._beat_name) if name])  # empty before the first beat

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        self._closed.set()
        with self._beating, contextlib.suppress(StorageError):  # then the others find it silent
            yield

    def _write(self, names: Iterable[str]) -> None:
        for name in names:
            self._store.mark(f"{self._folder}/{name}")

    def _remove(self, names: Iterable[str]) -> None:
        self._store.unmark([f"{self._folder}/{name}" for name in names])


def _claims_in(names: list[str]) -> Claims:
    found: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for match in filter(None, map(_CLAIM.fullmatch, names)):
        start, end, kind = match.groups()
        found[kind].append((int(start, 16), int(end, 16)))
    return Claims(**{kind: Spans.of(*np.array(bounds, np.int64).T) for kind, bounds in found.items()})
