"""A dry run: what a build will need, from a few trial samples that a real worker builds into a scratch folder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple, Optional

import numpy as np

from featcache.builder.change.notice import notice_changes
from featcache.builder.node import Node, start_node
from featcache.builder.options import Options
from featcache.builder.placement import find_placement
from featcache.builder.planning import Outlook, find_node_inputs, look_up, make_plan, read_earlier, settle_producers
from featcache.builder.present import present_of
from featcache.builder.selection import Chosen, choose, selection_digest
from featcache.builder.tasks import Leftovers, can_split, worker_config, writing_to
from featcache.causes import Cause
from featcache.format import layout
from featcache.format.document import unpack_texts
from featcache.format.plan import save_selection
from featcache.format.receipt import Entry, read_receipts
from featcache.job.api import Job
from featcache.ledger.shares import share_of
from featcache.ledger.spans import Ints
from featcache.pool.backlog import Backlog
from featcache.pool.supervisor import Supervisor
from featcache.pool.tally import Tally
from featcache.storage import LocalStore
from featcache.worker.protocol import Checkpoint, Work

_TRIAL_SECONDS = 10.0
# Where no selection needs them all, samples are counted only for so many inputs, and in so much time.
_COUNTED_INPUTS = 100_000
_COUNTING_SECONDS = 120.0
_LONGEST = 120.0  # seconds to wait for a first sample


class Estimate(NamedTuple):
    trials: int  # samples
    failure: Optional[Cause]
    samples: float  # left to build
    seconds: float  # for one worker
    size: float
    base: int  # bytes of memory without the workers,
    need: int  # and for each
    fitting: int
    is_floor: bool  # no trial input was listed to its end, so there may be far more


class DryRun(NamedTuple):
    node: Node
    outlook: Outlook  # of all nodes' shares together
    chosen: Optional[Chosen]  # if all inputs were listed
    can_split: bool


@contextmanager
def dry_run(job: Job, options: Options, *, save: bool) -> Iterator[DryRun]:
    """With `save`, the selection is kept for the nodes."""
    # Only the count matters here, so it may come without a rank.
    is_counted = options.num_nodes is not None or "NUM_NODES" in os.environ
    rank = 0 if is_counted and options.node_rank is None else options.node_rank
    placement = find_placement(rank, options.num_nodes, elastic=options.elastic)
    with start_node(job, options, placement) as node:
        inputs = find_node_inputs(node)
        earlier = read_earlier(node)
        present = present_of(node, inputs)
        settled = settle_producers(node, inputs, earlier)
        chosen = choose(node, inputs) if node.stages.selects else None
        plan = make_plan(node, inputs, settled.producers, chosen.selection if chosen else None)
        everything = share_of(plan, 0, placement.num_nodes)._replace(own=np.ones(len(plan), bool))
        outlook, _ = notice_changes(node, look_up(node, inputs, present, plan, everything), earlier, settled)
        if save and plan.selection and node.store:
            if not node.cache_format:
                layout.create(node.store)
            save_selection(node.store, selection_digest(node, inputs, present), plan.selection)
        splits = can_split(node, inputs)
        if not chosen and splits and len(plan) <= _COUNTED_INPUTS and not inputs.remote.any():
            chosen = choose(node, inputs, patience=_COUNTING_SECONDS)
        yield DryRun(node, outlook, chosen, splits)


def estimate(dry: DryRun) -> Estimate | None:
    """Of all that is left, on any node. None where that is nothing."""
    ledger = dry.outlook.ledger
    left = np.flatnonzero(~ledger.done)
    if not len(left):
        return None
    store = LocalStore(os.path.join(dry.node.pool.scratch, "trial"))
    layout.create(store)
    trial = _run_trial(dry, left, store)
    receipts = read_receipts(store)
    attempts = max(1, trial.status.attempts)
    entries = [Entry(*entry) for receipt in receipts for entry in receipt.entries.tolist()]
    closed = [entry for entry in entries if entry.closed]

    inputs, samples = _extrapolate(closed or entries, ledger.plan.sizes[left])
    if dry.chosen:
        samples = float(dry.chosen.selection.counts[left].sum())
    counts = ledger.counts(~ledger.done)
    samples = max(samples - counts.samples - counts.skipped, 1)

    # An input's first sample bears the cost of opening it, and the worker's very first that of its imports too.
    spent = trial.departed
    opened = len({name for receipt in receipts for name in unpack_texts(receipt.names)})
    each_input = spent.per_input_ns / (opened - 1) if opened > 1 else spent.warm_up_ns + spent.per_input_ns
    each_sample = spent.per_sample_ns / max(1, attempts - opened)

    memory = trial.memory
    need = max(memory.policy.need, memory.largest_worker)
    return Estimate(
        trials=sum(receipt.rows for receipt in receipts),
        failure=trial.failures.first,
        samples=samples,
        seconds=(each_input * inputs + each_sample * max(0, samples - len(left))) / 1e9,
        size=sum(written.size for receipt in receipts for written in receipt.arrays) / attempts * samples,
        base=memory.base,
        need=need,
        fitting=memory.policy.fitting(memory.base, need),
        is_floor=not (closed or dry.chosen),
    )


def _extrapolate(tried: list[Entry], sizes: Ints) -> tuple[float, float]:
    """How many inputs like the trial's are left, by their bytes where those seem to matter; and how many samples."""
    count = max(1, len(tried))
    size = sum(entry.size for entry in tried)
    size_matters = size > 0 and len({entry.listed for entry in tried}) > 1
    inputs = float(sizes.sum() / size * count if size_matters else len(sizes))
    return inputs, sum(entry.listed for entry in tried) / count * inputs


def _run_trial(dry: DryRun, left: Ints, store: LocalStore) -> Supervisor:
    """About a hundredth of the work, from all over the plan, and no more than fits in a few seconds."""
    node, outlook = dry.node, dry.outlook
    count = min(len(left), max(3, min(len(left) // 100, 200)))
    places = np.random.default_rng(0).permutation(left[np.linspace(0, len(left) - 1, count).round().astype(int)])
    total = int(dry.chosen.selection.counts.sum()) if dry.chosen else 1 << 40
    most = max(3, min(total // (100 * count), 64), 2 * node.stages.batch_size)  # samples of each input
    leftovers = Leftovers(node, outlook)

    def trial_work(place: int) -> Work:
        work = leftovers.of(place)
        if not node.stages.lists_cheaply:
            return work
        bounds = work.chosen or [0, most]
        positions = islice(chain.from_iterable(map(range, bounds[::2], bounds[1::2])), most)
        chosen = [bound for position in positions for bound in (position, position + 1)]
        return work._replace(chosen=chosen, checkpoint=Checkpoint(), retags=0, held=None)

    def watch(supervisor: Supervisor) -> None:
        spent = time.monotonic() - started - (supervisor.setup_seconds or 0)
        if spent > (_TRIAL_SECONDS if supervisor.status.attempts else _LONGEST):
            supervisor.stop()

    writing = writing_to(node, store, outlook.present)._replace(is_timed=True)
    config = worker_config(node, outlook.inputs, writing, outlook.plan.producers)
    backlog = Backlog(places, Tally(outlook.share.weights), trial_work)
    trial = Supervisor(node.pool, config, backlog, replace(node.limits, workers=1), watch)
    started = time.monotonic()
    trial.run()
    return trial
