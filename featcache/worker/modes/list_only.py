"""A worker that only lists: for a job's `select`, and for the counts of a dry run."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from featcache.format import document
from featcache.format.plan import UNLISTED
from featcache.format.tags import pack_tags
from featcache.job.blocks import Skipped, Tags
from featcache.worker.listing import Listing
from featcache.worker.mode import InputFailed, Surroundings, Visitor
from featcache.worker.protocol import WRITE, Committed, Listings, TablePart, Work

_PART = 65_536  # rows


class Lister:
    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self._visitor = Visitor(around)
        self._found = Listings([], {})
        self._rows: list[tuple[int, int, str, Tags]] = []  # each sample's input, position, key and tags

    def run(self, works: Iterable[Work]) -> None:
        self._found = Listings([], {})
        finished = 0
        for work in works:
            finished += 1
            try:
                self._visitor.visit(work, self._list)
            except InputFailed as failure:
                self._found.digests[work.place] = UNLISTED
                self._visitor.report(work, None, failure.cause)
        self._around.slot.stage = WRITE
        self._pack_rows()
        self._around.channel.send(self._found)
        self._around.channel.send(Committed(finished))

    def commit(self, *, final: bool) -> None:
        """Each task's listings are sent as it ends, so nothing waits."""

    def _list(self, work: Work, value: object) -> None:
        slot = self._around.slot
        digest = 0
        for sample in Listing(self._around, work, value).samples():
            digest = sample.listing
            if type(sample.data) is not Skipped:
                self._rows.append((work.place, sample.position, sample.key, sample.tags))
                slot.computed += 1
            if len(self._rows) >= _PART:
                self._pack_rows()
        self._found.digests[work.place] = digest

    def _pack_rows(self) -> None:
        if self._rows:
            places, positions, keys, tags = zip(*self._rows)
            numbers = np.array(places, np.int64), np.array(positions, np.int64)
            self._found.parts.append(TablePart(*numbers, document.pack_texts(keys), *pack_tags(tags)))
            self._rows = []
