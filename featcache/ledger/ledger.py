"""What the receipts say of a plan: which samples exist and where, which failed, and what is left.

Every input has a stretch of one line of integers, with a point for each sample it lists and a gap after. So any set
of samples is one `Spans`, and no step here has a Python object for an input or a sample.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np

from featcache.causes import Cause, Failure
from featcache.format.plan import Plan, current_plan
from featcache.format.receipt import ALL_PRODUCERS, LISTING, Outcome, Receipt, read_receipts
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
from featcache.ledger.spans import Ints, Mask, Spans, joined, mask_of, offsets
from featcache.storage import Store


class Pieces(NamedTuple):
    """Stretches of the line, and the rows of shards that hold them."""

    starts: Ints
    ends: Ints
    receipts: Ints  # places in `Ledger.receipts`
    rows: Ints  # the first of each stretch

    def at(self, which: Ints | Mask) -> Pieces:
        return Pieces(*(column[which] for column in self))

    def within(self, spans: Spans) -> Pieces:
        source, starts, ends = spans.clip(self.starts, self.ends)
        return Pieces(starts, ends, self.receipts[source], self.rows[source] + starts - self.starts[source])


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


class Counts(NamedTuple):
    inputs: int
    unfinished: int  # inputs that were not tried to their end
    samples: int
    skipped: int
    failed_inputs: int  # none of whose samples is served, or counted here
    failed_samples: int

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
    all_receipts: Sequence[Receipt]
    receipts: list[Receipt]  # those that name any of the plan's producers, by id
    entries: Entries  # those that count
    inputs: InputStates
    line: Ints  # where each input's stretch starts, and then the end
    pieces: list[Pieces]  # for each producer, in order, with one row for each sample
    tag_pieces: Pieces  # the rows of receipts that have each sample's key and tags
    wanted: Spans  # the listed samples, or the chosen ones
    held: list[Spans]  # for each producer, the samples that it need not compute
    built: Spans  # what a manifest serves
    skipped: Spans
    done: Mask  # the inputs of which every wanted sample is built or skipped
    tried: Mask  # and those too of which the rest failed
    skips: Outcomes
    failed: Outcomes  # one for each sample or input that is still missing, in the cache's order

    @staticmethod
    def read(
        store: Store, plan: Plan | None = None, contexts: Sequence[str] | None = None, known: Sequence[Receipt] = ()
    ) -> Ledger:
        """By default, of the cache's own plan. The receipts that are `known` are not read again."""
        return ledger_of(current_plan(store) if plan is None else plan, read_receipts(store, known), contexts)

    def refreshed(self, store: Store, runs: Collection[str] | None = None) -> Ledger:
        """With `runs`, only the new receipts of those runs are read."""
        return ledger_of(self.plan, read_receipts(store, self.all_receipts, runs), self.contexts)

    def counts(self, share: Mask | None = None) -> Counts:
        if share is None:
            share = np.ones(len(self.plan), bool)
        of_input = self.failed.of_input[share[self.failed.place]]
        return Counts(
            inputs=int(share.sum()),
            unfinished=int((share & ~self.tried).sum()),
            samples=int(_in_each_input(self.built, self.line)[share].sum()),
            skipped=int(_in_each_input(self.skipped, self.line)[share].sum()),
            failed_inputs=int(of_input.sum()),
            failed_samples=int((~of_input).sum()),
        )

    def failures(self, share: Mask | None = None) -> Iterator[Failure]:
        failed = self.failed if share is None else self.failed.at(share[self.failed.place])
        for row in range(len(failed.place)):
            receipt = self.receipts[failed.receipt[row]]
            key = None if failed.of_input[row] else receipt.failed_keys[failed.key[row]]
            yield Failure(self.plan.name(failed.place[row]), key, Cause(*receipt.causes[failed.cause[row]]))

    def skip_causes(self) -> Iterator[Cause]:
        for receipt, cause in zip(self.skips.receipt.tolist(), self.skips.cause.tolist()):
            yield Cause(*self.receipts[receipt].causes[cause])


