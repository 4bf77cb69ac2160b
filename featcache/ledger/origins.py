"""Which attempt at an input counts: one of its highest revision, and of several origins the one that came furthest."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from featcache.format.plan import Plan, Selection
from featcache.ledger.entries import ABSENT, Entries
from featcache.ledger.spans import Ints, Mask, mask_of, offsets, unrolled


class Standing(NamedTuple):
    """How far each rival has come."""

    is_done: Mask
    has_ended: Mask  # it is closed, and each sample has its rows, is skipped or has failed
    failures: Ints
    has_failed: Mask  # the input itself
    is_served: Mask  # the current manifest has some of its rows
    samples: Ints


class Rivals(NamedTuple):
    """The origins that share their input's highest revision with another."""

    places: Ints  # each one's input
    entries: Entries  # all there are, with a rival's number for a place, and ABSENT for that of any other

    def as_inputs(self, plan: Plan) -> Plan:
        """A plan with a nameless input for each rival, so that a ledger can tell how far each has come."""
        selection = None
        if plan.selection:
            counts, positions, listings = plan.selection
            own = unrolled(offsets(counts)[self.places], counts[self.places])
            selection = Selection(counts[self.places], positions[own], listings[self.places])
        return replace(plan, sizes=plan.sizes[self.places], selection=selection)

    def losing_entries(self, standing: Standing) -> Mask:
        count = len(self.places)
        rows = np.flatnonzero(self.entries.place != ABSENT)
        own = self.entries.at(rows)
        is_work = (own.listed > 0) | (own.closed > 0)
        did_work = mask_of(own.place[is_work], count)
        telling = is_work | ~did_work[own.place]
        first_entry = rows[telling][np.unique(own.place[telling], return_index=True)[1]]
        merits = [
            standing.is_done,
            standing.has_ended,
            np.where(standing.has_ended, -standing.failures, 0),
            standing.has_failed,
            standing.is_served,
            standing.is_done & (standing.samples == 0),  # a manifest that took this one has no row to show for it
            did_work,
            -first_entry,
        ]
        order = np.lexsort((*reversed(merits), self.places))
        winners = order[np.diff(self.places[order], append=ABSENT) != 0]
        return mask_of(rows[~mask_of(winners, count)[own.place]], len(self.entries.place))


def of_highest_revisions(entries: Entries, inputs: int) -> Mask:
    is_planned = entries.place != ABSENT
    highest = np.zeros(inputs, np.int64)
    revised = is_planned & (entries.revision > 0)
    np.maximum.at(highest, entries.place[revised], entries.revision[revised])
    is_highest: Mask = is_planned & (entries.revision == highest[entries.place])
    return is_highest


def rivals_among(entries: Entries, is_highest: Mask, inputs: int) -> Rivals | None:
    places, origins = entries.place[is_highest], entries.origin[is_highest]
    some_origin = np.zeros(inputs, np.int64)
    some_origin[places] = origins
    is_contested = mask_of(places[origins != some_origin[places]], inputs)
    rows = np.flatnonzero(is_highest & is_contested[entries.place])
    if not len(rows):
        return None
    rows = rows[np.lexsort((entries.origin[rows], entries.place[rows]))]
    places, origins = entries.place[rows], entries.origin[rows]
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (places[1:] != places[:-1]) | (origins[1:] != origins[:-1])
    numbers = np.full(len(entries.place), ABSENT, np.int64)
    numbers[rows] = np.cumsum(is_first) - 1
    return Rivals(places[is_first], entries._replace(place=numbers))
