"""From all that receipts say of each input to the one account that counts: its revision, and how far it is listed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featcache.format import document
from featcache.format.encoding import kernels
from featcache.format.plan import UNLISTED, Plan
from featcache.format.receipt import UNKNOWN
from featcache.format.tags import numpy_numbers
from featcache.ledger.receipts.table import Receipts
from featcache.ledger.spans import Ints, Mask, among, joined, mask_of

ABSENT = -1  # the place of an input that a plan lacks, and the revision of one that no receipt names
EVERY_CONTEXT: Sequence[str] = ()  # in place of some contexts: a listing counts under any, even an outdated one


class Entries(NamedTuple):
    """The entries of some receipts, end to end: each one's receipt and input, and then the columns of `Entry`."""

    receipt: Ints
    place: Ints
    revision: Ints
    origin: Ints
    size: Ints
    change_token: Ints
    listed: Ints
    listing: Ints
    closed: Ints
    pairing: Ints
    retags: Ints

    def at(self, rows: Ints | Mask) -> Entries:
        if rows.dtype == bool and rows.all():  # as most often; a copy is 88 MB for a million inputs
            return self
        return Entries(*(column[rows] for column in self))

    def sorted_by(self, *keys: Ints | Mask) -> Entries:
        """By input, and within an input by these keys, the first of which weighs most."""
        return self.at(np.lexsort((*reversed(keys), self.place)))

    def by_input(self, column: Ints, inputs: int, default: int = 0) -> Ints:
        """One of the columns, with a row for each input of the plan."""
        spread = np.full(inputs, default, np.int64)
        spread[self.place] = column
        return spread


class InputStates(NamedTuple):
    """Columns with a row for each input of a plan."""

    revision: Ints
    origin: Ints
    listed: Ints
    listing: Ints  # UNKNOWN while a run that replaces its tags has not come to the end
    closed: Mask
    pairing: Ints
    retags: Ints
    unsteady: Mask  # two runs listed it differently
    reordered: Mask  # though with the same keys and tags: numbered keys stood for other samples
    stale: Mask  # nothing of its revision can be served, so it needs a new one


def places_in(names: document.Texts, *texts: document.Texts) -> Ints:
    """The place among `names` of each of some other names, or ABSENT."""
    if not texts:
        return joined([])
    found = kernels.index_in(document.arrow_texts(*texts), document.arrow_texts(names))
    places = numpy_numbers(found, np.int32).astype(np.int64)
    if found.null_count:
        places[numpy_numbers(found.is_null().cast("uint8"), np.bool_)] = ABSENT
    return places


def entries_of(plan: Plan, receipts: Receipts) -> Entries:
    column = receipts.columns["entries"]
    places = places_in(plan.texts, receipts.names) if receipts else joined([])
    return Entries(column.owners, places, *column.values.T)


def settle(plan: Plan, entries: Entries, is_newest: Mask) -> tuple[InputStates, Mask]:
    """Each input's state, and which of the entries count towards it. The newest are of one revision and origin."""
    inputs = len(plan)
    newest = entries.at(is_newest)
    revision = newest.by_input(newest.revision, inputs, ABSENT)
    origin = newest.by_input(newest.origin, inputs)
    newest = newest.sorted_by(newest.listed, newest.closed, newest.retags, newest.pairing)
    retags = np.zeros(inputs, np.int64)
    retagged = newest.at(newest.retags > 0)
    np.maximum.at(retags, retagged.place, retagged.retags)

    other_keys = mask_of(_listed_differently(newest, retags), inputs)
    unsteady = other_keys | mask_of(_disagreeing(newest, newest.pairing, newest.pairing != UNKNOWN), inputs)
    has_planned_size = mask_of(newest.place[newest.size == plan.sizes[newest.place]], inputs)
    stale = (revision != ABSENT) & (unsteady | ~has_planned_size)
    retags[stale] = 0

    is_furthest = (np.diff(newest.place, append=ABSENT) != 0) & ~stale[newest.place]

    def of_furthest(column: Ints) -> Ints:
        spread = np.zeros(inputs, np.int64)
        spread[newest.place[is_furthest]] = column[is_furthest]
        return spread

    states = InputStates(
        revision=revision,
        origin=origin,
        listed=of_furthest(newest.listed),
        listing=of_furthest(np.where(newest.retags == retags[newest.place], newest.listing, UNKNOWN)),
        closed=of_furthest(newest.closed) > 0,
        pairing=of_furthest(newest.pairing),
        retags=retags,
        unsteady=unsteady,
        reordered=unsteady & ~other_keys,
        stale=stale,
    )
    return states, is_newest & ~stale[entries.place]


