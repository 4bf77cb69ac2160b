"""Running the workers over some work, and telling the user how that goes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from featcache.builder.node import Node
from featcache.builder.planning import Outlook
from featcache.builder.tasks import worker_config, writing_to
from featcache.causes import files_of_blocks
from featcache.errors import BuildError
from featcache.ledger.front import spare_failures
from featcache.ledger.heartbeat import Heartbeat
from featcache.ledger.report import FailureBudget
from featcache.pool.backlog import WorkSource
from featcache.pool.supervisor import Supervisor
from featcache.progress import Progress, Status, say
from featcache.storage import Store
from featcache.units import show_count, show_size, show_some
from featcache.worker.protocol import Drew, DrewOnce, Returned

# Failures without one success, after which a build stops.
_HOPELESS_OVER_SEVERAL_INPUTS = 16
_HOPELESS_IN_ONE_INPUT = 256


def announce(node: Node, outlook: Outlook) -> None:
    own = int(outlook.share.own.sum())
    left = int(outlook.left.sum())
    total = len(outlook.plan)
    share = show_count(total, "input") if node.placement.recorded_nodes <= 1 else f"{own:,} of {total:,} inputs"
    if node.rows and (rows := int(outlook.plan.sizes.sum())) > total:
        share += f" (blocks of the {rows:,} rows)"
    text = f"{node.stages.name}: {share}, {own - left:,} done, {left:,} to do"
    if outlook.changed:
        text += f" ({outlook.changed:,} changed)"
    if retried := len(np.unique(outlook.ledger.failed.place[outlook.left[outlook.ledger.failed.place]])):
        text += f" ({retried:,} with failures to retry)"
    if node.options.limit:
        text += f"; stopping after the first {show_count(node.options.limit, 'sample')}"
    if left and node.pool.is_inline:
        text += "; in this process, with no memory cap"
    elif left:
        text += f"; up to {show_count(node.limits.workers, 'worker')} in {show_size(node.limits.memory)}"
    say(text)


def compute(
    node: Node,
    outlook: Outlook,
    source: WorkSource,
    store: Store,
    heart: Heartbeat,
    *,
    splits: bool,
    also: Callable[[Supervisor, Status], Status] | None = None,
    receive: Callable[[Returned], None] | None = None,
) -> bool:
    """`also` watches the supervisor, and may correct its status. Returns whether any input was cut into parts."""
    budget = FailureBudget.parse(node.options.max_failures)
    inputs = int(outlook.left.sum())
    selection = outlook.plan.selection
    expected = max(len(outlook.plan), 0 if selection is None else len(selection.positions))  # samples, at the least
    is_untested = any(not len(pieces.starts) for pieces in outlook.ledger.pieces)

    def watch(supervisor: Supervisor) -> None:
        status = also(supervisor, supervisor.status) if also else supervisor.status
        progress.show(status)
        heart.update(status)
        failures = supervisor.failures
        if not is_untested or status.computed or status.skipped or failures.first is None:
            return
        status = status._replace(failed=failures.count(status.failed))
        supervisor.memory.stop_if_nothing_fits(status, failures, len(outlook.plan), budget)
        is_spread = len(failures.inputs) >= min(4, inputs)
        hopeless = _HOPELESS_OVER_SEVERAL_INPUTS if is_spread else _HOPELESS_IN_ONE_INPUT
        if status.failed >= hopeless and not budget.covers(status.failed, max(expected, status.failed)):
            files = files_of_blocks(sorted(failures.inputs))
            which = f"{'rows of' if files else 'the inputs'} {show_some(files or sorted(failures.inputs), limit=3)}"
            supervisor.stop(
                BuildError(
                    f"Stopped: the first {status.failed:,} attempts all failed, on {which}.\n{failures.first.text}\n"
                    "Fix the job or its inputs. If only these inputs are bad, leave them out or raise --max-failures."
                )
            )

    writing = writing_to(node, store, outlook.present)
    if limit := node.options.limit:
        writing = writing._replace(spare_failures=spare_failures(budget, int(limit), len(outlook.plan)))
    config = worker_config(node, outlook.inputs, writing, outlook.plan.producers, _first_stream(node, outlook))
    with Progress("Building", beside_job=node.pool.is_inline) as progress:
        supervisor = Supervisor(node.pool, config, source, node.limits, watch, receive=receive, splits=splits)
        try:
            supervisor.run()
        except (KeyboardInterrupt, SystemExit):
            say("Stopped. Finished work is kept: run the same command to go on.")
            raise
    if supervisor.draws:
        is_whole = node.placement.recorded_nodes == 1 and not outlook.ledger.counts().samples
        _warn_of_draws([drew for drew, workers in supervisor.draws.items() if workers > 1 or not is_whole])
    return supervisor.has_cut


def _warn_of_draws(draws: list[Drew | DrewOnce]) -> None:
    if shared := sorted({drew.name for drew in draws if isinstance(drew, Drew)}):
        say(
            f"Warning: several workers drew from {show_some(shared)}, which is seeded, so each got the same numbers. "
            "That is right for something fixed, such as a projection. For new numbers in each sample, use fc.rng()."
        )
    if once := sorted({drew.name for drew in draws if isinstance(drew, DrewOnce)}):
        say(
            f"Warning: workers drew from the global generator of {show_some(once)} only at first, and each got "
            "different numbers. If they made something that should be fixed, such as a projection, the samples now "
            "mix several versions of it. Make it at import or in the job's setup, and pass --redo LABEL."
        )


def _first_stream(node: Node, outlook: Outlook) -> int | None:
    """Other nodes, and runs that go on from earlier ones, must not draw the first run's numbers again."""
    if node.placement.is_elastic:
        return None
    return (len(outlook.ledger.receipts) << 64) + (node.placement.rank << 32)
