"""What is left of the plan, by the receipts that this node has read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from featcache.builder.elastic import line
from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.tasks import Leftovers
from featcache.ledger.heartbeat import read_runs
from featcache.ledger.spans import Mask, mask_of
from featcache.storage import Store
from featcache.worker.protocol import Work


class Remainder:
    """An input that failed before this node began is tried again, as by any rerun. One that fails since is not."""

    def __init__(self, node: Node, outlook: Outlook, first: Remainder | None = None) -> None:
        ledger = outlook.ledger
        self.outlook = outlook
        self._node = node
        self._first: Remainder = first or self
        self._failed = mask_of(ledger.failed.place, len(ledger.plan))
        self.inputs: Mask = ~ledger.tried | (self._first._failed & ~ledger.done)
        self.spans = line.of_inputs(self.inputs)

    def refreshed(self, store: Store, runs: Collection[str] | None = None) -> Remainder:
        """With the receipts of these runs, or of all."""
        ledger = self.outlook.ledger.refreshed(store, runs)
        # Other nodes may have other `compare=False` settings, such as a device. What they list meanwhile counts too.
        if ledger.contexts:
            receipts = ledger.receipts
            _, is_old = self._first.outlook.ledger.receipts.places_of(receipts.ids)
            theirs = {receipts.pattern_list[number].context for number in np.unique(receipts.pattern_numbers[~is_old])}
            if new := sorted(theirs - set(ledger.contexts)):
                ledger = ledger.with_contexts([*ledger.contexts, *new])
        return Remainder(self._node, replace(self.outlook, ledger=ledger), self._first)

    def failed_on_broken_nodes(self, store: Store) -> Mask:
        """The inputs with new failures on a node that then ended with an error, as one that lacks some data does."""
        ledger = self.outlook.ledger
        ended = {run.id for run in read_runs(store) if run.state == "failed"} if self._failed.any() else set()
        runs, numbers = ledger.receipts.runs
        is_broken = np.array([run in ended for run in runs], bool)
        places = ledger.failed.place[is_broken[numbers[ledger.failed.receipt]]]
        return mask_of(places, len(ledger.plan)) & ~self._first._failed

    def work(self, place: int) -> Work:
        work = self._leftovers.of(place)
        return work.restarted() if self.outlook.ledger.inputs.stale[place] else work

    @cached_property
    def _leftovers(self) -> Leftovers:
        return Leftovers(self._node, self.outlook)
