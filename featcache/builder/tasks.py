"""What is left of a plan, in the form that workers take it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.present import Present
from featcache.builder.stored import Stored
from featcache.format.plan import Identity
from featcache.format.receipt import UNKNOWN
from featcache.format.tags import is_numbered
from featcache.inputs.find import Inputs
from featcache.job.identity import SOURCE
from featcache.ledger.entries import ABSENT
from featcache.ledger.revisions import origins_of
from featcache.ledger.spans import Mask, Spans, mask_of
from featcache.pool.backlog import Backlog
from featcache.pool.tally import Tally
from featcache.storage import Store
from featcache.units import parse_size
from featcache.worker.protocol import Bounds, Checkpoint, ListOnly, Probing, Seeding, Work, WorkerConfig, Writing


def writing_to(node: Node, store: Store, present: Present) -> Writing:
    shard_size = parse_size(node.options.shard_size, "--shard-size")
    return Writing(store, node.run, present.context, node.options.codec, shard_size)


def worker_config(
    node: Node,
    inputs: Inputs,
    purpose: Writing | ListOnly | Probing,
    producers: Sequence[Identity] = (),
    first_stream: int | None = None,
) -> WorkerConfig:
    """A worker that writes needs the `producers`, for their ids. Without a `first_stream`, a random one serves."""
    ids = dict.fromkeys(node.stages.producers, "") | {producer.name: producer.id for producer in producers}
    urls = node.protocols
    for place in np.flatnonzero(inputs.remote)[:1]:
        value = inputs.values[place]
        urls.append(value[0] if isinstance(value, tuple) else value)
    reaches = [*node.reaches.producers, node.reaches.listing]
    seeding = Seeding(
        seed=None if node.options.seed is None else int(node.options.seed),
        states=dict(node.seeded_states),
        first_stream=int.from_bytes(os.urandom(12), "little") if first_stream is None else first_stream,
        has_generators=any(reach.has_generator for reach in reaches),
        uses_torch=any("torch" in reach.fingerprint.values for reach in reaches),
    )
    first_number = node.placement.local_rank * node.limits.workers if node.placement.local_rank else 0
    return WorkerConfig(purpose, ids, seeding, first_number, dict(node.options.storage_options or {}), urls)


def _fetched(node: Node, inputs: Inputs) -> Mask:
    """The inputs that a worker downloads for the job."""
    return inputs.remote & bool(getattr(node.stages.job, "fetch", True))


def can_split(node: Node, inputs: Inputs) -> bool:
    """Whether several workers may share an input. Each then lists all of it."""
    return node.stages.can_split and not node.pool.is_inline and not _fetched(node, inputs).any()


class WorkMaker:
    def __init__(self, node: Node, inputs: Inputs, context: str = "") -> None:
        self._inputs = inputs
        self._fetched = _fetched(node, inputs)
        self._origins = origins_of(inputs, context)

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


class Leftovers:
    """What is left of each input."""

    def __init__(self, node: Node, outlook: Outlook) -> None:
        # Where listing is the work, two runs of an input may give other samples, so each run is an origin of its own.
        self._is_one_run = not node.stages.lists_cheaply
        self._is_elastic = node.placement.is_elastic
        self._maker = WorkMaker(node, outlook.inputs, outlook.present.context + node.run * self._is_one_run)
        self._ledger = ledger = outlook.ledger
        self._stored = Stored(node.store, ledger) if node.store else None
        # New tags may go on stored samples only if the samples themselves still stand. A changed setting may change
        # both. An edit to `samples` changes only tags, if the feature has a version or --keep vouches for it.
        self._stands = [node.options.keep or producer.code != SOURCE for producer in outlook.plan.producers]
        present = outlook.present
        is_alike = ledger.receipts.having(lambda pattern: present.listing and present.has_settings_of(pattern.context))
        self._has_my_settings = mask_of(ledger.entries.place[is_alike[ledger.entries.receipt]], len(ledger.plan))

    def of(self, place: int) -> Work:
        work, ledger = self._maker.whole(place), self._ledger
        states = ledger.inputs
        if selection := ledger.plan.selection:
            work = work._replace(chosen=self._bounds(ledger.wanted, place), chosen_from=selection.listings.item(place))
        if states.revision.item(place) == ABSENT:
            return work
        may_go_on = states.listed.item(place) and not self._is_elastic  # the run that began it may be at it still
        if self._is_one_run and not (states.closed.item(place) or may_go_on):
            return work._replace(revision=states.revision.item(place))
        stand = (stands or not self._bounds(own, place) for stands, own in zip(self._stands, self._computed))
        may_retag = self._has_my_settings.item(place) and all(stand)
        pairing = states.pairing.item(place)
        if may_retag and pairing == UNKNOWN:
            pairing = self._pairing_by_keys(work)
        return work._replace(
            revision=states.revision.item(place),
            origin=states.origin.item(place),
            checkpoint=Checkpoint(
                states.listed.item(place), states.closed.item(place), states.listing.item(place), pairing
            ),
            retags=states.retags.item(place),
            may_retag=may_retag,
            held=[self._bounds(held, place) for held in ledger.held],
        )

    @cached_property
    def _computed(self) -> list[Spans]:
        return [pieces.spans for pieces in self._ledger.pieces]

    def _bounds(self, spans: Spans, place: int) -> Bounds:
        return spans.bounds(self._ledger.line.item(place), self._ledger.line.item(place + 1))

    def _pairing_by_keys(self, work: Work) -> int:
        """For an input of format version 1, where all its keys are stored and each names its sample."""
        keys = list(self._stored.keys(self._ledger.tag_pieces, work.place)) if self._stored else []
        has_numbered = any(is_numbered(key, work.name, position) for position, key in enumerate(keys))
        if has_numbered or len(keys) != self._ledger.inputs.listed[work.place] or not keys:
            return UNKNOWN
        return zlib.crc32("".join(key + "\0" for key in keys).encode()) if "\\" not in "".join(keys) else UNKNOWN


def tally_of(outlook: Outlook) -> Tally:
    """With the counts that a selection or earlier runs give. Nothing waits in it yet."""
    ledger = outlook.ledger
    counts = np.where(ledger.inputs.closed, ledger.inputs.listed, UNKNOWN)
    if ledger.plan.selection:
        counts = ledger.plan.selection.counts.astype(np.int64)
    held = (ledger.built | ledger.skipped).counts_between(ledger.line)
    return Tally(outlook.share.weights, counts, held)


def backlog_of(node: Node, outlook: Outlook, *, splits: bool) -> Backlog:
    """With fewer inputs than workers, each input is divided at once, by its weight."""
    places = np.flatnonzero(outlook.left)
    parts = None
    if splits and len(places) and len(places) < node.limits.workers:
        weights = outlook.share.weights[places]
        parts = np.ceil(node.limits.workers * (weights / weights.sum())).astype(np.int64)
    return Backlog(places, tally_of(outlook), Leftovers(node, outlook).of, parts)
