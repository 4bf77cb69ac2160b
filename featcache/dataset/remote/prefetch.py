"""Fetching the files that a pass needs: all at once where they fit, or window by window."""

from __future__ import annotations

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from featcache.dataset.remote import needs
from featcache.dataset.remote.fetcher import Fetcher
from featcache.dataset.remote.kept import KeptFile
from featcache.dataset.remote.needs import Need, Visit
from featcache.storage.copies import disk_cache
from featcache.storage.copies.disk_cache import DiskCache
from featcache.units import show_size

if TYPE_CHECKING:
    from featcache.dataset.reader import Reader

log = logging.getLogger(__name__)

_FILL = 0.88  # of the room. Eviction frees a tenth at a time, and must find that much that is not needed.
_TOUCH_SECONDS = 1.0


def _kept(need: Need) -> KeptFile:
    return need.source.remote.kept_file(need.file)


def _size(files: Iterable[KeptFile]) -> int:
    return sum({kept.whole.path: disk_cache.cost_of(kept.whole.length) for kept in files}.values())


class _Stay(NamedTuple):
    """A visit, with its file's place in the `cache_dir`."""

    first: int
    last: int
    kept: KeptFile


class AllAtOnce:
    """For one `cache_dir`. It fetches nothing unless all fits, as files would be evicted before they are read."""

    def __init__(self, cache: DiskCache, wanted: Sequence[Need]) -> None:
        self.fetcher = Fetcher(cache)
        self.unordered = {need: _kept(need) for need in wanted}
        size, room = _size(self.unordered.values()), cache.room()
        if size > room * _FILL:
            log.log(
                logging.WARNING if wanted[0].source.prefetch else logging.INFO,
                f"{cache.folder} has room for {show_size(room)}, and prefetching all would need "
                f"{show_size(int(size / _FILL))}, so nothing is prefetched. Raise cache_size, or give the sampler a "
                "window= to fetch a few shards at a time.",
            )
            self.unordered = {}
        for kept in self.unordered.values():
            kept.whole.touch()

    def order(self, wanted: Iterable[Need]) -> None:
        self.fetcher.order([self.unordered.pop(need) for need in wanted if need in self.unordered])


class ByWindow:
    """For one `cache_dir`. It holds the files that are being read, and has the next window's fetched."""

    def __init__(self, cache: DiskCache, visits: Sequence[Visit], turn: int) -> None:
        self.fetcher = Fetcher(cache)
        self._folder = cache.folder
        self._room = cache.room() * _FILL
        self._later = deque(_Stay(visit.first, visit.last, _kept(visit.need)) for visit in visits)
        self._held: list[_Stay] = []
        self._awaited: deque[_Stay] = deque()
        self._began_at = turn
        self._next_change = 0.0  # the turn at which a visit next begins or ends
        self._touched_at = 0.0
        self._has_warned = False

    def advance(self, oldest: int, newest: int) -> None:
        """Workers may still be reading the turn `oldest`, and are about to be asked for those before `newest`."""
        if newest >= self._next_change or time.monotonic() > self._touched_at + _TOUCH_SECONDS:
            self._move(oldest, newest)
        # Single requests would only take bandwidth from the download. They do serve the first window.
        while self._awaited and self._awaited[0].first < newest:
            self.fetcher.wait_for(self._awaited.popleft().kept)

    def _move(self, oldest: int, newest: int) -> None:
        self._held = [stay for stay in self._held if stay.last >= oldest]
        new = self._admit(oldest, newest)
        for stay in self._held:  # so that eviction takes the files that have been read
            stay.kept.whole.touch()
        self._touched_at = time.monotonic()
        self.fetcher.order([stay.kept for stay in new])
        self._awaited.extend(stay for stay in new if stay.first > self._began_at)
        begins = [stay.first for stay in (*self._held, *islice(self._later, 1)) if stay.first >= newest]
        ends = [stay.last + newest - oldest for stay in self._held]
        self._next_change = min(begins + ends, default=float("inf"))

    def _admit(self, oldest: int, newest: int) -> list[_Stay]:
        """Hold the files of the next visits while they fit, up to twice the size of those that are being read."""
        new = []
        size = _size(stay.kept for stay in self._held)
        in_use = _size(stay.kept for stay in self._held if stay.first < newest)
        while self._later:
            stay = self._later[0]
            cost = _size([stay.kept])
            is_due = stay.first < newest
            if not is_due and (size + cost > self._room or size >= 2 * max(in_use, cost)):
                break
            if stay.last >= oldest and size + cost > self._room:
                if any(held.last < newest for held in self._held):  # there will be room in a few batches
                    break
                self._warn()
            elif stay.last >= oldest:
                new.append(stay)
                size += cost
                in_use += cost * is_due
            self._later.popleft()
        self._held += new
        return new

    def _warn(self) -> None:
        if not self._has_warned:
            log.warning(
                f"{self._folder} cannot hold the shards that this machine reads at a time, so some are read sample by "
                "sample. Raise cache_size, or lower the sampler's window."
            )
        self._has_warned = True


def all_at_once(wanted: Iterable[Need]) -> list[AllAtOnce]:
    by_folder = defaultdict(list)
    for need in wanted if disk_cache.HAS_FLOCK else ():
        by_folder[need.source.disk_cache[0]].append(need)
    return [AllAtOnce(_kept(own[0]).cache, own) for own in by_folder.values()]


def by_window(visits: Iterable[Visit], turn: int) -> list[ByWindow]:
    by_folder = defaultdict(list)
    for visit in visits if disk_cache.HAS_FLOCK else ():
        by_folder[visit.need.source.disk_cache[0]].append(visit)
    return [ByWindow(_kept(own[0].need).cache, own, turn) for own in by_folder.values()]


def fetch_all(reader: Reader) -> Fetcher | None:
    """Begin to fetch all files of its features. That goes on for as long as the result is held."""
    wanted = needs.of_reader(reader)
    for fetching in all_at_once(wanted):
        fetching.order(wanted)
        fetching.fetcher.poll_in_background()
        return fetching.fetcher
    return None
