"""One node's build: plan, compute what is left of its share, and say how it went."""

from __future__ import annotations

import dataclasses
import importlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featcache.builder.change.notice import compare_with_others, note_outputs, notice_changes, record
from featcache.builder.executors import Submitter, build_on
from featcache.builder.node import Node, start_node
from featcache.builder.options import Options, redo_words
from featcache.builder.placement import find_placement
from featcache.builder.planning import Outlook, find_node_inputs, look_up, make_plan, read_earlier, settle_producers
from featcache.builder.present import present_of
from featcache.builder.selection import find_selection
from featcache.builder.tasks import backlog_of, can_split, worker_config, writing_to
from featcache.errors import BuildError
from featcache.format import layout
from featcache.job.api import Job
from featcache.job.load import make_job
from featcache.ledger.heartbeat import Heartbeat, Run
from featcache.ledger.ledger import Ledger
from featcache.ledger.report import FailureBudget, Report, too_many_failures
from featcache.ledger.shares import share_of
from featcache.ledger.spans import Mask
from featcache.pool.backlog import Backlog
from featcache.pool.supervisor import Supervisor
from featcache.progress import Progress, say
from featcache.storage import Store
from featcache.units import show_count, show_size, show_some
from featcache.worker.protocol import Drew, DrewOnce

# Failures without one success, after which a build stops.
_HOPELESS_OVER_SEVERAL_INPUTS = 16
_HOPELESS_IN_ONE_INPUT = 256


def build(
    job: object,
    out: str | os.PathLike[str],
    *,
    inputs: object = None,
    root: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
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
    executor: Submitter | None = None,
    redo: str | Sequence[str] | Mapping[str, str] | None = None,
    seed: int | None = None,
) -> Report:
    """Compute this node's share of a cache, as `featcache build` does. A build on one node indexes it too.

    `job` is a function, a Job, or the name of either; `settings` stands for `--set`, and each other keyword for the
    flag of its name. With a `concurrent.futures`-style `executor`, all `num_nodes` ranks run on it, and then the
    cache is indexed. Raises a BuildError where it is left incomplete.
    """
    options = Options(
        out=out,
        inputs=inputs,
        root=root,
        workers=threads_per_node if workers is None else workers,
        max_memory=max_memory,
        node_rank=node_rank,
        num_nodes=num_nodes,
        timeout=timeout,
        max_failures=max_failures,
        keep=keep,
        rebuild=rebuild,
        prune=prune,
        shard_size=shard_size,
        codec=codec,
        storage_options=storage_options,
        redo=redo_words(redo),
        seed=seed,
    )
    if executor is not None:
        return build_on(executor, make_job(job, settings), options, build_node)
    return build_node(make_job(job, settings), options)


def build_node(job: Job, options: Options, *, concludes: bool = True) -> Report:
    """Unless it `concludes`, failures and indexing are left to the caller."""
    placement = find_placement(options.node_rank, options.num_nodes)
    say(f"Node {placement.rank} of {placement.num_nodes} ({placement.source})")
    indexes = concludes and placement.num_nodes == 1
    with start_node(job, options, placement) as node:
        store = node.store
        assert store
        if indexes and not options.owns_process:
            importlib.import_module("featcache.ledger.index")  # now, while the fork server's interpreter is starting
        inputs = find_node_inputs(node)
        earlier = read_earlier(node)
        present = present_of(node, inputs)
        settled = settle_producers(node, inputs, earlier)
        plan = make_plan(node, inputs, settled.producers, find_selection(node, inputs, present))
        outlook = look_up(node, inputs, present, plan, share_of(plan, placement.rank, placement.num_nodes))
        outlook, provenance = notice_changes(node, outlook, earlier, settled)

        if not node.cache_format:
            layout.create(store)
        if not earlier.has_only(outlook.plan):
            outlook.plan.write(store, earlier.number + 1)
        with Heartbeat(store, Run(node.run, placement.rank, placement.num_nodes)) as heart:
            record(node, outlook, provenance)
            outlook = _build_share(node, outlook, store, heart)
            note_outputs(node, present, provenance)
            compare_with_others(node, outlook, provenance)
            node.pool.close()
            report = _report(node, outlook.ledger, outlook.share.own, store, judges_failures=concludes)
            return _index(node, outlook.ledger, store, report) if indexes else report


def _build_share(node: Node, outlook: Outlook, store: Store, heart: Heartbeat, *, splits: bool = True) -> Outlook:
    """Returns the outlook after it."""
    if outlook.opening:
        outlook.opening.write(store)
    splits = splits and can_split(node, outlook.inputs)
    backlog = backlog_of(node, outlook, splits=splits)
    say(_announcement(node, outlook, backlog.inputs))
    has_cut = _compute(node, outlook, backlog, store, heart, splits=splits)
    ledger = outlook.ledger.refreshed(store)
    mixed = ledger.inputs.reordered
    if has_cut:  # a part that began a new revision alone leaves its input untried
        mixed = mixed | (~ledger.tried & ~(ledger.inputs.unsteady & backlog.is_divided))
    if (has_cut or backlog.is_divided) and (mixed & outlook.share.own).any():
        say("The workers that shared an input did not list the same samples, so one worker takes each such input.")
        outlook = look_up(node, outlook.inputs, outlook.present, outlook.plan, outlook.share, ledger.all_receipts)
        return _build_share(node, outlook, store, heart, splits=False)
    return dataclasses.replace(outlook, ledger=ledger)