def _listed_differently(entries: Entries, retags: Ints) -> Ints:
    """The inputs whose entries cannot all be of the same keys and tags. They are sorted by how far they came."""
    goes_on = (entries.place[:-1] == entries.place[1:]) & (entries.listed[:-1] != entries.listed[1:])
    past_the_end = entries.place[:-1][goes_on & (entries.closed[:-1] > 0)]
    other_tags = _disagreeing(entries, entries.listing, entries.retags == retags[entries.place])
    return joined([past_the_end, other_tags])


def _disagreeing(entries: Entries, digests: Ints, compared: Mask) -> Ints:
    """The inputs that have two of the `compared` entries that came equally far, with different digests."""
    places, listed, digests = entries.place[compared], entries.listed[compared], digests[compared]
    differ: Ints = places[:-1][
        (places[:-1] == places[1:]) & (listed[:-1] == listed[1:]) & (digests[:-1] != digests[1:])
    ]
    return differ


def chosen_from_another_listing(plan: Plan, states: InputStates) -> Mask:
    """The inputs whose rows may not be the samples that the plan's selection means."""
    if not plan.selection:
        return np.zeros(len(plan), bool)
    listings = plan.selection.listings
    differs: Mask = states.closed & (listings != UNLISTED) & (listings != states.listing)
    return differs


def fully_listed(
    plan: Plan,
    receipts: Receipts,
    entries: Entries,
    counted: Mask,
    states: InputStates,
    contexts: Sequence[str] | None,
) -> Mask:
    """The inputs listed to their end under the first context, or another that holds. None allows any that holds."""
    if plan.selection:
        has_none_chosen: Mask = plan.selection.counts == 0
        was_listed: Mask = plan.selection.listings != UNLISTED
        return was_listed & ((states.closed & ~chosen_from_another_listing(plan, states)) | has_none_chosen)
    holds = np.ones(len(receipts), bool)
    if contexts is None or len(contexts) > 1:
        holds = _contexts_that_hold(receipts, entries, counted, states)
    if contexts:
        holds &= receipts.having(lambda pattern: pattern.context in contexts)
        holds |= receipts.having(lambda pattern: pattern.context == contexts[0])
    return mask_of(entries.place[_closes(entries, counted, states) & holds[entries.receipt]], len(plan))


def _closes(entries: Entries, counted: Mask, states: InputStates) -> Mask:
    """The entries that list an input to its end, with its present tags."""
    closes: Mask = counted & (entries.closed > 0) & (entries.retags == states.retags[entries.place])
    return closes


def _contexts_that_hold(receipts: Receipts, entries: Entries, counted: Mask, states: InputStates) -> Mask:
    """For each receipt. A context is outdated once another has listed some unchanged input differently."""
    names, contexts = np.unique([pattern.context for pattern in receipts.pattern_list], return_inverse=True)
    contexts = contexts[receipts.pattern_numbers]
    if len(names) <= 1:
        return np.ones(len(receipts), bool)
    closing = entries.at((entries.closed > 0) & (entries.place != ABSENT))
    current = entries.at(_closes(entries, counted, states))
    tokens = current.by_input(current.change_token, len(states.closed))
    is_closed = mask_of(current.place, len(states.closed))

    def input_and_context(some: Entries) -> Ints:
        pairs: Ints = some.place * len(names) + contexts[some.receipt]
        return pairs

    is_unchanged = is_closed[closing.place] & (closing.change_token == tokens[closing.place])
    differs = closing.listing != states.listing[closing.place]
    agrees_by_now = among(input_and_context(closing), input_and_context(current))
    outdated = contexts[closing.receipt[is_unchanged & differs & ~agrees_by_now]]
    return ~among(contexts, outdated)
