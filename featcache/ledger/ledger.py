"""What the receipts say of a plan: which samples exist and where, which failed, and what is left.

Every input has a stretch of one line of integers, with a point for each sample it lists and a gap after. So any set
of samples is one `Spans`, and no step here has a Python object for an input or a sample.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.causes import Cause
from featcache.format import document
from featcache.format.plan import UNLISTED, Plan
from featcache.format.receipt import LISTING, Entry, Outcome, Receipt
from featcache.format.tags import numpy_numbers
from featcache.ledger.spans import Ints, Spans, joined, offsets

Mask = NDArray[np.bool_]


class Pieces(NamedTuple):
    """Stretches of the line, in order, and the rows of shards that hold them."""

    starts: Ints
    ends: Ints
    receipts: Ints  # places in `Ledger.receipts`
    rows: Ints

    def within(self, spans: Spans) -> Pieces:
        source, starts, ends = spans.clip(self.starts, self.ends)
        return Pieces(starts, ends, self.receipts[source], self.rows[source] + starts - self.starts[source])


class Failure(NamedTuple):
    input: str
    key: Optional[str]  # None where the input itself failed
    cause: Cause


class Counts(NamedTuple):
    inputs: int
    unfinished: int  # inputs that were not tried to their end
    samples: int
    skipped: int
    failures: int

    @property
    def attempts(self) -> int:
        return self.samples + self.skipped + self.failures


def places_in(plan: Plan, *texts: document.Texts) -> Ints:
    """Each name's place in a plan, or -1."""
    if not texts:
        return joined([])
    import pyarrow.compute as pc

    found = pc.index_in(document.arrow_texts(*texts), value_set=plan.names)
    places = numpy_numbers(found, np.int32).astype(np.int64)
    if found.null_count:
        places[numpy_numbers(found.is_null().cast("uint8"), np.bool_)] = -1
    return places


