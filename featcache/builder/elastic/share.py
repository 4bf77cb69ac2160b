"""An elastic node's part in a build, from its first claim to the indexed cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from featcache.builder.change.notice import compare_with_makers, compare_with_others, note_outputs
from featcache.builder.conclusion import index_cache, report_of
from featcache.builder.elastic.agreement import refuse_another_plan, refuse_other_listings
from featcache.builder.elastic.coordinator import Coordinator, Ending
from featcache.builder.elastic.remainder import Remainder
from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.running import announce, compute
from featcache.builder.tasks import can_split, tally_of
from featcache.errors import BuildError
from featcache.format.provenance import Provenance
from featcache.ledger.heartbeat import Heartbeat
from featcache.ledger.report import Report
from featcache.pool.backlog import Backlog
from featcache.progress import say
from featcache.storage import Store
from featcache.units import show_count


def build_elastically(node: Node, outlook: Outlook, provenance: Provenance, store: Store, heart: Heartbeat) -> Report:
    if outlook.opening:
        outlook.opening.write(store)
    announce(node, outlook)
    if not outlook.left.any() and _is_indexed(store, outlook):
        return report_of(node, outlook, store, is_indexed=True)

    coordinator = Coordinator(node, outlook, store)
    with _on_the_board(coordinator):
        splits = can_split(node, outlook.inputs)
        compute(node, outlook, coordinator.claimed, store, heart, splits=splits, also=coordinator.watch)
        remainder = coordinator.commons.remainder
        if coordinator.ending is Ending.FINISH:
            remainder = _with_the_rest_done(node, remainder, store, heart)
        outlook = remainder.outlook
        note_outputs(node, outlook.present, provenance)
        if node.stages.dataset is not None:
            refuse_another_plan(outlook, store)
            compare_with_makers(node, outlook, provenance)
        if _is_indexed(store, outlook):
            refuse_other_listings(node, outlook, in_full=False)
            return report_of(node, outlook, store, is_indexed=True)
        refuse_another_plan(outlook, store)
        refuse_other_listings(node, outlook, in_full=True)
        compare_with_others(node, outlook, provenance, for_all=True)
        node.pool.close()
        return index_cache(node, outlook.ledger, store, report_of(node, outlook, store))


@contextmanager
def _on_the_board(coordinator: Coordinator) -> Iterator[None]:
    """A build that has failed is over too. A node that meets any other fault only leaves it."""
    is_over = False
    try:
        yield
        is_over = True
    except BuildError:
        is_over = isinstance(coordinator.ending, Ending)
        raise
    finally:
        coordinator.stop()
        if is_over:
            coordinator.board.end(tells=coordinator.ending is Ending.FINISH)
        else:
            coordinator.board.leave()


def _with_the_rest_done(node: Node, remainder: Remainder, store: Store, heart: Heartbeat) -> Remainder:
    """Every node has done what it claimed. But one may have been broken, or parts of an input may not add up."""
    refuse_another_plan(remainder.outlook, store)
    places = np.flatnonzero(~remainder.outlook.ledger.tried | remainder.failed_on_broken_nodes(store))
    if not len(places):
        return remainder
    say(f"The nodes left {show_count(len(places), 'input')} unfinished, so this node builds the rest.")
    backlog = Backlog(places, tally_of(remainder.outlook), remainder.work)
    compute(node, remainder.outlook, backlog, store, heart, splits=False)
    return remainder.refreshed(store)


def _is_indexed(store: Store, outlook: Outlook) -> bool:
    from featcache.ledger.index import is_indexed  # pyarrow is slow to import

    return is_indexed(store, outlook.ledger)
