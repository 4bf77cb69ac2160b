"""One node's build: plan, compute what is left of its share, and say how it went."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from featcache.builder.change.notice import compare_with_others, note_outputs, notice_changes, record
from featcache.builder.conclusion import index_cache, report_of
from featcache.builder.node import Node, start_node
from featcache.builder.options import Options, redo_words
from featcache.builder.placement import Placement, find_placement
from featcache.builder.planning import Outlook, find_node_inputs, look_up, make_plan, read_earlier, settle_producers
from featcache.builder.present import present_of
from featcache.builder.running import announce, compute
from featcache.builder.selection import find_selection
from featcache.builder.tasks import backlog_of, can_split
from featcache.environment import collecting_rarely
from featcache.errors import BuildError, GivesMany
from featcache.format import layout
from featcache.job.api import FunctionJob, Job
from featcache.job.load import make_job
from featcache.ledger.heartbeat import Heartbeat, Run
from featcache.ledger.report import Report
from featcache.ledger.shares import share_of
from featcache.progress import say
from featcache.storage import Store

if TYPE_CHECKING:
    from featcache.builder.executors import Submitter

_NO_LIMIT = 1 << 60  # so that sums with a limit fit in 64 bits
FLAGS_IN_PYTHON = "\nIn Python, each of these flags is a keyword of fc.build, as in rebuild=True."
_ONLY_A_SHARE = (
    "This process has built only its own share. When all have, call fc.index. Or pass elastic=True, and fc.build "
    "returns once the whole cache can be opened, however many processes call it."
)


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
    storage_options: Mapping[str, object] | None = None,
    executor: Submitter | None = None,
    redo: str | Sequence[str] | Mapping[str, str] | None = None,
    seed: int | None = None,
    elastic: bool = False,
    limit: int | None = None,
    batch_size: int | None = None,
) -> Report:
    """Compute this node's share of a cache, as `featcache build` does. A lone or elastic node indexes it too.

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
        elastic=elastic,
        limit=limit,
    )
    made = make_job(job, settings, batch_size)
    try:
        if executor is not None:
            from featcache.builder.executors import build_on

            return build_on(executor, made, options, build_node)
        report = build_node(made, options)
        if not (report.complete or limit or num_nodes):
            say(_ONLY_A_SHARE)
        if report.complete and not report.samples:
            say("Warning: the cache is empty, since the job gave no sample. Check its settings and inputs.")
        return report
    except BuildError as error:
        if "--rebuild" in str(error):
            error.args = (f"{error}{FLAGS_IN_PYTHON}",)
        raise


def build_node(job: Job, options: Options, *, concludes: bool = True) -> Report:
    """With `concludes=False`, a node with a fixed share leaves it to the caller to judge failures and to index."""
    try:
        return _build_node(job, options, concludes=concludes)
    except GivesMany:  # only a call can show that, and what is built so far stands
        assert isinstance(job, FunctionJob)
        job = FunctionJob(job.function, job.settings, gives_many=True)
    say(
        "The function returned several samples for one row, so the build starts again and keeps what it has built. "
        "To avoid the restart, `yield` the samples instead of returning them."
    )
    return _build_node(job, dataclasses.replace(options, owns_process=False), concludes=concludes)


def _build_node(job: Job, options: Options, *, concludes: bool) -> Report:
    placement = find_placement(options.node_rank, options.num_nodes, elastic=options.elastic)
    say(_introduction(placement))
    if options.limit and placement.recorded_nodes != 1:
        if placement.rank and not placement.is_elastic:
            say("With --limit, node 0 builds and indexes the first samples alone. This node has nothing to do.")
            return Report(0, 0, 0, 0, complete=False)
        say("With --limit, no work is shared: this node builds and indexes the first samples itself.")
        placement = dataclasses.replace(placement, rank=0, num_nodes=1, is_elastic=False)
    indexes = concludes and placement.num_nodes == 1
    with start_node(job, options, placement) as node:
        store = node.store
        assert store
        if indexes and not options.owns_process:
            with collecting_rarely():  # now, while the fork server's interpreter is starting
                importlib.import_module("featcache.ledger.index")
                importlib.import_module("numcodecs")
        inputs = find_node_inputs(node, may_write=True)
        earlier = read_earlier(node)
        present = present_of(node, inputs)
        settled = settle_producers(node, inputs, earlier)
        plan = make_plan(node, inputs, settled.producers, find_selection(node, inputs, present))
        share = share_of(plan, 0, 1) if placement.is_elastic else share_of(plan, placement.rank, placement.num_nodes)
        outlook = look_up(node, inputs, present, plan, share)
        outlook, provenance = notice_changes(node, outlook, earlier, settled)

        if not node.cache_format:
            layout.create(store)
        if not earlier.has_only(outlook.plan):
            outlook.plan.write(store, earlier.number + 1)
        with Heartbeat(store, Run(node.run, placement.rank, placement.recorded_nodes)) as heart:
            record(node, outlook, provenance)
            if options.limit:
                from featcache.builder.limit.first import build_first  # most builds need none of it

                return build_first(min(int(options.limit), _NO_LIMIT), node, outlook, provenance, store, heart)
            if placement.is_elastic:
                from featcache.builder.elastic.share import build_elastically  # most builds need none of it

                return build_elastically(node, outlook, provenance, store, heart)
            outlook = _build_share(node, outlook, store, heart)
            note_outputs(node, present, provenance)
            compare_with_others(node, outlook, provenance)
            node.pool.close()
            report = report_of(node, outlook, store, judges_failures=concludes)
            return index_cache(node, outlook.ledger, store, report) if indexes else report


def _introduction(placement: Placement) -> str:
    if placement.is_elastic and placement.num_nodes == 1:
        return "Elastic node: it shares the work with any others that run this command"
    kind = "Elastic node" if placement.is_elastic else "Node"
    return f"{kind} {placement.rank} of {placement.num_nodes} ({placement.source})"


def _build_share(node: Node, outlook: Outlook, store: Store, heart: Heartbeat, *, splits: bool = True) -> Outlook:
    """Compute what is left of a fixed share, and return the outlook afterwards."""
    if outlook.opening:
        outlook.opening.write(store)
    splits = splits and can_split(node, outlook.inputs)
    backlog = backlog_of(node, outlook, splits=splits)
    announce(node, outlook)
    has_cut = compute(node, outlook, backlog, store, heart, splits=splits)
    ledger = outlook.ledger.refreshed(store) if outlook.left.any() else outlook.ledger
    # A part that began a new revision alone leaves its input untried, whether it was cut before the run or during it.
    mixed = ledger.inputs.reordered | (~ledger.tried & ~(ledger.inputs.unsteady & backlog.is_divided))
    if (has_cut or backlog.is_divided) and (mixed & outlook.share.own).any():
        say("Workers that shared an input listed different samples for it, so one worker takes each such input again.")
        outlook = look_up(node, outlook.inputs, outlook.present, outlook.plan, outlook.share, ledger.all_receipts)
        return _build_share(node, outlook, store, heart, splits=False)
    return dataclasses.replace(outlook, ledger=ledger)
