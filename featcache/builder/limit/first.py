"""Compute until the first samples are there, and index them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from featcache.builder.change.notice import compare_with_others, note_outputs
from featcache.builder.limit.leading import LeadingInputs
from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.running import announce, compute
from featcache.builder.tasks import Leftovers, tally_of
from featcache.errors import BuildError
from featcache.format.provenance import Provenance
from featcache.ledger.front import front_of, spare_failures
from featcache.ledger.heartbeat import Heartbeat
from featcache.ledger.report import FailureBudget, Report, too_many_failures
from featcache.ledger.spans import Mask, offsets
from featcache.pool.supervisor import Supervisor
from featcache.progress import Status
from featcache.storage import Store
from featcache.worker.protocol import NO_QUOTA, Work

_FRUITLESS_ROUNDS = 3


def build_first(
    limit: int, node: Node, outlook: Outlook, provenance: Provenance, store: Store, heart: Heartbeat
) -> Report:
    """The plan is that of a full build, which therefore goes on from here as from any interruption."""
    from featcache.ledger.index import index_front  # pyarrow is slow to import

    if outlook.opening:
        outlook.opening.write(store)
    announce(node, outlook)
    budget = FailureBudget.parse(node.options.max_failures)
    outlook = _with_front_built(limit, budget, node, outlook, store, heart)
    note_outputs(node, outlook.present, provenance)
    compare_with_others(node, outlook, provenance)
    node.pool.close()
    report = index_front(store, outlook.ledger, budget, limit)
    return replace(report, computed=min(outlook.ledger.receipts.rows_written_by(node.run), report.samples))


def _with_front_built(
    limit: int, budget: FailureBudget, node: Node, outlook: Outlook, store: Store, heart: Heartbeat
) -> Outlook:
    """One round of workers is nearly always enough. The first tries earlier failures again, as any build does."""
    front = front_of(outlook.ledger, limit)
    if front.is_reached and not front.ledger.counts().failures:
        return outlook
    spare = spare_failures(budget, limit, len(outlook.plan))
    left = ~outlook.ledger.done
    fruitless = 0
    while True:
        before = front.ledger.counts()
        _run_round(limit, spare, left, node, outlook, store, heart)
        outlook = replace(outlook, ledger=outlook.ledger.refreshed(store))
        front = front_of(outlook.ledger, limit)
        counts = front.ledger.counts()
        if counts.failures > spare:
            raise BuildError(too_many_failures(front.ledger, counts, budget, store))
        if front.is_reached:
            return outlook
        left = ~outlook.ledger.tried
        fruitless += counts.tried_samples <= before.tried_samples and counts.unfinished >= before.unfinished
        if fruitless == _FRUITLESS_ROUNDS or outlook.ledger.inputs.stale[left.argmax()]:
            raise BuildError(
                f"The input {outlook.plan.show(np.flatnonzero(left)[:1])} could not be finished. Either `samples` "
                f"lists it differently each time, or another run is changing {store.url}. Make `samples` repeatable "
                "or let that run end, and build again."
            )


def _run_round(
    limit: int, spare: int, left: Mask, node: Node, outlook: Outlook, store: Store, heart: Heartbeat
) -> None:
    ledger = outlook.ledger
    leftovers = Leftovers(node, outlook)
    skipped = ledger.skipped.counts_between(ledger.line)
    has_failed = ledger.failed.inputs(len(left))

    def describe(place: int, quota: int) -> Work:
        work = leftovers.of(place)
        if not has_failed[place]:
            return work._replace(quota=quota + skipped.item(place))  # a worker cannot tell those from stored ones
        # An input's failure is cleared only by reaching its end or by beginning it again. Do whichever wastes less.
        if node.stages.lists_cheaply and work.checkpoint.listed > limit:
            return work._replace(quota=NO_QUOTA)
        return work.restarted()._replace(quota=quota)

    places = np.flatnonzero(left)
    lacking = limit - offsets(ledger.built.counts_between(ledger.line) * ~left)[places]
    source = LeadingInputs(places, lacking, spare, tally_of(outlook), describe)
    wanted = max(1, limit - front_of(ledger, limit).samples)

    def of_the_limit(_: Supervisor, status: Status) -> Status:
        return status._replace(fraction=min(1.0, max(status.fraction, status.computed / wanted)))

    compute(node, outlook, source, store, heart, splits=False, also=of_the_limit, receive=source.note)
