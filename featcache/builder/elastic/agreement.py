"""Refusing to go on with nodes that build something else."""

from __future__ import annotations

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.selection import listed_differently
from featcache.errors import BuildError
from featcache.format.plan import Plan, highest_plans, read_plan
from featcache.job.identity import differences, unreadable_in
from featcache.storage import Store
from featcache.units import show_some

_SOME = 16  # inputs


def refuse_another_plan(outlook: Outlook, store: Store) -> None:
    rival = next((name for name in highest_plans(store)[1] if outlook.plan.digest not in name), None)
    if rival is None:
        return
    changes = _changes(read_plan(store, rival), outlook.plan)
    named = f" ({show_some(list(dict.fromkeys(changes)), limit=3)})" if changes else ""
    raise BuildError(
        f"Another node is building {store.url} with a different job, settings, inputs or file sizes{named}, so this "
        "node stops. Give all nodes the same command and data, and run it again. Finished work is kept."
    )


def _changes(theirs: Plan, mine: Plan) -> list[str]:
    known = {producer.name: producer for producer in theirs.producers}
    changes = [line for own in mine.producers for line in differences(known.get(own.name, own), own)]
    for own in mine.producers:
        changes += [f"it cannot read {name}" for name in unreadable_in(known.get(own.name, own)) - unreadable_in(own)]
    if odd := known.keys() ^ {own.name for own in mine.producers}:
        changes.append(f"only one has the feature {show_some(sorted(map(repr, odd)))}")
    counts = [f"{len(plan.selection.positions):,}" if plan.selection else "all" for plan in (theirs, mine)]
    if counts[0] != counts[1]:
        changes.append(f"it selects {counts[0]} samples, and this node {counts[1]}")
    return changes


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
    if differing := listed_differently(node, outlook, places):
        raise BuildError(
            f"This node and another list different samples or tags for {outlook.plan.show(np.array(differing))}. They "
            "differ in a compare=False setting, or in a value that `samples` uses. Give all nodes the same settings "
            "and values, and build again."
        )
