"""The little that one node of many must read of the others' work.

A run with this node's `sharing` and another rank saw the same files and cut the same shares. So none of its inputs has
changed, and only its opening can speak of this node's. Of the rest, a few receipts are enough to show who made samples.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np

from featcache.format import document
from featcache.format.layout import OPENING, RUN
from featcache.format.plan import Plan
from featcache.format.provenance import Provenance
from featcache.ledger.receipts.table import Ids
from featcache.ledger.spans import Mask, among

_OLDEST = 3  # variants of one kin that every node looks at; with its neighbour's, as many as one probe takes


def sharing_of(plan: Plan, num_nodes: int, view: str, context: str) -> str:
    """A digest of all that decides the shares, and which inputs count as changed or as listed."""
    return document.digest(num_nodes, view, context, plan.sizes, *(plan.selection or ()))


def sample_of(runs: Iterable[Provenance], rank: int, run: str) -> list[list[Provenance]]:
    """Of each kin, the runs of a few variants: the oldest, which all nodes choose, and this node's neighbour's."""
    kins: dict[str, list[Provenance]] = defaultdict(list)
    for each in sorted(runs, key=lambda each: (each.started, each.run)):
        kins[each.kin].append(each)
    chosen = []
    for kin in kins.values():
        variants = defaultdict(list)
        for each in kin:
            variants[each.variant].append(each)
        neighbour = min(kin, key=lambda each: ((each.rank, each.run) <= (rank, run), each.rank, each.run))
        chosen += [variants[name] for name in dict.fromkeys([*list(variants)[:_OLDEST], neighbour.variant])]
    return chosen


def runs_of(producer: str, provenance: Iterable[Provenance], among: Collection[str]) -> list[Provenance]:
    """One file of each of some runs, if it had this producer."""
    found: dict[str, Provenance] = {}
    for each in sorted(provenance, key=lambda each: sum(len(own.verdicts) for own in each.producers)):
        if each.run in among and any(own.identity.id == producer for own in each.producers):
            found.setdefault(each.run, each)
    return list(found.values())


@dataclass(frozen=True)
class Focus:
    """A node that builds one of several fixed shares."""

    run: str
    rank: int
    context: str
    sharing: str
    provenance: Callable[[], list[Provenance]]

    def needs(self, ids: Ids, provenance: list[Provenance]) -> Mask:
        """The receipts that may speak of this node's inputs, or of some that have changed."""
        others = {each.run for each in provenance if each.sharing == self.sharing and each.rank != self.rank}
        others -= {each.run for each in provenance if each.sharing != self.sharing or each.rank == self.rank}
        is_needed = ~among(ids.astype(f"S{RUN}"), np.array(sorted(others - {self.run}), f"S{RUN}"))
        endings = ids.view(np.uint8).reshape(-1, ids.itemsize)[:, RUN:]
        openings = np.flatnonzero(~is_needed & (endings[:, : len(OPENING)] == list(OPENING.encode())).all(1))
        if len(openings):  # those that say the same end the same
            is_needed[openings[np.unique(endings[openings], axis=0, return_index=True)[1]]] = True
        return is_needed

    def witnesses(
        self, producer: str, provenance: list[Provenance], makers: Collection[str], unread: Ids, count: int
    ) -> list[bytes]:
        """Up to `count` more receipts for each sampled variant that is not yet seen among the runs of `makers`."""
        runs, firsts, counts = np.unique(unread.astype(f"S{RUN}"), return_index=True, return_counts=True)
        left = {run.decode(): unread[first : first + n] for run, first, n in zip(runs.tolist(), firsts, counts)}
        found: list[bytes] = []
        for variant in sample_of(runs_of(producer, provenance, {*left, *makers}), self.rank, self.run):
            if not any(each.run in makers for each in variant):
                found += np.concatenate([left[each.run][:count] for each in variant])[:count].tolist()
        return found
