"""Refusing to go on with nodes that build something else."""

from __future__ import annotations

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.selection import list_inputs
from featcache.errors import BuildError
from featcache.format.plan import UNLISTED, newest_digests
from featcache.storage import Store
from featcache.worker.protocol import Listings, Returned

_SOME = 16  # inputs


def refuse_another_plan(outlook: Outlook, store: Store) -> None:
    if newest_digests(store) - {outlook.plan.digest}:
        raise BuildError(
            f"Another node builds {store.url} with other inputs, files of other sizes, another job or other settings, "
            "so this one stops. Give all nodes the same command and data, and run it again; finished work is kept."
        )


def refuse_other_listings(node: Node, outlook: Outlook, *, in_full: bool) -> None:
    """A `compare=False` setting may choose samples. So this node lists what nodes with other such settings built.

    The node that indexes does so `in_full`, unless that would download the inputs.
    """
    ledger = outlook.ledger
    own = outlook.present.contexts
    if outlook.plan.selection or not node.stages.lists_cheaply or list(ledger.contexts or own) == own:
        return
    places = np.flatnonzero(ledger.tried & ledger.inputs.closed & ~ledger.with_contexts(own).tried)
    if len(places) > _SOME and (outlook.inputs.remote.any() or not in_full):
        places = places[np.linspace(0, len(places) - 1, _SOME).astype(np.int64)]
    differing: list[int] = []

    def compare(found: Returned) -> None:
        assert isinstance(found, Listings)
        stored = ledger.inputs.listing
        differing.extend(place for place, digest in found.digests.items() if digest not in (stored[place], UNLISTED))

    list_inputs(node, outlook.inputs, places, compare)
    if differing:
        raise BuildError(
            f"This node and another list different samples or tags for {outlook.plan.show(np.sort(differing))}: their "
            "compare=False settings, or the values that `samples` uses, differ. Make the nodes alike, and build again."
        )
