"""What the receipts say of a plan: which samples exist and where, which failed, and what is left.

Every input has a stretch of one line of integers, with a point for each sample it lists and a gap after. So any set
of samples is one `Spans`, and no step here has a Python object for an input or a sample.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Optional

import numpy as np

from featcache.causes import Cause, Failure, file_of
from featcache.format.plan import Plan, current_plan
from featcache.format.receipt import ALL_PRODUCERS, LISTING, Receipt
from featcache.ledger.entries import (
    ABSENT,
    EVERY_CONTEXT,
    Entries,
    InputStates,
    chosen_from_another_listing,
    entries_of,
    fully_listed,
    settle,
)
from featcache.ledger.origins import Standing, of_highest_revisions, rivals_among
from featcache.ledger.pieces import Pieces, one_for_each_sample, rows_of
from featcache.ledger.receipts.focus import Focus
from featcache.ledger.receipts.reading import ReceiptReader, with_new_receipts
from featcache.ledger.receipts.table import Receipts, as_ids
from featcache.ledger.served import Served, digest_of, read_served
from featcache.ledger.spans import NO_SPANS, Ints, Mask, Spans, among, distinct, mask_of, offsets
from featcache.storage import Store

_FIRST_WITNESSES = 2  # receipts of another node, for a probe to choose from


class Outcomes(NamedTuple):
    """Skips and failures."""

    place: Ints
    point: Ints  # on the line
    of_input: Mask  # it is the input that failed, and not one sample
    failed: Mask
    producer: Ints  # its place in the plan, or ALL_PRODUCERS
    receipt: Ints
    cause: Ints  # a place in its receipt's `causes`
    key: Ints  # and, for a failure, in its `failed_keys`

    def at(self, which: Ints | Mask) -> Outcomes:
        return Outcomes(*(column[which] for column in self))  # type: ignore[arg-type]

    @property
    def points(self) -> Spans:
        return Spans.of(self.point, self.point + 1)

    def inputs(self, count: int) -> Mask:
        """Which of `count` inputs have an outcome of their own, and not only of some samples."""
        return mask_of(self.place[self.of_input], count)


class Counts(NamedTuple):
    inputs: int
    unfinished: int  # inputs that were not tried to their end
    samples: int
    skipped: int
    failed_inputs: int  # none of whose samples is served, or counted here
    failed_samples: int
    damaged_files: int = 0  # of rows. Each is one failed input, however many rows it lost
    files: int = 0  # in the whole cache, counted only if some are damaged

    @property
    def failures(self) -> int:
        return self.failed_inputs + self.failed_samples

    @property
    def tried_samples(self) -> int:
        return self.samples + self.skipped + self.failed_samples


@dataclass(frozen=True, eq=False)
class Ledger:
    plan: Plan
    contexts: Optional[Sequence[str]]  # if given, an input is done only if a run with one of these listed it
    served: Optional[Served]  # the manifest that was current before the receipts were listed
    all_receipts: Receipts
    receipts: Receipts  # those that name any of the plan's producers, by id
    entries: Entries  # those that count
    inputs: InputStates
    line: Ints  # where each input's stretch starts, and then the end
    pieces: list[Pieces]  # for each producer, in order, with one row for each sample
    tag_pieces: Pieces  # the rows of receipts that have each sample's key and tags
    wanted: Spans  # the listed samples, or the chosen ones
    held: list[Spans]  # for each producer, the samples that it need not compute
    kept: Spans  # the samples of which that manifest serves some row that still counts
    built: Spans  # what a manifest serves
    skipped: Spans
    done: Mask  # the inputs of which every wanted sample is built or skipped
    tried: Mask  # and those too of which the rest failed
    skips: Outcomes
    failed: Outcomes  # one for each sample or input that is still missing, in the cache's order
    focus: Optional[Focus] = None  # if given, it is right only for that node's share

    @staticmethod
    def read(
        store: Store,
        plan: Plan | None = None,
        contexts: Sequence[str] | None = None,
        known: Sequence[Receipt] = (),
        focus: Focus | None = None,
    ) -> Ledger:
        """By default, of the cache's own plan. The receipts that are `known` are not read again."""
        served = read_served(store)
        plan = current_plan(store) if plan is None else plan
        # When a node with a focus looks again, it lacks only its own new receipts, and no summary has those yet.
        reader = ReceiptReader(store, Receipts.of(known), tries_summary=not (focus and known))
        if focus:
            return replace(_focused(plan, reader, contexts, served, focus), focus=focus)
        return ledger_of(plan, reader.read(reader.ids), contexts, served)

    def refreshed(self, store: Store, runs: Collection[str] | None = None) -> Ledger:
        """With `runs`, only the new receipts of those runs are read."""
        if runs is not None:
            return self.with_receipts(with_new_receipts(store, self.all_receipts, runs))
        if self.focus:
            return Ledger.read(store, self.plan, self.contexts, self.all_receipts, self.focus)
        served = read_served(store)
        reader = ReceiptReader(store, self.all_receipts)
        receipts = reader.read(reader.ids)
        if digest_of(served) == digest_of(self.served) and np.array_equal(receipts.ids, self.all_receipts.ids):
            return self
        return ledger_of(self.plan, receipts, self.contexts, served)

    def with_receipts(self, receipts: Receipts) -> Ledger:
        if receipts is self.all_receipts:
            return self
        return replace(ledger_of(self.plan, receipts, self.contexts, self.served), focus=self.focus)

    def with_contexts(self, contexts: Sequence[str] | None) -> Ledger:
        return replace(ledger_of(self.plan, self.all_receipts, contexts, self.served), focus=self.focus)

    def receipts_with_results(self, producer: int) -> Ints:
        """A skip is a result too, and so is an input that gave no sample."""
        wanted = self.plan.producers[producer].id
        skips = self.skips.receipt[among(self.skips.producer, (producer, ALL_PRODUCERS))]
        empty = self.entries.receipt[(self.entries.closed > 0) & (self.entries.listed == 0)]
        has_results = mask_of(np.concatenate([self.pieces[producer].receipts, skips, empty]), len(self.receipts))
        return np.flatnonzero(has_results & self.receipts.having(lambda pattern: wanted in pattern.producers))

    def runs_with_results(self, producer: int) -> set[str]:
        names, numbers = self.receipts.runs
        return {names[number] for number in distinct(numbers[self.receipts_with_results(producer)]).tolist()}

    def counts(self, share: Mask | None = None) -> Counts:
        if share is None:
            share = np.ones(len(self.plan), bool)
        is_own = share[self.failed.place]
        of_input = self.failed.of_input[is_own]
        lost = self.failed.place[is_own][of_input]
        damaged = sum(bool(file_of(self.plan.name(place))) for place in lost[self.plan.sizes[lost] == 1].tolist())
        return Counts(
            inputs=int(share.sum()),
            unfinished=int((share & ~self.tried).sum()),
            samples=int(self.built.counts_between(self.line)[share].sum()),
            skipped=int(self.skipped.counts_between(self.line)[share].sum()),
            failed_inputs=int(of_input.sum()),
            failed_samples=int((~of_input).sum()),
            damaged_files=damaged,
            files=len({file_of(self.plan.name(place)) for place in range(len(self.plan))}) if damaged else 0,
        )

    def failures(self, share: Mask | None = None) -> Iterator[Failure]:
        failed = self.failed if share is None else self.failed.at(share[self.failed.place])
        receipt_at = lru_cache(1024)(self.receipts.__getitem__)
        for row in range(len(failed.place)):
            receipt = receipt_at(failed.receipt.item(row))
            assert isinstance(receipt, Receipt)
            key = None if failed.of_input[row] else receipt.failed_keys[failed.key[row]]
            yield Failure(self.plan.name(failed.place[row]), key, Cause(*receipt.causes[failed.cause[row]]))

    def skip_causes(self) -> Iterator[tuple[Cause, int]]:
        """Each with a count. One may come several times."""
        width = int(self.skips.cause.max(initial=0)) + 1
        pairs, counts = np.unique(self.skips.receipt * width + self.skips.cause, return_counts=True)
        causes_of = lru_cache(1)(self.receipts.columns["causes"].json_of)
        for pair, count in zip(pairs.tolist(), counts.tolist()):
            yield Cause(*causes_of(pair // width)[pair % width]), count


def _focused(
    plan: Plan, reader: ReceiptReader, contexts: Sequence[str] | None, served: Served | None, focus: Focus
) -> Ledger:
    provenance = focus.provenance()
    receipts = reader.read(reader.ids[focus.needs(reader.ids, provenance)])
    is_of_plan = _naming(plan, receipts)
    has_older = (is_of_plan & receipts.having(lambda pattern: pattern.context != focus.context)).any()
    if has_older and (contexts is None or len(contexts) > 1):  # any node's listing may show that those are outdated
        return ledger_of(plan, reader.read(reader.ids), contexts, served)
    unread = reader.ids[~receipts.places_of(reader.ids)[1]]
    count = _FIRST_WITNESSES
    while True:
        ledger = ledger_of(plan, receipts, contexts, served)
        more = {
            name.decode()
            for number, producer in enumerate(plan.producers)
            for name in focus.witnesses(producer.id, provenance, ledger.runs_with_results(number), unread, count)
        }
        if not more:
            return ledger
        receipts = reader.read(as_ids(sorted(more)))
        unread = unread[~among(unread, as_ids(more))]
        count *= 4


def _naming(plan: Plan, receipts: Receipts) -> Mask:
    producers = {producer.id for producer in plan.producers}
    return receipts.having(lambda pattern: producers.intersection(pattern.producers))


def ledger_of(
    plan: Plan, found: Iterable[Receipt], contexts: Sequence[str] | None = None, served: Served | None = None
) -> Ledger:
    all_receipts = Receipts.of(found)
    receipts = all_receipts.where(_naming(plan, all_receipts))
    entries = entries_of(plan, receipts)
    is_newest = of_highest_revisions(entries, len(plan))
    if rivals := rivals_among(entries, is_newest, len(plan)):
        is_rival = rivals.entries.place != ABSENT
        apart = _account(
            rivals.as_inputs(plan), all_receipts, receipts, rivals.entries, is_rival, EVERY_CONTEXT, served
        )
        is_newest &= ~rivals.losing_entries(_standing(apart))
    return _account(plan, all_receipts, receipts, entries, is_newest, contexts, served)


def _standing(ledger: Ledger) -> Standing:
    has_failed = ledger.failed.inputs(len(ledger.plan))
    return Standing(
        is_done=ledger.done,
        has_ended=ledger.tried & ~has_failed,
        failures=np.bincount(ledger.failed.place, minlength=len(ledger.plan)),
        has_failed=has_failed,
        is_served=ledger.kept.counts_between(ledger.line) > 0,
        samples=ledger.built.counts_between(ledger.line),
    )


def _account(
    plan: Plan,
    all_receipts: Receipts,
    receipts: Receipts,
    entries: Entries,
    is_newest: Mask,
    contexts: Sequence[str] | None,
    served: Served | None,
) -> Ledger:
    producers = [producer.id for producer in plan.producers]
    inputs, counted = settle(plan, entries, is_newest)
    is_listed = fully_listed(plan, receipts, entries, counted, inputs, contexts)
    line, wanted = _lay_line(plan, inputs.listed)

    rows, is_retagged = _shard_rows(receipts, entries, counted, line, inputs)
    pieces = []
    kept_in_part = NO_SPANS
    kept_whole = ~NO_SPANS
    for name in producers:
        every = rows_of(name, rows, receipts, all_receipts)
        kept = every.in_rows(served.rows_of(name, receipts).spans if served else NO_SPANS, receipts)
        pieces.append(one_for_each_sample(every, kept))
        kept_in_part |= kept.spans
        kept_whole &= kept.spans
    outcomes = _outcomes(receipts, entries, counted, line, producers)
    skips = outcomes.at(~outcomes.failed & ~kept_whole.holds(outcomes.point))  # a late duplicate takes nothing away
    skipped = skips.points
    held = [own.spans | skipped for own in pieces]
    tag_pieces = _tag_pieces(pieces[0], rows.at(is_retagged), receipts, line, inputs, served)
    settled = wanted & (tag_pieces.spans | skipped)
    settled &= ~_stretches(line, chosen_from_another_listing(plan, inputs))
    for spans in held:
        settled &= spans
    missing = wanted & ~settled

    failures = outcomes.at(outcomes.failed)
    untried = missing & ~failures.at(~failures.of_input).points
    ended = is_listed & (untried.counts_between(line) == 0)
    broken = failures.inputs(len(plan)) & ~ended  # none of their samples is served
    sound = ~_stretches(line, broken)
    failures = failures.at(np.where(failures.of_input, broken[failures.place], (missing & sound).holds(failures.point)))
    return Ledger(
        plan=plan,
        contexts=contexts,
        served=served,
        all_receipts=all_receipts,
        receipts=receipts,
        entries=entries.at(counted),
        inputs=inputs,
        line=line,
        pieces=pieces,
        tag_pieces=tag_pieces,
        wanted=wanted,
        held=held,
        kept=kept_in_part,
        built=settled & ~skipped & sound,
        skipped=wanted & skipped & sound,
        done=is_listed & (missing.counts_between(line) == 0),
        tried=ended | broken,
        skips=skips,
        failed=failures.at(np.unique(failures.point, return_index=True)[1]),
    )


def _stretches(line: Ints, inputs: Mask) -> Spans:
    return Spans.of(line[:-1][inputs], line[1:][inputs])


def _lay_line(plan: Plan, listed: Ints) -> tuple[Ints, Spans]:
    """Where each input's stretch starts, and the samples that are wanted."""
    if not plan.selection:
        line = offsets(listed + 1)
        return line, Spans.of(line[:-1], line[:-1] + listed)
    counts, positions, _ = plan.selection
    has_chosen = counts > 0
    last_chosen = positions[np.cumsum(counts)[has_chosen] - 1].astype(np.int64)
    lengths = listed.copy()
    lengths[has_chosen] = np.maximum(listed[has_chosen], last_chosen + 1)
    line = offsets(lengths + 1)
    points = np.repeat(line[:-1], counts) + positions
    return line, Spans.of(points, points + 1)


def _shard_rows(
    receipts: Receipts, entries: Entries, counted: Mask, line: Ints, inputs: InputStates
) -> tuple[Pieces, Mask]:
    """The rows of all receipts whose entries count, and which of them are of their input's latest retagging."""
    owners = receipts.columns["spans"].owners
    entry, position, count = receipts.columns["spans"].values.T
    entry = entry + receipts.columns["entries"].bounds[owners]
    first_rows = offsets(count)[:-1] - receipts.row_bounds[owners]
    starts = line[entries.place[entry]] + position
    is_retagged = (entries.retags[entry] > 0) & (entries.retags[entry] == inputs.retags[entries.place[entry]])
    return Pieces(starts, starts + count, owners, first_rows).at(counted[entry]), is_retagged[counted[entry]]


def _tag_pieces(
    first: Pieces, retagged: Pieces, receipts: Receipts, line: Ints, inputs: InputStates, served: Served | None
) -> Pieces:
    """Until they are replaced, tags are the same in every producer's receipts, so the first one's serve."""
    if not inputs.retags.any():
        return first
    every = first.within(_stretches(line, inputs.retags == 0)).plus(
        retagged.at(receipts.has_only_tags[retagged.receipts])
    )
    kept = every.in_rows(served.replaced_tags(receipts).spans if served else NO_SPANS, receipts)
    return one_for_each_sample(every, kept)


def _outcomes(receipts: Receipts, entries: Entries, counted: Mask, line: Ints, producers: list[str]) -> Outcomes:
    """Those whose entries count, and whose producers the plan still has."""
    column = receipts.columns["outcomes"]
    owners = column.owners
    entry, position, producer, failed, cause = column.values.T
    entry = entry + receipts.columns["entries"].bounds[owners]
    numbers = {name: number for number, name in enumerate(producers)}
    patterns = receipts.pattern_list
    in_plan = np.array([numbers.get(name, len(numbers)) for each in patterns for name in each.producers], np.int64)
    first_producers = offsets([len(each.producers) for each in patterns])[receipts.pattern_numbers[owners]]
    producer = np.where(producer == ALL_PRODUCERS, producer, in_plan[first_producers + np.maximum(producer, 0)])
    stands = counted[entry] & (producer < len(numbers))
    failures_before = offsets(failed)
    keys = failures_before[:-1] - failures_before[column.bounds[owners]]
    place = entries.place[entry]
    every = Outcomes(place, line[place] + position, position == LISTING, failed > 0, producer, owners, cause, keys)
    return every.at(stands)