def ledger_of(plan: Plan, all_receipts: Sequence[Receipt], contexts: Sequence[str] | None = None) -> Ledger:
    producers = [producer.id for producer in plan.producers]
    receipts = sorted((r for r in all_receipts if set(r.producers) & set(producers)), key=lambda r: r.id)
    entries = entries_of(plan, receipts)
    is_newest = of_highest_revisions(entries, len(plan))
    if rivals := rivals_among(entries, is_newest, len(plan)):
        is_rival = rivals.entries.place != ABSENT
        apart = _account(rivals.as_inputs(plan), all_receipts, receipts, rivals.entries, is_rival, EVERY_CONTEXT)
        is_newest &= ~rivals.losing_entries(_standing(apart))
    return _account(plan, all_receipts, receipts, entries, is_newest, contexts)


def _standing(ledger: Ledger) -> Standing:
    has_failed = mask_of(ledger.failed.place[ledger.failed.of_input], len(ledger.plan))
    return Standing(
        is_done=ledger.done,
        has_ended=ledger.tried & ~has_failed,
        failures=np.bincount(ledger.failed.place, minlength=len(ledger.plan)),
        has_failed=has_failed,
        is_served=np.zeros(len(ledger.plan), bool),
        samples=_in_each_input(ledger.built, ledger.line),
    )


def _account(
    plan: Plan,
    all_receipts: Sequence[Receipt],
    receipts: list[Receipt],
    entries: Entries,
    is_newest: Mask,
    contexts: Sequence[str] | None,
) -> Ledger:
    producers = [producer.id for producer in plan.producers]
    inputs, counted = settle(plan, entries, is_newest)
    is_listed = fully_listed(plan, receipts, entries, counted, inputs, contexts)
    line, wanted = _lay_line(plan, inputs.listed)

    rows, is_retagged = _shard_rows(receipts, entries, counted, line, inputs)
    pieces = [_without_repeats(_rows_of(producer, rows, receipts, all_receipts)) for producer in producers]
    outcomes = _outcomes(receipts, entries, counted, line, producers)
    skips = outcomes.at(~outcomes.failed)
    skipped = skips.points
    held = [Spans.of(own.starts, own.ends) | skipped for own in pieces]
    tag_pieces = _tag_pieces(pieces[0], rows.at(is_retagged), receipts, line, inputs)
    settled = wanted & (Spans.of(tag_pieces.starts, tag_pieces.ends) | skipped)
    settled &= ~_stretches(line, chosen_from_another_listing(plan, inputs))
    for own in held:
        settled &= own
    missing = wanted & ~settled

    failures = outcomes.at(outcomes.failed)
    untried = missing & ~failures.at(~failures.of_input).points
    ended = is_listed & (_in_each_input(untried, line) == 0)
    broken = mask_of(failures.place[failures.of_input], len(plan)) & ~ended  # none of their samples is served
    sound = ~_stretches(line, broken)
    failures = failures.at(np.where(failures.of_input, broken[failures.place], (missing & sound).holds(failures.point)))
    return Ledger(
        plan=plan,
        contexts=contexts,
        all_receipts=all_receipts,
        receipts=receipts,
        entries=entries.at(counted),
        inputs=inputs,
        line=line,
        pieces=pieces,
        tag_pieces=tag_pieces,
        wanted=wanted,
        held=held,
        built=settled & ~skipped & sound,
        skipped=wanted & skipped & sound,
        done=is_listed & (_in_each_input(missing, line) == 0),
        tried=ended | broken,
        skips=skips,
        failed=failures.at(np.unique(failures.point, return_index=True)[1]),
    )


def _in_each_input(spans: Spans, line: Ints) -> Ints:
    return np.diff(spans.below(line))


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


def _owners(tables: Sequence[Ints]) -> Ints:
    """For each row of some tables that lie end to end, its table."""
    return np.repeat(np.arange(len(tables)), [len(table) for table in tables])