class Ledger:
    """With a `context`, an input is done only if a run with that context listed it."""

    def __init__(self, plan: Plan, receipts: Sequence[Receipt], context: str | None = None) -> None:
        self.plan, self._ids = plan, [producer.id for producer in plan.producers]
        self.receipts = sorted((r for r in receipts if set(r.producers) & set(self._ids)), key=lambda r: r.id)
        self._firsts = offsets([len(receipt.entries) for receipt in self.receipts])
        self._settle_revisions(context)
        self._lay_line()
        self.pieces = self._find_pieces([void for receipt in receipts for void in receipt.voids])
        self._tally()

    def _settle_revisions(self, context: str | None) -> None:
        plan, count = self.plan, len(self.plan)
        table = joined([receipt.entries for receipt in self.receipts], len(Entry._fields))
        entries: Any = Entry(*table.T)
        places = places_in(plan, *(receipt.names for receipt in self.receipts))
        known = np.flatnonzero(places >= 0)
        # The highest revision wins and, of two that share a number, the one in the lowest receipt that did any work.
        worked = (entries.listed[known] > 0) | (entries.closed[known] > 0)
        order = known[np.lexsort((-known, worked, entries.revision[known], places[known]))]
        winners = _lasts(order, places)
        self.revision, self.origin = np.full(count, -1, np.int64), np.zeros(count, np.int64)
        self.revision[places[winners]], self.origin[places[winners]] = table[winners, :2].T
        same = (entries.revision == self.revision[places]) & (entries.origin == self.origin[places])
        live = np.flatnonzero(same & (places >= 0))

        order = live[np.lexsort((entries.closed[live], entries.listed[live], places[live]))]
        furthest = _lasts(order, places)
        self.listed, self.listing, closed = np.zeros((3, count), np.int64)
        self.listed[places[furthest]], self.listing[places[furthest]], closed[places[furthest]] = table[furthest, 4:].T
        # Two runs that listed one input differently must never be mixed.
        before, after = order[:-1], order[1:]
        level = entries.listed[before] == entries.listed[after]
        clash = np.where(level, entries.listing[before] != entries.listing[after], entries.closed[before] > 0)
        self.unsteady = self._any(places[before[clash & (places[before] == places[after])]])
        resized = ~self._any(places[live[entries.size[live] == plan.sizes[places[live]]]])
        self.stale: Mask = (self.revision >= 0) & (resized | self.unsteady)
        if plan.selection:
            listings = plan.selection.listings
            self.stale |= (closed > 0) & (listings != UNLISTED) & (listings != self.listing)
        for column in (self.listed, self.listing, closed):
            column[self.stale] = 0
        live = live[~self.stale[places[live]]]
        self.closed: Mask = closed > 0
        self._places = np.full(len(places), -1, np.int64)  # of each entry that counts
        self._places[live] = places[live]
        self._marks = places[live], entries.mark[live]
        if plan.selection:
            self._confirmed = (self.closed | (plan.selection.counts == 0)) & (plan.selection.listings != UNLISTED)
        else:
            self._confirmed = self._confirm(entries, places, context)

    def _confirm(self, entries: Any, places: Ints, context: str | None) -> Mask:
        """The inputs that were listed to their end under this context or, without one, under any that still holds."""
        names, numbers = np.unique(
            [receipt.context for receipt in self.receipts] + [context or ""], return_inverse=True
        )
        contexts, closing = np.repeat(numbers[:-1], np.diff(self._firsts)), entries.closed > 0
        current = closing & (self._places >= 0)
        holds = np.arange(len(names)) == numbers[-1] if context is not None else np.ones(len(names), bool)
        if context is None and len(names) > 1:
            # A context is outdated once another has listed some unchanged input differently.
            marks = np.zeros(len(self.plan), np.int64)
            marks[places[current]] = entries.mark[current]
            pairs = places * len(names) + contexts
            replaced = closing & (places >= 0) & self.closed[places] & (entries.mark == marks[places])
            replaced &= (entries.listing != self.listing[places]) & ~np.isin(pairs, pairs[current])
            holds[contexts[replaced]] = False
        return self._any(places[current & holds[contexts]])

    def _any(self, places: Ints) -> Mask:
        mask = np.zeros(len(self.plan), bool)
        mask[places] = True
        return mask

    def _lay_line(self) -> None:
        selection, lengths = self.plan.selection, self.listed.copy()
        if selection:
            some = selection.counts > 0
            last = selection.positions[np.cumsum(selection.counts)[some] - 1]
            lengths[some] = np.maximum(lengths[some], last.astype(np.int64) + 1)
        self.line = offsets(lengths + 1)
        if selection:
            points = np.repeat(self.line[:-1], selection.counts) + selection.positions
            self.wanted = Spans.of(points, points + 1)
        else:
            self.wanted = Spans.of(self.line[:-1], self.line[:-1] + lengths)

    def _gather(self, name: str, width: int) -> tuple[Ints, Ints, Ints]:
        """One table of all receipts, whose first column is an entry: its rows, their receipts and their inputs."""
        tables = [getattr(receipt, name) for receipt in self.receipts]
        table, owners = joined(tables, width), np.repeat(np.arange(len(tables)), [len(part) for part in tables])
        return table, owners, self._places[self._firsts[owners] + table[:, 0]]

    def _find_pieces(self, voids: list[tuple[str, str, int, int]]) -> list[Pieces]:
        """For each producer, one place for every sample that has any."""
        spans, owners, places = self._gather("spans", 3)
        rows, bases = offsets(spans[:, 2]), offsets([receipt.rows for receipt in self.receipts])
        numbers = {receipt.id: number for number, receipt in enumerate(self.receipts)}
        found = []
        for producer in self._ids:
            has = np.array([any(w.array.producer == producer for w in r.arrays) for r in self.receipts], bool)
            own = np.flatnonzero(has[owners] & (places >= 0))
            voided = [(numbers[shard], *ends) for shard, of, *ends in voids if of == producer and shard in numbers]
            shards, firsts, lasts = np.array(voided, np.int64).reshape(-1, 3).T
            lost = Spans.of(bases[shards] + firsts, np.minimum(bases[shards] + lasts, bases[shards + 1]))
            source, first, end = (~lost).clip(rows[own], rows[own + 1])
            own = own[source]
            starts = self.line[places[own]] + spans[own, 1] + first - rows[own]
            order = np.argsort(starts, kind="stable")
            starts, ends, first, own = starts[order], (starts + end - first)[order], first[order], own[order]
            new = np.maximum(starts, joined([[0], np.maximum.accumulate(ends)])[:-1])  # where two runs did the same
            pieces = Pieces(new, ends, owners[own], first + new - starts - bases[owners[own]])
            found.append(Pieces(*(column[new < ends] for column in pieces)))
        return found

    def _tally(self) -> None:
        table, owners, places = self._gather("outcomes", len(Outcome._fields))
        outcomes: Any = Outcome(*table.T)
        current = [[producer in self._ids for producer in receipt.producers] + [True] for receipt in self.receipts]
        stands = joined([np.array(row, np.int64)[r.outcomes[:, 2]] for row, r in zip(current, self.receipts)]) > 0
        stands &= places >= 0
        points, of_input = self.line[places] + outcomes.position, outcomes.position == LISTING

        def spans(mask: Mask) -> Spans:
            return Spans.of(points[mask], points[mask] + 1)

        skipped, failing = spans(stands & (outcomes.failed == 0)), stands & (outcomes.failed > 0)
        self.held = [Spans.of(pieces.starts, pieces.ends) | skipped for pieces in self.pieces]
        settled = self.wanted
        for held in self.held:
            settled &= held
        missing = self.wanted & ~settled
        self.done: Mask = self._confirmed & (self._each(missing) == 0)
        ended = self._confirmed & (self._each(missing & ~spans(failing & ~of_input)) == 0)
        broken = self._any(places[failing & of_input]) & ~ended
        self.tried: Mask = ended | broken
        sound = ~Spans.of(self.line[:-1][broken], self.line[1:][broken])
        self.built, self._skipped = settled & ~skipped & sound, self.wanted & skipped & sound

        counted = np.flatnonzero(failing & np.where(of_input, broken[places], (missing & sound).holds(points)))
        counted = counted[np.unique(points[counted], return_index=True)[1]]
        earlier = offsets([len(receipt.failed_keys) for receipt in self.receipts])[owners]
        keys = np.cumsum(outcomes.failed > 0) - 1 - earlier
        self._failures = np.stack([places, owners, outcomes.cause, np.where(of_input, -1, keys)], 1)[counted]
        self._skips = np.stack([owners, outcomes.cause], 1)[stands & (outcomes.failed == 0)]

    def _each(self, spans: Spans) -> Ints:
        return np.diff(spans.below(self.line))

    def counts(self, share: Mask | None = None) -> Counts:
        share = np.ones(len(self.plan), bool) if share is None else share
        samples, skipped = (int(self._each(spans)[share].sum()) for spans in (self.built, self._skipped))
        failures = int(share[self._failures[:, 0]].sum())
        return Counts(int(share.sum()), int((share & ~self.tried).sum()), samples, skipped, failures)

    def failures(self, share: Mask | None = None) -> Iterator[Failure]:
        """In the cache's order."""
        for place, owner, cause, key in self._failures.tolist():
            if share is None or share[place]:
                receipt = self.receipts[owner]
                named = None if key < 0 else receipt.failed_keys[key]
                yield Failure(self.plan.name(place), named, Cause(*receipt.causes[cause]))

    def skips(self) -> Iterator[Cause]:
        return (Cause(*self.receipts[owner].causes[cause]) for owner, cause in self._skips.tolist())

    def has_mark(self, marks: Ints, shift: int = 0) -> Mask:
        """Whether each input's revision knows this mark, its `shift` lowest bits aside."""
        places, known = self._marks
        return self._any(places[known >> shift == marks[places] >> shift])

    def counts_entries_of(self, number: int) -> bool:
        return bool((self._places[self._firsts[number] : self._firsts[number + 1]] >= 0).any())


def _lasts(order: Ints, places: Ints) -> Ints:
    """Of entries sorted by input, the last of each."""
    lasts: Ints = order[np.diff(places[order], append=-1) != 0]
    return lasts
