"""Which node builds which input. It follows from the full plan alone, so nodes need not start together."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featcache.format.plan import Plan
from featcache.ledger.spans import Ints, Mask

_BLOCKS = 16  # for each node: enough to even out the load, few enough to keep neighbours in one shard


class Share(NamedTuple):
    """One node's part of a plan. Each column has a row for every input."""

    own: Mask
    owners: Ints  # ranks
    weights: NDArray[np.float64]


def share_of(plan: Plan, rank: int, num_nodes: int) -> Share:
    weights = weights_of(plan)
    ranks = owners(weights, num_nodes)
    return Share(ranks == rank, ranks, weights)


def weights_of(plan: Plan) -> NDArray[np.float64]:
    """Each input's guessed cost: its chosen samples, or else its bytes."""
    weights = (plan.selection.counts if plan.selection else plan.sizes).astype(np.float64)
    return weights + max(float(weights.mean()) / 100, 1e-3)


def owners(weights: NDArray[np.float64], num_nodes: int) -> NDArray[np.int64]:
    """Each input's rank: blocks of consecutive inputs, the heaviest first, each to the node with the least."""
    middles = np.cumsum(weights) - weights / 2
    numbers = np.floor(middles / weights.sum() * num_nodes * _BLOCKS)
    if len(weights) <= num_nodes * _BLOCKS:
        numbers = np.arange(len(weights))
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    loads = np.add.reduceat(weights, starts)
    nodes = [(0.0, rank) for rank in range(min(num_nodes, len(starts)))]
    ranks = np.zeros(len(starts), np.int64)
    for block in np.argsort(-loads, kind="stable").tolist():
        load, rank = nodes[0]
        ranks[block] = rank
        heapq.heapreplace(nodes, (load + loads[block], rank))
    return np.repeat(ranks, np.diff(starts, append=len(weights)))
