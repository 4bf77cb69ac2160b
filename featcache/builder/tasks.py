"""What is left of a plan, in the form that workers take it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook, named_protocols
from featcache.format.plan import Identity
from featcache.inputs.find import Inputs
from featcache.job.stages import overrides
from featcache.ledger.entries import ABSENT
from featcache.ledger.ledger import Ledger
from featcache.ledger.revisions import origins_of
from featcache.ledger.spans import Mask
from featcache.pool.backlog import Backlog
from featcache.storage import Store
from featcache.units import parse_size
from featcache.worker.protocol import Checkpoint, ListOnly, Work, WorkerConfig, Writing


def writing_to(node: Node, store: Store) -> Writing:
    shard_size = parse_size(node.options.shard_size, "--shard-size")
    return Writing(store, node.run, node.context, node.options.codec, shard_size)


def worker_config(
    node: Node, inputs: Inputs, purpose: Writing | ListOnly, producers: Sequence[Identity] = ()
) -> WorkerConfig:
    """A worker that writes needs the `producers`, for their ids."""
    ids = dict.fromkeys(node.stages.producers, "") | {producer.name: producer.id for producer in producers}
    urls = named_protocols(node)
    for place in np.flatnonzero(inputs.remote)[:1]:
        value = inputs.values[place]
        urls.append(value[0] if isinstance(value, tuple) else value)
    return WorkerConfig(purpose, ids, dict(node.options.storage_options or {}), urls)


def _fetched(node: Node, inputs: Inputs) -> Mask:
    """The inputs that a worker downloads for the job."""
    return inputs.remote & bool(getattr(node.stages.job, "fetch", True))


def can_split(node: Node, inputs: Inputs) -> bool:
    """Whether several workers may share an input. Each then lists all of it."""
    return node.stages.lists_cheaply and overrides(node.stages.job, "samples") and not _fetched(node, inputs).any()


class WorkMaker:
    def __init__(self, node: Node, inputs: Inputs) -> None:
        self._inputs = inputs
        self._fetched = _fetched(node, inputs)
        self._origins = origins_of(inputs, node.context)

    def whole(self, place: int) -> Work:
        """An input of which nothing is known."""
        inputs = self._inputs
        return Work(
            place,
            inputs.names[place],
            inputs.values[place],
            self._fetched.item(place),
            0,
            self._origins.item(place),
            inputs.sizes.item(place),
            inputs.change_tokens.item(place),
        )

    def what_is_left(self, ledger: Ledger, place: int) -> Work:
        work = self.whole(place)
        states = ledger.inputs
        if selection := ledger.plan.selection:
            chosen = ledger.wanted.bounds(ledger.line.item(place), ledger.line.item(place + 1))
            work = work._replace(chosen=chosen, chosen_from=selection.listings.item(place))
        if states.revision.item(place) == ABSENT:
            return work
        return work._replace(
            revision=states.revision.item(place),
            origin=states.origin.item(place),
            checkpoint=Checkpoint(states.listed.item(place), states.listing.item(place), states.closed.item(place)),
            held=[held.bounds(ledger.line.item(place), ledger.line.item(place + 1)) for held in ledger.held],
        )


def backlog_of(node: Node, outlook: Outlook) -> Backlog:
    places = np.flatnonzero(outlook.share.own & ~outlook.ledger.done)
    workers = node.limits.workers
    stripes = workers if 0 < len(places) < workers and can_split(node, outlook.inputs) else 1
    describe = partial(WorkMaker(node, outlook.inputs).what_is_left, outlook.ledger)
    return Backlog(places, outlook.share.weights, describe, stripes)
