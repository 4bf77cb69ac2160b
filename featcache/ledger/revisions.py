"""Which inputs have changed since they were built, and so begin a new revision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Optional, Protocol

import numpy as np

from featcache.errors import BuildError
from featcache.format import document, layout
from featcache.format.receipt import COMPANION_BITS, Entry, Receipt
from featcache.ledger.entries import ABSENT
from featcache.ledger.ledger import Ledger, ledger_of
from featcache.ledger.shares import Share
from featcache.ledger.spans import Ints, Mask, mask_of
from featcache.units import show_count, show_some


class Stamped(Protocol):
    """A plan's inputs as this node finds them."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def sizes(self) -> Ints: ...
    @property
    def change_tokens(self) -> Ints: ...


class Revised(NamedTuple):
    ledger: Ledger  # as it will be once `opening` is written
    opening: Optional[Receipt]  # to be written before any other, if some inputs have new stamps
    changed: int  # inputs of the share that begin a new revision


def origins_of(inputs: Stamped, context: str) -> Ints:
    """For a revision that begins now: a number that tells it from one that another node began with other stamps."""
    origins: Ints = inputs.change_tokens ^ (inputs.sizes << 20) ^ int(context[:15] or "0", 16)
    return origins


def revise(
    ledger: Ledger, inputs: Stamped, share: Share, *, run: str, context: str, keep: bool, rebuild: bool
) -> Revised:
    is_known = ledger.inputs.revision != ABSENT
    changed = is_known & ~_has_token(ledger, inputs.change_tokens)  # a stale input has none
    accepted = _accepted_as_copies(ledger, inputs, share.own, keep=keep, rebuild=rebuild)
    own_changed = changed & share.own
    # Other nodes' inputs too, or `index` could serve those stale. But a node may have its own copy of the data, with
    # other times, so this one speaks only for shares of which it sees some input just as their node did.
    others_changed = changed & np.isin(share.owners, share.owners[is_known & ~changed])
    renewed = (own_changed | others_changed) & ~accepted

    places = np.flatnonzero(renewed | accepted)
    if not len(places):
        return Revised(ledger, None, 0)
    columns = {
        "revision": ledger.inputs.revision + renewed,
        "origin": np.where(renewed, origins_of(inputs, context), ledger.inputs.origin),
        "size": inputs.sizes,
        "change_token": inputs.change_tokens,
    }
    entries = np.zeros((len(places), len(Entry._fields)), np.int64)
    for name, column in columns.items():
        entries[:, Entry._fields.index(name)] = column[places]
    names = document.pack_texts([inputs.names[place] for place in places.tolist()])
    producers = [producer.id for producer in ledger.plan.producers]
    opening = Receipt(layout.new_id(run), producers, context, names, entries)
    ledger = ledger_of(ledger.plan, [*ledger.all_receipts, opening], ledger.context)
    return Revised(ledger, opening, int((renewed & share.own).sum()))


def _has_token(ledger: Ledger, tokens: Ints, ignored_bits: int = 0) -> Mask:
    """Whether each input's revision knows this change token."""
    entries = ledger.entries
    matches = entries.change_token >> ignored_bits == tokens[entries.place] >> ignored_bits
    return mask_of(entries.place[matches], len(tokens))


def _accepted_as_copies(ledger: Ledger, inputs: Stamped, own: Mask, *, keep: bool, rebuild: bool) -> Mask:
    """Where most files have new times and their old sizes, the data was probably copied. A flag must say what to do."""
    files = (ledger.inputs.revision != ABSENT) & (inputs.change_tokens >> COMPANION_BITS != 0)
    retimed: Mask = files & ~ledger.inputs.stale & ~_has_token(ledger, inputs.change_tokens, COMPANION_BITS)
    most_are_retimed = 2 * retimed.sum() > files.sum() and 2 * (retimed & own).sum() > (files & own).sum()
    if most_are_retimed and keep:
        return retimed
    if most_are_retimed and retimed.sum() > 1 and not rebuild:
        names = [inputs.names[place] for place in np.flatnonzero(retimed)[:3]]
        raise BuildError(
            f"{retimed.sum():,} of {show_count(int(files.sum()), 'input')} have new modification times but their old "
            f"sizes ({show_some(names, int(retimed.sum()))}): the data was probably copied. Pass --keep if their "
            "content is the same, or --rebuild to compute them again. Nothing was changed."
        )
    return np.zeros_like(retimed)
