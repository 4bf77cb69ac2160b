"""One node's build: plan, compute what is left of its share, and say how it went."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from featcache.builder.executors import build_on
from featcache.builder.options import Options
from featcache.builder.placement import find_placement
from featcache.builder.planning import Planning, start
from featcache.errors import BuildError
from featcache.format import layout
from featcache.format.receipt import read_receipts
from featcache.job.api import Job
from featcache.job.load import make_job
from featcache.ledger.heartbeat import Heartbeat, Run
from featcache.ledger.ledger import Ledger
from featcache.ledger.report import Budget, Report, too_many_failures
from featcache.pool.supervisor import Supervisor
from featcache.progress import Progress, say
from featcache.storage import Store
from featcache.units import show_count, show_size, show_some

_HOPELESS = (16, 256)  # failures without a success: over several inputs, and even within one


def build(
    job: Any,
    out: str | os.PathLike[str],
    *,
    inputs: Any = None,
    root: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    threads_per_node: int | None = None,
    max_memory: str | int | None = None,
    node_rank: int | None = None,
    num_nodes: int | None = None,
    timeout: float | None = None,
    max_failures: str | int = 0,
    keep: bool = False,
    rebuild: bool = False,
    prune: bool = False,
    shard_size: str | int = "256M",
    codec: str = "lz4",
    storage_options: Mapping[str, Any] | None = None,
    executor: Any = None,
) -> Report:
    """Compute this node's share of a cache, as `featcache build` does. A build on one node indexes it too.

    `job` is a function, a Job, or the name of either; `settings` stands for `--set`, and each other keyword for the
    flag of its name. With a `concurrent.futures`-style `executor`, all `num_nodes` ranks run on it, and then the
    cache is indexed. Raises a BuildError where it is left incomplete.
    """
    options = Options(
        out, inputs, root, threads_per_node if workers is None else workers, max_memory, node_rank, num_nodes, timeout,
        max_failures, keep, rebuild, prune, shard_size, codec, storage_options,
    )  # fmt: skip
    if executor is not None:
        return build_on(executor, make_job(job, settings), options, build_node)
    return build_node(make_job(job, settings), options)


def build_node(job: Job, options: Options, *, judge: bool = True) -> Report:
    """Without `judge`, failures and indexing are left to the caller."""
    placement = find_placement(options.node_rank, options.num_nodes)
    say(f"Node {placement.rank} of {placement.num_nodes} ({placement.source})")
    with start(job, options, placement) as planning:
        store = planning.store
        assert store
        if judge and placement.num_nodes == 1 and not options.typed:
            importlib.import_module("featcache.ledger.index")  # now, while the host's interpreter is starting
        planning.settle(planning.find_selection())
        opening = planning.claim(planning.owners == placement.rank)
        if not planning.exists:
            layout.create(store)
        if planning.is_new:
            planning.plan.write(store, planning.number + 1)
        with Heartbeat(store, Run(planning.run, placement.rank, placement.num_nodes)) as heart:
            if opening:
                opening.write(store)
            _compute(planning, store, heart)
            planning.pool.close()
            return _conclude(planning, store, judge=judge)


def _compute(planning: Planning, store: Store, heart: Heartbeat) -> None:
    backlog, limits, budget = planning.backlog(), planning.limits, Budget.parse(planning.options.max_failures)
    own, total = int(planning.share.sum()), len(planning.plan)
    share = show_count(total, "input") if planning.placement.num_nodes == 1 else f"{own:,} of {total:,} inputs"
    changed = f" ({planning.revised:,} changed)" if planning.revised else ""
    means = f"; up to {show_count(limits.workers, 'worker')} in {show_size(limits.memory)}" if backlog else ""
    say(f"{planning.stages.name}: {share}, {own - backlog.inputs:,} done, {backlog.inputs:,} to do{changed}{means}")
    untested = any(not len(pieces.starts) for pieces in planning.ledger.pieces)

    def watch(supervisor: Supervisor) -> None:
        status = supervisor.status
        progress.show(status)
        heart.update(status)
        spread = len(supervisor.failed_inputs) >= min(4, backlog.inputs)
        failing = untested and not status.computed + status.skipped and status.failed >= _HOPELESS[not spread]
        if failing and supervisor.first_failure and not budget.allows(status.failed, max(total, status.failed)):
            supervisor.stop(
                BuildError(
                    f"Stopped: the first {status.failed:,} attempts all failed, on "
                    f"{show_some(sorted(supervisor.failed_inputs), limit=3)}.\n{supervisor.first_failure.text}\n"
                    "Fix the job or its inputs. If only some inputs are bad, allow for them with --max-failures."
                )
            )

    with Progress("Building") as progress:
        try:
            Supervisor(planning.pool, planning.terms(store), backlog, limits, watch).run()
        except (KeyboardInterrupt, SystemExit):
            say("Stopped. The same command goes on from what is committed.")
            raise


def _conclude(planning: Planning, store: Store, *, judge: bool) -> Report:
    started, receipts = time.monotonic(), read_receipts(store, planning.receipts)
    ledger, budget = (
        Ledger(planning.plan, receipts, planning.relists_under),
        Budget.parse(planning.options.max_failures),
    )
    counts = ledger.counts(planning.share)
    computed = sum(receipt.rows for receipt in receipts if receipt.id.startswith(planning.run))
    computed = min(computed, counts.samples)  # a failed input's rows are not served
    if counts.unfinished:
        raise BuildError(_unfinished(ledger, planning.share, store))
    if judge and not budget.allows(counts.failures, counts.attempts):
        raise BuildError(too_many_failures(ledger, counts, store, planning.share))
    indexes = judge and planning.placement.num_nodes == 1
    if indexes:
        from featcache.ledger.index import index_ledger

        index_ledger(store, ledger, budget)
        if time.monotonic() > started + 5:
            say(f"Indexed in {time.monotonic() - started:.0f} s.")
    return Report(counts.samples, computed, counts.skipped, counts.failures, indexes)


def _unfinished(ledger: Ledger, share: Any, store: Store) -> str:
    places = np.flatnonzero(share & ~ledger.tried)
    names = ledger.plan.show(places)
    if ledger.unsteady[places].any():
        return f"`samples` listed different keys or tags each time for {names}. It must be repeatable: sort, and seed."
    return f"Another run changed {store.url} meanwhile, and these are unfinished: {names}. Run the build again."