def _shard_rows(
    receipts: list[Receipt], entries: Entries, counted: Mask, line: Ints, inputs: InputStates
) -> tuple[Pieces, Mask]:
    """The rows of all receipts whose entries count, and which of them are of their input's latest retagging."""
    tables = [receipt.spans for receipt in receipts]
    owners = _owners(tables)
    entry, position, count = joined(tables, 3).T
    entry = entry + entries.receipt.searchsorted(owners)
    first_rows = offsets(count)[:-1] - offsets([receipt.rows for receipt in receipts])[owners]
    starts = line[entries.place[entry]] + position
    is_retagged = (entries.retags[entry] > 0) & (entries.retags[entry] == inputs.retags[entries.place[entry]])
    return Pieces(starts, starts + count, owners, first_rows).at(counted[entry]), is_retagged[counted[entry]]


def _tag_pieces(first: Pieces, retagged: Pieces, receipts: list[Receipt], line: Ints, inputs: InputStates) -> Pieces:
    """Until they are replaced, tags are the same in every producer's receipts, so the first one's serve."""
    if not inputs.retags.any():
        return first
    has_only_tags = np.array([receipt.has_only_tags for receipt in receipts], bool)
    parts = first.within(_stretches(line, inputs.retags == 0)), retagged.at(has_only_tags[retagged.receipts])
    return _without_repeats(Pieces(*map(np.concatenate, zip(*parts))))


def _rows_of(producer: str, rows: Pieces, receipts: list[Receipt], all_receipts: Sequence[Receipt]) -> Pieces:
    """The rows that hold one producer's arrays, less those that were given up."""
    has_arrays = [any(written.array.producer == producer for written in receipt.arrays) for receipt in receipts]
    rows = rows.at(np.array(has_arrays, bool)[rows.receipts])

    # To take the voids out, the rows of all shards are numbered through.
    shard_starts = offsets([receipt.rows for receipt in receipts])
    numbers = {receipt.id: number for number, receipt in enumerate(receipts)}
    voids = [
        (numbers[shard], first, end)
        for receipt in all_receipts
        for shard, of, first, end in receipt.voids
        if of == producer and shard in numbers
    ]
    shards, firsts, ends = np.array(voids, np.int64).reshape(-1, 3).T
    lost = Spans.of(shard_starts[shards] + firsts, np.minimum(shard_starts[shards] + ends, shard_starts[shards + 1]))
    through = shard_starts[rows.receipts] + rows.rows
    source, firsts, ends = (~lost).clip(through, through + rows.ends - rows.starts)
    rows = rows.at(source)
    cut = firsts - through[source]
    return Pieces(rows.starts + cut, rows.starts + cut + ends - firsts, rows.receipts, rows.rows + cut)


def _without_repeats(pieces: Pieces) -> Pieces:
    """In the line's order. Where two runs computed the same samples, the piece that starts first serves them."""
    pieces = pieces.at(np.argsort(pieces.starts, kind="stable"))
    covered_up_to = joined([[0], np.maximum.accumulate(pieces.ends)])[:-1]
    starts = np.maximum(pieces.starts, covered_up_to)
    return Pieces(starts, pieces.ends, pieces.receipts, pieces.rows + starts - pieces.starts).at(starts < pieces.ends)


def _outcomes(receipts: list[Receipt], entries: Entries, counted: Mask, line: Ints, producers: list[str]) -> Outcomes:
    """Those whose entries count, and whose producers the plan still has."""
    tables = [receipt.outcomes for receipt in receipts]
    owners = _owners(tables)
    entry, position, producer, failed, cause = joined(tables, len(Outcome._fields)).T
    entry = entry + entries.receipt.searchsorted(owners)
    numbers = {name: number for number, name in enumerate(producers)}
    in_plan = np.array([numbers.get(name, len(numbers)) for r in receipts for name in r.producers], np.int64)
    first_producers = offsets([len(receipt.producers) for receipt in receipts])[owners]
    producer = np.where(producer == ALL_PRODUCERS, producer, in_plan[first_producers + np.maximum(producer, 0)])
    stands = counted[entry] & (producer < len(numbers))
    keys = np.cumsum(failed) - 1 - offsets([len(receipt.failed_keys) for receipt in receipts])[owners]
    place = entries.place[entry]
    return Outcomes(place, line[place] + position, position == LISTING, failed > 0, producer, owners, cause, keys).at(
        stands
    )
