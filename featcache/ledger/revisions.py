"""Which inputs have changed since they were built, and so begin a new revision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Optional, Protocol

import numpy as np

from featcache.errors import BuildError
from featcache.format import document, layout
from featcache.format.provenance import Provenance
from featcache.format.receipt import ALL_PRODUCERS, COMPANION_BITS, UNKNOWN, Entry, Receipt
from featcache.ledger.entries import ABSENT
from featcache.ledger.ledger import Ledger
from featcache.ledger.shares import Share
from featcache.ledger.spans import Ints, Mask, among, mask_of
from featcache.units import show_count, show_some


class Stamped(Protocol):
    """A plan's inputs as this node finds them."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def sizes(self) -> Ints: ...
    @property
    def change_tokens(self) -> Ints: ...
    @property
    def texts(self) -> document.Texts: ...
    @property
    def timeless_token(self) -> int: ...


class Revised(NamedTuple):
    ledger: Ledger  # as it will be once `opening` is written
    opening: Optional[Receipt]  # to be written before any other, if some inputs have new stamps
    changed: int  # inputs of the share that begin a new revision


def origins_of(inputs: Stamped, context: str) -> Ints:
    """For a revision that begins now: a number that tells it from one that another node began with other stamps."""
    origins: Ints = inputs.change_tokens ^ (inputs.sizes << 20) ^ int(document.digest(context)[:15], 16)
    return origins


class Reviser(NamedTuple):
    """The run that looks at the inputs."""

    run: str
    context: str
    rank: int
    num_nodes: int  # 0 in an elastic build
    keep: bool
    rebuild: bool


class NamedChanges(NamedTuple):
    """Of inputs that name other files, what their change tokens alone do not tell."""

    unseen: Mask  # none of the files is there now, which is no change
    adopted: Mask  # they are stamped for the first time, and seem unchanged
    resized: Mask  # they differ in size, so they are no copies


def view_of(inputs: Stamped) -> str:
    """Nodes with the same view see the very same files."""
    return document.digest(*inputs.texts.values(), inputs.change_tokens)


def revise(
    ledger: Ledger,
    inputs: Stamped,
    share: Share,
    node: Reviser,
    provenance: Sequence[Provenance],
    findings: NamedChanges | None = None,
) -> Revised:
    is_known = ledger.inputs.revision != ABSENT
    unseen, adopted, resized = findings or [np.zeros_like(is_known)] * 3
    changed = is_known & ~unseen & ~_has_token(ledger, inputs.change_tokens)  # a stale input has none
    had_no_token = changed & _has_only(ledger, inputs.timeless_token)
    no_copies = unseen | adopted | resized
    accepted = had_no_token | adopted | _accepted_as_copies(ledger, inputs, share.own, ~had_no_token, no_copies, node)
    own_changed = (changed | _cut_short(ledger)) & share.own
    # Other nodes' inputs too, or `index` could serve those stale. But a node may have its own copy of the data, with
    # other times, so this one speaks only for those that were built from the very files that it sees.
    is_shared = among(share.owners, share.owners[is_known & ~changed]) | _built_alike(ledger, inputs, node, provenance)
    others_changed = changed & is_shared
    renewed = (own_changed | others_changed) & ~accepted

    places = np.flatnonzero(renewed | accepted)
    if not len(places):
        return Revised(ledger, None, 0)
    columns = {
        "revision": ledger.inputs.revision + renewed,
        "origin": np.where(renewed, origins_of(inputs, node.context), ledger.inputs.origin),
        "size": inputs.sizes,
        "change_token": inputs.change_tokens,
        "pairing": np.full(len(renewed), UNKNOWN),
    }
    entries = np.zeros((len(places), len(Entry._fields)), np.int64)
    for name, column in columns.items():
        entries[:, Entry._fields.index(name)] = column[places]
    names = document.pack_texts([inputs.names[place] for place in places.tolist()])
    producers = [producer.id for producer in ledger.plan.producers]
    name = node.run + layout.OPENING + document.digest(producers, node.context, *names.values(), entries)
    opening = Receipt(name[:24], producers, node.context, names, entries)
    ledger = ledger.with_receipts(ledger.all_receipts.plus([opening]))
    return Revised(ledger, opening, int((renewed & share.own).sum()))


def _cut_short(ledger: Ledger) -> Mask:
    """In format version 1, a Skip that a generator raised ended its input, which then passed for complete."""
    skips = ledger.skips.at(
        (ledger.skips.producer == ALL_PRODUCERS) & (ledger.skips.point > ledger.line[ledger.skips.place])
    )
    return mask_of(skips.place[ledger.inputs.pairing[skips.place] == UNKNOWN], len(ledger.plan))


def _has_token(ledger: Ledger, tokens: Ints, ignored_bits: int = 0) -> Mask:
    """Whether each input's revision knows this change token."""
    entries = ledger.entries
    matches = entries.change_token >> ignored_bits == tokens[entries.place] >> ignored_bits
    return mask_of(entries.place[matches], len(tokens))


def _has_only(ledger: Ledger, token: int) -> Mask:
    """Whether each input's revision has this change token and no other. The bits of its companions are ignored."""
    entries = ledger.entries
    is_it = entries.change_token >> COMPANION_BITS == token >> COMPANION_BITS
    return mask_of(entries.place[is_it], len(ledger.plan)) & ~mask_of(entries.place[~is_it], len(ledger.plan))


def _built_alike(ledger: Ledger, inputs: Stamped, node: Reviser, provenance: Sequence[Provenance]) -> Mask:
    """The inputs that were built under a view which this node has had too, or in which it finds some input the same."""
    views = {run.run: run.view for run in provenance}
    runs, run_numbers = ledger.receipts.runs
    names, numbers = np.unique([views.get(run, run) for run in runs], return_inverse=True)
    numbers = numbers[run_numbers]
    worked = ledger.entries.at((ledger.entries.listed > 0) | (ledger.entries.closed > 0))
    own_views = [run.view for run in provenance if (run.rank, run.num_nodes) == (node.rank, node.num_nodes)]
    is_alike = among(names, own_views if node.num_nodes else [])  # an elastic node's rank does not tell its machine
    is_alike[numbers[worked.receipt[worked.change_token == inputs.change_tokens[worked.place]]]] = True
    return mask_of(worked.place[is_alike[numbers[worked.receipt]]], len(ledger.plan))


def _accepted_as_copies(
    ledger: Ledger, inputs: Stamped, own: Mask, had_token: Mask, no_copies: Mask, node: Reviser
) -> Mask:
    """Where most files have new times and their old sizes, the data was probably copied. A flag must say what to do."""
    files = had_token & (ledger.inputs.revision != ABSENT) & (inputs.change_tokens >> COMPANION_BITS != 0)
    retimed: Mask = files & ~ledger.inputs.stale & ~_has_token(ledger, inputs.change_tokens, COMPANION_BITS)
    retimed &= ~no_copies
    most_are_retimed = 2 * retimed.sum() > files.sum() and 2 * (retimed & own).sum() > (files & own).sum()
    if most_are_retimed and node.keep:
        return retimed
    if most_are_retimed and retimed.sum() > 1 and not node.rebuild:
        names = [inputs.names[place] for place in np.flatnonzero(retimed)[:3]]
        raise BuildError(
            f"{retimed.sum():,} of {show_count(int(files.sum()), 'input')} have new modification times but their old "
            f"sizes ({show_some(names, int(retimed.sum()))}): the data was probably copied. Pass --keep if their "
            "content is the same, or --rebuild to compute them again. Nothing was changed."
        )
    return np.zeros_like(retimed)
