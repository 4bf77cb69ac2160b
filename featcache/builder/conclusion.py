"""The end of a node's build: its report, and the index."""

from __future__ import annotations

import dataclasses
import time

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.environment import collecting_rarely
from featcache.errors import BuildError
from featcache.ledger.ledger import Ledger
from featcache.ledger.report import FailureBudget, Report, too_many_failures
from featcache.ledger.spans import Mask
from featcache.progress import say
from featcache.storage import Store


def report_of(
    node: Node, outlook: Outlook, store: Store, *, judges_failures: bool = True, is_indexed: bool = False
) -> Report:
    """Of this node's share. Raises where that is incomplete."""
    ledger = outlook.ledger
    own = outlook.share.own
    counts = ledger.counts(own)
    if counts.unfinished:
        raise BuildError(_unfinished(ledger, own, store))
    budget = FailureBudget.parse(node.options.max_failures)
    if judges_failures and not budget.allows(counts, len(ledger.plan)):
        raise BuildError(too_many_failures(ledger, counts, budget, store, own))
    written = ledger.receipts.rows_written_by(node.run)
    computed = min(written, counts.samples)  # a failed input's rows are not served
    return Report(counts.samples, computed, counts.skipped, counts.failures, complete=is_indexed)


def _unfinished(ledger: Ledger, own: Mask, store: Store) -> str:
    places = np.flatnonzero(own & ~ledger.tried)
    names = ledger.plan.show(places)
    if ledger.inputs.unsteady[places].any():
        return (
            f"`samples` listed different keys or tags each time for {names}. It must be repeatable: sort "
            "what it lists, and use fc.rng() for random numbers."
        )
    return f"Another run changed {store.url} during this build, and left inputs unfinished: {names}. Build again."


def index_cache(node: Node, ledger: Ledger, store: Store, report: Report) -> Report:
    with collecting_rarely():
        from featcache.ledger.index import index_ledger  # pyarrow is slow to import, and workers need none of it

    started = time.monotonic()
    index_ledger(store, ledger, FailureBudget.parse(node.options.max_failures))
    if time.monotonic() > started + 5:
        say(f"Indexed in {time.monotonic() - started:.0f} s.")
    return dataclasses.replace(report, complete=True)