def _compute(node: Node, outlook: Outlook, backlog: Backlog, store: Store, heart: Heartbeat, *, splits: bool) -> bool:
    """Returns whether any input was cut into parts on the way."""
    budget = FailureBudget.parse(node.options.max_failures)
    is_untested = any(not len(pieces.starts) for pieces in outlook.ledger.pieces)

    def watch(supervisor: Supervisor) -> None:
        status = supervisor.status
        progress.show(status)
        heart.update(status)
        failures = supervisor.failures
        if not is_untested or status.computed or status.skipped or failures.first is None:
            return
        status = status._replace(failed=failures.count(status.failed))
        supervisor.memory.stop_if_nothing_fits(status, failures, len(outlook.plan), budget)
        is_spread = len(failures.inputs) >= min(4, backlog.inputs)
        hopeless = _HOPELESS_OVER_SEVERAL_INPUTS if is_spread else _HOPELESS_IN_ONE_INPUT
        if status.failed >= hopeless and not budget.covers(status.failed, max(len(outlook.plan), status.failed)):
            supervisor.stop(
                BuildError(
                    f"Stopped: the first {status.failed:,} attempts all failed, on "
                    f"{show_some(sorted(failures.inputs), limit=3)}.\n{failures.first.text}\n"
                    "Fix the job or its inputs. If only the first inputs are bad, leave them out."
                )
            )

    config = worker_config(
        node,
        outlook.inputs,
        writing_to(node, store, outlook.present),
        outlook.plan.producers,
        _first_stream(node, outlook),
    )
    with Progress("Building") as progress:
        supervisor = Supervisor(node.pool, config, backlog, node.limits, watch, splits=splits)
        try:
            supervisor.run()
        except (KeyboardInterrupt, SystemExit):
            say("Stopped. The same command goes on from what is committed.")
            raise
    if supervisor.draws:
        is_whole = node.placement.num_nodes == 1 and not outlook.ledger.counts().samples
        _warn_of_draws([drew for drew, workers in supervisor.draws.items() if workers > 1 or not is_whole])
    return supervisor.has_cut


def _warn_of_draws(draws: list[Drew | DrewOnce]) -> None:
    if shared := sorted({drew.name for drew in draws if isinstance(drew, Drew)}):
        say(
            f"Warning: several workers drew from {show_some(shared)}, which is seeded, so each got the same numbers. "
            "That is right for something fixed, such as a projection. For numbers of each sample's own, use fc.rng()."
        )
    if once := sorted({drew.name for drew in draws if isinstance(drew, DrewOnce)}):
        say(
            f"Warning: workers drew from the global generator of {show_some(once)} only at first, and each got other "
            "numbers. If that made something fixed, such as a projection, the cache holds several of them: make it "
            "at import or in the job's setup, and pass --redo LABEL."
        )


def _first_stream(node: Node, outlook: Outlook) -> int:
    """Other nodes, and runs that go on from earlier ones, must not draw the first run's numbers again."""
    return (len(outlook.ledger.receipts) << 64) + (node.placement.rank << 32)


def _announcement(node: Node, outlook: Outlook, left: int) -> str:
    own = int(outlook.share.own.sum())
    total = len(outlook.plan)
    share = show_count(total, "input") if node.placement.num_nodes == 1 else f"{own:,} of {total:,} inputs"
    text = f"{node.stages.name}: {share}, {own - left:,} done, {left:,} to do"
    if outlook.changed:
        text += f" ({outlook.changed:,} changed)"
    if left:
        text += f"; up to {show_count(node.limits.workers, 'worker')} in {show_size(node.limits.memory)}"
    return text


def _report(node: Node, ledger: Ledger, own: Mask, store: Store, *, judges_failures: bool) -> Report:
    counts = ledger.counts(own)
    if counts.unfinished:
        raise BuildError(_unfinished(ledger, own, store))
    if judges_failures and not FailureBudget.parse(node.options.max_failures).allows(counts, len(ledger.plan)):
        raise BuildError(too_many_failures(ledger, counts, store, own))
    written = sum(receipt.rows for receipt in ledger.receipts if receipt.id.startswith(node.run) and receipt.arrays)
    computed = min(written, counts.samples)  # a failed input's rows are not served
    return Report(counts.samples, computed, counts.skipped, counts.failures, complete=False)


def _unfinished(ledger: Ledger, own: Mask, store: Store) -> str:
    places = np.flatnonzero(own & ~ledger.tried)
    names = ledger.plan.show(places)
    if ledger.inputs.unsteady[places].any():
        return f"`samples` listed different keys or tags each time for {names}. It must be repeatable: sort, and seed."
    return f"Another run changed {store.url} meanwhile, and these are unfinished: {names}. Run the build again."


def _index(node: Node, ledger: Ledger, store: Store, report: Report) -> Report:
    from featcache.ledger.index import index_ledger

    started = time.monotonic()
    index_ledger(store, ledger, FailureBudget.parse(node.options.max_failures))
    if time.monotonic() > started + 5:
        say(f"Indexed in {time.monotonic() - started:.0f} s.")
    return dataclasses.replace(report, complete=True)
